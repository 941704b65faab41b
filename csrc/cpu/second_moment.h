// Takes a codec's noise out of Adam's second moment. psrt/torch/_lockstep/second_moment.py has the rule.
#pragma once

#include "kernels.h"
#include "simd.h"

namespace psrt::PSRT_LEVEL {

inline void denoise(const Denoising& task) {
  for (size_t first = 0; first + task.block <= task.count; first += task.block) {
    const float* gradient = task.gradient + first;
    float* moment = task.moment + first;
    Lanes squares[4] = {splat(0), splat(0), splat(0), splat(0)}, moments[4] = {splat(0), splat(0), splat(0), splat(0)};
    for (size_t i = 0; i < task.block; i += 32)
      PSRT_UNROLL for (int k = 0; k < 4; ++k) {
        const Lanes value = load(gradient + i + 8 * k);
        squares[k] = squares[k] + value * value;
        moments[k] = moments[k] + load(moment + i + 8 * k);
      }
    const auto mean = [&](const Lanes(&sums)[4]) { return total((sums[0] + sums[1]) + (sums[2] + sums[3])) / float(task.block); };
    const Lanes noise = splat(task.noise * mean(squares)), floor = splat(task.floor * mean(moments)), zero = splat(0);
    for (size_t i = 0; i < task.block; i += 8) {
      const Lanes before = load(moment + i), room = before - floor;
      const Lanes changes = (room > zero) & (magnitude(load(gradient + i)) > zero);
      store(moment + i, before - (where_signed(room > noise, noise, room) & changes));
    }
  }
}

}  // namespace psrt::PSRT_LEVEL
