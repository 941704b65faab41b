// Takes a codec's noise out of Adam's second moment. psrt/torch/_lockstep/second_moment.py has the rule.
#pragma once

#include "kernels.h"
#include "simd.h"

namespace psrt::PSRT_LEVEL {

// Neighbouring vectors, then neighbouring sums, and last the lanes: an order that a GPU and torch can follow too.
template <class Term>
PSRT_INLINE float sum_in_pairs(size_t count, Term term) {
  Lanes sums[kMaxScaledBlock / 32];
  for (size_t i = 0; i < count; i += 32) sums[i / 32] = (term(i) + term(i + 8)) + (term(i + 16) + term(i + 24));
  for (size_t left = count / 64; left; left /= 2)
    for (size_t i = 0; i < left; ++i) sums[i] = sums[2 * i] + sums[2 * i + 1];
  return total(sums[0]);
}

inline void denoise(const Denoising& task) {
  for (size_t first = 0; first < task.count; first += task.block) {
    const float* gradient = task.gradient + first;
    float* moment = task.moment + first;
    const Lanes noise = splat(task.noise * sum_in_pairs(task.block, [=](size_t i) { return load(gradient + i) * load(gradient + i); }));
    const Lanes floor = splat(task.floor * sum_in_pairs(task.block, [=](size_t i) { return load(moment + i); })), zero = splat(0);
    for (size_t i = 0; i < task.block; i += 8) {
      const Lanes before = load(moment + i), room = before - floor;
      const Lanes changes = (room > zero) & (magnitude(load(gradient + i)) > zero);
      store(moment + i, before - (where_signed(room > noise, noise, room) & changes));
    }
  }
}

inline double squared_norm(const float* x, size_t count) {
  double sum = 0;
  size_t done = 0;
  for (; done + kTile <= count; done += kTile) sum += sum_in_pairs(kTile, [=](size_t i) { return load(x + done + i) * load(x + done + i); });
  for (; done < count; ++done) sum += double(x[done]) * x[done];
  return sum;
}

}  // namespace psrt::PSRT_LEVEL
