// Choosing a block's elements by magnitude. Magnitudes compare as integers, so NaN and infinity are always chosen.
#pragma once

#include <algorithm>

#include "../shared/blocks.h"
#include "simd.h"

namespace psrt::PSRT_LEVEL {

// Each array has room for a whole block.
struct Entries {
  float* values;
  uint16_t* places;
  size_t count;
};

// The largest size that at least `keep` of the values reach. Counting vectorises, and partitioning does not.
inline int32_t kth_largest(const float* values, size_t count, size_t keep, int lowest_bit) {
  int32_t found = 0;
  for (int bit = 30; bit >= lowest_bit; --bit) {
    const int32_t trial = found | 1 << bit;
    uint32_t reached = 0;
    for (size_t i = 0; i < count; ++i) reached += size_of(values[i]) >= trial;
    found = reached >= keep ? trial : found;
  }
  return found;
}

// The k-th largest of many groups' maxima is at most the k-th largest element, and close to it.
inline int32_t lower_bound(const float* x, size_t count, size_t keep, float* maxima) {
  size_t groups = 32;
  while (groups < 3 * keep) groups *= 2;
  if (2 * groups > count) return 0;
  for (size_t group = 0; group < groups; group += 8) {
    Lanes largest = splat(0);
    for (size_t i = group; i + 8 <= count; i += groups) largest = max_as_integers(largest, magnitude(load(x + i)));
    store(maxima + group, largest);
  }
  return kth_largest(maxima, groups, keep, 18);
}

inline void select_beyond(const float* x, size_t count, int32_t size, Entries& entries) {
  size_t found = 0, i = 0;
  const auto take = [&, values = entries.values, places = entries.places](size_t place) {
    values[found] = x[place];
    places[found++] = uint16_t(place);
  };
  const Lanes bound = splat(float_of(uint32_t(size)));
  for (; i + 64 <= count; i += 64) {
    uint64_t hits = 0;
    for (int k = 0; k < 64; k += 8) hits |= uint64_t(sign_bits(greater_as_integers(magnitude(load(x + i + k)), bound))) << k;
    for (; hits; hits &= hits - 1) take(i + __builtin_ctzll(hits));
  }
  for (; i < count; ++i)
    if (size_of(x[i]) > size) take(i);
  entries.count = found;
}

inline void select_above(const float* x, size_t count, float threshold, Entries& entries) {
  select_beyond(x, count, size_to_pass(threshold), entries);
}

// Ties go to the lower place.
inline void select_largest(const float* x, size_t count, size_t keep, Entries& entries) {
  select_beyond(x, count, lower_bound(x, count, keep, entries.values) - 1, entries);
  const int32_t smallest = kth_largest(entries.values, entries.count, keep, 0);
  size_t ties = keep, chosen = 0;
  for (size_t i = 0; i < entries.count; ++i) ties -= size_of(entries.values[i]) > smallest;
  for (size_t i = 0; i < entries.count && chosen < keep; ++i) {
    const int32_t size = size_of(entries.values[i]);
    const bool tie = size == smallest && ties;
    entries.values[chosen] = entries.values[i];
    entries.places[chosen] = entries.places[i];
    ties -= tie;
    chosen += size > smallest || tie;
  }
  entries.count = chosen;
}

}  // namespace psrt::PSRT_LEVEL
