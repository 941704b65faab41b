// rotate: random sign flips, a Walsh-Hadamard transform, and Lloyd-Max levels with an unbiasing scale.
#pragma once

#include "block_range.h"
#include "format.h"

namespace psrt::PSRT_LEVEL::rotate {

struct Flips {
  uint8_t bytes[kMaxScaledBlock / 8];

  Flips(uint64_t stream, int pass, size_t first, size_t count) {
    for (size_t done = 0; done < count; done += 64)
      write(bytes + done / 8, flips_from(stream, pass, first + done));
  }

  Lanes at(size_t element) const { return signs_from(bytes[element / 8]); }
};

template <int N>
inline void butterflies(Lanes (&v)[N]) {
#pragma GCC unroll 8
  for (int span = 1; span < N; span *= 2)
#pragma GCC unroll 8
    for (int i = 0; i < N; ++i)
      if (!(i & span)) {
        const Lanes sum = v[i] + v[i + span];
        v[i + span] = v[i] - v[i + span];
        v[i] = sum;
      }
}

template <int N>
inline void wide_stages(float* y, size_t count, size_t span) {
  for (size_t base = 0; base < count; base += N * span)
    for (size_t i = base; i < base + span; i += 8) {
      Lanes v[N];
      for (int k = 0; k < N; ++k) v[k] = load(y + i + k * span);
      butterflies(v);
      for (int k = 0; k < N; ++k) store(y + i + k * span, v[k]);
    }
}

// y = H x without normalisation, where `input(i)` gives elements i to i + 7 of x.
template <class Input>
inline void hadamard(float* y, size_t count, Input input) {
  for (size_t i = 0; i < count; i += 32) {
    Lanes v[4];
#pragma GCC unroll 4
    for (int k = 0; k < 4; ++k) v[k] = hadamard8(input(i + 8 * k));
    butterflies(v);
    for (int k = 0; k < 4; ++k) store(y + i + 8 * k, v[k]);
  }
  size_t span = 32;
  for (; span * 8 <= count; span *= 8) wide_stages<8>(y, count, span);
  if (span * 4 == count) wide_stages<4>(y, count, span);
  if (span * 2 == count) wide_stages<2>(y, count, span);
}

// table[index * Stride], where the sign bits of `masks` spell the index, highest bit first.
template <int Depth, int Stride>
inline Lanes look_up(const Lanes* table, const Lanes* masks) {
  if constexpr (Depth == 0) {
    return table[0];
  } else {
    return where_signed(masks[0], look_up<Depth - 1, Stride>(table + (Stride << (Depth - 1)), masks + 1),
                        look_up<Depth - 1, Stride>(table, masks + 1));
  }
}

// Binary search for the nearest level: one mask per bit of its index.
template <int Depth, int Found = 0>
inline void search(Lanes value, const Lanes* bounds, Lanes* masks) {
  if constexpr (Found < Depth) {
    constexpr int stride = 1 << (Depth - Found);
    masks[Found] = value > look_up<Found, stride>(bounds + stride / 2 - 1, masks);
    search<Depth, Found + 1>(value, bounds, masks);
  }
}

template <int Bits>
inline void encode_run(const float* x, size_t first, size_t count, int passes, uint64_t stream, uint8_t* out) {
  constexpr int kMagnitudes = 1 << (Bits - 1);
  const size_t plane = count / 8;
  uint8_t* __restrict codes = out + 4;
  const BlockRange range = range_of(x, count);
  if (!range.regular()) {
    write(out, range.irregular_scale());
    std::memset(codes, 0, plane * Bits);
    return;
  }

  alignas(32) float y[kMaxScaledBlock];
  const Lanes inverse_unit = splat(range.inverse_unit());
  const Flips flips(stream, 0, first, count);
  Lanes squares = splat(0);
  hadamard(y, count, [&](size_t i) {
    const Lanes value = load(x + i) * inverse_unit;
    squares = squares + value * value;
    return value ^ flips.at(i);
  });
  if (passes == 2) {
    const Flips again(stream, 1, first, count);
    hadamard(y, count, [&](size_t i) { return load(y + i) ^ again.at(i); });
  }

  const float energy = total(squares);
  const float deviation = std::sqrt(passes == 2 ? energy * float(count) : energy);
  const float* level = kGaussianLevels[Bits - 1];
  Lanes levels[kMagnitudes], bounds[kMagnitudes];
  for (int k = 0; k < kMagnitudes; ++k) levels[k] = splat(level[k]);
  for (int k = 0; k + 1 < kMagnitudes; ++k) bounds[k] = splat(bound_after(level + k, deviation));

  Lanes products[2] = {splat(0), splat(0)};
  for (size_t pair = 0; pair < plane; pair += 2)
#pragma GCC unroll 2
    for (size_t half = 0; half < 2; ++half) {
      const size_t byte = pair + half;
      const Lanes value = load(y + 8 * byte), size = magnitude(value);
      Lanes masks[Bits] = {value};
      search<Bits - 1>(size, bounds, masks + 1);
      for (int bit = 0; bit < Bits; ++bit) codes[bit * plane + byte] = sign_bits(masks[bit]);
      products[half] = products[half] + size * look_up<Bits - 1, 1>(levels, masks + 1);
    }
  write(out, energy / total(products[0] + products[1]) * range.unit());
}

template <int Bits>
inline void decode_run(const uint8_t* in, size_t first, size_t count, int passes, uint64_t stream, float* x) {
  constexpr int kMagnitudes = 1 << (Bits - 1);
  const float scale = read<float>(in);
  if (scale == 0) {
    std::memset(x, 0, 4 * count);
    return;
  }
  const size_t plane = count / 8;
  Lanes levels[kMagnitudes];
  for (int k = 0; k < kMagnitudes; ++k) levels[k] = splat(kGaussianLevels[Bits - 1][k]);

  alignas(32) float y[kMaxScaledBlock];
  hadamard(y, count, [&](size_t i) {
    Lanes masks[Bits];
    for (int bit = 0; bit < Bits; ++bit) masks[bit] = signs_from(in[4 + bit * plane + i / 8]);
    return look_up<Bits - 1, 1>(levels, masks + 1) ^ masks[0];
  });
  if (passes == 2) {
    const Flips again(stream, 1, first, count);
    hadamard(y, count, [&](size_t i) { return load(y + i) ^ again.at(i); });
  }
  const Flips flips(stream, 0, first, count);
  for (size_t i = 0; i < count; i += 8) store(x + i, (load(y + i) ^ flips.at(i)) * splat(scale));
}

// Padding would bias a short block, so it is cut into falling powers of two and a dense rest.
template <class Rotated, class Dense>
inline void for_each_run(const Format& format, size_t count, Rotated rotated, Dense dense) {
  size_t element = 0, byte = 0;
  for (size_t length = format.block; length >= kMinRotation && element < count; length /= 2) {
    if (!(count & length)) continue;
    rotated(element, byte, length);
    element += length;
    byte += 4 + length / 8 * format.bits;
  }
  if (element < count) dense(element, byte, count - element);
}

inline void encode(const Format& format, const float* x, size_t first, size_t count, uint64_t stream, uint8_t* out) {
  static constexpr decltype(&encode_run<1>) by_bits[] = {encode_run<1>, encode_run<2>, encode_run<3>, encode_run<4>};
  for_each_run(
      format, count,
      [&](size_t i, size_t byte, size_t n) { by_bits[format.bits - 1](x + i, first + i, n, format.passes, stream, out + byte); },
      [&](size_t i, size_t byte, size_t n) { std::memcpy(out + byte, x + i, 4 * n); });
}

inline void decode(const Format& format, const uint8_t* in, size_t first, size_t count, uint64_t stream, float* x) {
  static constexpr decltype(&decode_run<1>) by_bits[] = {decode_run<1>, decode_run<2>, decode_run<3>, decode_run<4>};
  for_each_run(
      format, count,
      [&](size_t i, size_t byte, size_t n) { by_bits[format.bits - 1](in + byte, first + i, n, format.passes, stream, x + i); },
      [&](size_t i, size_t byte, size_t n) { std::memcpy(x + i, in + byte, 4 * n); });
}

}  // namespace psrt::PSRT_LEVEL::rotate
