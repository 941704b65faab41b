// Exact reductions of dense arrays, in source order. 16-bit floats accumulate in fp32; integers wrap.
#pragma once

#include <type_traits>

#include "casts.h"
#include "divisor.h"
#include "kernels.h"

namespace psrt::PSRT_LEVEL {

template <class T, class Combine>
inline void combine_each(T* __restrict into, const uint8_t* __restrict from, size_t count, Combine combine) {
  for (size_t i = 0; i < count; ++i) into[i] = T(combine(into[i], read<T>(from + sizeof(T) * i)));
}

template <class T>
inline void combine(Op op, T* into, const uint8_t* from, size_t count, float weight) {
  if (op == Op::min) return combine_each(into, from, count, [](T a, T b) { return b < a || b != b ? b : a; });
  if (op == Op::max) return combine_each(into, from, count, [](T a, T b) { return b > a || b != b ? b : a; });
  if constexpr (std::is_floating_point_v<T>) {
    if (op == Op::sum) combine_each(into, from, count, [w = T(weight)](T a, T b) { return a + w * b; });
    if (op == Op::prod) combine_each(into, from, count, [](T a, T b) { return a * b; });
  } else {
    using Wrapping = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;
    if (op == Op::sum) combine_each(into, from, count, [](T a, T b) { return Wrapping(a) + Wrapping(b); });
    if (op == Op::prod) combine_each(into, from, count, [](T a, T b) { return Wrapping(a) * Wrapping(b); });
    if (op == Op::band) combine_each(into, from, count, [](T a, T b) { return a & b; });
    if (op == Op::bor) combine_each(into, from, count, [](T a, T b) { return a | b; });
    if (op == Op::bxor) combine_each(into, from, count, [](T a, T b) { return a ^ b; });
  }
}

// `fetch(source, done, count)` gives a tile of a source as T; `deliver(tile, done, count)` stores the result.
template <class T, class Fetch, class Deliver>
inline void reduce_tiles(const Reduction& task, Fetch fetch, Deliver deliver, size_t start = 0) {
  alignas(32) T tile[kTile];
  for (size_t done = start; done < task.count; done += kTile) {
    const size_t count = std::min(kTile, task.count - done);
    std::memcpy(tile, fetch(task.sources[0], done, count), sizeof(T) * count);
    if (const T weight = T(task.sources[0].weight); weight != 1)
      for (size_t i = 0; i < count; ++i) tile[i] *= weight;
    for (size_t s = 1; s < task.source_count; ++s)
      combine(task.op, tile, fetch(task.sources[s], done, count), count, task.sources[s].weight);
    if (const T divisor = T(task.divisor); divisor != 1)
      for (size_t i = 0; i < count; ++i) tile[i] /= divisor;
    deliver(tile, done, count);
  }
}

template <class T>
inline void reduce_as(const Reduction& task, size_t start = 0) {
  reduce_tiles<T>(
      task, [](const Operand& source, size_t done, size_t) { return source.data + sizeof(T) * done; },
      [&](const T* tile, size_t done, size_t count) { std::memcpy(task.out + sizeof(T) * done, tile, sizeof(T) * count); }, start);
}

// The commonest case, in registers and with all sources streaming at once. It gives the bits that tiles would.
inline void sum_floats(const Reduction& task) {
  constexpr size_t kVectors = 4, kStep = 8 * kVectors;
  const size_t whole = task.count / kStep * kStep;
  const Divisor divisor(task.divisor);
  for (size_t done = 0; done < whole; done += kStep) {
    const auto term = [&](size_t s, size_t v) { return splat(task.sources[s].weight) * load(task.sources[s].data + 4 * (done + 8 * v)); };
    Lanes sums[kVectors];
    for (size_t v = 0; v < kVectors; ++v) sums[v] = term(0, v);
    for (size_t s = 1; s < task.source_count; ++s)
      for (size_t v = 0; v < kVectors; ++v) sums[v] = sums[v] + term(s, v);
    divisor.divide(sums);
    for (size_t v = 0; v < kVectors; ++v) store(task.out + 4 * (done + 8 * v), sums[v]);
  }
  reduce_as<float>(task, whole);
}

inline void reduce_halves(const Reduction& task, Kind kind) {
  alignas(32) float widened[kTile];
  reduce_tiles<float>(
      task,
      [&](const Operand& source, size_t done, size_t count) {
        widen(kind, source.data + 2 * done, widened, count);
        return reinterpret_cast<const uint8_t*>(widened);
      },
      [&](const float* tile, size_t done, size_t count) { narrow(kind, tile, task.out + 2 * done, count); });
}

inline void reduce(const Reduction& task) {
  switch (task.dtype) {
    case Dtype::float16: return reduce_halves(task, Kind::float16);
    case Dtype::bfloat16: return reduce_halves(task, Kind::bfloat16);
    case Dtype::float32: return task.op == Op::sum && task.source_count > 1 ? sum_floats(task) : reduce_as<float>(task);
    case Dtype::float64: return reduce_as<double>(task);
    case Dtype::int8: return reduce_as<int8_t>(task);
    case Dtype::int16: return reduce_as<int16_t>(task);
    case Dtype::int32: return reduce_as<int32_t>(task);
    case Dtype::int64: return reduce_as<int64_t>(task);
    case Dtype::uint8: return reduce_as<uint8_t>(task);
    case Dtype::uint16: return reduce_as<uint16_t>(task);
    case Dtype::uint32: return reduce_as<uint32_t>(task);
    case Dtype::uint64: return reduce_as<uint64_t>(task);
  }
}

}  // namespace psrt::PSRT_LEVEL
