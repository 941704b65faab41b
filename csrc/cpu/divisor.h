// Division by one number, as a multiplication where that gives the same bits.
#pragma once

#include "simd.h"

namespace psrt::PSRT_LEVEL {

class Divisor {
 public:
  explicit Divisor(float value) : value_(value), inverse_(is_power_of_two(value) ? 1 / value : 0) {}

  template <int N>
  PSRT_INLINE void divide(Lanes (&v)[N]) const {
    if (inverse_ != 0) {
      PSRT_UNROLL for (Lanes& a : v) a = a * splat(inverse_);
    } else {
      PSRT_UNROLL for (Lanes& a : v) a = a / splat(value_);
    }
  }

  void divide(float* x, size_t count) const {
    const float value = value_, inverse = inverse_;
    if (value == 1) return;
    if (inverse != 0)
      for (size_t i = 0; i < count; ++i) x[i] *= inverse;
    else
      for (size_t i = 0; i < count; ++i) x[i] /= value;
  }

 private:
  // Only those whose inverse is a normal number too.
  static bool is_power_of_two(float value) {
    return (bits_of(value) & ~kInfinityBits) == 0 && value >= 0x1p-126f && value <= 0x1p126f;
  }

  float value_, inverse_;  // the inverse is 0 unless it is exact
};

}  // namespace psrt::PSRT_LEVEL
