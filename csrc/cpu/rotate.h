// rotate: random sign flips, a Walsh-Hadamard transform, and Lloyd-Max levels with an unbiasing scale.
#pragma once

#include <new>

#include "kernels.h"
#include "rotate_encode.h"
#include "rotate_sum.h"
#include "row_mask.h"

namespace psrt::PSRT_LEVEL::rotate {

constexpr size_t kUsualBlock = 256;  // the codec's default, which has code of its own

struct Coder {
  void (*encode)(const Runs&, uint64_t stream, const float* x, uint8_t* out);
  void (*decode)(const Runs&, uint64_t stream, const uint8_t* in, float* x);
  void (*sum)(const Runs&, const Terms&, float* sum);
};

template <int Bits, size_t Length>
inline constexpr Coder kCoder = {encode_runs<Bits, Length>, decode_runs<Bits, Length>, sum_runs<Bits, Length>};

inline const Coder& coder_for(int bits, size_t length) {
  static constexpr Coder usual[] = {kCoder<1, kUsualBlock>, kCoder<2, kUsualBlock>,
                                  kCoder<3, kUsualBlock>, kCoder<4, kUsualBlock>};
  static constexpr Coder general[] = {kCoder<1, 0>, kCoder<2, 0>, kCoder<3, 0>, kCoder<4, 0>};
  return (length == kUsualBlock ? usual : general)[bits - 1];
}

// Whole blocks that are coded together, or a tensor's short last one.
struct Batch {
  size_t first, blocks, length;  // the length of each block
  size_t body, stride;           // a block's bytes without its row mask, and with it

  Batch(const Format& format, size_t from, size_t left)
      : first(from), blocks(std::max<size_t>(std::min(left, kBatch) / format.block, 1)),
        length(std::min(format.block, left)), body(format.body_bytes(length, 0)), stride(body + format.mask_bytes()) {}

  size_t elements() const { return blocks * length; }
};

// Padding would bias a short block, so it is cut into falling powers of two and a dense rest.
template <class Rotated, class Dense>
inline void for_each_length(const Format& format, const Batch& batch, Rotated rotated, Dense dense) {
  size_t element = 0, byte = 0;
  for (size_t length = format.block; length >= kMinRotation && element < batch.length; length /= 2) {
    if (!(batch.length & length)) continue;
    rotated(element, byte, Runs{batch.first + element, length, batch.blocks, batch.stride, format.passes});
    element += length;
    byte += 4 + length / 8 * format.bits;
  }
  if (element < batch.length) dense(element, byte, batch.length - element);
}

// Any number of blocks, with their row masks. Returns the bytes written.
inline size_t encode(const Format& format, const float* x, size_t first, size_t count, uint64_t stream, uint8_t* out) {
  const uint8_t* const start = out;
  for (size_t done = 0; done < count;) {
    const Batch batch(format, first + done, count - done);
    for_each_length(
        format, batch,
        [&](size_t i, size_t byte, const Runs& runs) {
          coder_for(format.bits, runs.length).encode(runs, stream, x + done + i, out + byte);
        },
        [&](size_t i, size_t byte, size_t n) { std::memcpy(out + byte, x + done + i, 4 * n); });
    for (size_t b = 0; b < batch.blocks; ++b, done += batch.length, out += batch.stride)
      if (batch.stride > batch.body) row_mask::record(format, x + done, first + done, batch.length, out + batch.body);
  }
  return size_t(out - start);
}

// Moves past a batch. Returns its bytes, or null if the payload is truncated.
inline const uint8_t* take(BlockReader& reader, const Batch& batch) {
  const Format& format = reader.format();
  const size_t bytes = batch.blocks * batch.stride, left = reader.left();
  if (left < bytes) return nullptr;
  const uint8_t* in = reader.next(batch.length).body;
  new (&reader) BlockReader(format, in + bytes, left - bytes);  // quicker than a step for each block
  return in;
}

// Any number of blocks, with their row masks. False if the payload is truncated.
inline bool decode(BlockReader& reader, size_t first, size_t count, uint64_t stream, float* x) {
  const Format& format = reader.format();
  for (size_t done = 0; done < count;) {
    const Batch batch(format, first + done, count - done);
    const uint8_t* in = take(reader, batch);
    if (!in) return false;
    for_each_length(
        format, batch,
        [&](size_t i, size_t byte, const Runs& runs) {
          coder_for(format.bits, runs.length).decode(runs, stream, in + byte, x + done + i);
        },
        [&](size_t i, size_t byte, size_t n) { std::memcpy(x + done + i, in + byte, 4 * n); });
    for (size_t b = 0; b < batch.blocks; ++b, done += batch.length, in += batch.stride)
      if (batch.stride > batch.body) row_mask::apply(format, in + batch.body, first + done, batch.length, x + done);
  }
  return true;
}

// Whether the source's next batch is all there, and masks no row.
inline bool is_plain(BlockReader reader, const Batch& batch) {
  if (reader.left() < batch.blocks * batch.stride) return false;
  const uint8_t* in = reader.next(batch.length).body;
  uint8_t zero_rows = 0;
  for (size_t i = batch.body; i < batch.stride; ++i)
    for (size_t b = 0; b < batch.blocks; ++b) zero_rows |= in[b * batch.stride + i];
  return !zero_rows;
}

// Writes the weighted sum of the sources over the divisor, as far as they are whole and unmasked blocks of one rotate
// format. Returns the elements done.
inline size_t sum_alike(const Transcoding& task, size_t first, size_t count, float* sum) {
  Source *const begin = task.sources, *const end = begin + task.source_count;
  const Format& format = begin->reader.format();
  const auto alike = [&](const Source& source) {
    const Format& other = source.reader.format();
    return other.kind == Kind::rotate && other.block == format.block && other.bits == format.bits &&
           other.passes == format.passes && other.row_width == format.row_width;
  };
  if (!std::all_of(begin, end, alike)) return 0;

  size_t done = 0;
  while (count - done >= format.block) {
    const Batch batch(format, first + done, count - done);
    if (!std::all_of(begin, end, [&](const Source& source) { return is_plain(source.reader, batch); })) break;
    const Runs runs{batch.first, batch.length, batch.blocks, batch.stride, format.passes};
    for (Source* source = begin; source < end;) {
      const bool continues = source != begin;
      Term terms[kMaxTerms];
      size_t taken = 0;
      for (; taken < kMaxTerms && source < end; ++source)
        terms[taken++] = {take(source->reader, batch), source->stream, source->weight};
      const Divisor divisor(source == end ? task.divisor : 1);
      coder_for(format.bits, format.block).sum(runs, {terms, taken, continues, divisor}, sum + done);
    }
    done += batch.elements();
  }
  return done;
}

}  // namespace psrt::PSRT_LEVEL::rotate
