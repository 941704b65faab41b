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

// The Walsh-Hadamard transform across the lanes.
inline Lanes hadamard8(Lanes a) {
  constexpr float n = -0.0f;
  a = Lanes{_mm256_permute_ps(a.v, 0xb1)} + (a ^ Lanes{_mm256_setr_ps(0, n, 0, n, 0, n, 0, n)});
  a = Lanes{_mm256_permute_ps(a.v, 0x4e)} + (a ^ Lanes{_mm256_setr_ps(0, 0, n, n, 0, 0, n, n)});
  return Lanes{_mm256_permute2f128_ps(a.v, a.v, 1)} + (a ^ Lanes{_mm256_setr_ps(0, 0, 0, 0, n, n, n, n)});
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

inline Floats hadamard4(Floats a) {
  constexpr float n = -0.0f;
  a = Floats{a[1], a[0], a[3], a[2]} + Floats(Ints(a) ^ Ints(Floats{0, n, 0, n}));
  return Floats{a[2], a[3], a[0], a[1]} + Floats(Ints(a) ^ Ints(Floats{0, 0, n, n}));
}

inline Lanes hadamard8(Lanes a) {
  const Floats low = hadamard4(a.low), high = hadamard4(a.high);
  return {low + high, low - high};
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
