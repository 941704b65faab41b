// quant, qsgd, dithering, terngrad and natural: a scale for the block, and a signed level for each element.
#pragma once

#include "block_range.h"
#include "packing.h"

namespace psrt::PSRT_LEVEL::levels {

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
  const auto energy = [&] { return scaled_sum(x, count, range, [](Lanes value) { return value * value; }); };
  const float norm = norm_of(format.norm, range, n, energy), inverse_unit = range.inverse_unit();
  const u64 key = splitmix(stream, first);
  if (format.geometric) {
    write(out, norm * range.unit());
    const float gain = 1 / norm;
    for (uint32_t i = 0; i < n; ++i) codes[i] = geometric_code(x[i], inverse_unit, gain, draw(key, i), top);
  } else {
    write(out, norm / float(top) * range.unit());
    const float gain = float(top) / norm;
    const auto quantise = [&](auto offset) {
      for (uint32_t i = 0; i < n; ++i) codes[i] = linear_code(x[i], inverse_unit, gain, offset(i), top);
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
  for (size_t i = 0; i < count; ++i) x[i] = geometric_value(codes[i], top) * scale;
}

}  // namespace psrt::PSRT_LEVEL::levels
