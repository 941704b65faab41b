// A block's magnitude, so that sums over it neither overflow nor meet denormals.
#pragma once

#include <algorithm>

#include "simd.h"

namespace psrt::PSRT_LEVEL {

struct BlockRange {
  uint32_t largest;  // the bits of the largest magnitude; NaN ranks above infinity

  bool finite() const { return largest < kInfinityBits; }
  // Such a block is sent as zeros, so that decoding never depends on how a device treats denormals.
  bool negligible() const { return largest < bits_of(0x1p-80f); }
  bool regular() const { return finite() && !negligible(); }
  // NaN decodes to NaN everywhere, so every worker sees an overflow.
  float irregular_scale() const { return finite() ? 0.0f : float_of(0x7fc00000u); }

  // Powers of two, so scaling by them is exact.
  float unit() const { return float_of(exponent() << 23); }
  float inverse_unit() const { return float_of((254 - exponent()) << 23); }
  uint32_t exponent() const { return std::min(largest >> 23, 253u); }
};

inline BlockRange range_of(const float* x, size_t count) {
  int32_t largest = 0;
  for (size_t i = 0; i < count; ++i) largest = std::max(largest, int32_t(bits_of(x[i]) & ~kSignBit));
  return {uint32_t(largest)};
}

// The sum of term(x / unit), where term(0) is 0.
template <class Term>
inline float scaled_sum(const float* x, size_t count, BlockRange range, Term term) {
  const Lanes inverse_unit = splat(range.inverse_unit());
  Lanes sum = splat(0);
  for_each_eight(x, count, [&](size_t, Lanes value) { sum = sum + term(value * inverse_unit); });
  return total(sum);
}

}  // namespace psrt::PSRT_LEVEL
