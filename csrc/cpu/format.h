// Payload formats and their sizes. docs/payloads.md describes the bytes.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "../shared/blocks.h"

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "payloads are little-endian");

namespace psrt {

constexpr size_t kMaxScaledBlock = 4096;
constexpr size_t kMaxSparseBlock = 65536;  // indices are 16 bits
constexpr uint32_t kNotFinite = ~0u;       // an opaque block's header, with no bytes behind it

constexpr int bit_length(uint64_t value) { return value ? 64 - __builtin_clzll(value) : 0; }
constexpr size_t packed_bytes(size_t count, int bits) { return bits / 8 * count + (bits % 8 * count + 7) / 8; }

struct Format {
  Kind kind = Kind::float32;
  size_t block = 1;
  int bits = 1;          // rotate, grid: of a code. Sparse kinds: of a value
  int passes = 1;        // rotate
  size_t keep = 0;       // topk, randomk: entries in a whole block. blocks: a run's length. grid, opaque: the largest header
  size_t row_width = 0;  // elements in a matrix row, or 0
  int levels = 1;        // levels: how many lie above zero
  Norm norm = Norm::max;
  bool geometric = false;   // levels are powers of two
  bool stochastic = false;  // levels, and the values of sparse kinds
  bool rescaled = false;    // randomk decodes without bias, and grid a sum. A threshold's fold averages a place over those who sent it
  float threshold = 0;

  bool dense() const { return kind <= Kind::float64; }
  bool sparse() const { return Kind::topk <= kind && kind <= Kind::threshold; }
  // Each block of such a format starts with a 32-bit header that decides its size.
  bool framed() const { return kind == Kind::grid || kind >= Kind::threshold; }

  size_t kept(size_t count) const { return (keep * count + block - 1) / block; }
  size_t runs(size_t count) const { return (count + keep - 1) / keep; }
  int code_bits() const { return bit_length(2 * levels); }
  uint32_t top_code() const { return (1u << bits) - 1; }
  static size_t padded(size_t count) { return size_t(1) << bit_length(std::max(count, kMinRotation) - 1); }

  // How a sparse kind stores its values.
  Format values() const {
    if (bits >= 16) return {bits == 32 ? Kind::float32 : Kind::bfloat16};
    Format inner{Kind::levels, kValueGroup};
    inner.levels = (1 << (bits - 1)) - 1;
    inner.stochastic = stochastic;
    return inner;
  }

  // Where zero does not decode to zero, a block that can span several rows carries one bit for each.
  size_t mask_bytes() const {
    if (kind < Kind::rotate || kind == Kind::levels || kind > Kind::vote || row_width % block == 0) return 0;
    const size_t rows = (block - 1 + row_width - 1) / row_width + 1;
    return (rows + 7) / 8;
  }

  uint32_t largest_header(size_t count) const { return uint32_t(kind == Kind::threshold || kind == Kind::blocks ? count : keep); }

  bool allows(uint32_t header, size_t count) const {
    if (kind == Kind::opaque && header == kNotFinite) return true;
    return header <= largest_header(count) && (header || kind != Kind::grid);
  }

  // Bytes for a block of `count` elements, without its row mask. Only a tensor's last block is short.
  size_t body_bytes(size_t count, uint32_t header) const {
    switch (kind) {
      case Kind::float16:
      case Kind::bfloat16: return 2 * count;
      case Kind::float32: return 4 * count;
      case Kind::float64: return 8 * count;
      case Kind::grid: return 4 + packed_bytes(padded(count), bit_length(uint64_t(header) * top_code()));
      case Kind::levels: return 4 + packed_bytes(count, code_bits());
      case Kind::onebit: return 8 + (count + 7) / 8;
      case Kind::sign:
      case Kind::vote: return 4 + (count + 7) / 8;
      case Kind::topk: return values().payload_bytes(kept(count)) + 2 * kept(count);
      case Kind::randomk: return values().payload_bytes(kept(count));
      case Kind::threshold: return 4 + values().payload_bytes(header) + 2 * size_t(header);
      case Kind::blocks: return 4 + (header ? (runs(count) + 7) / 8 + 4 * size_t(header) : 0);
      case Kind::opaque: return 4 + (header == kNotFinite ? 0 : size_t(header));
      case Kind::rotate: break;
    }
    const size_t tail = count % kMinRotation, rotated = count - tail;
    return 4 * size_t(__builtin_popcountll(rotated)) + rotated / 8 * size_t(bits) + 4 * tail;
  }

  size_t block_bytes(size_t count) const { return count ? body_bytes(count, largest_header(count)) + mask_bytes() : 0; }

  // For a framed format, the most that it can take.
  size_t payload_bytes(size_t count) const { return count / block * block_bytes(block) + block_bytes(count % block); }
};

// Walks a payload's blocks. A header is read once, since a peer may change shared memory at any time.
class BlockReader {
 public:
  struct Block {
    const uint8_t* body;  // null if the payload is truncated or corrupt
    const uint8_t* mask;  // null if the format has none
    uint32_t header;
  };

  BlockReader(const Format& format, const uint8_t* data, size_t bytes)
      : format_(format), at_(data), left_(bytes), mask_bytes_(format.mask_bytes()),
        whole_(format.framed() ? 0 : format.body_bytes(format.block, 0)) {}

  // A dense format takes any count.
  Block next(size_t count) {
    uint32_t header = 0;
    if (format_.framed()) {
      if (left_ < 4) return {};
      std::memcpy(&header, at_, 4);
      if (!format_.allows(header, count)) return {};
    }
    const size_t body = whole_ && count == format_.block ? whole_ : format_.body_bytes(count, header);
    if (body + mask_bytes_ > left_) return {};
    const Block block{at_, mask_bytes_ ? at_ + body : nullptr, header};
    at_ += body + mask_bytes_;
    left_ -= body + mask_bytes_;
    return block;
  }

  const Format& format() const { return format_; }
  size_t left() const { return left_; }

 private:
  const Format& format_;
  const uint8_t* at_;
  size_t left_, mask_bytes_, whole_;
};

}  // namespace psrt
