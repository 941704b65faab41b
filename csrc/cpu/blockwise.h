// Any format to and from fp32, a block at a time.
#pragma once

#include "casts.h"
#include "grid.h"
#include "nonzero_runs.h"
#include "rotate.h"
#include "row_mask.h"
#include "signs.h"
#include "sparse.h"

namespace psrt::PSRT_LEVEL {

struct Tile { size_t first, count; };

inline float shared_range(const Format& format, const Round& round, size_t first) {
  return read<float>(round.ranges + first / format.block * 4);
}

// Returns the bytes written.
inline size_t encode(const Format& format, const Round& round, Tile tile, uint64_t stream, const float* values,
                     uint8_t* out, Entries scratch) {
  if (format.dense()) {
    narrow(format.kind, values, out, tile.count);
    return format.payload_bytes(tile.count);
  }
  if (format.kind == Kind::rotate) return rotate::encode(format, values, tile.first, tile.count, stream, out);
  const size_t mask_bytes = format.mask_bytes(), whole = format.body_bytes(format.block, 1);
  uint8_t* at = out;
  for (size_t i = 0; i < tile.count; i += format.block) {
    const size_t first = tile.first + i, count = std::min(format.block, tile.count - i);
    const float* x = values + i;
    size_t body = count == format.block ? whole : format.body_bytes(count, 1);
    switch (format.kind) {
      case Kind::levels: levels::encode(format, x, first, count, stream, at); break;
      case Kind::onebit: signs::encode_two_means(x, count, at); break;
      case Kind::sign:
      case Kind::vote: signs::encode(format, x, first, count, stream, at); break;
      case Kind::blocks: body = nonzero_runs::encode(format, x, count, at); break;
      case Kind::grid:
        grid::encode(format, x, first, count, stream, round.shared_stream, shared_range(format, round, first), at);
        break;
      default: body = sparse::encode(format, round, x, first, count, stream, at, scratch);
    }
    if (mask_bytes) row_mask::record(format, x, first, count, at + body);
    at += body + mask_bytes;
  }
  return size_t(at - out);
}

inline bool touches_few(const Format& format) { return format.sparse() || format.kind == Kind::blocks; }

// x += weight * tile, for a format that touches few elements.
inline bool add_sparse(BlockReader& reader, const Round& round, Tile tile, float weight, float* x, Entries entries) {
  const Format& format = reader.format();
  for (size_t i = 0; i < tile.count; i += format.block) {
    const size_t count = std::min(format.block, tile.count - i);
    const BlockReader::Block block = reader.next(count);
    if (!block.body) return false;
    if (format.kind == Kind::blocks) {
      if (!nonzero_runs::add(format, block, count, weight, x + i)) return false;
    } else {
      if (!sparse::read_entries(format, block, tile.first + i, count, round.shared_stream, entries)) return false;
      for (size_t e = 0; e < entries.count; ++e) x[i + entries.places[e]] += weight * entries.values[e];
    }
  }
  return true;
}

inline bool decode(BlockReader& reader, const Round& round, Tile tile, uint64_t stream, float* values, Entries scratch) {
  const Format& format = reader.format();
  if (touches_few(format)) {
    std::memset(values, 0, 4 * tile.count);
    return add_sparse(reader, round, tile, 1, values, scratch);
  }
  if (format.kind == Kind::rotate) return rotate::decode(reader, tile.first, tile.count, stream, values);
  const size_t stride = format.dense() ? tile.count : format.block;
  for (size_t i = 0; i < tile.count; i += stride) {
    const size_t first = tile.first + i, count = std::min(stride, tile.count - i);
    const BlockReader::Block block = reader.next(count);
    float* x = values + i;
    if (!block.body) return false;
    switch (format.kind) {
      case Kind::levels: levels::decode(format, block.body, count, x); break;
      case Kind::onebit:
      case Kind::sign:
      case Kind::vote: signs::decode(format, block.body, count, x); break;
      case Kind::grid: grid::decode(format, block, first, count, round.shared_stream, shared_range(format, round, first), x); break;
      default: widen(format.kind, block.body, x, count);
    }
    if (block.mask) row_mask::apply(format, block.mask, first, count, x);
  }
  return true;
}

}  // namespace psrt::PSRT_LEVEL
