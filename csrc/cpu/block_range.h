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

// The same for a multiple of 32 elements, with four maxima in flight.
PSRT_INLINE BlockRange range_of_run(const float* x, size_t length) {
  Lanes largest[4] = {splat(0), splat(0), splat(0), splat(0)};
  for (size_t i = 0; i < length; i += 32)
    PSRT_UNROLL for (int k = 0; k < 4; ++k) largest[k] = max_as_integers(largest[k], magnitude(load(x + i + 8 * k)));
  const Lanes low = max_as_integers(largest[0], largest[1]), high = max_as_integers(largest[2], largest[3]);
  return {largest_as_integer(max_as_integers(low, high))};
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
