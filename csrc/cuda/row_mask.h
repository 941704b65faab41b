// One bit per matrix row that a block touches, as in csrc/cpu/row_mask.h. It has at most a byte for each thread.
#pragma once

#include "teams.h"

namespace psrt::gpu::row_mask {

// Whether any of the block's elements from `start` to `end` has its bit in the notes.
PSRT_DEVICE bool any_noted(const Block& block, u32 start, u32 end) {
  for (; start < end; start = start / 8 * 8 + 8)
    if (notes()[(block.start() + start) / 8] >> start % 8 & ((1u << lesser(end - start, 8u)) - 1)) return true;
  return false;
}

template <class Codec>
PSRT_DEVICE void record(const Job& job, const Block& block, const Eight& x) {
  const Team team = team_of(job);
  u32 nonzero = 0;
  PSRT_EACH(i) nonzero |= u32(x[i] != 0) << i;
  notes()[threadIdx.x] = nonzero;
  team.sync();
  if (block.count && team.rank() < job.mask_bytes) {
    const u64 width = job.row_width, skipped = block.first % width, count = block.count;
    u32 zero_rows = 0;
    for (u64 bit = 0, row = 8 * team.rank(); bit < 8 && row * width < skipped + count; ++bit, ++row) {
      const u64 start = row ? row * width - skipped : 0, end = lesser((row + 1) * width - skipped, count);
      zero_rows |= u32(!any_noted(block, u32(start), u32(end))) << bit;
    }
    block.bytes[Codec::body_bytes(job, block) + team.rank()] = u8(zero_rows);
  }
  team.sync();
}

template <class Codec>
PSRT_DEVICE void apply(const Job& job, const Block& block, Eight& x) {
  if (!block.held()) return;
  const u8* mask = block.bytes + Codec::body_bytes(job, block);
  if (job.mask_bytes == 1 && !mask[0]) return;  // the usual case, which needs no division
  const u64 offset = block.first % job.row_width + block.at;
  u64 row = offset / job.row_width, column = offset % job.row_width;
  PSRT_EACH(i) if (i < block.held()) {
    if (mask[row / 8] >> row % 8 & 1) x[i] = 0;
    if (++column == job.row_width) column = 0, ++row;
  }
}

}  // namespace psrt::gpu::row_mask
