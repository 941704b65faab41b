// What each instruction set's build of kernels.cpp provides. Callers have checked every length.
#pragma once

#include <utility>

#include "format.h"

namespace psrt {

enum class Dtype { float16, bfloat16, float32, float64, int8, int16, int32, int64, uint8, uint16, uint32, uint64 };
enum class Op { sum, prod, min, max, band, bor, bxor };

struct Operand {
  const uint8_t* data;
  float weight;
};

// out = (weighted sources combined in order) / divisor. `out` may be one of the sources.
struct Reduction {
  Dtype dtype;
  Op op;
  const Operand* sources;
  size_t source_count;
  float divisor;
  uint8_t* out;
  size_t count;
};

struct Source {
  BlockReader reader;
  float weight;
  uint64_t stream;
};

// What all senders of a round have in common.
struct Round {
  uint64_t shared_stream = 0;
  const uint8_t* ranges = nullptr;  // grid: an fp32 for each block of the whole tensor
  float loss_scale = 1;
};

// A sender's state for the elements at hand. Any array may be absent; a round reads one copy and writes the next.
//   m' = momentum_factor * m + g;  x = gain * (look_ahead ? g + look_ahead * m' : m') + residual_factor * e;  e' = x - sent
struct Memory {
  const float* residual = nullptr;
  float* next_residual = nullptr;
  float residual_factor = 1;
  const float* momentum = nullptr;
  float* next_momentum = nullptr;
  float momentum_factor = 0, look_ahead = 0, gain = 1;
  bool clears_sent = false;  // m' is zero wherever something was sent

  bool any() const { return residual || next_residual || next_momentum || gain != 1; }
};

// out = encode(memory applied to the weighted sum of the decoded sources / divisor), for elements [first, first + count).
struct Transcoding {
  Source* sources;
  size_t source_count;
  float divisor;
  const Format* format;
  uint64_t stream;
  uint8_t* out;
  size_t first, count;
  Round round;
  Memory memory;
};

constexpr size_t kCorrupt = ~size_t(0);
constexpr size_t kTile = 2048;  // elements worked on at a time, so that intermediates stay in L1
constexpr size_t kScratchFloats = 3, kScratchPlaces = 2;  // in tiles

struct Scratch {
  float* floats;
  uint16_t* places;
};

inline size_t tile_length(const Transcoding& task) {
  size_t tile = std::max(kTile, task.format->block);
  for (size_t i = 0; i < task.source_count; ++i) tile = std::max(tile, task.sources[i].reader.format().block);
  return tile;
}

// matrix = transpose(left) * right. A product names the one that is computed from the other two.
enum class Product { left, right, matrix };

struct Factors {
  float *matrix, *left, *right;
  size_t rows, columns, rank;
};

// Whole blocks of `rotate`. `noise` is a share of the sum of a block's squares, and `floor` of that of its moments.
struct Denoising {
  const float* gradient;
  float* moment;
  size_t count, block;
  float noise, floor;
};

struct Kernels {
  const char* name;
  void (*reduce)(const Reduction&);
  size_t (*transcode)(const Transcoding&, Scratch);  // the bytes written, or kCorrupt
  bool (*all_finite)(Kind, const uint8_t* data, size_t count);
  void (*grid_ranges)(const Format&, const float* x, size_t count, uint64_t shared_stream, float* ranges);
  void (*multiply)(Product, const Factors&);
  void (*orthonormalise)(float* vectors, size_t rank, size_t length);
  void (*denoise)(const Denoising&);
  double (*squared_norm)(const float* x, size_t count);
};

namespace portable { extern const Kernels kernels; }
namespace avx2 { extern const Kernels kernels; }

}  // namespace psrt
