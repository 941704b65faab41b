// Decode, add and encode, a tile at a time. A worker's encode and decode and a server's fold are all this.
#pragma once

#include "casts.h"
#include "kernels.h"
#include "onebit.h"
#include "rotate.h"
#include "row_mask.h"
#include "topk.h"

namespace psrt::PSRT_LEVEL {

struct Tile { size_t first, count; };

template <class Byte, class Visit>
inline void for_each_block(const Format& format, Tile tile, Byte* payload, Visit visit) {
  const size_t mask_bytes = format.mask_bytes(), whole = format.body_bytes(format.block);
  for (size_t i = 0; i < tile.count; i += format.block, payload += whole + mask_bytes) {
    const size_t count = std::min(format.block, tile.count - i);
    const size_t body = count == format.block ? whole : format.body_bytes(count);
    visit(i, count, payload, mask_bytes ? payload + body : nullptr);
  }
}

inline void encode(const Format& format, Tile tile, uint64_t stream, const float* x, uint8_t* out, float* scratch) {
  if (format.dense()) return narrow(format.kind, x, out, tile.count);
  for_each_block(format, tile, out, [&](size_t i, size_t count, uint8_t* body, uint8_t* mask) {
    if (format.kind == Kind::rotate) rotate::encode(format, x + i, tile.first + i, count, stream, body);
    if (format.kind == Kind::onebit) onebit::encode(x + i, count, body);
    if (format.kind == Kind::topk) topk::encode(x + i, count, format.kept(count), body, scratch);
    if (mask) row_mask::record(format, x + i, tile.first + i, count, mask);
  });
}

inline bool add_sparse(const Format& format, Tile tile, const uint8_t* in, float weight, float* x) {
  bool sound = true;
  for_each_block(format, tile, in, [&](size_t i, size_t count, const uint8_t* body, const uint8_t*) {
    sound &= topk::add(body, count, format.kept(count), weight, x + i);
  });
  return sound;
}

inline bool decode(const Format& format, Tile tile, uint64_t stream, const uint8_t* in, float* x) {
  if (format.dense()) {
    widen(format.kind, in, x, tile.count);
    return true;
  }
  if (format.kind == Kind::topk) {
    std::memset(x, 0, 4 * tile.count);
    return add_sparse(format, tile, in, 1, x);
  }
  for_each_block(format, tile, in, [&](size_t i, size_t count, const uint8_t* body, const uint8_t* mask) {
    if (format.kind == Kind::rotate) rotate::decode(format, body, tile.first + i, count, stream, x + i);
    if (format.kind == Kind::onebit) onebit::decode(body, count, x + i);
    if (mask) row_mask::apply(format, mask, tile.first + i, count, x + i);
  });
  return true;
}

inline void add_weighted(float* __restrict sum, const void* __restrict addend, float weight, size_t count) {
  for (size_t i = 0; i < count; ++i) sum[i] += weight * read<float>(static_cast<const uint8_t*>(addend) + 4 * i);
}

inline bool sum_sources(const Transcoding& task, Tile tile, float* sum, float* decoded) {
  for (size_t s = 0; s < task.source_count; ++s) {
    const Source& source = task.sources[s];
    const Format& format = *source.format;
    const uint8_t* in = source.data + format.payload_bytes(tile.first - task.first);
    const float weight = source.weight;
    if (s == 0) {
      if (!decode(format, tile, source.stream, in, sum)) return false;
      if (weight != 1)
        for (size_t i = 0; i < tile.count; ++i) sum[i] *= weight;
    } else if (format.kind == Kind::topk) {
      if (!add_sparse(format, tile, in, weight, sum)) return false;
    } else if (format.kind == Kind::float32) {
      add_weighted(sum, in, weight, tile.count);
    } else {
      decode(format, tile, source.stream, in, decoded);
      add_weighted(sum, decoded, weight, tile.count);
    }
  }
  if (const float divisor = task.divisor; divisor != 1)
    for (size_t i = 0; i < tile.count; ++i) sum[i] /= divisor;
  return true;
}

inline bool is_float_array(const Format& format, const uint8_t* data) {
  return format.kind == Kind::float32 && reinterpret_cast<uintptr_t>(data) % alignof(float) == 0;
}

inline bool transcode(const Transcoding& task, float* scratch) {
  const size_t length = tile_length(task);
  float *sum = scratch, *decoded = scratch + length, *spare = scratch + 2 * length;
  const Format& format = *task.format;
  const Source& head = task.sources[0];
  const Tile whole{task.first, task.count};

  // A plain encode or decode needs no copy through the tile.
  if (task.source_count == 1 && head.weight == 1 && task.divisor == 1 && !task.residual) {
    if (is_float_array(*head.format, head.data) && head.data != task.out) {
      encode(format, whole, task.stream, reinterpret_cast<const float*>(head.data), task.out, spare);
      return true;
    }
    if (is_float_array(format, task.out) && head.data != task.out && head.format->kind != Kind::topk)
      return decode(*head.format, whole, head.stream, head.data, reinterpret_cast<float*>(task.out));
  }

  for (size_t done = 0; done < task.count; done += length) {
    const Tile tile{task.first + done, std::min(length, task.count - done)};
    uint8_t* out = task.out + format.payload_bytes(done);
    if (!sum_sources(task, tile, sum, decoded)) return false;
    if (task.residual) add_weighted(sum, task.residual + 4 * done, 1, tile.count);
    encode(format, tile, task.stream, sum, out, spare);
    if (task.residual) {
      if (!decode(format, tile, task.stream, out, decoded)) return false;
      uint8_t* __restrict left = task.next_residual + 4 * done;
      for (size_t i = 0; i < tile.count; ++i) write(left + 4 * i, sum[i] - decoded[i]);
    }
  }
  return true;
}

}  // namespace psrt::PSRT_LEVEL
