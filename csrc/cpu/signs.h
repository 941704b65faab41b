// A bit for each element. It decodes to the mean of the block's negatives or of the rest (onebit),
// to plus or minus its mean magnitude (efsignsgd), or to plus or minus one (the votes).
#pragma once

#include "block_range.h"
#include "format.h"

namespace psrt::PSRT_LEVEL::signs {

inline void encode_two_means(const float* x, size_t count, uint8_t* __restrict out) {
  const BlockRange range = range_of(x, count);
  if (!range.regular()) {
    write(out, range.irregular_scale());
    write(out + 4, range.irregular_scale());
    std::memset(out + 8, 0, (count + 7) / 8);
    return;
  }
  const Lanes zero = splat(0), one = splat(1), inverse_unit = splat(range.inverse_unit());
  Lanes below = zero, rest = zero, negatives = zero;
  for_each_eight(x, count, [&](size_t byte, Lanes value) {
    const Lanes negative = zero > value, scaled = value * inverse_unit;
    out[8 + byte] = sign_bits(negative);
    below = below + (scaled & negative);
    rest = rest + (scaled ^ (scaled & negative));
    negatives = negatives + (one & negative);
  });
  const float negative_count = total(negatives);
  write(out, total(below) / std::max(negative_count, 1.0f) * range.unit());
  write(out + 4, total(rest) / std::max(float(count) - negative_count, 1.0f) * range.unit());
}

// An exact zero, such as a tied vote, gets a random sign, so that it drifts neither way.
inline void encode(const Format& format, const float* x, size_t first, size_t count, uint64_t stream, uint8_t* __restrict out) {
  const BlockRange range = range_of(x, count);
  const Lanes zero = splat(0), inverse_unit = splat(range.inverse_unit());
  Lanes sum = zero;
  uint64_t coins = 0;
  for_each_eight(x, count, [&](size_t byte, Lanes value) {
    if (byte % 8 == 0) coins = splitmix(stream, first + 8 * byte);
    out[4 + byte] = uint8_t(sign_bits(zero > value) | (coins & ~sign_bits(value > zero)));
    coins >>= 8;
    sum = sum + magnitude(value) * inverse_unit;
  });
  if (count % 8) out[4 + count / 8] &= uint8_t((1 << count % 8) - 1);
  const float scale = format.kind == Kind::vote ? 1 : total(sum) / float(count) * range.unit();
  write(out, range.regular() ? scale : range.irregular_scale());
}

inline void decode(const Format& format, const uint8_t* in, size_t count, float* x) {
  const bool two_means = format.kind == Kind::onebit;
  const float rest = read<float>(in + 4 * two_means), below = two_means ? read<float>(in) : 0 - rest;
  const uint8_t* plane = in + (two_means ? 8 : 4);
  size_t i = 0;
  for (; i + 8 <= count; i += 8) store(x + i, where_signed(signs_from(plane[i / 8]), splat(below), splat(rest)));
  for (; i < count; ++i) x[i] = plane[i / 8] >> i % 8 & 1 ? below : rest;
}

}  // namespace psrt::PSRT_LEVEL::signs
