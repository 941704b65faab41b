// What a rotation looks up instead of computing: its flips, and the first stages of decoding 1 or 2 bits.
#pragma once

#include "format.h"
#include "simd.h"

namespace psrt::PSRT_LEVEL::rotate {

// Eight lanes for each value of a byte.
struct alignas(32) ByteTable {
  float rows[256][8];

  // An offset is 32 times a byte. Scaling many bytes together saves an instruction in every look-up.
  const float* at(uint16_t offset) const {
    return reinterpret_cast<const float*>(reinterpret_cast<const uint8_t*>(rows) + offset);
  }
};

// The offsets of four bytes, 16 bits each.
inline uint64_t four_offsets(uint32_t bytes) {
  const uint64_t pairs = (bytes | uint64_t(bytes) << 16) & 0x0000ffff0000ffffull;
  return ((pairs | pairs << 8) & 0x00ff00ff00ff00ffull) << 5;
}

// The stages of the transform below `span`, on one row.
constexpr void transform_row(float (&row)[8], int span) {
  for (int step = 1; step < span; step *= 2)
    for (int i = 0; i < 8; ++i)
      if (!(i & step)) {
        const float sum = row[i] + row[i + step];
        row[i + step] = row[i] - row[i + step];
        row[i] = sum;
      }
}

constexpr ByteTable make_signed(float size, int span) {
  ByteTable table{};
  for (int byte = 0; byte < 256; ++byte) {
    for (int i = 0; i < 8; ++i) table.rows[byte][i] = byte >> i & 1 ? -size : size;
    transform_row(table.rows[byte], span);
  }
  return table;
}

constexpr ByteTable make_two_bit_fours() {
  ByteTable table{};
  for (int byte = 0; byte < 256; ++byte) {
    float (&row)[8] = table.rows[byte];
    for (int i = 0; i < 4; ++i) row[i] = kGaussianLevels[1][byte >> (4 + i) & 1] * (byte >> i & 1 ? -1.0f : 1.0f);
    transform_row(row, 4);
    for (int i = 0; i < 4; ++i) row[4 + i] = -row[i];
  }
  return table;
}

inline constexpr ByteTable kSigns = make_signed(1, 1);
// The transform of eight 1-bit codes.
inline constexpr ByteTable kOneBitEights = make_signed(kGaussianLevels[0][0], 8);
// The transform of four 2-bit codes (signs in the low four bits, sizes in the high four), then its negation.
inline constexpr ByteTable kTwoBitFours = make_two_bit_fours();

// The flips of a vector's lanes, as +1 or -1.
struct FlipSigns {
  const uint16_t* offsets;
  Lanes operator[](size_t vector) const { return load(kSigns.at(offsets[vector])); }
};

// Writes an offset in kSigns for each eight elements. `first` and `count` are multiples of 32.
PSRT_INLINE void draw_flips(uint64_t stream, int pass, size_t first, size_t count, uint16_t* offsets) {
  size_t done = 0;
#ifdef __AVX2__
  // flips_from for four words at once.
  typedef uint64_t Words __attribute__((vector_size(32)));
  constexpr uint64_t kGamma = 0x9e3779b97f4a7c15ull;
  Words states = stream + (2 * (first / 64) + pass + 1) * kGamma + Words{0, 2 * kGamma, 4 * kGamma, 6 * kGamma};
  for (const size_t end = first % 64 ? 0 : count / 256 * 256; done < end; done += 256, states += 8 * kGamma) {
    Words z = (states ^ states >> 30) * 0xbf58476d1ce4e5b9ull;
    z = (z ^ z >> 27) * 0x94d049bb133111ebull;
    const __m256i bytes = __m256i(z ^ z >> 31);
    write(offsets + done / 8, _mm256_slli_epi16(_mm256_cvtepu8_epi16(_mm256_castsi256_si128(bytes)), 5));
    write(offsets + done / 8 + 16, _mm256_slli_epi16(_mm256_cvtepu8_epi16(_mm256_extracti128_si256(bytes, 1)), 5));
  }
#endif
  while (done < count) {
    const size_t end = std::min(count, done + 64 - (first + done) % 64);
    for (uint64_t bits = flips_from(stream, pass, first + done); done < end; done += 32, bits >>= 32)
      write(offsets + done / 8, four_offsets(uint32_t(bits)));
  }
}

class Flips {
 public:
  Flips(uint64_t stream, int pass, size_t first, size_t count) { draw_flips(stream, pass, first, count, offsets_); }
  FlipSigns from(size_t element) const { return {offsets_ + element / 8}; }

 private:
  alignas(32) uint16_t offsets_[kMaxScaledBlock / 8];
};

// Writes the offsets in kTwoBitFours of each eight codes' low and high halves.
PSRT_INLINE void find_fours(const uint8_t* signs, const uint8_t* sizes, size_t plane, uint16_t* low, uint16_t* high) {
  size_t i = 0;
#ifdef __AVX2__
  for (; i + 16 <= plane; i += 16) {
    const __m256i sign = _mm256_cvtepu8_epi16(read<__m128i>(signs + i));
    const __m256i size = _mm256_cvtepu8_epi16(read<__m128i>(sizes + i));
    const __m256i crossed = _mm256_and_si256(_mm256_xor_si256(_mm256_srli_epi16(sign, 4), size), _mm256_set1_epi16(15));
    write(low + i, _mm256_slli_epi16(_mm256_xor_si256(sign, _mm256_slli_epi16(crossed, 4)), 5));
    write(high + i, _mm256_slli_epi16(_mm256_xor_si256(size, crossed), 5));
  }
#endif
  for (; i < plane; i += 4) {
    constexpr uint32_t kLow = 0x0f0f0f0f;
    const uint32_t sign = read<uint32_t>(signs + i), size = read<uint32_t>(sizes + i);
    write(low + i, four_offsets((sign & kLow) | (size & kLow) << 4));
    write(high + i, four_offsets((sign >> 4 & kLow) | (size & ~kLow)));
  }
}

}  // namespace psrt::PSRT_LEVEL::rotate
