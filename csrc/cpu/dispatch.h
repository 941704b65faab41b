// The kernels for this CPU, behind the checks that they rely on. A failed check throws std::invalid_argument.
#pragma once

#include <stdexcept>
#include <vector>

#include "kernels.h"

namespace psrt {

constexpr size_t kMaxElements = size_t(1) << 48;
constexpr const char* kCorruptPayload = "the payload is truncated, or a count or index in it lies outside its block";

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

void require_size(size_t bytes, size_t expected);

std::vector<const Kernels*> usable_kernels();  // the fastest last
const Kernels& kernels();
void use_kernels(const Kernels& chosen);

size_t item_size(Dtype dtype);
void check_format(const Format& format);

// How many of the first `bytes` hold `count` elements. `offsets`, unless null, gets the start of each block.
size_t measure(const Format& format, const uint8_t* data, size_t bytes, size_t count, uint64_t* offsets = nullptr);

// Returns the bytes written.
size_t transcode(const Transcoding& task, size_t out_bytes, size_t range_bytes);

}  // namespace psrt
