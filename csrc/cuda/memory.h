// Loads and stores, as wide as their alignment allows. Neighbouring threads touch neighbouring bytes.
#pragma once

#include "job.h"

namespace psrt::gpu {

struct alignas(16) Words { u32 word[4]; };

PSRT_DEVICE bool aligned(const void* address, u32 to) { return !(reinterpret_cast<u64>(address) & (to - 1)); }

// At most eight.
PSRT_DEVICE u64 load_bytes(const u8* from, u32 count) {
  const u32* words = reinterpret_cast<const u32*>(from);
  if (count == 4 && aligned(from, 4)) return words[0];
  if (count == 8 && aligned(from, 4)) return words[0] | u64(words[1]) << 32;
  u64 value = 0;
#pragma unroll 1
  for (u32 i = 0; i < count; ++i) value |= u64(from[i]) << 8 * i;
  return value;
}

PSRT_DEVICE void store_bytes(u8* to, u64 value, u32 count) {
  if ((count == 4 || count == 8) && aligned(to, 4)) {
    reinterpret_cast<u32*>(to)[0] = u32(value);
    if (count == 8) reinterpret_cast<u32*>(to)[1] = u32(value >> 32);
    return;
  }
#pragma unroll 1
  for (u32 i = 0; i < count; ++i) to[i] = u8(value >> 8 * i);
}

PSRT_DEVICE float load_float(const u8* from) { return float_of(u32(load_bytes(from, 4))); }
PSRT_DEVICE void store_float(u8* to, float value) { store_bytes(to, bits_of(value), 4); }

PSRT_DEVICE u32 item_bytes(Kind dtype) { return dtype == Kind::float32 ? 4 : 2; }

// `held` elements from element `at` on, and zeros after them.
PSRT_DEVICE Eight load(Kind dtype, const void* array, u64 at, u32 held) {
  Eight x{};
  if (!held) return x;
  const u8* from = static_cast<const u8*>(array) + at * item_bytes(dtype);
  const Words* wide = reinterpret_cast<const Words*>(from);
  const bool whole = held == 8 && aligned(from, 16);
  if (dtype == Kind::float32) {
    if (whole) {
      const Words low = wide[0], high = wide[1];
      PSRT_EACH(i) x[i] = float_of(i < 4 ? low.word[i % 4] : high.word[i % 4]);
    } else {
      PSRT_EACH(i) if (i < held) x[i] = load_float(from + 4 * i);
    }
    return x;
  }
  Words pairs{};
  if (whole) {
    pairs = wide[0];
  } else {
    PSRT_EACH(i) if (i < held) pairs.word[i / 2] |= u32(from[2 * i] | from[2 * i + 1] << 8) << i % 2 * 16;
  }
  if (dtype == Kind::float16) {
    PSRT_EACH(i) x[i] = from_half(u16(pairs.word[i / 2] >> i % 2 * 16));
  } else {
    PSRT_EACH(i) x[i] = from_bfloat(u16(pairs.word[i / 2] >> i % 2 * 16));
  }
  return x;
}

// Returns whether all that it stored is finite in that dtype.
PSRT_DEVICE bool store(Kind dtype, void* array, u64 at, u32 held, const Eight& x) {
  if (!held) return true;
  u8* to = static_cast<u8*>(array) + at * item_bytes(dtype);
  Words* wide = reinterpret_cast<Words*>(to);
  const bool whole = held == 8 && aligned(to, 16);
  u32 item[8];
  if (dtype == Kind::float32) {
    PSRT_EACH(i) item[i] = bits_of(x[i]);
    if (whole) {
      wide[0] = {{item[0], item[1], item[2], item[3]}};
      wide[1] = {{item[4], item[5], item[6], item[7]}};
    }
  } else {
    if (dtype == Kind::float16) {
      PSRT_EACH(i) item[i] = to_half(x[i]);
    } else {
      PSRT_EACH(i) item[i] = to_bfloat(x[i]);
    }
    if (whole) wide[0] = {{item[0] | item[1] << 16, item[2] | item[3] << 16, item[4] | item[5] << 16, item[6] | item[7] << 16}};
  }
  if (!whole) {
    PSRT_EACH(i) if (i < held) store_bytes(to + i * item_bytes(dtype), item[i], item_bytes(dtype));
  }
  const u32 exponent = dtype == Kind::float32 ? kInfinityBits : dtype == Kind::float16 ? 0x7c00 : 0x7f80;
  bool finite = true;
  PSRT_EACH(i) finite &= i >= held || (item[i] & exponent) != exponent;
  return finite;
}

struct Codes { int code[8]; };

PSRT_DEVICE u32 bit_length(u32 value) { return 32 - __clz(value); }
PSRT_DEVICE u32 packed_bytes(u32 count, u32 bits) { return bits / 8 * count + (bits % 8 * count + 7) / 8; }

// In the layout of csrc/cpu/packing.h, where eight codes fill whole bytes.
PSRT_DEVICE void pack(const Codes& codes, u32 bits, const Block& block, u8* out) {
  const u32 held = block.held();
#pragma unroll 1
  for (u32 shift = 0; held && shift < bits; shift += 8, out += block.count) {
    const u32 width = lesser(bits - shift, 8u);
    u32 halves[2] = {};
    PSRT_EACH(i) if (i < held) halves[i / 4] |= (u32(codes.code[i]) >> shift & 0xff) << i % 4 * width;
    store_bytes(out + block.at / 8 * width, halves[0] | u64(halves[1]) << 4 * width, (held * width + 7) / 8);
  }
}

PSRT_DEVICE Codes unpack(const u8* in, u32 bits, const Block& block) {
  const u32 held = block.held();
  Codes codes{};
#pragma unroll 1
  for (u32 shift = 0; held && shift < bits; shift += 8, in += block.count) {
    const u32 width = lesser(bits - shift, 8u);
    const u64 fields = load_bytes(in + block.at / 8 * width, (held * width + 7) / 8);
    const u32 halves[2] = {u32(fields), u32(fields >> 4 * width)};
    PSRT_EACH(i) codes.code[i] |= int((halves[i / 4] >> i % 4 * width & ((1u << width) - 1)) << shift);
  }
  return codes;
}

}  // namespace psrt::gpu
