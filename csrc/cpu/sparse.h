// topk, dgc, threshold and randomk: some of a block's values, then their 16-bit places unless the stream gives those.
#pragma once

#include "casts.h"
#include "kernels.h"
#include "levels.h"
#include "selection.h"

namespace psrt::PSRT_LEVEL::sparse {

inline void random_places(size_t first, size_t count, uint64_t shared_stream, Entries& entries) {
  const u64 key = splitmix(shared_stream, first);
  for (size_t i = 0; i < entries.count; ++i) entries.places[i] = uint16_t(shuffled_place(key, u32(i), u32(count)));
}

inline size_t write_entries(const Format& format, const Entries& entries, size_t first, uint64_t stream, uint8_t* out) {
  uint8_t* at = out;
  if (format.framed()) write(std::exchange(at, at + 4), uint32_t(entries.count));
  const Format values = format.values();
  if (values.dense()) narrow(values.kind, entries.values, at, entries.count);
  for (size_t i = 0; !values.dense() && i < entries.count; i += kValueGroup)
    levels::encode(values, entries.values + i, first + i, std::min(kValueGroup, entries.count - i), stream,
                   at + values.payload_bytes(i));
  at += values.payload_bytes(entries.count);
  if (format.kind == Kind::randomk) return size_t(at - out);
  std::memcpy(at, entries.places, 2 * entries.count);
  return size_t(at - out) + 2 * entries.count;
}

// Returns what follows the values.
inline const uint8_t* read_values(const Format& format, BlockReader::Block block, size_t count, Entries& entries) {
  const uint8_t* at = block.body + (format.framed() ? 4 : 0);
  entries.count = format.framed() ? block.header : format.kept(count);
  const Format values = format.values();
  if (values.dense()) widen(values.kind, at, entries.values, entries.count);
  for (size_t i = 0; !values.dense() && i < entries.count; i += kValueGroup)
    levels::decode(values, at + values.payload_bytes(i), std::min(kValueGroup, entries.count - i), entries.values + i);
  return at + values.payload_bytes(entries.count);
}

// False if a place lies outside the block.
inline bool read_entries(const Format& format, BlockReader::Block block, size_t first, size_t count,
                         uint64_t shared_stream, Entries& entries) {
  const uint8_t* places = read_values(format, block, count, entries);
  if (format.kind == Kind::randomk) {
    random_places(first, count, shared_stream, entries);
    for (size_t i = 0; format.rescaled && format.kind == Kind::randomk && i < entries.count; ++i) entries.values[i] *= float(count) / float(entries.count);
    return true;
  }
  std::memcpy(entries.places, places, 2 * entries.count);
  uint16_t last = 0;
  for (size_t i = 0; i < entries.count; ++i) last = std::max(last, entries.places[i]);
  return last < count;
}

// Of `length` values, which are all of a block of `count` or those of its entries that are present.
inline void select(const Format& format, const Round& round, const float* x, size_t length, size_t count, Entries& entries) {
  if (format.kind == Kind::threshold) return select_above(x, length, format.threshold * round.loss_scale, entries);
  const size_t keep = format.kept(count);
  select_largest(x, length, std::min(keep, length), entries);
  for (; entries.count < keep; ++entries.count) entries.values[entries.count] = entries.places[entries.count] = 0;
}

inline size_t encode(const Format& format, const Round& round, const float* x, size_t first, size_t count,
                     uint64_t stream, uint8_t* out, Entries entries) {
  if (format.kind == Kind::randomk) {
    entries.count = format.kept(count);
    random_places(first, count, round.shared_stream, entries);
    for (size_t i = 0; i < entries.count; ++i) entries.values[i] = x[entries.places[i]];
    if (const BlockRange range = range_of(x, count); !range.finite()) entries.values[0] = range.irregular_scale();
  } else {
    select(format, round, x, count, count, entries);
  }
  return write_entries(format, entries, first, stream, out);
}

}  // namespace psrt::PSRT_LEVEL::sparse
