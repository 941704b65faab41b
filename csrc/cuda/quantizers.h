// The casts, and the codecs of csrc/cpu/levels.h and signs.h.
#pragma once

#include "teams.h"

namespace psrt::gpu {

struct Dense {
  PSRT_DEVICE static u32 encode(const Job& job, const Block& block, const Eight& x) {
    return __syncthreads_or(!store(job.kind, block.bytes, block.at, block.held(), x)) ? kNotFiniteFlag : 0;
  }

  PSRT_DEVICE static bool decode(const Job& job, const Block& block, Eight& x) {
    x = load(job.kind, block.bytes, block.at, block.held());
    return true;
  }
};

struct Levels {
  int top;
  Norm norm;
  bool geometric, stochastic;

  PSRT_DEVICE u32 code_bits() const { return bit_length(2 * top); }

  PSRT_DEVICE void write(Team team, const Block& block, u64 stream, const Eight& x) const {
    const BlockRange range = range_of(team, x);
    const float inverse_unit = range.inverse_unit();
    const float size = norm_of(norm, range, block.count, [&] {
      Eight squares;
      PSRT_EACH(i) squares[i] = (x[i] * inverse_unit) * (x[i] * inverse_unit);
      return sum_of(team, squares);
    });
    const float gain = (geometric ? 1 : float(top)) / size;
    const u64 key = splitmix(stream, block.first);
    Codes codes;
    if (!range.regular()) {
      PSRT_EACH(i) codes.code[i] = top;
    } else if (geometric) {
      PSRT_EACH(i) codes.code[i] = geometric_code(x[i], inverse_unit, gain, draw(key, block.at + i), top);
    } else if (stochastic) {
      PSRT_EACH(i) codes.code[i] = linear_code(x[i], inverse_unit, gain, fraction_of(draw(key, block.at + i)), top);
    } else {
      PSRT_EACH(i) codes.code[i] = linear_code(x[i], inverse_unit, gain, 0.5f, top);
    }
    if (block.leads()) {
      const float step = geometric ? size : size / float(top);
      store_float(block.bytes, range.regular() ? step * range.unit() : range.irregular_scale());
    }
    pack(codes, code_bits(), block, block.bytes + 4);
  }

  PSRT_DEVICE Eight read(const Block& block) const {
    const Codes codes = unpack(block.bytes + 4, code_bits(), block);
    const float scale = block.held() ? load_float(block.bytes) : 0;
    Eight x;
    if (geometric) {
      PSRT_EACH(i) x[i] = geometric_value(codes.code[i], top) * scale;
    } else {
      PSRT_EACH(i) x[i] = float(codes.code[i] - top) * scale;
    }
    return x;
  }

  PSRT_DEVICE static Levels of(const Job& job) { return {int(job.levels), job.norm, job.geometric != 0, job.stochastic != 0}; }

  PSRT_DEVICE static u32 encode(const Job& job, const Block& block, const Eight& x) {
    of(job).write(team_of(job), block, job.stream, x);
    return 0;
  }

  PSRT_DEVICE static bool decode(const Job& job, const Block& block, Eight& x) {
    x = of(job).read(block);
    return true;
  }
};

struct Signs {
  PSRT_DEVICE static u32 scale_bytes(const Job& job) { return job.kind == Kind::onebit ? 8 : 4; }
  PSRT_DEVICE static u32 body_bytes(const Job& job, const Block& block) { return scale_bytes(job) + (block.count + 7) / 8; }

  PSRT_DEVICE static u32 encode(const Job& job, const Block& block, const Eight& x) {
    const Team team = team_of(job);
    const BlockRange range = range_of(team, x);
    const auto write_mean = [&](u32 byte, float sum, u32 count) {
      if (!block.leads()) return;
      const float mean = job.kind == Kind::vote ? 1 : sum / float(greater(count, 1u)) * range.unit();
      store_float(block.bytes + byte, range.regular() ? mean : range.irregular_scale());
    };
    u32 negative = 0, positive = 0;
    PSRT_EACH(i) negative |= u32(x[i] < 0) << i;
    PSRT_EACH(i) positive |= u32(x[i] > 0) << i;
    Eight terms;
    if (job.kind == Kind::onebit) {
      const u32 negatives = count_of(team, __popc(negative));
      PSRT_EACH(i) terms[i] = x[i] < 0 ? x[i] * range.inverse_unit() : 0;
      write_mean(0, sum_of(team, terms), negatives);
      PSRT_EACH(i) terms[i] = x[i] < 0 ? 0 : x[i] * range.inverse_unit();
      write_mean(4, sum_of(team, terms), block.count - negatives);
      if (!range.regular()) negative = 0;
    } else {
      PSRT_EACH(i) terms[i] = fabsf(x[i]) * range.inverse_unit();
      write_mean(0, job.kind == Kind::vote ? 0 : sum_of(team, terms), block.count);
      if ((negative | positive) != 0xff)
        negative |= u32(splitmix(job.stream, block.first + block.at / 64 * 64) >> block.at % 64) & ~positive;
    }
    if (block.held()) block.bytes[scale_bytes(job) + block.at / 8] = u8(negative & ((1u << block.held()) - 1));
    return 0;
  }

  PSRT_DEVICE static bool decode(const Job& job, const Block& block, Eight& x) {
    x = {};
    if (!block.held()) return true;
    const float rest = load_float(block.bytes + scale_bytes(job) - 4);
    const float below = job.kind == Kind::onebit ? load_float(block.bytes) : 0 - rest;
    const u32 negative = block.bytes[scale_bytes(job) + block.at / 8];
    PSRT_EACH(i) x[i] = negative >> i & 1 ? below : rest;
    return true;
  }
};

}  // namespace psrt::gpu
