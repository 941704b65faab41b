// Random draws and rounding, as functions of a stream and a position.
#pragma once

#include "floats.h"

namespace psrt {

// SplitMix64's output number `number`, counted from 0.
PSRT_SHARED u64 splitmix(u64 stream, u64 number) {
  u64 z = stream + (number + 1) * 0x9e3779b97f4a7c15ull;
  z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9ull;
  z = (z ^ z >> 27) * 0x94d049bb133111ebull;
  return z ^ z >> 31;
}

// 32 bits for element `index` of a block whose key is splitmix(stream, its first element). Cheap enough to vectorise.
PSRT_SHARED u32 draw(u64 key, u32 index) {
  u32 z = (u32(key) + index) * 0x9e3779b9u;
  z = (z ^ z >> 16 ^ u32(key >> 32)) * 0x7feb352du;
  return (z ^ z >> 15) * 0x846ca68bu;
}

PSRT_SHARED float fraction_of(u32 bits) { return float(int(bits >> 8)) * (1.0f / 16777216); }

// `value` is at least 0. An offset of 0.5 rounds to nearest, and a uniform one rounds without bias.
PSRT_SHARED int round_to_level(float value, float offset, int top) {
  const float shifted = value + offset;
  return int(shifted < float(top) ? shifted : float(top));
}

// Place number `index` of a random ordering of `count` places: a bijection on the next power of two, walked until it
// lands inside, then turned so that every place is equally likely.
PSRT_SHARED u32 shuffled_place(u64 key, u32 index, u32 count) {
  u32 bits = 1;
  while (1u << bits < count) ++bits;
  const u32 mask = (1u << bits) - 1, half = (bits + 1) / 2;
  do {
    index = (index ^ u32(key)) * 0x9e3779b9u & mask;
    index = ((index ^ index >> half) + u32(key >> 16)) * 0x7feb352du & mask;
    index ^= index >> half;
  } while (index >= count);
  index += u32((key >> 32) * count >> 32);
  return index < count ? index : index - count;
}

}  // namespace psrt
