// The weighted sum of runs from several payloads, with the last stages, the sum and the division in registers.
#pragma once

#include "divisor.h"
#include "rotate_decode.h"

namespace psrt::PSRT_LEVEL::rotate {

constexpr size_t kMaxTerms = 4;  // payloads added in one pass, so that their intermediates stay in L1

struct Term {
  const uint8_t* in;
  uint64_t stream;
  float weight;
};

// sum = ((continues ? sum : nothing) + the weighted terms in order) / divisor.
struct Terms {
  const Term* terms;
  size_t count;
  bool continues;
  Divisor divisor;
};

// A term's run, once its decoding has begun.
struct Addend {
  FlipSigns flips;
  float scale, weight;
};

inline constexpr uint16_t kNoFlips[kMaxScaledBlock / 8] = {};

// `y` holds the addends' transforms one after another. Rounding is symmetric, so the flips may come after the products.
template <size_t Length, size_t Count, bool Weighted>
inline void finish_and_add(const Terms& terms, const Addend* addends, const float* y, size_t run_length, float* sum) {
  const size_t length = Length ? Length : run_length, span = length / 32;
  // Copies, which the compiler need not read again after each store.
  const Divisor divisor = terms.divisor;
  const bool continues = terms.continues;
  FlipSigns flips[Count];
  Lanes scales[Count];
  for (size_t t = 0; t < Count; ++t) flips[t] = addends[t].flips, scales[t] = splat(addends[t].scale);

  for (size_t i = 0; i < span; ++i) {
    Lanes sums[4];
    // Adding to -0 changes no number, not even a zero.
    PSRT_UNROLL for (int k = 0; k < 4; ++k) sums[k] = continues ? load(sum + 8 * (i + k * span)) : splat(-0.0f);
    PSRT_UNROLL for (size_t t = 0; t < Count; ++t) {
      Lanes v[4];
      PSRT_UNROLL for (int k = 0; k < 4; ++k) v[k] = load(y + t * length + 8 * (i + k * span));
      hadamard::butterflies<0>(v);
      PSRT_UNROLL for (int k = 0; k < 4; ++k) {
        const Lanes value = v[k] * scales[t];
        sums[k] = add_signed(sums[k], Weighted ? value * splat(addends[t].weight) : value, flips[t][i + k * span]);
      }
    }
    divisor.divide(sums);
    PSRT_UNROLL for (int k = 0; k < 4; ++k) store(sum + 8 * (i + k * span), sums[k]);
  }
}

template <size_t Length, bool Weighted>
inline constexpr decltype(&finish_and_add<0, 1, false>) kAdders[kMaxTerms] = {
    finish_and_add<Length, 1, Weighted>, finish_and_add<Length, 2, Weighted>,
    finish_and_add<Length, 3, Weighted>, finish_and_add<Length, 4, Weighted>};

template <int Bits, size_t Length>
inline void sum_runs(const Runs& runs, const Terms& terms, float* sum) {
  const size_t length = Length ? Length : runs.length;
  Decoder<Bits, Length> decoders[kMaxTerms];
  bool weighted = false;
  for (size_t t = 0; t < terms.count; ++t) {
    decoders[t].prepare(runs, terms.terms[t].stream, terms.terms[t].in);
    weighted |= terms.terms[t].weight != 1;
  }
  const auto add = (weighted ? kAdders<Length, true> : kAdders<Length, false>)[terms.count - 1];

  alignas(32) float y[kMaxTerms * (Length ? Length : kMaxScaledBlock)];
  for (size_t r = 0; r < runs.count; ++r, sum += length) {
    Addend addends[kMaxTerms];
    for (size_t t = 0; t < terms.count; ++t) {
      const float scale = decoders[t].begin(r, y + t * length);
      if (scale == 0) std::fill_n(y + t * length, length, 0.0f);  // such a run is +0 throughout, so it has no flips
      addends[t] = {scale == 0 ? FlipSigns{kNoFlips} : decoders[t].flips(r), scale, terms.terms[t].weight};
    }
    add(terms, addends, y, length, sum);
  }
}

}  // namespace psrt::PSRT_LEVEL::rotate
