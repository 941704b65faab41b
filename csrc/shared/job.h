// What a launch is told, and what it reports. csrc/device writes these, and the kernels of csrc/cuda read them.
#pragma once

#include "blocks.h"

namespace psrt::gpu {

constexpr u32 kThreads = 512, kTile = 8 * kThreads;

// Consecutive elements of one tensor.
struct Job {
  u8* values;  // what an encoder reads and a decoder writes
  u8* payload;
  const u64* offsets;  // of each block in the payload; null if they are block_bytes apart
  const float* ranges;  // grid: one for each block of the whole tensor
  // These and their factors are csrc/cpu/kernels.h's Memory.
  const float* residual;
  float* next_residual;
  const float* momentum;
  float* next_momentum;
  u64 first, count, stream, shared_stream, row_width;
  u32 first_tile;  // in the launch
  Kind dtype, kind;
  Norm norm;
  u32 block_shift, block_bytes, mask_bytes, bits, passes, keep, levels, geometric, stochastic, rescaled, clears_sent;
  float threshold, divisor, residual_factor, momentum_factor, look_ahead, gain;
};

static_assert(sizeof(Job) == 192, "the host and the device must agree");

// Each tile reports a word: these flags, and above them the bytes that a threshold encoder wrote.
constexpr u32 kNotFiniteFlag = 1, kCorruptFlag = 2, kFlagBits = 2;

struct Move {
  const u8* from;
  u8* to;
  u64 bytes;
};

}  // namespace psrt::gpu
