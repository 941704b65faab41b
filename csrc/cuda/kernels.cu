// The entry points. Each takes jobs of one family of codecs, and reads a gradient and its state once.
#include "rotations.h"
#include "row_mask.h"
#include "second_moment.h"
#include "sparse.h"

namespace psrt::gpu {

template <class Codec, bool Masked>
PSRT_DEVICE bool decode_block(const Job& job, const Block& block, Eight& x) {
  const bool sound = Codec::decode(job, block, x);
  if constexpr (Masked)
    if (job.mask_bytes) row_mask::apply<Codec>(job, block, x);
  return sound;
}

// csrc/cpu/kernels.h has the formula.
PSRT_DEVICE void apply_memory(const Job& job, u64 at, u32 held, Eight& x) {
  if (job.next_momentum) {
    Eight next = x;
    if (job.momentum) {
      const Eight old = load(Kind::float32, job.momentum, at, held);
      PSRT_EACH(i) next[i] += job.momentum_factor * old[i];
    }
    store(Kind::float32, job.next_momentum, at, held, next);
    PSRT_EACH(i) x[i] = job.look_ahead != 0 ? x[i] + job.look_ahead * next[i] : next[i];
  }
  if (job.gain != 1) {
    PSRT_EACH(i) x[i] *= job.gain;
  }
  if (job.residual) {
    const Eight owed = load(Kind::float32, job.residual, at, held);
    PSRT_EACH(i) if (i < held) x[i] += job.residual_factor * owed[i];
  }
}

template <class Codec, bool Masked>
PSRT_DEVICE u32 encode(const Job& job) {
  const Block block = block_of(job);
  const u64 at = block.first - job.first + block.at;
  const u32 held = block.held();
  Eight x = load(job.dtype, job.values, at, held);
  if (job.divisor != 1) {
    PSRT_EACH(i) x[i] /= job.divisor;
  }
  apply_memory(job, at, held, x);
  const u32 report = Codec::encode(job, block, x);
  if constexpr (Masked)
    if (job.mask_bytes) row_mask::record<Codec>(job, block, x);
  if (!job.next_residual && !job.clears_sent) return report;

  __syncthreads();
  Eight sent;
  decode_block<Codec, Masked>(job, block, sent);
  if (job.next_momentum && job.clears_sent) {
    PSRT_EACH(i) if (i < held && sent[i] != 0) job.next_momentum[at + i] = 0;
  }
  PSRT_EACH(i) x[i] -= sent[i];
  if (job.next_residual) store(Kind::float32, job.next_residual, at, held, x);
  return report;
}

PSRT_DEVICE u32 deliver(const Job& job, const Block& block, const Eight& x, bool sound) {
  const bool finite = store(job.dtype, job.values, block.first - job.first + block.at, block.held(), x);
  if (!__syncthreads_or(!finite || !sound)) return 0;
  return __syncthreads_or(!sound) ? kCorruptFlag : kNotFiniteFlag;
}

template <class Codec, bool Masked>
PSRT_DEVICE u32 decode(const Job& job) {
  const Block block = block_of(job);
  Eight x;
  const bool sound = decode_block<Codec, Masked>(job, block, x);
  return deliver(job, block, x, sound);
}

// The second machine's job follows in the table, and has no tiles of its own.
PSRT_DEVICE u32 mean_of_pair(const Job& job) {
  const Job& second = (&job)[1];
  Block block = block_of(job);
  Eight x, y;
  decode_block<Rotate, true>(job, block, x);
  block.bytes = second.payload + (block.bytes - job.payload);
  decode_block<Rotate, true>(second, block, y);
  PSRT_EACH(i) x[i] = (x[i] * job.gain + y[i] * second.gain) / job.divisor;
  return deliver(job, block, x, true);
}

}  // namespace psrt::gpu

// `owners` has the number of each tile's job.
#define PSRT_KERNEL(name, ...)                                                                                      \
  extern "C" __global__ void __launch_bounds__(psrt::gpu::kThreads, 2)                                              \
      name(const psrt::gpu::Job* __restrict__ jobs, const unsigned* __restrict__ owners, unsigned* __restrict__ reports) { \
    using namespace psrt::gpu;                                                                                      \
    const unsigned report = __VA_ARGS__(jobs[owners[blockIdx.x]]);                                                  \
    if (threadIdx.x == 0) reports[blockIdx.x] = report;                                                             \
  }

PSRT_KERNEL(encode_dense, encode<Dense, false>)
PSRT_KERNEL(decode_dense, decode<Dense, false>)
PSRT_KERNEL(encode_rotate, encode<Rotate, true>)
PSRT_KERNEL(decode_rotate, decode<Rotate, true>)
PSRT_KERNEL(decode_pair, mean_of_pair)
PSRT_KERNEL(denoise, lower_moment)
PSRT_KERNEL(encode_ranges, encode<GridRanges, false>)
PSRT_KERNEL(encode_grid, encode<Grid, true>)
PSRT_KERNEL(decode_grid, decode<Grid, true>)
PSRT_KERNEL(encode_levels, encode<Levels, false>)
PSRT_KERNEL(decode_levels, decode<Levels, false>)
PSRT_KERNEL(encode_signs, encode<Signs, true>)
PSRT_KERNEL(decode_signs, decode<Signs, true>)
PSRT_KERNEL(encode_sparse, encode<Sparse, false>)
PSRT_KERNEL(decode_sparse, decode<Sparse, false>)

// Closes the gaps that blocks of variable length leave. A thread block makes one move.
extern "C" __global__ void move_bytes(const psrt::gpu::Move* __restrict__ moves) {
  const psrt::gpu::Move move = moves[blockIdx.x];
  for (psrt::u64 i = threadIdx.x; i < move.bytes; i += psrt::gpu::kThreads) move.to[i] = move.from[i];
}
