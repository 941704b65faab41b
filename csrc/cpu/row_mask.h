// One bit per matrix row that a block touches: set if the row is zero there.
// Codecs spread noise over a block, and Adam would amplify it in embedding rows that had no gradient.
#pragma once

#include <cstring>

#include "format.h"

namespace psrt::PSRT_LEVEL::row_mask {

template <class Visit>
inline void for_each_row(size_t width, size_t first, size_t count, Visit visit) {
  size_t end = width - first % width;
  for (size_t row = 0, start = 0; start < count; ++row, start = end, end += width)
    visit(row, start, std::min(end, count));
}

inline void record(const Format& format, const float* x, size_t first, size_t count, uint8_t* mask) {
  std::memset(mask, 0, format.mask_bytes());
  for_each_row(format.row_width, first, count, [&](size_t row, size_t start, size_t end) {
    while (start < end && x[start] == 0) ++start;
    if (start == end) mask[row / 8] |= uint8_t(1 << row % 8);
  });
}

inline void apply(const Format& format, const uint8_t* mask, size_t first, size_t count, float* x) {
  for_each_row(format.row_width, first, count, [&](size_t row, size_t start, size_t end) {
    if (mask[row / 8] >> row % 8 & 1) std::memset(x + start, 0, 4 * (end - start));
  });
}

}  // namespace psrt::PSRT_LEVEL::row_mask
