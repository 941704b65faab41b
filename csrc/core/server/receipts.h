// Which results every receiver has. Until then workers keep them, in case this server dies with some unsent.
#pragma once

#include <deque>
#include <unordered_map>
#include <vector>

#include "../frames.h"

namespace psrt {

class Receipts {
 public:
  // Every result with a lower serial has reached all its receivers.
  uint64_t stable() const { return stable_; }

  // The head of each receiver's copy of one result.
  std::vector<ResultHead> stamp(const std::vector<int>& ranks) {
    std::vector<ResultHead> heads;
    const uint64_t serial = stable_ + lacking_.size();
    lacking_.push_back(ranks.size());
    for (const int rank : ranks) {
      Receiver& receiver = receivers_[rank];
      receiver.unconfirmed.push_back(serial);
      heads.push_back({++receiver.sent, serial, stable_, 0, 0});
    }
    return heads;
  }

  void confirm(int rank, uint64_t received) {
    auto& [sent, unconfirmed] = receivers_[rank];
    for (; !unconfirmed.empty() && sent - unconfirmed.size() < received; unconfirmed.pop_front()) --lacking_[unconfirmed.front() - stable_];
    for (; !lacking_.empty() && !lacking_.front(); lacking_.pop_front()) ++stable_;
  }

 private:
  struct Receiver {
    uint64_t sent = 0;
    std::deque<uint64_t> unconfirmed;  // serials
  };

  std::unordered_map<int, Receiver> receivers_;
  std::deque<size_t> lacking_;  // from the stable serial on: receivers that have yet to confirm
  uint64_t stable_ = 0;
};

}  // namespace psrt
