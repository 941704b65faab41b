// rotate and thc, as in csrc/cpu/rotate_*.h and grid.h.
#pragma once

#include "teams.h"

namespace psrt::gpu {

PSRT_DEVICE void flip(Eight& x, u32 signs) {
  PSRT_EACH(i) x[i] = float_of(bits_of(x[i]) ^ (signs << (31 - i) & kSignBit));
}

PSRT_DEVICE void flip(Eight& x, u64 stream, u32 pass, const Block& block) {
  flip(x, u32(flips_from(stream, int(pass), block.first + block.at)));
}

struct Rotate {
  // A short block is cut into falling powers of two and a dense rest. This is the piece that holds the thread's elements.
  PSRT_DEVICE static Block run_of(const Job& job, Block block) {
    for (u32 length = 1u << job.block_shift; length >= kMinRotation; length /= 2) {
      if (!(block.count & length)) continue;
      if (block.at < length) return {block.first, length, block.at, block.bytes};
      block = {block.first + length, block.count - length, block.at - length, block.bytes + 4 + length / 8 * job.bits};
    }
    return block;
  }

  PSRT_DEVICE static Team team_for(const Job& job, const Block& run) {
    return {run.count < kMinRotation ? 1 : run.count / 8, team_of(job).largest};
  }

  PSRT_DEVICE static u32 body_bytes(const Job& job, const Block& block) {
    const u32 tail = block.count % kMinRotation, rotated = block.count - tail;
    return 4 * __popc(rotated) + rotated / 8 * job.bits + 4 * tail;
  }

  PSRT_DEVICE static u32 encode(const Job& job, const Block& block, const Eight& x) {
    const Block run = run_of(job, block);
    const Team team = team_for(job, run);
    const BlockRange range = range_of(team, x);
    Eight y, terms;
    PSRT_EACH(i) y[i] = x[i] * range.inverse_unit();
    PSRT_EACH(i) terms[i] = y[i] * y[i];
    const Dither dither = dither_of(job.stream, run.first, run.count, range, job.passes);
    const float energy = sum_of(team, terms) + dither.energy;
#pragma unroll 1
    for (u32 pass = 0; pass < job.passes; ++pass) {
      flip(y, job.stream, pass, run);
      hadamard(team, y);
    }
    PSRT_EACH(i) y[i] += dither.offset;

    const float deviation = square_root(job.passes == 2 ? energy * float(run.count) : energy);
    const float* levels = kGaussianLevels[job.bits - 1];
    const u32 magnitudes = 1u << (job.bits - 1);
    u32 codes = 0;  // four bits each: the level's number, and above that the sign
    for (u32 k = 0; k + 1 < magnitudes; ++k) {
      const float bound = bound_after(levels + k, deviation);
      PSRT_EACH(i) codes += u32(fabsf(y[i]) > bound) << 4 * i;
    }
    PSRT_EACH(i) terms[i] = fabsf(y[i]) * levels[codes >> 4 * i & 7];
    PSRT_EACH(i) codes |= (bits_of(y[i]) >> 31) * magnitudes << 4 * i;
    const float products = sum_of(team, terms, 16);

    if (run.count < kMinRotation) {
      store(Kind::float32, run.bytes, run.at, run.held(), x);
      return 0;
    }
    if (run.leads()) store_float(run.bytes, range.regular() ? energy / products * range.unit() : range.irregular_scale());
    for (u32 plane = 0; plane < job.bits; ++plane)
      run.bytes[4 + plane * team.size + team.rank()] = range.regular() ? gathered(codes >> (job.bits - 1 - plane)) : 0;
    return 0;
  }

  PSRT_DEVICE static bool decode(const Job& job, const Block& block, Eight& x) {
    const Block run = run_of(job, block);
    const Team team = team_for(job, run);
    const bool rotated = run.count >= kMinRotation;
    u32 codes = 0;
    for (u32 plane = 1; rotated && plane < job.bits; ++plane)
      codes = codes << 1 | spread(run.bytes[4 + plane * team.size + team.rank()]);
    PSRT_EACH(i) x[i] = kGaussianLevels[job.bits - 1][codes >> 4 * i & 7];
    flip(x, rotated ? run.bytes[4 + team.rank()] : 0);
#pragma unroll 1
    for (u32 pass = job.passes; pass--;) {
      hadamard(team, x);
      flip(x, job.stream, pass, run);
    }
    if (rotated) {
      const float scale = load_float(run.bytes);
      PSRT_EACH(i) x[i] = scale == 0 ? 0 : x[i] * scale;
    } else {
      x = load(Kind::float32, run.bytes, run.at, run.held());
    }
    return true;
  }

