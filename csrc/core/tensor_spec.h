// What all ranks must agree on, for one phase of one tensor.
#pragma once

#include <string>
#include <vector>

#include "layout.h"

namespace psrt {

constexpr size_t kMaxDeclarationBytes = 1 << 20;
// A server keeps a declaration for each of a rank's first names, if it is short. Others travel with every offer.
constexpr size_t kRememberedNames = 1 << 17, kMaxRememberedBytes = 2048;

struct TensorSpec;
using TensorPtr = std::shared_ptr<const TensorSpec>;

struct TensorSpec {
  TensorSpec(std::string identity, std::string name, size_t owner_bytes, uint64_t lineage, std::vector<int32_t> ranks, LayoutPtr layout,
             bool may_shrink = false);
  // Throws a ProtocolError.
  static TensorPtr declared(std::string_view declaration);

  std::string identity;  // Python's TensorSpec, packed
  std::string name;
  std::string owner;           // the start of the name that decides placement and a server's state
  uint64_t lineage;            // of that state
  std::vector<int32_t> ranks;  // who takes part, rising; empty for everyone
  bool may_shrink;             // those ranks go on without their dead, as everyone does
  LayoutPtr layout;
  std::string declaration;  // all of the above, as it travels
  double point, owner_point;

  // A worker's stages, for a codec whose payloads a server simply adds: the ranges to agree on, and the fp32 mean.
  TensorPtr ranges, summed;

  bool remembered_as(uint32_t id) const { return id < kRememberedNames && declaration.size() <= kMaxRememberedBytes; }
};

// A tensor as a worker has registered it: a spec for each phase of its codec's warm-up.
struct Registration {
  std::vector<std::pair<int64_t, TensorPtr>> warm_up;  // each until that step
  TensorPtr steady;
  TensorPtr dense;       // for rounds that stay on one machine
  bool meeting = false;  // no round: the scheduler says when all ranks have come

  const TensorPtr& at(int64_t step) const {
    for (const auto& [end, tensor] : warm_up)
      if (step < end) return tensor;
    return steady;
  }
};

}  // namespace psrt
