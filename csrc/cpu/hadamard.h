// The Walsh-Hadamard transform, without normalisation. Stages run from the shortest span up, which fixes every rounding.
// Lengths count elements. Inputs and outputs are called with the number of a vector of eight.
#pragma once

#include "simd.h"

namespace psrt::PSRT_LEVEL::hadamard {

// Whether an input's lanes are transformed already.
enum class Eights { raw, transformed };

// The stages across the vectors. The first `Fused` of them leave their differences to the multipliers, to spread the load.
template <int Fused, int N>
PSRT_INLINE void butterflies(Lanes (&v)[N]) {
  PSRT_UNROLL for (int step = 1; step < N; step *= 2)
    PSRT_UNROLL for (int k = 0; k < N; ++k)
      if (!(k & step)) {
        const Lanes a = v[k], b = v[k + step];
        v[k] = a + b;
        v[k + step] = step < 1 << Fused ? fused_difference(a, b) : a - b;
      }
}

// The stages across N vectors that lie `span` vectors apart.
template <int N, Eights Given = Eights::transformed, class Input, class Output>
PSRT_INLINE void stages(size_t length, size_t span, Input input, Output output) {
  for (size_t base = 0; base < length / 8; base += N * span)
    for (size_t i = base; i < base + span; ++i) {
      Lanes v[N];
      PSRT_UNROLL for (int k = 0; k < N; ++k) v[k] = input(i + k * span);
      if constexpr (Given == Eights::raw) hadamard8(v);
      butterflies<N == 8 ? 2 : 0>(v);
      PSRT_UNROLL for (int k = 0; k < N; ++k) output(i + k * span, v[k]);
    }
}

struct From {
  const float* y;
  Lanes operator()(size_t vector) const { return load(y + 8 * vector); }
};

struct Into {
  float* y;
  void operator()(size_t vector, Lanes value) const { store(y + 8 * vector, value); }
};

// The stages from `span` up, short of the last two.
inline void middle(float* y, size_t length, size_t span) {
  for (; span * 256 <= length; span *= 8) stages<8>(length, span, From{y}, Into{y});
  if (span * 128 == length) stages<4>(length, span, From{y}, Into{y});
  if (span * 64 == length) stages<2>(length, span, From{y}, Into{y});
}

// All but the last two stages. The input is read in order.
template <Eights Given, class Input>
PSRT_INLINE void begin(float* y, size_t length, Input input) {
  if (length == 32) return stages<1, Given>(32, 1, input, Into{y});
  if (length == 64) return stages<2, Given>(64, 1, input, Into{y});
  if (length == 128) return stages<4, Given>(128, 1, input, Into{y});
  stages<8, Given>(length, 1, input, Into{y});
  if (length > 256) middle(y, length, 8);
}

// The last two stages.
template <class Output>
PSRT_INLINE void finish(const float* y, size_t length, Output output) {
  stages<4>(length, length / 32, From{y}, output);
}

template <class Input>
PSRT_INLINE void transform(float* y, size_t length, Input input) {
  begin<Eights::raw>(y, length, input);
  finish(y, length, Into{y});
}

}  // namespace psrt::PSRT_LEVEL::hadamard
