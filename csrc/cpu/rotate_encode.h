// Encodes runs of `rotate`.
#pragma once

#include "block_range.h"
#include "rotate_runs.h"

namespace psrt::PSRT_LEVEL::rotate {

// Binary search for the nearest level: one mask per bit of its index. Magnitudes compare faster as integers.
template <int Depth, int Found = 0>
inline void search(Lanes value, const Lanes* bounds, Lanes* masks) {
  if constexpr (Found < Depth) {
    constexpr int stride = 1 << (Depth - Found);
    masks[Found] = greater_as_integers(value, look_up<Found, stride>(bounds + stride / 2 - 1, masks));
    search<Depth, Found + 1>(value, bounds, masks);
  }
}

// Writes the codes' bit planes as mixed_sign_bits. Returns the product of y and its levels.
template <int Bits>
PSRT_INLINE Lanes quantise(const float* y, size_t length, float deviation, float offset, uint32_t* codes) {
  constexpr int kMagnitudes = 1 << (Bits - 1);
  const float* level = kGaussianLevels[Bits - 1];
  Lanes levels[kMagnitudes], bounds[kMagnitudes];
  for (int k = 0; k < kMagnitudes; ++k) levels[k] = splat(level[k]);
  for (int k = 0; k + 1 < kMagnitudes; ++k) bounds[k] = splat(bound_after(level + k, deviation));

  const size_t plane = length / 32;
  Lanes products[2] = {splat(0), splat(0)};
  for (size_t word = 0; word < plane; ++word) {
    Lanes planes[Bits][4];
    PSRT_UNROLL for (int k = 0; k < 4; ++k) {
      Lanes masks[Bits] = {load(y + 32 * word + 8 * k) + splat(offset)};
      const Lanes size = magnitude(masks[0]);
      search<Bits - 1>(size, bounds, masks + 1);
      PSRT_UNROLL for (int bit = 0; bit < Bits; ++bit) planes[bit][k] = masks[bit];
      products[k % 2] = products[k % 2] + size * look_up<Bits - 1, 1>(levels, masks + 1);
    }
    PSRT_UNROLL for (int bit = 0; bit < Bits; ++bit) codes[bit * plane + word] = mixed_sign_bits(planes[bit]);
  }
  return products[0] + products[1];
}

template <int Bits, size_t Length>
inline void encode_runs(const Runs& runs, uint64_t stream, const float* x, uint8_t* out) {
  const size_t length = Length ? Length : runs.length, count = runs.count, stride = runs.stride;
  BlockRange ranges[kMaxRuns];
  for (size_t r = 0; r < count; ++r) ranges[r] = range_of_run(x + r * length, length);

  alignas(32) float y[kMaxScaledBlock];
  Lanes squares[kMaxRuns];
  const Flips flips(stream, 0, runs.first, count * length);
  for (size_t r = 0; r < count; ++r) {
    if (!ranges[r].regular()) continue;
    const Lanes one_to_inverse_unit = splat(1) ^ splat(ranges[r].inverse_unit());  // an xor with it keeps the sign
    Lanes sum = splat(0);
    const float* run = x + r * length;
    const FlipSigns signs = flips.from(r * length);
    hadamard::begin<hadamard::Eights::raw>(y + r * length, length, [&](size_t v) {
      const Lanes value = load(run + 8 * v) * (signs[v] ^ one_to_inverse_unit);
      sum = sum + value * value;
      return value;
    });
    squares[r] = sum;
  }
  if (runs.passes == 2) {
    const Flips again(stream, 1, runs.first, count * length);
    for (size_t r = 0; r < count; ++r)
      if (ranges[r].regular()) rotate_again(y + r * length, length, again.from(r * length));
  }

  float energies[kMaxRuns], deviations[kMaxRuns], offsets[kMaxRuns];
  for (size_t r = 0; r < count; ++r) {
    if (!ranges[r].regular()) continue;
    const Dither dither = dither_of(stream, runs.first + r * length, u32(length), ranges[r], u32(runs.passes));
    energies[r] = total(squares[r]) + dither.energy;
    offsets[r] = dither.offset;
    deviations[r] = std::sqrt(runs.passes == 2 ? energies[r] * float(length) : energies[r]);
    hadamard::finish(y + r * length, length, hadamard::Into{y + r * length});
  }

  const size_t words = length / 32 * Bits;
  alignas(32) uint32_t codes[kMaxScaledBlock / 32 * Bits];
  Lanes products[kMaxRuns];
  for (size_t r = 0; r < count; ++r)
    if (ranges[r].regular()) products[r] = quantise<Bits>(y + r * length, length, deviations[r], offsets[r], codes + r * words);

  for (size_t r = 0; r < count; ++r, out += stride) {
    if (ranges[r].regular()) {
      write(out, energies[r] / total(products[r]) * ranges[r].unit());
      PSRT_KEEP_LOOP for (size_t i = 0; i < words; ++i) write(out + 4 + 4 * i, sorted_sign_bits(codes[r * words + i]));
    } else {
      write(out, ranges[r].irregular_scale());
      std::memset(out + 4, 0, 4 * words);
    }
  }
}

}  // namespace psrt::PSRT_LEVEL::rotate
