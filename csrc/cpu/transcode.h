// Decode, add and encode, a tile at a time. A worker's encode and decode and a server's fold are all this.
#pragma once

#include "divisor.h"
#include "merges.h"

namespace psrt::PSRT_LEVEL {

inline void add_weighted(float* __restrict sum, const void* __restrict addend, float weight, size_t count) {
  for (size_t i = 0; i < count; ++i) sum[i] += weight * read<float>(static_cast<const uint8_t*>(addend) + 4 * i);
}

inline void multiply(float* x, float factor, size_t count) {
  for (size_t i = 0; factor != 1 && i < count; ++i) x[i] *= factor;
}

inline bool sum_sources(const Transcoding& task, Tile tile, float* sum, float* decoded, Entries scratch) {
  const size_t done = rotate::sum_alike(task, tile.first, tile.count, sum);
  if (done == tile.count) return true;
  tile = {tile.first + done, tile.count - done};
  sum += done;
  for (size_t s = 0; s < task.source_count; ++s) {
    auto& [reader, weight, stream] = task.sources[s];
    if (s == 0) {
      if (!decode(reader, task.round, tile, stream, sum, scratch)) return false;
      multiply(sum, weight, tile.count);
    } else if (touches_few(reader.format())) {
      if (!add_sparse(reader, task.round, tile, weight, sum, scratch)) return false;
    } else if (reader.format().kind == Kind::float32) {
      add_weighted(sum, reader.next(tile.count).body, weight, tile.count);
    } else {
      if (!decode(reader, task.round, tile, stream, decoded, scratch)) return false;
      add_weighted(sum, decoded, weight, tile.count);
    }
  }
  Divisor(task.divisor).divide(sum, tile.count);
  return true;
}

inline void apply_memory(const Memory& memory, size_t done, size_t count, float* __restrict x) {
  if (memory.next_momentum) {
    float* next = memory.next_momentum + done;
    std::memcpy(next, x, 4 * count);
    if (memory.momentum) add_weighted(next, memory.momentum + done, memory.momentum_factor, count);
    if (memory.look_ahead) add_weighted(x, next, memory.look_ahead, count);
    else std::memcpy(x, next, 4 * count);
  }
  multiply(x, memory.gain, count);
  if (memory.residual) add_weighted(x, memory.residual + done, memory.residual_factor, count);
}

inline void update_memory(const Memory& memory, size_t done, size_t count, const float* x, const float* sent) {
  if (float* __restrict left = memory.next_residual)
    for (size_t i = 0; i < count; ++i) left[done + i] = x[i] - sent[i];
  if (float* __restrict momentum = memory.next_momentum; momentum && memory.clears_sent)
    for (size_t i = 0; i < count; ++i) momentum[done + i] = sent[i] != 0 ? 0 : momentum[done + i];
}

enum class Merge { none, integers, values, entries };

inline Merge merge_for(const Transcoding& task) {
  const Format& out = *task.format;
  const auto all = [&](auto test) {
    return std::all_of(task.sources, task.sources + task.source_count, [&](const Source& source) {
      return source.reader.format().block == out.block && test(source.reader.format());
    });
  };
  if (task.memory.any()) return Merge::none;
  if (out.kind == Kind::grid) {
    const auto alike = [&](const Format& in) { return in.kind == out.kind && in.bits == out.bits && in.row_width == out.row_width; };
    return all(alike) ? Merge::integers : Merge::none;
  }
  if (out.kind == Kind::randomk)
    return all([&](const Format& in) { return in.kind == out.kind && in.keep == out.keep; }) ? Merge::values : Merge::none;
  return out.sparse() && all([](const Format& in) { return in.sparse(); }) ? Merge::entries : Merge::none;
}

inline bool is_float_array(const Format& format, const uint8_t* data) {
  return format.kind == Kind::float32 && reinterpret_cast<uintptr_t>(data) % alignof(float) == 0;
}

inline bool needs_ranges(const Transcoding& task) {
  return task.format->kind == Kind::grid || std::any_of(task.sources, task.sources + task.source_count, [](const Source& source) {
           return source.reader.format().kind == Kind::grid;
         });
}

inline size_t transcode(const Transcoding& task, Scratch scratch) {
  const Format& format = *task.format;
  const Merge merging = merge_for(task);
  if (merging != Merge::integers && needs_ranges(task) && !task.round.ranges) return kCorrupt;
  const size_t room = tile_length(task), length = merging == Merge::none ? room : format.block;
  float *sum = scratch.floats, *decoded = sum + room;
  const Entries entries{decoded + room, scratch.places, 0}, more_entries{decoded, scratch.places + room, 0};
  Source& head = task.sources[0];
  const Tile whole{task.first, task.count};

  // A plain encode or decode needs no copy through the tile.
  if (task.source_count == 1 && head.weight == 1 && task.divisor == 1 && !task.memory.any() && task.count) {
    const Format& from = head.reader.format();
    const uint8_t* in = from.dense() ? BlockReader(head.reader).next(task.count).body : nullptr;
    if (in != task.out && is_float_array(from, in))
      return encode(format, task.round, whole, task.stream, reinterpret_cast<const float*>(head.reader.next(task.count).body),
                    task.out, entries);
    if (in != task.out && is_float_array(format, task.out) && !touches_few(from))
      return decode(head.reader, task.round, whole, head.stream, reinterpret_cast<float*>(task.out), entries) ? 4 * task.count : kCorrupt;
  }

  if (merging == Merge::entries) std::fill_n(sum, length, 0.0f);
  size_t written = 0;
  for (size_t done = 0; done < task.count; done += length) {
    const Tile tile{task.first + done, std::min(length, task.count - done)};
    uint8_t* out = task.out + written;
    size_t bytes = kCorrupt;
    if (merging == Merge::integers) bytes = merge::integers(task, tile, out);
    if (merging == Merge::values) bytes = merge::values(task, tile, out, more_entries, entries);
    if (merging == Merge::entries) bytes = merge::entries(task, tile, out, sum, more_entries, entries);
    if (merging == Merge::none && sum_sources(task, tile, sum, decoded, entries)) {
      apply_memory(task.memory, done, tile.count, sum);
      bytes = encode(format, task.round, tile, task.stream, sum, out, entries);
      if (task.memory.next_residual || task.memory.clears_sent) {
        BlockReader sent(format, out, bytes);
        if (!decode(sent, task.round, tile, task.stream, decoded, entries)) return kCorrupt;
        update_memory(task.memory, done, tile.count, sum, decoded);
      }
    }
    if (bytes == kCorrupt) return kCorrupt;
    written += bytes;
  }
  return written;
}

inline void grid_ranges(const Format& format, const float* x, size_t count, uint64_t shared_stream, float* ranges) {
  for (size_t i = 0; i < count; i += format.block)
    *ranges++ = grid::range_needed(x + i, i, std::min(format.block, count - i), shared_stream);
}

}  // namespace psrt::PSRT_LEVEL
