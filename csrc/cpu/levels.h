// quant, qsgd, dithering, terngrad and natural: a scale for the block, and a signed level for each element.
#pragma once

#include "../shared/draws.h"
#include "block_range.h"
#include "packing.h"

namespace psrt::PSRT_LEVEL::levels {

// The magnitude that the top level stands for, in units of range.unit().
inline float norm_of(const Format& format, const float* x, size_t count, BlockRange range) {
  const float largest = float_of(range.largest) * range.inverse_unit();
  if (format.norm == Norm::max) return largest;
  if (format.norm == Norm::power_of_two) return 2;
  const float energy = scaled_sum(x, count, range, [](Lanes value) { return value * value; });
  if (format.norm == Norm::l2) return std::sqrt(energy);
  return std::min(largest, 2.5f * std::sqrt(energy / float(count)));
}

inline int32_t code_of(float value, int32_t level, int32_t top) {
  const int32_t negative = int32_t(bits_of(value)) >> 31;
  return top + ((level ^ negative) - negative);
}

// Level j stands for 2^(j - top). Adding random bits to the mantissa carries into the exponent with the right odds.
inline int32_t geometric_level(float share, uint32_t random, int32_t top) {
  const int32_t above = std::min(int32_t((bits_of(share) + (random >> 9)) >> 23) - 127 + top, top);
  const int32_t below = share * float_of(uint32_t(126 + top) << 23) > fraction_of(random);
  return int32_t(bits_of(share)) >= (128 - top) << 23 ? above : below;
}

inline void encode(const Format& format, const float* __restrict x, size_t first, size_t count, uint64_t stream, uint8_t* out) {
  alignas(32) int32_t codes[kMaxScaledBlock];
  const BlockRange range = range_of(x, count);
  const int32_t top = format.levels;
  const uint32_t n = uint32_t(count);
  if (!range.regular()) {
    write(out, range.irregular_scale());
    std::fill_n(codes, count, top);
    return pack(codes, count, format.code_bits(), out + 4);
  }
  const float norm = norm_of(format, x, count, range), inverse_unit = range.inverse_unit();
  const u64 key = splitmix(stream, first);
  if (format.geometric) {
    write(out, norm * range.unit());
    const float gain = 1 / norm;
    for (uint32_t i = 0; i < n; ++i) {
      const int32_t size = int32_t(bits_of(x[i]) & ~kSignBit);
      const float normal = float_of(uint32_t(size >= int32_t(bits_of(0x1p-100f)) ? size : 0));  // no level may be denormal
      codes[i] = code_of(x[i], geometric_level(normal * inverse_unit * gain, draw(key, i), top), top);
    }
  } else {
    write(out, norm / float(top) * range.unit());
    const float gain = float(top) / norm;
    const auto quantise = [&](auto offset) {
      for (uint32_t i = 0; i < n; ++i)
        codes[i] = code_of(x[i], round_to_level(std::fabs(x[i]) * inverse_unit * gain, offset(i), top), top);
    };
    if (format.stochastic) quantise([key](uint32_t i) { return fraction_of(draw(key, i)); });
    else quantise([](uint32_t) { return 0.5f; });
  }
  pack(codes, count, format.code_bits(), out + 4);
}

inline void decode(const Format& format, const uint8_t* in, size_t count, float* __restrict x) {
  alignas(32) int32_t codes[kMaxScaledBlock];
  unpack(in + 4, count, format.code_bits(), codes);
  const float scale = read<float>(in);
  const int32_t top = format.levels;
  if (!format.geometric) {
    for (size_t i = 0; i < count; ++i) x[i] = float(codes[i] - top) * scale;
    return;
  }
  for (size_t i = 0; i < count; ++i) {
    const int32_t level = codes[i] - top;
    const uint32_t power = uint32_t(127 - top + std::abs(level)) << 23 | (uint32_t(level) & kSignBit);
    x[i] = float_of(level ? power : 0) * scale;
  }
}

}  // namespace psrt::PSRT_LEVEL::levels