  // Every fourth bit, as a byte.
  PSRT_DEVICE static u8 gathered(u32 bits) {
    bits &= 0x11111111;
    bits = (bits | bits >> 3) & 0x03030303;
    bits = (bits | bits >> 6) & 0x000f000f;
    return u8(bits | bits >> 12);
  }

  PSRT_DEVICE static u32 spread(u32 byte) {
    byte = (byte | byte << 12) & 0x000f000f;
    byte = (byte | byte << 6) & 0x03030303;
    return (byte | byte << 3) & 0x11111111;
  }
};

struct Grid {
  PSRT_DEVICE static Block padded(Block block) {
    if (block.count) block.count = 1u << bit_length(greater(block.count, u32(kMinRotation)) - 1);
    return block;
  }

  PSRT_DEVICE static Team team_for(const Job& job, const Block& whole) {
    return {whole.held() ? whole.count / 8 : 1, team_of(job).largest};
  }

  PSRT_DEVICE static u32 top_code(const Job& job) { return (1u << job.bits) - 1; }
  PSRT_DEVICE static float range_for(const Job& job, const Block& block) {
    return block.count ? job.ranges[block.first >> job.block_shift] : 0;
  }

  // The largest that a sum of codes can be, by the header's count of ranks.
  PSRT_DEVICE static u32 largest_sum(const Job& job, const Block& block) {
    return block.count ? u32(load_bytes(block.bytes, 4)) * top_code(job) : 0;
  }

  PSRT_DEVICE static u32 body_bytes(const Job& job, const Block& block) {
    return 4 + packed_bytes(padded(block).count, bit_length(largest_sum(job, block)));
  }

  PSRT_DEVICE static Eight rotated(const Job& job, const Block& whole, Eight x) {
    const float shrink = 1 / float(greater(whole.count, 1u));
    PSRT_EACH(i) x[i] *= shrink;
    flip(x, job.shared_stream, 0, whole);
    hadamard(team_for(job, whole), x);
    return x;
  }

  PSRT_DEVICE static u32 encode(const Job& job, const Block& block, const Eight& x) {
    const Block whole = padded(block);
    const Eight y = rotated(job, whole, x);
    const int top = int(top_code(job));
    const float middle = 0.5f * float(top), gain = middle / range_for(job, block);
    const u64 key = splitmix(job.stream, block.first);
    Codes codes;
    PSRT_EACH(i) codes.code[i] = grid_code(y[i], gain, middle, draw(key, block.at + i), top);
    if (block.leads()) store_bytes(block.bytes, 1, 4);
    pack(codes, job.bits, whole, block.bytes + 4);
    return 0;
  }

  PSRT_DEVICE static bool decode(const Job& job, const Block& block, Eight& x) {
    const Block whole = padded(block);
    const u32 most = largest_sum(job, block);
    const Codes codes = unpack(block.bytes + 4, bit_length(most), whole);
    PSRT_EACH(i) x[i] = float(2 * codes.code[i] - int(most));
    hadamard(team_for(job, whole), x);
    flip(x, job.shared_stream, 0, whole);
    const float range = range_for(job, block), scale = range / float(most);
    const float ranks = job.rescaled ? float(most / top_code(job)) : 1;
    PSRT_EACH(i) x[i] = range == 0 ? 0 : x[i] * scale * ranks;
    return true;
  }
};

// thc's first round: its payload is the range that each block needs.
struct GridRanges : Grid {
  PSRT_DEVICE static u32 encode(const Job& job, const Block& block, const Eight& x) {
    const Block whole = padded(block);
    const BlockRange range = range_of(team_for(job, whole), rotated(job, whole, x));
    if (block.leads()) store_float(block.bytes, range.regular() ? float_of(range.largest) : range.irregular_scale());
    return 0;
  }
};

}  // namespace psrt::gpu
