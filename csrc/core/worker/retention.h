// The results that a worker keeps until their server says that every machine has them.
#pragma once

#include <map>
#include <set>
#include <utility>

#include "../frames.h"
#include "../tensor_spec.h"

namespace psrt {

struct Kept {
  TensorPtr tensor;
  Span span;
  Bytes payload;
};

// Of one server in one epoch.
class Retention {
 public:
  std::vector<Kept> inherited;  // from earlier epochs, until this server has passed them on

  bool empty() const { return kept_.empty() && inherited.empty(); }
  size_t bytes() const { return bytes_; }
  uint64_t received() const { return received_; }  // results, without a gap
  bool is_new(const ResultHead& result) const { return result.number > received_ && !beyond_gap_.count(result.number); }

  std::vector<Kept> everything() const {
    std::vector<Kept> all = inherited;
    for (const auto& [serial, of_result] : kept_) all.insert(all.end(), of_result.begin(), of_result.end());
    return all;
  }

  // True when this ends the recovery: the server has resumed, and all that it sent before has arrived.
  bool keep(const ResultHead& result, std::vector<Kept> kept) {
    beyond_gap_.insert(result.number);
    while (beyond_gap_.erase(received_ + 1)) ++received_;
    if (result.resumes) {
      resumption_ = result.number;
      kept = std::exchange(inherited, {});
    }
    release(result.stable);
    bytes_ += weight(kept);
    kept_.emplace(result.serial, std::move(kept));
    if (!resumption_ || *resumption_ > received_) return false;
    resumption_.reset();
    return true;
  }

  void release(uint64_t stable) {
    for (; !kept_.empty() && kept_.begin()->first < stable; kept_.erase(kept_.begin())) bytes_ -= weight(kept_.begin()->second);
  }

 private:
  static size_t weight(const std::vector<Kept>& kept) {
    size_t bytes = 0;
    for (const Kept& one : kept) bytes += one.payload.size + sizeof(Kept);
    return bytes;
  }

  std::multimap<uint64_t, std::vector<Kept>> kept_;  // by serial
  size_t bytes_ = 0;
  uint64_t received_ = 0;
  std::set<uint64_t> beyond_gap_;
  std::optional<uint64_t> resumption_;
};

}  // namespace psrt
