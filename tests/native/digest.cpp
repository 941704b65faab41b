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

using Floats = std::vector<float>;

struct Input {
  const Bytes& bytes;
  const Format& format;
  float weight = 1;
};

// Empty if a payload is refused.
static Bytes transcoded(const std::vector<Input>& inputs, const Format& format, size_t count, Floats* residual) {
  std::vector<Source> sources;
  for (const Input& input : inputs) sources.push_back({{input.format, input.bytes.data(), input.bytes.size()}, input.weight, 7});
  Bytes out(format.payload_bytes(count));
  Floats next(count), momentum(count), ranges((65536 + count) / 32 + 1, 0.25f);
  Transcoding task{sources.data(), sources.size(), float(sources.size()), &format, 7, out.data(), 65536, count,
                   {5, reinterpret_cast<const uint8_t*>(ranges.data()), 2}, {}};
  if (residual) task.memory = {residual->data(), next.data(), 0.5f, residual->data(), momentum.data(), 0.1f, 0.9f, 2, true};
  Floats floats(kScratchFloats * tile_length(task));
  std::vector<uint16_t> places(kScratchPlaces * tile_length(task));
  const size_t written = PSRT_LEVEL::kernels.transcode(task, {floats.data(), places.data()});
  if (residual) *residual = next;
  return Bytes(out.begin(), out.begin() + (written == kCorrupt ? 0 : written));
}

static void note(const void* data, size_t bytes) {
  for (size_t i = 0; i < bytes; ++i) digest = (digest ^ static_cast<const uint8_t*>(data)[i]) * 0x100000001b3;
}

static std::vector<Format> formats() {
  std::vector<Format> all = {{Kind::float16}, {Kind::bfloat16}, {Kind::onebit, 256, 1, 1, 0, 100}, {Kind::onebit, 8},
                             {Kind::sign, 256, 1, 1, 0, 7}, {Kind::vote, 4096, 1, 1, 0, 1}, {Kind::blocks, 4096, 1, 1, 8},
                             {Kind::topk, 4096, 32, 1, 41}, {Kind::topk, 64, 16, 1, 64}, {Kind::topk, 4096, 3, 1, 600},
                             {Kind::randomk, 4096, 32, 1, 400}, {Kind::randomk, 64, 5, 1, 9},
                             {Kind::grid, 1024, 4, 1, 65536, 100}, {Kind::grid, 32, 8, 1, 65536}};
  for (int bits = 1; bits <= 4; ++bits) all.push_back({Kind::rotate, size_t(16) << 2 * bits, bits, 1 + bits % 2, 0, 3});
  for (const int bits : {32, 4}) all.push_back({Kind::threshold, 4096, bits, 1, 0, 0, 1, Norm::max, false, true, false, 0.01f});
  for (const int levels : {1, 3, 7, 127, 1000, 32767})
    all.push_back({Kind::levels, size_t(levels < 9 ? 4096 : 8), 1, 1, 0, 0, levels, Norm(levels % 3), false, levels != 7});
  for (const int levels : {4, 127}) all.push_back({Kind::levels, 256, 1, 1, 0, 0, levels, levels < 9 ? Norm::l2 : Norm::power_of_two, true, true});
  return all;
}

int main() {
  const Format dense;
  std::mt19937 random(1);
  const auto draw = [&](size_t count) {
    Floats values(count);
    for (float& value : values) {
      const float size = float(int32_t(random()));
      value = random() % 4 ? std::ldexp(size, -30 - int(random() % 20)) : 0;
    }
    return values;
  };
  for (const Format& format : formats()) {
    for (const size_t count : {1, 31, 33, 255, 4097, 20011}) {
      Bytes values(4 * count);
      std::memcpy(values.data(), draw(count).data(), values.size());
      Floats residual(count);
      const Bytes first = transcoded({{values, dense}}, format, count, &residual);
      const Bytes second = transcoded({{values, dense}}, format, count, &residual);
      const Bytes mean = transcoded({{first, format, 3}, {second, format}}, format, count, nullptr);
      const Bytes decoded = transcoded({{mean, format}}, dense, count, nullptr);
      if (decoded.empty()) return 1;
      for (const Bytes& bytes : {mean, decoded}) note(bytes.data(), bytes.size());

      for (int trial = 0; trial < 20; ++trial) {
        const size_t cut = format.framed() && trial % 5 == 0 ? random() % mean.size() : 0;
        Bytes garbage(mean.begin(), mean.end() - cut);
        for (uint8_t& byte : garbage) byte = random() % (1u << 3 * (trial % 4)) ? byte : random();
        transcoded({{garbage, format}}, dense, count, nullptr);
        transcoded({{garbage, format}, {garbage, format}}, format, count, trial % 3 ? nullptr : &residual);
      }
    }
    std::printf("%016llx\n", static_cast<unsigned long long>(digest));
  }

  Floats matrix = draw(37 * 101), left(3 * 37), right = draw(3 * 101);
  for (const Product product : {Product::left, Product::right, Product::matrix}) {
    PSRT_LEVEL::kernels.multiply(product, {matrix.data(), left.data(), right.data(), 37, 101, 3});
    PSRT_LEVEL::kernels.orthonormalise(left.data(), 3, 37);
  }
  note(matrix.data(), 4 * matrix.size());
  std::printf("%016llx\n", static_cast<unsigned long long>(digest));
}
