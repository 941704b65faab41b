// Decodes runs of `rotate`.
#pragma once

#include "rotate_runs.h"

namespace psrt::PSRT_LEVEL::rotate {

// One payload's runs on their way to being decoded.
template <int Bits, size_t Length>
class Decoder {
 public:
  PSRT_INLINE void prepare(const Runs& runs, uint64_t stream, const uint8_t* in) {
    runs_ = &runs;
    stream_ = stream;
    in_ = in;
    const size_t plane = length() / 8;
    draw_flips(stream, 0, runs.first, runs.count * length(), flips_);
    for (size_t r = 0; Bits == 2 && r < runs.count; ++r)
      find_fours(codes(r), codes(r) + plane, plane, low_ + r * plane, high_ + r * plane);
  }

  // Returns the scale of run `r`. Unless that is 0, y becomes its transform, short of the last two stages.
  // The scale is read once, since a peer may change shared memory at any time.
  PSRT_INLINE float begin(size_t r, float* y) const {
    const float scale = read<float>(in_ + r * runs_->stride);
    if (scale == 0) return 0;
    transform_levels(r, y);
    if (runs_->passes == 2) rotate_again(y, length(), Flips(stream_, 1, runs_->first + r * length(), length()).from(0));
    return scale;
  }

  FlipSigns flips(size_t r) const { return {flips_ + r * (length() / 8)}; }

 private:
  size_t length() const { return Length ? Length : runs_->length; }
  const uint8_t* codes(size_t r) const { return in_ + r * runs_->stride + 4; }

  PSRT_INLINE void transform_levels(size_t r, float* y) const {
    const size_t plane = length() / 8;
    const uint8_t* bytes = codes(r);
    if constexpr (Bits == 1) {
      hadamard::begin<hadamard::Eights::transformed>(y, length(), [=](size_t v) { return load(kOneBitEights.rows[bytes[v]]); });
    } else if constexpr (Bits == 2) {
      const uint16_t *low = low_ + r * plane, *high = high_ + r * plane;
      hadamard::begin<hadamard::Eights::transformed>(
          y, length(), [=](size_t v) { return load_twice(kTwoBitFours.at(low[v])) + load(kTwoBitFours.at(high[v])); });
    } else {
      constexpr int kMagnitudes = 1 << (Bits - 1);
      Lanes levels[kMagnitudes];
      for (int k = 0; k < kMagnitudes; ++k) levels[k] = splat(kGaussianLevels[Bits - 1][k]);
      hadamard::begin<hadamard::Eights::raw>(y, length(), [&](size_t v) {
        Lanes masks[Bits];
        for (int bit = 0; bit < Bits; ++bit) masks[bit] = signs_from(bytes[bit * plane + v]);
        return look_up<Bits - 1, 1>(levels, masks + 1) ^ masks[0];
      });
    }
  }

  static constexpr size_t kVectors = (Length ? kBatch : kMaxScaledBlock) / 8;
  alignas(32) uint16_t flips_[kVectors], low_[kVectors], high_[kVectors];
  const Runs* runs_;
  uint64_t stream_;
  const uint8_t* in_;
};

template <int Bits, size_t Length>
inline void decode_runs(const Runs& runs, uint64_t stream, const uint8_t* in, float* x) {
  const size_t length = Length ? Length : runs.length, count = runs.count;
  Decoder<Bits, Length> decoder;
  decoder.prepare(runs, stream, in);
  alignas(32) float y[kMaxScaledBlock];
  float scales[kMaxRuns];
  for (size_t r = 0; r < count; ++r) scales[r] = decoder.begin(r, y + r * length);
  for (size_t r = 0; r < count; ++r, x += length) {
    const Lanes scale = splat(scales[r]);
    const FlipSigns flips = decoder.flips(r);
    if (scales[r] == 0) std::memset(x, 0, 4 * length);
    else hadamard::finish(y + r * length, length, [=](size_t v, Lanes a) { store(x + 8 * v, a * flips[v] * scale); });
  }
}

}  // namespace psrt::PSRT_LEVEL::rotate
