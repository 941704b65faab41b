// thc: a rotation and a range that all senders share, so that a server adds their integer codes without decoding.
// A block's header counts the ranks that its codes sum.
#pragma once

#include "block_range.h"
#include "hadamard.h"
#include "packing.h"
#include "rotate_tables.h"

namespace psrt::PSRT_LEVEL::grid {

// Divided by its length, so that nothing overflows. Returns that length: a short block is padded with zeros.
inline size_t rotate_block(const float* x, size_t first, size_t count, uint64_t shared_stream, float* y) {
  const size_t length = Format::padded(count);
  if (count < length) {
    std::fill(std::copy(x, x + count, y), y + length, 0.0f);
    x = y;
  }
  const rotate::Flips flips(shared_stream, 0, first, length);
  const Lanes shrink = splat(1 / float(length));
  hadamard::transform(y, length, [&](size_t v) { return load(x + 8 * v) * shrink * flips.from(0)[v]; });
  return length;
}

inline float range_needed(const float* x, size_t first, size_t count, uint64_t shared_stream) {
  alignas(32) float y[kMaxScaledBlock];
  const BlockRange range = range_of(y, rotate_block(x, first, count, shared_stream, y));
  return range.regular() ? float_of(range.largest) : range.irregular_scale();
}

inline void encode(const Format& format, const float* x, size_t first, size_t count, uint64_t stream,
                   uint64_t shared_stream, float range, uint8_t* out) {
  alignas(32) float y[kMaxScaledBlock];
  alignas(32) int32_t codes[kMaxScaledBlock];
  const uint32_t length = uint32_t(rotate_block(x, first, count, shared_stream, y));
  const int32_t top = int32_t(format.top_code());
  const float middle = 0.5f * float(top), gain = middle / range;
  const u64 key = splitmix(stream, first);
  for (uint32_t i = 0; i < length; ++i) codes[i] = grid_code(y[i], gain, middle, draw(key, i), top);
  write(out, uint32_t(1));
  pack(codes, length, format.bits, out + 4);
}

inline size_t unpack_sums(const Format& format, BlockReader::Block block, size_t count, int32_t* codes) {
  unpack(block.body + 4, Format::padded(count), bit_length(uint64_t(block.header) * format.top_code()), codes);
  return Format::padded(count);
}

// The mean over the header's ranks, or their sum.
inline void decode(const Format& format, BlockReader::Block block, size_t first, size_t count, uint64_t shared_stream,
                   float range, float* x) {
  if (range == 0) return void(std::memset(x, 0, 4 * count));
  alignas(32) float y[kMaxScaledBlock];
  alignas(32) int32_t codes[kMaxScaledBlock];
  const size_t length = unpack_sums(format, block, count, codes);
  const int32_t most = int32_t(block.header * format.top_code());
  for (size_t i = 0; i < length; ++i) y[i] = float(2 * codes[i] - most);
  hadamard::transform(y, length, hadamard::From{y});
  const rotate::Flips flips(shared_stream, 0, first, length);
  const Lanes scale = splat(range / float(most)), ranks = splat(format.rescaled ? float(block.header) : 1);
  for (size_t v = 0; v < length / 8; ++v) store(y + 8 * v, load(y + 8 * v) * flips.from(0)[v] * scale * ranks);
  std::memcpy(x, y, 4 * count);
}

}  // namespace psrt::PSRT_LEVEL::grid
