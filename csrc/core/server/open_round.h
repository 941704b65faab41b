// One round of one tensor on one server: which machine has pushed or announced which chunks.
#pragma once

#include <map>

#include "../frames.h"
#include "../tensor_spec.h"
#include "../topology.h"

namespace psrt {

// Consecutive chunks that one rank pushed.
struct Piece {
  int rank;
  uint32_t id;
  Range chunks;
  std::optional<Bytes> payload;
  uint32_t unfolded;
};

struct Contributor {
  Topology::Machine machine;
  ChunkSet pushed;  // a chunk leaves when it is folded
  std::vector<Piece> pieces;

  std::vector<Piece>::iterator piece_with(uint32_t chunk) {
    return std::find_if(pieces.begin(), pieces.end(), [chunk](const Piece& p) { return p.chunks.first <= chunk && chunk < p.chunks.end; });
  }
};

struct Announcement {
  uint32_t id = 0;
  ChunkSet chunks;  // a chunk leaves when it is pushed
};

struct OpenRound {
  OpenRound(int opener, const Offer& offer, TensorPtr tensor, const std::vector<Topology::Machine>& machines)
      : opener(opener), number(offer.round), step(offer.step), scale(offer.scale), tensor(std::move(tensor)) {
    contributors.reserve(machines.size());
    for (const Topology::Machine machine : machines) {
      contributors.push_back({machine, {}, {}});
      ranks += machine.ranks;
    }
  }

  int opener, ranks = 0;
  uint64_t number;
  int64_t step;
  double scale;
  TensorPtr tensor;
  bool is_paired = false;
  std::shared_ptr<const StateView> state;
  ChunkSet folded, granted;
  std::vector<Contributor> contributors;  // in rank order
  size_t holding = 0;                     // contributors with pieces
  std::map<int, Announcement> announced;  // by rank

  bool idle() const { return !holding && announced.empty(); }

  Contributor* contributor(int machine) {
    const auto before = [](const Contributor& one, int index) { return one.machine.index < index; };
    const auto found = std::lower_bound(contributors.begin(), contributors.end(), machine, before);
    return found != contributors.end() && found->machine.index == machine ? &*found : nullptr;
  }

  size_t payload_bytes(const ChunkSet& chunks) const {
    size_t bytes = 0;
    for (const Range run : chunks) bytes += tensor->layout->wider().most_bytes(run);
    return bytes;
  }

  // The chunks that some machine has pushed.
  ChunkSet held() const {
    ChunkSet chunks;
    for (const Contributor& one : contributors) chunks |= one.pushed;
    return chunks;
  }

  // Those of `chunks` that every machine has pushed.
  ChunkSet complete(ChunkSet chunks) const {
    if (holding < contributors.size()) return {};
    for (auto one = contributors.begin(); one != contributors.end() && !chunks.empty(); ++one) chunks &= one->pushed;
    return chunks;
  }

  // The chunks that every machine has pushed or announced, and that have no grant yet.
  ChunkSet promised(const Topology& topology) const {
    ChunkSet chunks = Range{0, tensor->layout->chunks} - (granted | folded);
    auto next = announced.begin();
    for (auto one = contributors.begin(); one != contributors.end() && !chunks.empty(); ++one) {
      ChunkSet known = one->pushed;
      for (; next != announced.end() && topology.machine_of(next->first) == one->machine.index; ++next) known |= next->second.chunks;
      chunks &= known;
    }
    return chunks;
  }
};

}  // namespace psrt
