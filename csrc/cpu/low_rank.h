// PowerSGD's products. A factor is `rank` rows, so that each of its vectors is contiguous.
#pragma once

#include "kernels.h"
#include "simd.h"

namespace psrt::PSRT_LEVEL::low_rank {

inline float dot(const float* a, const float* b, size_t count) {
  Lanes sums[4] = {splat(0), splat(0), splat(0), splat(0)};
  size_t i = 0;
  for (; i + 32 <= count; i += 32)
    for (int k = 0; k < 4; ++k) sums[k] = sums[k] + load(a + i + 8 * k) * load(b + i + 8 * k);
  float sum = total((sums[0] + sums[1]) + (sums[2] + sums[3]));
  for (; i < count; ++i) sum += a[i] * b[i];
  return sum;
}

inline void add_multiple(float* __restrict sum, const float* __restrict x, float factor, size_t count) {
  for (size_t i = 0; i < count; ++i) sum[i] += factor * x[i];
}

inline void multiply(Product product, const Factors& f) {
  if (product == Product::right) std::fill_n(f.right, f.rank * f.columns, 0.0f);
  for (size_t i = 0; i < f.rows; ++i) {
    float* row = f.matrix + i * f.columns;
    if (product == Product::matrix) std::fill_n(row, f.columns, 0.0f);
    for (size_t k = 0; k < f.rank; ++k) {
      float &left = f.left[k * f.rows + i], *right = f.right + k * f.columns;
      if (product == Product::left) left = dot(row, right, f.columns);
      if (product == Product::right) add_multiple(right, row, left, f.columns);
      if (product == Product::matrix) add_multiple(row, right, left, f.columns);
    }
  }
}

inline double wide_dot(const float* a, const float* b, size_t count) {
  double sum = 0;
  for (size_t i = 0; i < count; ++i) sum += double(a[i]) * double(b[i]);
  return sum;
}

// Gram-Schmidt, twice over. A vector that the earlier ones span becomes zero, not amplified rounding error.
inline void orthonormalise(float* vectors, size_t rank, size_t length) {
  for (size_t k = 0; k < rank; ++k) {
    float* vector = vectors + k * length;
    const double before = wide_dot(vector, vector, length);
    for (size_t turn = 0; turn < 2 * k; ++turn) {
      const float* earlier = vectors + turn % k * length;
      add_multiple(vector, earlier, -float(wide_dot(vector, earlier, length)), length);
    }
    const double after = wide_dot(vector, vector, length);
    const double scale = std::isfinite(before) && after <= 1e-12 * before ? 0 : 1 / std::sqrt(after);
    for (size_t i = 0; i < length; ++i) vector[i] = float(double(vector[i]) * scale);
  }
}

}  // namespace psrt::PSRT_LEVEL::low_rank
