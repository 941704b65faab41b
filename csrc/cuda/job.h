// A thread block works on one tile of one job, and each thread holds eight consecutive elements.
#pragma once

#include "../shared/job.h"

#define PSRT_DEVICE __device__ __forceinline__
#define PSRT_EACH(i) _Pragma("unroll") for (u32 i = 0; i < 8; ++i)

namespace psrt::gpu {

struct Eight {
  float x[8];

  PSRT_DEVICE float& operator[](u32 i) { return x[i]; }
  PSRT_DEVICE float operator[](u32 i) const { return x[i]; }
};

// A codec's block, or a part of one, as one of its threads sees it. A block beyond the job's end has no elements.
struct Block {
  u64 first;  // in the tensor
  u32 count;
  u32 at;  // where this thread's elements start
  u8* bytes;

  PSRT_DEVICE u32 held() const { return at < count ? lesser(count - at, 8u) : 0; }
  PSRT_DEVICE bool leads() const { return count && !at; }
  PSRT_DEVICE u32 start() const { return 8 * threadIdx.x - at; }  // in the tile
};

PSRT_DEVICE Block block_of(const Job& job) {
  const u32 length = 1u << job.block_shift, at = 8 * threadIdx.x & (length - 1);
  const u64 start = u64(blockIdx.x - job.first_tile) * kTile + 8 * threadIdx.x - at, number = start >> job.block_shift;
  if (start >= job.count) return {0, 0, at, job.payload};
  u8* bytes = job.payload + (job.offsets ? job.offsets[number] : number * job.block_bytes);
  return {job.first + start, u32(lesser(job.count - start, u64(length))), at, bytes};
}

}  // namespace psrt::gpu
