// Finding a block's range, and sums in its units.
#pragma once

#include <algorithm>

#include "../shared/blocks.h"
#include "simd.h"

namespace psrt::PSRT_LEVEL {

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
