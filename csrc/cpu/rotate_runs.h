// A run is a power of two of elements, rotated as one and sent with one scale. Each step of coding is done for a batch
// of runs before the next step, so that the CPU always has independent work.
// A template's `Length` is the runs' length where that is known when compiling, and otherwise 0.
#pragma once

#include "hadamard.h"
#include "rotate_tables.h"

namespace psrt::PSRT_LEVEL::rotate {

constexpr size_t kBatch = 2048;  // the elements of the runs that are taken together, unless one is longer
constexpr size_t kMaxRuns = kBatch / kMinRotation;

// Runs of one length, from element `first` of a tensor. Their payloads start `stride` bytes apart.
struct Runs {
  size_t first, length, count, stride;
  int passes;
};

// table[index * Stride], where the sign bits of `masks` spell the index, highest bit first.
template <int Depth, int Stride>
inline Lanes look_up(const Lanes* table, const Lanes* masks) {
  if constexpr (Depth == 0) {
    return table[0];
  } else {
    return where_signed(masks[0], look_up<Depth - 1, Stride>(table + (Stride << (Depth - 1)), masks + 1),
                        look_up<Depth - 1, Stride>(table, masks + 1));
  }
}

// Finishes the first pass and begins the second.
inline void rotate_again(float* y, size_t length, FlipSigns flips) {
  hadamard::finish(y, length, hadamard::Into{y});
  hadamard::begin<hadamard::Eights::raw>(y, length, [=](size_t v) { return load(y + 8 * v) * flips[v]; });
}

}  // namespace psrt::PSRT_LEVEL::rotate
