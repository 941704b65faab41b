// Floats as bits, and the 16-bit casts. Like all of this folder it needs no standard header, so NVRTC takes it too.
#pragma once

#ifdef __CUDACC__
#define PSRT_SHARED __device__ __forceinline__
#define PSRT_TABLE __device__ const
#else
#define PSRT_SHARED inline
#define PSRT_TABLE inline constexpr
#endif

namespace psrt {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;

constexpr u32 kSignBit = 0x80000000u;
constexpr u32 kInfinityBits = 0x7f800000u;

#ifdef __CUDACC__
PSRT_SHARED u32 bits_of(float value) { return __float_as_uint(value); }
PSRT_SHARED float float_of(u32 bits) { return __uint_as_float(bits); }
PSRT_SHARED float square_root(float value) { return __fsqrt_rn(value); }
#else
PSRT_SHARED u32 bits_of(float value) {
  u32 bits;
  __builtin_memcpy(&bits, &value, 4);
  return bits;
}

PSRT_SHARED float float_of(u32 bits) {
  float value;
  __builtin_memcpy(&value, &bits, 4);
  return value;
}

PSRT_SHARED float square_root(float value) { return __builtin_sqrtf(value); }
#endif

template <class T>
PSRT_SHARED T lesser(T a, T b) { return b < a ? b : a; }

template <class T>
PSRT_SHARED T greater(T a, T b) { return a < b ? b : a; }

// Magnitudes compare as integers, where NaN ranks above infinity.
PSRT_SHARED int size_of(float value) { return int(bits_of(value) & ~kSignBit); }

PSRT_SHARED float from_half(u16 half) {
  const u32 sign = u32(half & 0x8000) << 16, rest = half & 0x7fff;
  if (rest >= 0x7c00) return float_of(sign | kInfinityBits | rest << 13 | (rest > 0x7c00 ? 0x400000 : 0));
  if (rest < 0x400) return float_of(sign | bits_of(float(int(rest)) * 0x1p-24f));
  return float_of(sign | ((rest << 13) + (112u << 23)));
}

PSRT_SHARED u16 to_half(float value) {
  const u32 sign = bits_of(value) >> 16 & 0x8000, rest = bits_of(value) & ~kSignBit;
  if (rest > kInfinityBits) return u16(sign | 0x7e00 | (rest >> 13 & 0x3ff));
  if (rest >= bits_of(65520.0f)) return u16(sign | 0x7c00);
  // Floats near 0.5 are 2^-24 apart, as subnormal halves are, so the addition does the rounding.
  if (rest < bits_of(0x1p-14f)) return u16(sign | (bits_of(float_of(rest) + 0.5f) - bits_of(0.5f)));
  return u16(sign | (rest - (112u << 23) + 0xfff + (rest >> 13 & 1)) >> 13);
}

PSRT_SHARED float from_bfloat(u16 bfloat) { return float_of(u32(bfloat) << 16); }

PSRT_SHARED u16 to_bfloat(float value) {
  const u32 bits = bits_of(value);
  const bool nan = size_of(value) > int(kInfinityBits);
  return u16((nan ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

}  // namespace psrt
