// Eight fp32 lanes, on AVX2 or on two of the compiler's generic vectors (SSE2, NEON).
// Both do the same operations in the same order, so results do not depend on the CPU.
#pragma once

#include <array>
#include <cstdint>
#include <cstring>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "../shared/floats.h"

// For code that is fast only once its caller's constants and registers reach into it.
#define PSRT_INLINE inline __attribute__((always_inline))
#define PSRT_UNROLL _Pragma("GCC unroll 8")
// For short loops that the compiler would unroll before it could vectorise them.
#define PSRT_KEEP_LOOP _Pragma("GCC unroll 1")

namespace psrt::PSRT_LEVEL {

// Payloads arrive at any alignment.
template <class T>
inline T read(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
inline void write(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

#ifdef __AVX2__

struct Lanes { __m256 v; };

inline Lanes splat(float x) { return {_mm256_set1_ps(x)}; }
inline Lanes load(const void* from) { return {_mm256_loadu_ps(static_cast<const float*>(from))}; }
inline void store(void* to, Lanes a) { _mm256_storeu_ps(static_cast<float*>(to), a.v); }
inline Lanes operator+(Lanes a, Lanes b) { return {_mm256_add_ps(a.v, b.v)}; }
inline Lanes operator-(Lanes a, Lanes b) { return {_mm256_sub_ps(a.v, b.v)}; }
inline Lanes operator*(Lanes a, Lanes b) { return {_mm256_mul_ps(a.v, b.v)}; }
inline Lanes operator/(Lanes a, Lanes b) { return {_mm256_div_ps(a.v, b.v)}; }
inline Lanes operator^(Lanes a, Lanes b) { return {_mm256_xor_ps(a.v, b.v)}; }
inline Lanes operator&(Lanes a, Lanes b) { return {_mm256_and_ps(a.v, b.v)}; }
inline Lanes operator>(Lanes a, Lanes b) { return {_mm256_cmp_ps(a.v, b.v, _CMP_GT_OQ)}; }
inline uint8_t sign_bits(Lanes a) { return uint8_t(_mm256_movemask_ps(a.v)); }
inline Lanes where_signed(Lanes mask, Lanes set, Lanes clear) { return {_mm256_blendv_ps(clear.v, set.v, mask.v)}; }

inline Lanes max_as_integers(Lanes a, Lanes b) {
  return {_mm256_castsi256_ps(_mm256_max_epi32(_mm256_castps_si256(a.v), _mm256_castps_si256(b.v)))};
}

inline Lanes greater_as_integers(Lanes a, Lanes b) {
  return {_mm256_castsi256_ps(_mm256_cmpgt_epi32(_mm256_castps_si256(a.v), _mm256_castps_si256(b.v)))};
}

inline uint32_t largest_as_integer(Lanes a) {
  a = max_as_integers(a, {_mm256_permute2f128_ps(a.v, a.v, 1)});
  a = max_as_integers(a, {_mm256_permute_ps(a.v, 0x4e)});
  return bits_of(_mm256_cvtss_f32(max_as_integers(a, {_mm256_permute_ps(a.v, 0xb1)}).v));
}

// Four floats in both halves.
inline Lanes load_twice(const float* from) { return {_mm256_broadcast_ps(reinterpret_cast<const __m128*>(from))}; }

// sum + a * signs, for signs of +1 and -1. That product is exact, so fusing it changes no bit.
inline Lanes add_signed(Lanes sum, Lanes a, Lanes signs) { return {_mm256_fmadd_ps(a.v, signs.v, sum.v)}; }

// a - b on the multipliers, for loops in which they would idle.
inline Lanes fused_difference(Lanes a, Lanes b) { return add_signed(a, b, splat(-1)); }

// The Walsh-Hadamard transform across the lanes of each vector.
template <int N>
PSRT_INLINE void hadamard8(Lanes (&v)[N]) {
  const Lanes ones{_mm256_setr_ps(1, -1, 1, -1, 1, -1, 1, -1)}, twos{_mm256_setr_ps(1, 1, -1, -1, 1, 1, -1, -1)};
  const Lanes fours{_mm256_setr_ps(1, 1, 1, 1, -1, -1, -1, -1)};
  PSRT_UNROLL for (Lanes& a : v) a = add_signed({_mm256_permute_ps(a.v, 0xb1)}, a, ones);
  PSRT_UNROLL for (Lanes& a : v) a = add_signed({_mm256_permute_ps(a.v, 0x4e)}, a, twos);
  PSRT_UNROLL for (Lanes& a : v) a = add_signed({_mm256_permute2f128_ps(a.v, a.v, 1)}, a, fours);
}

// sign_bits of four vectors, in an order that `sorted_sign_bits` undoes. That is cheaper when done for many at once.
PSRT_INLINE uint32_t mixed_sign_bits(const Lanes (&v)[4]) {
  const auto pair = [&](int k) { return _mm256_packs_epi32(_mm256_castps_si256(v[k].v), _mm256_castps_si256(v[k + 1].v)); };
  return uint32_t(_mm256_movemask_epi8(_mm256_packs_epi16(pair(0), pair(2))));
}

// Interleaves the groups of four bits of the low and the high half.
inline uint32_t sorted_sign_bits(uint32_t bits) {
  const uint32_t bytes = (bits ^ bits >> 8) & 0x0000ff00;
  bits ^= bytes ^ bytes << 8;
  const uint32_t fours = (bits ^ bits >> 4) & 0x00f000f0;
  return bits ^ fours ^ fours << 4;
}

#else

typedef float Floats __attribute__((vector_size(16)));
typedef int32_t Ints __attribute__((vector_size(16)));

struct Lanes { Floats low, high; };

inline Lanes splat(float x) { return {Floats{x, x, x, x}, Floats{x, x, x, x}}; }
inline Lanes load(const void* from) { return read<Lanes>(from); }
inline void store(void* to, Lanes a) { write(to, a); }

template <class F>
inline Lanes on_bits(Lanes a, Lanes b, F f) {
  return {Floats(f(Ints(a.low), Ints(b.low))), Floats(f(Ints(a.high), Ints(b.high)))};
}

inline Lanes operator+(Lanes a, Lanes b) { return {a.low + b.low, a.high + b.high}; }
inline Lanes operator-(Lanes a, Lanes b) { return {a.low - b.low, a.high - b.high}; }
inline Lanes operator*(Lanes a, Lanes b) { return {a.low * b.low, a.high * b.high}; }
inline Lanes operator/(Lanes a, Lanes b) { return {a.low / b.low, a.high / b.high}; }
inline Lanes operator^(Lanes a, Lanes b) { return on_bits(a, b, [](Ints x, Ints y) { return x ^ y; }); }
inline Lanes operator&(Lanes a, Lanes b) { return on_bits(a, b, [](Ints x, Ints y) { return x & y; }); }
inline Lanes operator>(Lanes a, Lanes b) { return {Floats(a.low > b.low), Floats(a.high > b.high)}; }

inline uint8_t sign_bits(Lanes a) {
  const Ints bits = ((Ints(a.low) >> 31) & Ints{1, 2, 4, 8}) | ((Ints(a.high) >> 31) & Ints{16, 32, 64, 128});
  return uint8_t(bits[0] | bits[1] | bits[2] | bits[3]);
}

inline Lanes where_signed(Lanes mask, Lanes set, Lanes clear) {
  return clear ^ on_bits(mask, set ^ clear, [](Ints m, Ints change) { return (m >> 31) & change; });
}

inline Lanes greater_as_integers(Lanes a, Lanes b) { return on_bits(a, b, [](Ints x, Ints y) { return x > y; }); }
inline Lanes max_as_integers(Lanes a, Lanes b) { return where_signed(greater_as_integers(a, b), a, b); }

inline uint32_t largest_as_integer(Lanes a) {
  const Ints four = Ints(max_as_integers(a, {a.high, a.low}).low);
  return uint32_t(greater(greater(four[0], four[1]), greater(four[2], four[3])));
}

inline Lanes load_twice(const float* from) { return {read<Floats>(from), read<Floats>(from)}; }
inline Lanes add_signed(Lanes sum, Lanes a, Lanes signs) { return sum + a * signs; }
inline Lanes fused_difference(Lanes a, Lanes b) { return a - b; }

inline Floats hadamard4(Floats a) {
  constexpr float n = -0.0f;
  a = Floats{a[1], a[0], a[3], a[2]} + Floats(Ints(a) ^ Ints(Floats{0, n, 0, n}));
  return Floats{a[2], a[3], a[0], a[1]} + Floats(Ints(a) ^ Ints(Floats{0, 0, n, n}));
}

template <int N>
PSRT_INLINE void hadamard8(Lanes (&v)[N]) {
  PSRT_UNROLL for (Lanes& a : v) {
    const Floats low = hadamard4(a.low), high = hadamard4(a.high);
    a = {low + high, low - high};
  }
}

inline uint32_t sorted_sign_bits(uint32_t bits) { return bits; }

PSRT_INLINE uint32_t mixed_sign_bits(const Lanes (&v)[4]) {
  return sign_bits(v[0]) | sign_bits(v[1]) << 8 | sign_bits(v[2]) << 16 | uint32_t(sign_bits(v[3])) << 24;
}

#endif

inline Lanes magnitude(Lanes a) { return a & splat(float_of(~kSignBit)); }

inline float total(Lanes a) {
  float x[8];
  store(x, a);
  return ((x[0] + x[1]) + (x[2] + x[3])) + ((x[4] + x[5]) + (x[6] + x[7]));
}

// Calls visit(number, lanes) for each eight elements, the last padded with zeros.
template <class Visit>
inline void for_each_eight(const float* x, size_t count, Visit visit) {
  for (size_t number = 0; number < count / 8; ++number) visit(number, load(x + 8 * number));
  if (count % 8) {
    float padded[8] = {};
    std::memcpy(padded, x + count / 8 * 8, count % 8 * 4);
    visit(count / 8, load(padded));
  }
}

struct alignas(32) SignTable { uint32_t lanes[256][8]; };

constexpr SignTable make_sign_table() {
  SignTable table{};
  for (int byte = 0; byte < 256; ++byte)
    for (int lane = 0; lane < 8; ++lane) table.lanes[byte][lane] = (byte >> lane & 1) ? kSignBit : 0;
  return table;
}

inline constexpr SignTable kSignTable = make_sign_table();

// The inverse of sign_bits.
inline Lanes signs_from(uint8_t bits) { return load(kSignTable.lanes[bits]); }

}  // namespace psrt::PSRT_LEVEL
