// Dense floating-point formats to and from fp32, rounding to nearest even.
#pragma once

#include "format.h"
#include "simd.h"

namespace psrt::PSRT_LEVEL {

inline void widen(Kind kind, const uint8_t* __restrict from, float* __restrict to, size_t count) {
  size_t i = 0;
  switch (kind) {
    case Kind::float16:
#ifdef __F16C__
      for (; i + 8 <= count; i += 8) _mm256_storeu_ps(to + i, _mm256_cvtph_ps(read<__m128i>(from + 2 * i)));
#endif
      for (; i < count; ++i) to[i] = from_half(read<uint16_t>(from + 2 * i));
      break;
    case Kind::bfloat16:
      for (; i < count; ++i) to[i] = from_bfloat(read<uint16_t>(from + 2 * i));
      break;
    case Kind::float64:
      for (; i < count; ++i) to[i] = float(read<double>(from + 8 * i));
      break;
    default: std::memcpy(to, from, 4 * count);
  }
}

inline void narrow(Kind kind, const float* __restrict from, uint8_t* __restrict to, size_t count) {
  size_t i = 0;
  switch (kind) {
    case Kind::float16:
#ifdef __F16C__
      for (; i + 8 <= count; i += 8)
        write(to + 2 * i, _mm256_cvtps_ph(_mm256_loadu_ps(from + i), _MM_FROUND_TO_NEAREST_INT));
#endif
      for (; i < count; ++i) write(to + 2 * i, to_half(from[i]));
      break;
    case Kind::bfloat16:
      for (; i < count; ++i) write(to + 2 * i, to_bfloat(from[i]));
      break;
    case Kind::float64:
      for (; i < count; ++i) write(to + 8 * i, double(from[i]));
      break;
    default: std::memcpy(to, from, 4 * count);
  }
}

template <class Bits>
inline bool none_has_exponent(const uint8_t* data, size_t count, Bits exponent) {
  Bits found = 0;
  for (size_t i = 0; i < count; ++i) found |= Bits((read<Bits>(data + sizeof(Bits) * i) & exponent) == exponent);
  return !found;
}

inline bool all_finite(Kind kind, const uint8_t* data, size_t count) {
  switch (kind) {
    case Kind::float16: return none_has_exponent<uint16_t>(data, count, 0x7c00);
    case Kind::bfloat16: return none_has_exponent<uint16_t>(data, count, 0x7f80);
    case Kind::float64: return none_has_exponent<uint64_t>(data, count, 0x7ffull << 52);
    default: return none_has_exponent<uint32_t>(data, count, kInfinityBits);
  }
}

}  // namespace psrt::PSRT_LEVEL
