// topk: a block's largest magnitudes as fp32 values, then their rising 16-bit indices.
// Magnitudes compare as integers, so NaN and infinity are always sent. Ties go to the lower index.
#pragma once

#include <algorithm>

#include "simd.h"

namespace psrt::PSRT_LEVEL::topk {

inline int32_t size_of(float value) { return int32_t(bits_of(value) & ~kSignBit); }

// The largest value that at least `keep` of the sizes reach. Counting vectorises, and partitioning does not.
inline int32_t kth_largest(const float* sizes, size_t count, size_t keep, int lowest_bit) {
  int32_t found = 0;
  for (int bit = 30; bit >= lowest_bit; --bit) {
    const int32_t trial = found | 1 << bit;
    uint32_t reached = 0;
    for (size_t i = 0; i < count; ++i) reached += int32_t(bits_of(sizes[i])) >= trial;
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

// `scratch` holds 2 * count floats.
inline void encode(const float* x, size_t count, size_t keep, uint8_t* out, float* scratch) {
  float* sizes = scratch;
  uint8_t* places = reinterpret_cast<uint8_t*>(scratch + count);
  const int32_t bound = lower_bound(x, count, keep, scratch);

  size_t candidates = 0, i = 0;
  const auto consider = [&](size_t place) {
    sizes[candidates] = float_of(uint32_t(size_of(x[place])));
    write(places + 2 * candidates++, uint16_t(place));
  };
  const Lanes below_bound = splat(float_of(uint32_t(bound - 1)));
  for (; i + 64 <= count; i += 64) {
    uint64_t hits = 0;
    for (int k = 0; k < 64; k += 8)
      hits |= uint64_t(sign_bits(greater_as_integers(magnitude(load(x + i + k)), below_bound))) << k;
    for (; hits; hits &= hits - 1) consider(i + __builtin_ctzll(hits));
  }
  for (; i < count; ++i)
    if (size_of(x[i]) >= bound) consider(i);

  const int32_t smallest = kth_largest(sizes, candidates, keep, 0);
  size_t ties = keep, sent = 0;
  for (i = 0; i < candidates; ++i) ties -= size_of(sizes[i]) > smallest;
  for (i = 0; i < candidates && sent < keep; ++i) {
    const int32_t size = size_of(sizes[i]);
    const uint16_t place = read<uint16_t>(places + 2 * i);
    const bool tie = size == smallest && ties;
    write(out + 4 * sent, x[place]);
    write(out + 4 * keep + 2 * sent, place);
    ties -= tie;
    sent += size > smallest || tie;
  }
}

// x += weight * block. False if an index lies outside the block.
inline bool add(const uint8_t* in, size_t count, size_t keep, float weight, float* x) {
  for (size_t i = 0; i < keep; ++i) {
    const size_t place = read<uint16_t>(in + 4 * keep + 2 * i);
    if (place >= count) return false;
    x[place] += weight * read<float>(in + 4 * i);
  }
  return true;
}

}  // namespace psrt::PSRT_LEVEL::topk
