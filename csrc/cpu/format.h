// Payload formats and their sizes. docs/compression.md describes the bytes.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "payloads are little-endian");

namespace psrt {

enum class Kind { float16, bfloat16, float32, float64, rotate, onebit, topk };

constexpr size_t kMinRotation = 32;  // a shorter rotation is biased, so such tails travel dense
constexpr size_t kMaxScaledBlock = 4096;
constexpr size_t kMaxSparseBlock = 65536;  // indices are 16 bits

struct Format {
  Kind kind = Kind::float32;
  size_t block = 1;
  int bits = 1;          // rotate
  int passes = 1;        // rotate
  size_t keep = 0;       // topk: entries in a whole block
  size_t row_width = 0;  // elements in a matrix row, or 0

  bool dense() const { return kind <= Kind::float64; }

  size_t kept(size_t count) const { return (keep * count + block - 1) / block; }

  // A block that can span several rows carries one bit per row, so that zero rows come back zero.
  size_t mask_bytes() const {
    if (dense() || kind == Kind::topk || row_width % block == 0) return 0;
    const size_t rows = (block - 1 + row_width - 1) / row_width + 1;
    return (rows + 7) / 8;
  }

  // Bytes for a block of `count` elements, without its row mask. Only a tensor's last block is short.
  size_t body_bytes(size_t count) const {
    switch (kind) {
      case Kind::float16:
      case Kind::bfloat16: return 2 * count;
      case Kind::float32: return 4 * count;
      case Kind::float64: return 8 * count;
      case Kind::onebit: return 8 + (count + 7) / 8;
      case Kind::topk: return 6 * kept(count);
      case Kind::rotate: break;
    }
    const size_t tail = count % kMinRotation, rotated = count - tail;
    return 4 * size_t(__builtin_popcountll(rotated)) + rotated / 8 * size_t(bits) + 4 * tail;
  }

  size_t payload_bytes(size_t count) const {
    const size_t tail = count % block;
    return count / block * (body_bytes(block) + mask_bytes()) + (tail ? body_bytes(tail) + mask_bytes() : 0);
  }
};

}  // namespace psrt
