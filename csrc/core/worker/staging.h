// The reduction inside a machine, for tensors in host memory. Each rank copies its tensor into shared memory. A chunk's
// owner reads every copy while it encodes (a reduce-scatter), and writes the result into every copy (an all-gather).
#pragma once

#include "../allocator.h"
#include "local_order.h"
#include "operation.h"

namespace psrt {

class Staging {
 public:
  Staging(int local_rank, std::vector<Bytes> regions) : local_rank_(local_rank), regions_(std::move(regions)) {
    if (!regions_.empty()) allocator_ = Allocator(regions_.at(local_rank).size);
  }

  // Known before the first epoch, which a sibling's report may overtake.
  int local_size() const { return int(regions_.size()); }

  Slot stage(Operation& operation) {
    const size_t size = operation.layout().dense_bytes;
    const std::optional<size_t> offset = allocator_.allocate(size);
    if (!offset) throw Error("PsrtError", "no shared memory is left for " + in_quotes(operation.tensor->name) + ": too much is in flight");
    operation.staged = regions_.at(local_rank_).part(*offset, size);
    if (operation.source) copy(*operation.source, operation.staged);
    return {*offset, operation.gives, operation.wants, false};
  }

  // Points the transfer at the members' copies.
  void reduce_scatter(Operation& operation, const std::vector<int>& members, const std::vector<Slot>& slots) const {
    Transfer& transfer = operation.transfer;
    transfer.gives = transfer.wants = {};
    const auto include = [](Range run, Range& hull, const Bytes& values, std::vector<Bytes>& copies) {
      if (run.empty()) return;
      hull = hull.empty() ? run : Range{std::min(hull.first, run.first), std::max(hull.end, run.end)};
      copies.push_back(values);
    };
    for (size_t i = 0; i < members.size(); ++i) {
      const Bytes& region = regions_.at(members[i]);
      const size_t offset = slots.at(i).offset, size = operation.layout().dense_bytes;
      if (offset % Allocator::kAlignment || offset > region.size || size > region.size - offset)
        throw protocol_error("a copy of " + in_quotes(operation.tensor->name) + " lies outside the shared memory");
      const Bytes values = region.part(offset, size);
      include(slots[i].gives, transfer.gives, values, transfer.sources);
      include(slots[i].wants, transfer.wants, values, transfer.targets);
    }
  }

  void all_gather(Operation& operation) {
    const Layout& layout = operation.layout();
    if (operation.target) copy(layout.dense(operation.staged, operation.wants), layout.dense(*operation.target, operation.wants));
    release(operation);
  }

  void release(Operation& operation) {
    const Bytes staged = std::exchange(operation.staged, {});
    if (staged.data) allocator_.free(staged.data - regions_[local_rank_].data, staged.size);
  }

 private:
  int local_rank_;
  std::vector<Bytes> regions_;  // by local rank
  Allocator allocator_;
};

}  // namespace psrt
