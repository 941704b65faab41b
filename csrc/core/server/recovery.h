// The start of an epoch. A result that any worker holds is final, so it goes first to those that lack it.
#pragma once

#include <map>
#include <set>
#include <tuple>

#include "../frames.h"
#include "../tensor_spec.h"

namespace psrt {

class Recovery {
 public:
  struct Need {
    std::string name;
    Span span;
  };

  struct Answer {
    int rank;
    Span span;
    Bytes payload;
  };

  explicit Recovery(const std::vector<int>& ranks = {}) : silent_(ranks.begin(), ranks.end()) {}

  bool complete() const { return silent_.empty(); }

  void hold(int rank, const HeldHead& held, TensorPtr tensor, Bytes payload) {
    Sender& sender = senders_[rank];
    if ((sender.bytes += payload.size + tensor->declaration.size() + 1024) > kMaxHeldBytes)
      throw protocol_error("more results are held than any window allows");
    auto& of_round = held_[{tensor->name, held.span.round}];
    of_round.try_emplace({held.span.chunks.first, held.span.chunks.end}, Held{held.span, std::move(tensor), std::move(payload)});
    sender.arrived.insert(held.number);
    check(rank);
  }

  void need(int rank, uint32_t held, std::vector<Need> needs) {
    senders_[rank].expected = held;
    senders_[rank].needs = std::move(needs);
    check(rank);
  }

  std::vector<int> ranks() const {
    std::vector<int> heard;
    for (const auto& [rank, sender] : senders_)
      if (sender.expected) heard.push_back(rank);
    return heard;
  }

  // The results that one rank needs and another holds.
  std::vector<Answer> answers() const {
    std::vector<Answer> found;
    for (const auto& [rank, sender] : senders_)
      for (const auto& [name, needed] : sender.needs) {
        const auto of_round = held_.find({name, needed.round});
        if (of_round == held_.end()) continue;
        ChunkSet lacking(needed.chunks);
        for (const auto& [_, held] : of_round->second) {
          for (const Range run : lacking & held.span.chunks) {
            const Bytes part = held.tensor->layout->way_back(held.span.paired).cut(held.payload, held.span.chunks.first, run);
            found.push_back({rank, {needed.round, run, needed.id, uint32_t(part.size), held.span.whole, held.span.paired}, part});
          }
          lacking -= held.span.chunks;
        }
      }
    return found;
  }

 private:
  static constexpr size_t kMaxHeldBytes = 16 * kMaxWindowBytes;  // from one rank

  struct Held {
    Span span;
    TensorPtr tensor;
    Bytes payload;
  };

  struct Sender {
    std::optional<uint32_t> expected;  // held results, once its needs have come
    std::vector<Need> needs;
    std::set<uint64_t> arrived;
    size_t bytes = 0;
  };

  void check(int rank) {
    if (const Sender& sender = senders_[rank]; sender.expected && sender.arrived.size() >= *sender.expected) silent_.erase(rank);
  }

  std::set<int> silent_;
  std::map<int, Sender> senders_;
  std::map<std::pair<std::string, uint64_t>, std::map<std::pair<uint32_t, uint32_t>, Held>> held_;
};

}  // namespace psrt
