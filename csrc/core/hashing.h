// Functions of a tensor's name that are the same in every process.
#pragma once

#include <cstdint>
#include <string_view>

namespace psrt {

// Machines send under their worker ids.
constexpr int64_t kServer = -1, kEveryone = -2;

// A BLAKE2b digest of up to 8 bytes, as a little-endian number.
uint64_t blake2b(std::string_view text, size_t digest_bytes);

// A random stream. Kernels add the position.
uint64_t stream_key(uint64_t seed, std::string_view name, int64_t step, int64_t sender);

// A point in [0, 1).
inline double name_point(std::string_view name) { return double(blake2b(name, 6)) / double(uint64_t(1) << 48); }

}  // namespace psrt
