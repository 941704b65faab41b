// What each instruction set's build of kernels.cpp provides. Callers have checked every length.
#pragma once

#include "format.h"

namespace psrt {

enum class Dtype { float16, bfloat16, float32, float64, int8, int16, int32, int64, uint8, uint16, uint32, uint64 };
enum class Op { sum, prod, min, max, band, bor, bxor };

struct Source {
  const uint8_t* data;
  float weight;
  const Format* format;  // transcode only
  uint64_t stream;       // transcode only
};

// out = (weighted sources combined in order) / divisor. `out` may be one of the sources.
struct Reduction {
  Dtype dtype;
  Op op;
  const Source* sources;
  size_t source_count;
  float divisor;
  uint8_t* out;
  size_t count;
};

// out = encode(weighted sum of the decoded sources / divisor + residual), for elements [first, first + count).
struct Transcoding {
  const Source* sources;
  size_t source_count;
  float divisor;
  const Format* format;
  uint64_t stream;
  uint8_t* out;
  size_t first, count;
  const uint8_t* residual;  // fp32, or null
  uint8_t* next_residual;
};

struct Kernels {
  const char* name;
  void (*reduce)(const Reduction&);
  bool (*transcode)(const Transcoding&, float* scratch);  // false for a corrupt payload
  bool (*all_finite)(Kind, const uint8_t* data, size_t count);
};

constexpr size_t kTile = 2048;  // elements worked on at a time, so that intermediates stay in L1
constexpr size_t kScratchTiles = 4;

inline size_t tile_length(const Transcoding& task) {
  size_t tile = std::max(kTile, task.format->block);
  for (size_t i = 0; i < task.source_count; ++i) tile = std::max(tile, task.sources[i].format->block);
  return tile;
}

namespace portable { extern const Kernels kernels; }
namespace avx2 { extern const Kernels kernels; }

}  // namespace psrt
