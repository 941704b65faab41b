// Folds that never build the dense tensor. Each handles one block, and returns its bytes or kCorrupt.
#pragma once

#include "blockwise.h"

namespace psrt::PSRT_LEVEL::merge {

inline size_t integers(const Transcoding& task, Tile tile, uint8_t* out) {
  alignas(32) int32_t sums[kMaxScaledBlock], codes[kMaxScaledBlock];
  const Format& format = *task.format;
  const size_t length = Format::padded(tile.count), mask_bytes = format.mask_bytes();
  uint8_t mask[kMaxScaledBlock / 8 + 1];
  std::fill_n(sums, length, 0);
  std::fill_n(mask, mask_bytes, 0xff);
  uint64_t ranks = 0;
  for (size_t s = 0; s < task.source_count; ++s) {
    Source& source = task.sources[s];
    const BlockReader::Block block = source.reader.next(tile.count);
    if (!block.body || !(source.weight >= 1 && source.weight <= float(format.keep))) return kCorrupt;
    const int32_t weight = int32_t(source.weight);
    if ((ranks += uint64_t(weight) * block.header) > format.keep) return kCorrupt;
    grid::unpack_sums(format, block, tile.count, codes);
    for (size_t i = 0; i < length; ++i) sums[i] += weight * codes[i];
    for (size_t i = 0; i < mask_bytes; ++i) mask[i] &= block.mask[i];
  }
  const size_t body = format.body_bytes(tile.count, uint32_t(ranks));
  write(out, uint32_t(ranks));
  pack(sums, length, bit_length(ranks * format.top_code()), out + 4);
  std::memcpy(out + body, mask, mask_bytes);
  return body + mask_bytes;
}

// All senders chose the same places.
inline size_t values(const Transcoding& task, Tile tile, uint8_t* out, Entries sums, Entries entries) {
  sums.count = task.format->kept(tile.count);
  std::fill_n(sums.values, sums.count, 0.0f);
  for (size_t s = 0; s < task.source_count; ++s) {
    Source& source = task.sources[s];
    const BlockReader::Block block = source.reader.next(tile.count);
    if (!block.body) return kCorrupt;
    sparse::read_values(source.reader.format(), block, tile.count, entries);
    for (size_t i = 0; i < sums.count; ++i) sums.values[i] += source.weight * entries.values[i];
  }
  for (size_t i = 0; i < sums.count; ++i) sums.values[i] /= task.divisor;
  return sparse::write_entries(*task.format, sums, tile.first, task.stream, out);
}

// `zeros` is a dense block, which this leaves zero again. The work grows with the entries, and a bit for each element.
inline size_t entries(const Transcoding& task, Tile tile, uint8_t* out, float* zeros, Entries joined, Entries some) {
  uint64_t present[kMaxSparseBlock / 64];
  const size_t words = (tile.count + 63) / 64;
  std::fill_n(present, words, 0);
  // `joined` is filled from the front, and so never ahead of the place whose weight is read.
  float* const senders = task.format->rescaled ? joined.values : nullptr;
  if (senders) std::fill_n(senders, tile.count, 0.0f);
  for (size_t s = 0; s < task.source_count; ++s) {
    Source& source = task.sources[s];
    const BlockReader::Block block = source.reader.next(tile.count);
    if (!block.body || !sparse::read_entries(source.reader.format(), block, tile.first, tile.count, task.round.shared_stream, some))
      return kCorrupt;
    for (size_t e = 0; e < some.count; ++e) {
      zeros[some.places[e]] += source.weight * some.values[e];
      if (senders && some.values[e] != 0) senders[some.places[e]] += source.weight;
      present[some.places[e] / 64] |= 1ull << some.places[e] % 64;
    }
  }
  joined.count = 0;
  for (size_t word = 0; word < words; ++word)
    for (uint64_t bits = present[word]; bits; bits &= bits - 1) {
      const size_t place = 64 * word + __builtin_ctzll(bits);
      const float divisor = senders && senders[place] != 0 ? senders[place] : task.divisor;
      joined.values[joined.count] = std::exchange(zeros[place], 0.0f) / divisor;
      joined.places[joined.count++] = uint16_t(place);
    }
  joined.places[0] = joined.count ? joined.places[0] : 0;  // where the padding of a short selection points
  sparse::select(*task.format, task.round, joined.values, joined.count, tile.count, some);
  for (size_t e = 0; e < some.count; ++e) some.places[e] = joined.places[some.places[e]];
  return sparse::write_entries(*task.format, some, tile.first, task.stream, out);
}

}  // namespace psrt::PSRT_LEVEL::merge
