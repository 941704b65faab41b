// As in csrc/cpu/second_moment.h. The job's gain is the share of noise, and its look-ahead the floor.
#pragma once

#include "teams.h"

namespace psrt::gpu {

PSRT_DEVICE float sum_in_pairs(Team team, Eight x) {
  PSRT_EACH(i) x[i] = float_of(combined(team, bits_of(x[i]), [](u32 a, u32 b) { return bits_of(float_of(a) + float_of(b)); }));
  return ((x[0] + x[1]) + (x[2] + x[3])) + ((x[4] + x[5]) + (x[6] + x[7]));
}

PSRT_DEVICE u32 lower_moment(const Job& job) {
  const Block block = block_of(job);
  const u64 at = block.first + block.at;
  const Eight gradient = load(job.dtype, job.values, at, block.held());
  Eight moment = load(job.dtype, job.payload, at, block.held()), squares;
  PSRT_EACH(i) squares[i] = gradient[i] * gradient[i];
  const float noise = job.gain * sum_in_pairs(team_of(job), squares), least = job.look_ahead * sum_in_pairs(team_of(job), moment);
  PSRT_EACH(i) {
    const float room = moment[i] - least;
    if (room > 0 && fabsf(gradient[i]) > 0) moment[i] -= room > noise ? noise : room;
  }
  store(job.dtype, job.payload, at, block.held(), moment);
  return 0;
}

}  // namespace psrt::gpu
