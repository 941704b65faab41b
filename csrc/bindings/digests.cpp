// Digests by which ranks compare tensors. psrt/torch/_gradients/digests.py computes the same on a GPU.
#include <cstring>

#include "bindings.h"

namespace psrt {
namespace {

constexpr uint32_t kWeightStep = 0x9e3779b1;

// The sum of the 32-bit words, each times an odd weight for its position. The last is filled up with zeros.
int64_t digest(uintptr_t address, size_t length) {
  const auto* bytes = reinterpret_cast<const uint8_t*>(address);
  uint64_t total = 0;
  uint32_t weight = kWeightStep, word;
  for (size_t i = 0; i < length / 4; ++i, weight += 2 * kWeightStep) {
    std::memcpy(&word, bytes + 4 * i, 4);
    total += uint64_t(word) * weight;
  }
  word = 0;
  if (length % 4) std::memcpy(&word, bytes + length / 4 * 4, length % 4);
  return int64_t(total + uint64_t(word) * weight);
}

}  // namespace

void bind_digests(nb::module_& module) {
  module.attr("DIGEST_WEIGHT_STEP") = kWeightStep;
  module.def("digest", [](uintptr_t address, size_t length) { return without_gil(length / 64, [&] { return digest(address, length); }); });
}

}  // namespace psrt
