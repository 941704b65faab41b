// Prints a hash of what each format encodes and decodes, and feeds each decoder garbage in buffers of the
// exact size, for the sanitizers. Built for each architecture by test_native_builds.py.
#include <cstdio>
#include <cstring>
#include <random>
#include <vector>

#include "kernels.h"

using namespace psrt;
using Bytes = std::vector<uint8_t>;

static uint64_t digest = 0;

static Bytes transcoded(const std::vector<Source>& sources, const Format& format, size_t count, Bytes* residual) {
  Bytes out(format.payload_bytes(count)), next(4 * count);
  const Transcoding task{sources.data(), sources.size(), float(sources.size()), &format, 7, out.data(), 65536, count,
                         residual ? residual->data() : nullptr, next.data()};
  std::vector<float> scratch(kScratchTiles * tile_length(task));
  PSRT_LEVEL::kernels.transcode(task, scratch.data());
  if (residual) *residual = next;
  return out;
}

int main() {
  const Format dense;
  std::vector<Format> formats = {{Kind::float16}, {Kind::bfloat16}, {Kind::onebit, 256, 1, 1, 0, 100},
                                 {Kind::onebit, 8},  {Kind::topk, 4096, 1, 1, 41}, {Kind::topk, 64, 1, 1, 64}};
  for (int bits = 1; bits <= 4; ++bits) formats.push_back({Kind::rotate, size_t(16) << 2 * bits, bits, 1 + bits % 2, 0, 3});

  std::mt19937 random(1);
  for (const Format& format : formats) {
    for (const size_t count : {1, 31, 33, 255, 4097, 20011}) {
      std::vector<float> values(count);
      for (float& value : values) value = random() % 4 ? std::ldexp(float(int32_t(random())), -30 - int(random() % 20)) : 0;
      const Source input{reinterpret_cast<const uint8_t*>(values.data()), 1, &dense, 0};
      Bytes residual(4 * count);
      const Bytes first = transcoded({input}, format, count, &residual), second = transcoded({input}, format, count, &residual);
      const Bytes mean = transcoded({{first.data(), 3, &format, 7}, {second.data(), 1, &format, 7}}, format, count, nullptr);
      for (const Bytes& bytes : {mean, transcoded({{mean.data(), 1, &format, 7}}, dense, count, nullptr)})
        for (const uint8_t byte : bytes) digest = (digest ^ byte) * 0x100000001b3;

      for (int trial = 0; trial < 20; ++trial) {
        Bytes garbage(mean.size());
        for (uint8_t& byte : garbage) byte = random() % 3 < unsigned(trial % 4) ? random() : 0;
        transcoded({{garbage.data(), 1, &format, 7}}, dense, count, nullptr);
        transcoded({{garbage.data(), 1, &format, 7}, {garbage.data(), 1, &format, 7}}, format, count, &residual);
      }
    }
    std::printf("%016llx\n", static_cast<unsigned long long>(digest));
  }
}
