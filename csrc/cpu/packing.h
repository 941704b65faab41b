// Small integers, bit-packed: their low bytes, then their next bytes, and what is left as fields from the lowest bit up.
#pragma once

#include "format.h"
#include "simd.h"

namespace psrt::PSRT_LEVEL {

constexpr uint64_t kEvenBytes = 0x00ff00ff00ff00ffull, kEvenPairs = 0x0000ffff0000ffffull;

// At most kMaxScaledBlock codes.
inline void pack(const int32_t* __restrict codes, size_t count, int bits, uint8_t* __restrict out) {
  int shift = 0;
  for (; bits >= 8; bits -= 8, shift += 8, out += count)
    for (size_t i = 0; i < count; ++i) out[i] = uint8_t(codes[i] >> shift);
  if (!bits) return;
  alignas(32) uint8_t bytes[kMaxScaledBlock + 8];
  alignas(32) uint64_t words[kMaxScaledBlock / 8];
  for (size_t i = 0; i < count; ++i) bytes[i] = uint8_t(codes[i] >> shift);
  write(bytes + count, uint64_t(0));
  const size_t groups = (count + 7) / 8;
  for (size_t g = 0; g < groups; ++g) {
    uint64_t w = read<uint64_t>(bytes + 8 * g);
    w = (w & kEvenBytes) | (w & ~kEvenBytes) >> (8 - bits);
    w = (w & kEvenPairs) | (w & ~kEvenPairs) >> (16 - 2 * bits);
    words[g] = (w & 0xffffffff) | w >> 32 << 4 * bits;
  }
  for (size_t g = 0; g < groups; ++g) write(bytes + bits * g, words[g]);
  std::memcpy(out, bytes, packed_bytes(count, bits));
}

inline void unpack(const uint8_t* __restrict in, size_t count, int bits, int32_t* __restrict codes) {
  const int whole = bits / 8, rest = bits % 8;
  alignas(32) uint8_t bytes[kMaxScaledBlock + 8];
  const uint8_t* highest = rest ? bytes : in + (whole - 1) * count;
  if (rest) {
    alignas(32) uint64_t words[kMaxScaledBlock / 8];
    const size_t groups = (count + 7) / 8, length = packed_bytes(count, rest);
    const uint8_t* fields = in + whole * count;
    size_t g = 0;
    for (; rest * g + 8 <= length; ++g) words[g] = read<uint64_t>(fields + rest * g);
    for (; g < groups; ++g) {
      words[g] = 0;
      for (size_t i = rest * g; i < length; ++i) words[g] |= uint64_t(fields[i]) << 8 * (i - rest * g);
    }
    const uint64_t four = (1ull << 4 * rest) - 1, two = ((1ull << 2 * rest) - 1) * 0x100000001ull;
    const uint64_t one = ((1ull << rest) - 1) * 0x0001000100010001ull;
    for (g = 0; g < groups; ++g) {
      uint64_t w = words[g];
      w = (w & four) | (w >> 4 * rest & four) << 32;
      w = (w & two) | (w >> 2 * rest & two) << 16;
      write(bytes + 8 * g, (w & one) | (w >> rest & one) << 8);
    }
  }
  for (size_t i = 0; i < count; ++i) codes[i] = highest[i];
  for (int plane = whole - (rest ? 1 : 2); plane >= 0; --plane)
    for (size_t i = 0; i < count; ++i) codes[i] = codes[i] << 8 | in[plane * count + i];
}

}  // namespace psrt::PSRT_LEVEL
