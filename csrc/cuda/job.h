// What a launch is told. A thread block works on one tile of one job, and each thread holds eight consecutive elements.
#pragma once

#include "../shared/blocks.h"

#define PSRT_DEVICE __device__ __forceinline__
#define PSRT_EACH(i) _Pragma("unroll") for (u32 i = 0; i < 8; ++i)

namespace psrt::gpu {

constexpr u32 kThreads = 512, kTile = 8 * kThreads;

// Consecutive elements of one tensor. psrt/cuda/jobs.py packs it, field for field.
struct Job {
  u8* values;  // what an encoder reads and a decoder writes
  u8* payload;
  const u64* offsets;  // of each block in the payload; null if they are block_bytes apart
  const float* ranges;  // grid: one for each block of the whole tensor
  // These and their factors are csrc/cpu/kernels.h's Memory.
  const float* residual;
  float* next_residual;
  const float* momentum;
  float* next_momentum;
  u64 first, count, stream, shared_stream, row_width;
  u32 first_tile;  // in the launch
  Kind dtype, kind;
  Norm norm;
  u32 block_shift, block_bytes, mask_bytes, bits, passes, keep, levels, geometric, stochastic, rescaled, clears_sent;
  float threshold, divisor, residual_factor, momentum_factor, look_ahead, gain;
  float factor;  // on what a decoder writes
};

static_assert(sizeof(Job) == 192, "psrt/cuda/jobs.py must agree");

// Each tile reports a word: these flags, and above them the bytes that a threshold encoder wrote.
constexpr u32 kNotFiniteFlag = 1, kCorruptFlag = 2, kFlagBits = 2;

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
