// The kinds of payload, and the maths of one block and one element that the CPU's and the GPU's kernels have in common.
#pragma once

#include "draws.h"

namespace psrt {

enum class Kind {
  float16, bfloat16, float32, float64,
  rotate, grid, levels,
  onebit, sign, vote,
  topk, randomk, threshold,
  blocks,  // the runs of a block that are not zero
  opaque,  // a plug-in's: only its framing is known here
};

enum class Norm { max, l2, clipped, power_of_two };

constexpr decltype(sizeof 0) kMinRotation = 32;  // a shorter rotation is biased, so such tails travel dense
constexpr decltype(sizeof 0) kValueGroup = 256;  // a sparse block's quantised values share a scale in groups of this many

// A block's magnitude, so that sums over it neither overflow nor meet denormals.
struct BlockRange {
  u32 largest;  // the bits of the largest magnitude; NaN ranks above infinity

  PSRT_SHARED bool finite() const { return largest < kInfinityBits; }
  // Such a block is sent as zeros, so that decoding never depends on how a device treats denormals.
  PSRT_SHARED bool negligible() const { return largest < bits_of(0x1p-80f); }
  PSRT_SHARED bool regular() const { return finite() && !negligible(); }
  // NaN decodes to NaN everywhere, so every worker sees an overflow.
  PSRT_SHARED float irregular_scale() const { return finite() ? 0.0f : float_of(0x7fc00000u); }

  // Powers of two, so scaling by them is exact.
  PSRT_SHARED float unit() const { return float_of(exponent() << 23); }
  PSRT_SHARED float inverse_unit() const { return float_of((254 - exponent()) << 23); }
  PSRT_SHARED u32 exponent() const { return lesser(largest >> 23, 253u); }
};

// The positive Lloyd-Max levels of a unit Gaussian, for 1 to 4 bits.
PSRT_TABLE float kGaussianLevels[4][8] = {
    {0.7979f},
    {0.4528f, 1.5104f},
    {0.2451f, 0.7560f, 1.3439f, 2.1519f},
    {0.1284f, 0.3880f, 0.6568f, 0.9423f, 1.2562f, 1.6180f, 2.0690f, 2.7326f},
};

// Magnitudes above this are nearer to the next level.
PSRT_SHARED float bound_after(const float* level, float deviation) { return (level[0] + level[1]) * 0.5f * deviation; }

// Two rotations of a few outliers give values on a lattice, where the small elements would decide too many codes, or
// none. A random offset as wide as the lattice's spacing removes that bias. Both fields are in units of range.unit().
struct Dither {
  float offset, energy;
};

PSRT_SHARED Dither dither_of(u64 stream, u64 first, u32 length, BlockRange range, u32 passes) {
  if (passes < 2) return {0, 0};
  const u64 bits = splitmix(~stream, first);
  const float offset = (fraction_of(u32(bits)) - fraction_of(u32(bits >> 32))) * 4 * (float_of(range.largest) * range.inverse_unit());
  return {offset, offset * offset / float(length)};
}

// From the lowest bit up: whether a rotation flips `element` of a tensor, and the next ones up to a multiple of 64.
PSRT_SHARED u64 flips_from(u64 stream, int pass, u64 element) {
  return splitmix(stream, 2 * (element / 64) + pass) >> element % 64;
}

// The magnitude that the top level stands for, in units of range.unit(). `energy()` sums the squares in those units.
template <class Energy>
PSRT_SHARED float norm_of(Norm norm, BlockRange range, u32 count, Energy energy) {
  const float largest = float_of(range.largest) * range.inverse_unit();
  if (norm == Norm::max) return largest;
  if (norm == Norm::power_of_two) return 2;
  const float squares = energy();
  return norm == Norm::l2 ? square_root(squares) : lesser(largest, 2.5f * square_root(squares / float(count)));
}

PSRT_SHARED int code_of(float value, int level, int top) {
  const int negative = int(bits_of(value)) >> 31;
  return top + ((level ^ negative) - negative);
}

PSRT_SHARED int linear_code(float value, float inverse_unit, float gain, float offset, int top) {
  return code_of(value, round_to_level(float_of(u32(size_of(value))) * inverse_unit * gain, offset, top), top);
}

// Level j stands for 2^(j - top). Adding random bits to the mantissa carries into the exponent with the right odds.
PSRT_SHARED int geometric_code(float value, float inverse_unit, float gain, u32 random, int top) {
  const int size = size_of(value);
  const float normal = float_of(u32(size >= int(bits_of(0x1p-100f)) ? size : 0));  // no level may be denormal
  const float share = normal * inverse_unit * gain;
  const int above = lesser(int((bits_of(share) + (random >> 9)) >> 23) - 127 + top, top);
  const int below = share * float_of(u32(126 + top) << 23) > fraction_of(random);
  return code_of(value, int(bits_of(share)) >= (128 - top) << 23 ? above : below, top);
}

PSRT_SHARED float geometric_value(int code, int top) {
  const int level = code - top;
  const u32 power = u32(127 - top + (level < 0 ? -level : level)) << 23 | (u32(level) & kSignBit);
  return float_of(level ? power : 0);
}

// `middle` is half of `top`, and `gain` takes the shared range there.
PSRT_SHARED int grid_code(float rotated, float gain, float middle, u32 random, int top) {
  const float value = rotated * gain + middle;
  return round_to_level(value > 0 ? value : 0, fraction_of(random), top);
}

// Sizes above this pass a threshold, as NaN and infinity always do.
PSRT_SHARED int size_to_pass(float threshold) { return lesser(size_of(threshold), int(kInfinityBits - 1)); }

}  // namespace psrt
