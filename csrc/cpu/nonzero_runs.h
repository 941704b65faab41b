// sparse: a count of the values that follow, a bit for each run of the block, and the runs that are not zero.
#pragma once

#include "block_range.h"
#include "format.h"

namespace psrt::PSRT_LEVEL::nonzero_runs {

inline size_t encode(const Format& format, const float* x, size_t count, uint8_t* out) {
  const size_t bitmap_bytes = (format.runs(count) + 7) / 8;
  uint8_t* values = out + 4 + bitmap_bytes;
  std::memset(out + 4, 0, bitmap_bytes);
  size_t sent = 0;
  for (size_t run = 0, start = 0; start < count; ++run, start += format.keep) {
    const size_t length = std::min(format.keep, count - start);
    if (!range_of(x + start, length).largest) continue;
    out[4 + run / 8] |= uint8_t(1 << run % 8);
    std::memcpy(values + 4 * sent, x + start, 4 * length);
    sent += length;
  }
  write(out, uint32_t(sent));
  return format.body_bytes(count, uint32_t(sent));
}

// x += weight * block. False if the bitmap and the count disagree.
inline bool add(const Format& format, BlockReader::Block block, size_t count, float weight, float* __restrict x) {
  const uint8_t* values = block.body + 4 + (block.header ? (format.runs(count) + 7) / 8 : 0);
  size_t used = 0;
  for (size_t run = 0, start = 0; block.header && start < count; ++run, start += format.keep) {
    if (!(block.body[4 + run / 8] >> run % 8 & 1)) continue;
    const size_t length = std::min(format.keep, count - start);
    if (used + length > block.header) return false;
    for (size_t i = 0; i < length; ++i) x[start + i] += weight * read<float>(values + 4 * (used + i));
    used += length;
  }
  return used == block.header;
}

}  // namespace psrt::PSRT_LEVEL::nonzero_runs
