// The tensors that each rank's ids stand for, in one epoch.
#pragma once

#include <unordered_map>

#include "../frames.h"
#include "../tensor_spec.h"

namespace psrt {

class Declarations {
 public:
  // Null for an offer that is older than its id's last declaration, and so a repeat.
  TensorPtr resolve(int rank, const Offer& offer, std::string_view declaration) {
    // An operation's stages differ in their tensors, and come round again with each step.
    const uint64_t key = uint64_t(rank) << 40 | (offer.id * kRoundsPerOperation + offer.round % kRoundsPerOperation);
    const auto known = entries_.find(key);
    if (known != entries_.end() && offer.round < known->second.round) return nullptr;
    if (declaration.empty()) {
      if (known == entries_.end()) throw protocol_error("tensor number " + std::to_string(offer.id) + " was never declared");
      return known->second.tensor;
    }
    TensorPtr tensor = parsed(declaration);
    if (tensor->remembered_as(offer.id)) entries_[key] = {tensor, offer.round};
    return tensor;
  }

  // One copy serves all ranks.
  TensorPtr parsed(std::string_view declaration) {
    if (const auto found = shared_.find(declaration); found != shared_.end()) return found->second;
    if (shared_bytes_ > prune_at_) prune();
    TensorPtr tensor = TensorSpec::declared(declaration);
    shared_bytes_ += weight(*tensor);
    return shared_.emplace(tensor->declaration, tensor).first->second;
  }

 private:
  struct Entry {
    TensorPtr tensor;
    uint64_t round;
  };

  static constexpr size_t kLeastPrunedBytes = 256 << 10;
  static size_t weight(const TensorSpec& tensor) { return 2 * tensor.declaration.size() + sizeof(Layout); }

  void prune() {
    for (auto next = shared_.begin(); next != shared_.end();) {
      const bool unused = next->second.use_count() == 1;
      shared_bytes_ -= unused ? weight(*next->second) : 0;
      next = unused ? shared_.erase(next) : std::next(next);
    }
    prune_at_ = 2 * shared_bytes_ + kLeastPrunedBytes;
  }

  std::unordered_map<uint64_t, Entry> entries_;
  std::unordered_map<std::string_view, TensorPtr> shared_;
  size_t shared_bytes_ = 0, prune_at_ = kLeastPrunedBytes;
};

}  // namespace psrt
