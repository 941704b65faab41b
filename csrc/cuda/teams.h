// What the threads of a block compute together. All threads of a tile must make the same calls.
#pragma once

#include "memory.h"

namespace psrt::gpu {

constexpr u32 kWarp = 32, kAllLanes = ~0u;

// A power of two of consecutive threads. The teams of a short last block may be smaller than the rest.
struct Team {
  u32 size;
  u32 largest;  // the same in the whole tile

  PSRT_DEVICE u32 rank() const { return threadIdx.x & (size - 1); }
  PSRT_DEVICE u32 leader() const { return threadIdx.x - rank(); }

  PSRT_DEVICE void sync() const {
    if (largest > kWarp) __syncthreads();
    else __syncwarp();
  }
};

PSRT_DEVICE Team team_of(const Job& job) { return {1u << (job.block_shift - 3), 1u << (job.block_shift - 3)}; }

// A float for each element of the tile. Whoever reads another thread's part syncs before and after.
PSRT_DEVICE float* board() {
  __shared__ Words words[kTile / 4];
  return reinterpret_cast<float*>(words);
}

// A word for each thread, under the same rule.
PSRT_DEVICE u32* notes() {
  __shared__ u32 words[kThreads];
  return words;
}

PSRT_DEVICE void post(const Eight& x) { store(Kind::float32, board(), 8 * threadIdx.x, 8, x); }
PSRT_DEVICE Eight posted_by(u32 thread) { return load(Kind::float32, board(), 8 * thread, 8); }

template <class Combine>
PSRT_DEVICE u32 combined(Team team, u32 value, Combine combine) {
  for (u32 span = 1; span < lesser(team.largest, kWarp); span *= 2) {
    const u32 other = __shfl_xor_sync(kAllLanes, value, span);
    if (span < team.size) value = combine(value, other);
  }
  if (team.largest <= kWarp) return value;
  // Each lane takes the result of one of the team's warps.
  notes()[threadIdx.x] = value;
  __syncthreads();
  if (team.size > kWarp) value = notes()[team.leader() + (threadIdx.x * kWarp & (team.size - 1)) + threadIdx.x % kWarp];
  __syncthreads();
  for (u32 span = 1; span * kWarp < team.largest; span *= 2) {
    const u32 other = __shfl_xor_sync(kAllLanes, value, span);
    if (span * kWarp < team.size) value = combine(value, other);
  }
  return value;
}

PSRT_DEVICE u32 count_of(Team team, u32 own) {
  return combined(team, own, [](u32 a, u32 b) { return a + b; });
}

PSRT_DEVICE BlockRange range_of(Team team, const Eight& x) {
  u32 largest = 0;
  PSRT_EACH(i) largest = greater(largest, u32(size_of(x[i])));
  return {combined(team, largest, [](u32 a, u32 b) { return greater(a, b); })};
}

// The sum over the threads before this one. All teams are of one size.
PSRT_DEVICE u32 count_before(Team team, u32 own) {
  u32 before = 0, total = own;
  for (u32 span = 1; span < lesser(team.size, kWarp); span *= 2) {
    const u32 other = __shfl_xor_sync(kAllLanes, total, span);
    before += threadIdx.x & span ? other : 0;
    total += other;
  }
  if (team.size <= kWarp) return before;
  notes()[threadIdx.x] = total;
  __syncthreads();
  for (u32 thread = team.leader(); thread + kWarp <= threadIdx.x; thread += kWarp) before += notes()[thread];
  __syncthreads();
  return before;
}

// Adds in the CPU's order, to get its bits: `lanes` running sums (8 or 16), which then meet in pairs.
PSRT_DEVICE float sum_of(Team team, const Eight& terms, u32 lanes = 8) {
  float* all = board() + 8 * team.leader();
  post(terms);
  team.sync();
  for (u32 lane = team.rank(); lane < lesser(lanes, 8 * team.size); lane += team.size) {
    float sum = 0;
    for (u32 i = lane; i < 8 * team.size; i += lanes) sum += all[i];
    all[lane] = sum;
  }
  team.sync();
  Eight x = posted_by(team.leader());
  if (lanes == 16 && team.size > 1) {
    const Eight more = posted_by(team.leader() + 1);
    PSRT_EACH(i) x[i] += more[i];
  }
  team.sync();
  return ((x[0] + x[1]) + (x[2] + x[3])) + ((x[4] + x[5]) + (x[6] + x[7]));
}

// Without normalisation. Partners meet in registers, then across the warp, then on the board.
PSRT_DEVICE void hadamard(Team team, Eight& x) {
#pragma unroll
  for (u32 span = 1; span < 8; span *= 2) {
    PSRT_EACH(i) if (!(i & span)) {
      const float low = x[i], high = x[i | span];
      x[i] = low + high;
      x[i | span] = low - high;
    }
  }
#pragma unroll 1
  for (u32 span = 1; span < team.largest; span *= 2) {
    Eight other;
    if (span < kWarp) {
      PSRT_EACH(i) other[i] = __shfl_xor_sync(kAllLanes, x[i], span);
    } else {
      post(x);
      __syncthreads();
      other = posted_by(threadIdx.x ^ span);
      __syncthreads();
    }
    const u32 sign = threadIdx.x & span ? kSignBit : 0;
    if (span < team.size) {
      PSRT_EACH(i) x[i] = other[i] + float_of(bits_of(x[i]) ^ sign);
    }
  }
}

}  // namespace psrt::gpu
