// onebit: a bit per element, which decodes to the mean of the block's negatives or of the rest.
#pragma once

#include "block_range.h"

namespace psrt::PSRT_LEVEL::onebit {

inline void encode(const float* x, size_t count, uint8_t* __restrict out) {
  const BlockRange range = range_of(x, count);
  if (!range.regular()) {
    write(out, range.irregular_scale());
    write(out + 4, range.irregular_scale());
    std::memset(out + 8, 0, (count + 7) / 8);
    return;
  }
  const Lanes zero = splat(0), one = splat(1), inverse_unit = splat(range.inverse_unit());
  Lanes below = zero, rest = zero, negatives = zero;
  const auto take = [&](size_t byte, Lanes value) {
    const Lanes negative = zero > value, scaled = value * inverse_unit;
    out[8 + byte] = sign_bits(negative);
    below = below + (scaled & negative);
    rest = rest + (scaled ^ (scaled & negative));
    negatives = negatives + (one & negative);
  };
  for (size_t byte = 0; byte < count / 8; ++byte) take(byte, load(x + 8 * byte));
  if (count % 8) {
    float padded[8] = {};
    std::memcpy(padded, x + count / 8 * 8, count % 8 * 4);
    take(count / 8, load(padded));
  }
  const float negative_count = total(negatives);
  write(out, total(below) / std::max(negative_count, 1.0f) * range.unit());
  write(out + 4, total(rest) / std::max(float(count) - negative_count, 1.0f) * range.unit());
}

inline void decode(const uint8_t* in, size_t count, float* x) {
  const float below = read<float>(in), rest = read<float>(in + 4);
  size_t i = 0;
  for (; i + 8 <= count; i += 8) store(x + i, where_signed(signs_from(in[8 + i / 8]), splat(below), splat(rest)));
  for (; i < count; ++i) x[i] = in[8 + i / 8] >> i % 8 & 1 ? below : rest;
}

}  // namespace psrt::PSRT_LEVEL::onebit
