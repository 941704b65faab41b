// topk, dgc, threshold and randomk, as in csrc/cpu/sparse.h. A block's entries meet on the board, eight to a thread.
#pragma once

#include "quantizers.h"

namespace psrt::gpu {

// The values of a block's entries, which its places follow.
struct Values {
  const Job& job;
  Block entries;

  PSRT_DEVICE Values(const Job& job, const Block& block, u32 count)
      : job(job), entries{block.first, count, block.at, block.bytes + (job.kind == Kind::threshold ? 4 : 0)} {}

  PSRT_DEVICE Kind dtype() const { return job.bits == 32 ? Kind::float32 : Kind::bfloat16; }
  PSRT_DEVICE Levels levels() const { return {(1 << (job.bits - 1)) - 1, Norm::max, false, job.stochastic != 0}; }

  PSRT_DEVICE u8* after(u32 count) const {
    if (job.bits >= 16) return entries.bytes + job.bits / 8 * count;
    const u32 groups = (count + u32(kValueGroup) - 1) / u32(kValueGroup);
    return entries.bytes + 4 * groups + packed_bytes(count, job.bits);
  }

  PSRT_DEVICE u8* place(u32 entry) const { return after(entries.count) + 2 * entry; }

  // The quantised values that share a scale with this thread's.
  PSRT_DEVICE Block group() const {
    const u32 at = entries.at % u32(kValueGroup), start = lesser(entries.at - at, entries.count);
    return {entries.first + start, lesser(entries.count - start, u32(kValueGroup)), at, after(start)};
  }

  PSRT_DEVICE void write(const Eight& x) const {
    const u32 threads = lesser(team_of(job).size, u32(kValueGroup) / 8);
    if (job.bits >= 16) store(dtype(), entries.bytes, entries.at, entries.held(), x);
    else levels().write({threads, threads}, group(), job.stream, x);
  }

  PSRT_DEVICE Eight read() const {
    return job.bits >= 16 ? load(dtype(), entries.bytes, entries.at, entries.held()) : levels().read(group());
  }
};

struct Sparse {
  PSRT_DEVICE static u32 kept(const Job& job, const Block& block) {
    return (job.keep * block.count + (1u << job.block_shift) - 1) >> job.block_shift;
  }

  // A bit for each of the thread's elements whose size is at least that.
  PSRT_DEVICE static u32 reaching(const Block& block, const Eight& x, int size) {
    u32 found = 0;
    PSRT_EACH(i) found |= u32(size_of(x[i]) >= size) << i;
    return found & ((1u << block.held()) - 1);
  }

  // Finds the smallest size to keep bit by bit. Ties go to the lower place.
  PSRT_DEVICE static u32 largest(Team team, const Block& block, const Eight& x, u32 keep) {
    int smallest = 0;
    bool exact = keep == block.count;
    for (int bit = 30; bit >= 0 && __syncthreads_or(!exact); --bit) {
      const u32 reached = count_of(team, __popc(reaching(block, x, smallest | 1 << bit)));
      if (reached >= keep) smallest |= 1 << bit;
      exact |= reached == keep;
    }
    u32 chosen = smallest == int(~kSignBit) ? 0 : reaching(block, x, smallest + 1);
    const u32 ties = reaching(block, x, smallest) & ~chosen, room = keep - count_of(team, __popc(chosen));
    u32 earlier = count_before(team, __popc(ties));
    PSRT_EACH(i) if (ties >> i & 1) chosen |= u32(earlier++ < room) << i;
    return chosen;
  }

  PSRT_DEVICE static u32 encode_chosen(const Job& job, const Block& block, const Eight& x) {
    const Team team = team_of(job);
    const bool framed = job.kind == Kind::threshold;
    const u32 chosen = framed ? reaching(block, x, size_to_pass(job.threshold) + 1) : largest(team, block, x, kept(job, block));
    const Values values(job, block, framed ? count_of(team, __popc(chosen)) : kept(job, block));
    u32 entry = count_before(team, __popc(chosen));
    PSRT_EACH(i) if (chosen >> i & 1) {
      board()[block.start() + entry] = x[i];
      store_bytes(values.place(entry++), block.at + i, 2);
    }
    team.sync();
    values.write(load(Kind::float32, board(), 8 * threadIdx.x, values.entries.held()));
    if (!framed) return 0;
    if (block.leads()) store_bytes(block.bytes, values.entries.count, 4);
    return u32(values.place(values.entries.count) - block.bytes) << kFlagBits;
  }

  PSRT_DEVICE static u32 encode_random(const Job& job, const Block& block, const Eight& x) {
    const Team team = team_of(job);
    const BlockRange range = range_of(team, x);
    const Values values(job, block, kept(job, block));
    const u64 key = splitmix(job.shared_stream, block.first);
    post(x);
    team.sync();
    Eight picked{};
    PSRT_EACH(i) if (i < values.entries.held()) picked[i] = board()[block.start() + shuffled_place(key, block.at + i, block.count)];
    team.sync();
    if (block.leads() && !range.finite()) picked[0] = range.irregular_scale();
    values.write(picked);
    return 0;
  }

  PSRT_DEVICE static u32 encode(const Job& job, const Block& block, const Eight& x) {
    return job.kind == Kind::randomk ? encode_random(job, block, x) : encode_chosen(job, block, x);
  }

  // False if a place lies outside the block. The host has checked the headers.
  PSRT_DEVICE static bool decode(const Job& job, const Block& block, Eight& x) {
    const Team team = team_of(job);
    const bool framed = job.kind == Kind::threshold && block.count, random = job.kind == Kind::randomk;
    const Values values(job, block, framed ? u32(load_bytes(block.bytes, 4)) : kept(job, block));
    const Eight sent = values.read();
    const u64 key = splitmix(job.shared_stream, block.first);
    const float factor = random && job.rescaled ? float(block.count) / float(values.entries.count) : 1;
    post({});
    team.sync();
    bool sound = true;
    PSRT_EACH(i) if (i < values.entries.held()) {
      const u32 place = random ? shuffled_place(key, block.at + i, block.count) : u32(load_bytes(values.place(block.at + i), 2));
      // A server pads a short selection with zeros at a place that it has already used.
      if (place < block.count) atomicAdd(board() + block.start() + place, sent[i] * factor);
      else sound = false;
    }
    team.sync();
    x = posted_by(threadIdx.x);
    return sound;
  }
};

}  // namespace psrt::gpu
