// Local rank 0's state machine: it matches its machine's tensors by name and publishes one order for all.
#pragma once

#include <map>
#include <unordered_map>
#include <utility>

#include "../frames.h"

namespace psrt {

// A rank's copy of a tensor, in its staging region unless a collective has reduced it, and the chunks that it gives and wants.
struct Slot {
  uint64_t offset;
  Range gives, wants;
  uint64_t is_reduced;
};

// A report is this; each Settled with its name as text; and each Staged with its name and its identity as text.
struct ReportHead {
  int32_t rank, local_rank;
  uint32_t settled, staged;
};

struct Staged {
  uint32_t id, members;
  int64_t step;
  Slot slot;
};

struct Settled {
  uint32_t id;
  uint16_t finite, whole;
};

// An order is this; each Settled to gather; and for each tensor to reduce, its id and its members' Slots, counted.
struct OrderHead {
  uint32_t gathers, reductions;
};

class LocalOrdering {
 public:
  // The orders for each local rank. Throws a TensorMismatchError.
  std::map<int, Bytes> on_report(FrameReader& reader, int local_size) {
    const auto head = reader.get<ReportHead>();
    if (head.local_rank < 0 || head.local_rank >= local_size) throw protocol_error("a report comes from no rank of this machine");
    for (uint32_t i = 0; i < head.settled; ++i) {
      const auto settled = reader.get<Settled>();
      settle(std::string(reader.get_text()), settled);
    }
    for (uint32_t i = 0; i < head.staged; ++i) {
      const auto staged = reader.get<Staged>();
      const std::string name(reader.get_text());
      stage(name, head, staged, reader.get_text());
    }
    reader.expect_end();
    std::map<int, Bytes> frames;
    for (const auto& [member, order] : std::exchange(orders_, {}))
      frames[member] = Bytes::copy_of(FrameWriter(FrameKind::order, 0).put(order.head).bytes() + order.gathers.bytes() + order.reductions.bytes());
    return frames;
  }

 private:
  struct Meeting {
    Submission first;
    std::map<int, Staged> members;
  };

  struct Reduction {
    std::map<int, Staged> members;
    size_t settled = 0;
    bool finite = true, whole = true;
  };

  struct Order {
    OrderHead head{};
    FrameWriter gathers, reductions;
  };

  void stage(const std::string& name, const ReportHead& from, const Staged& staged, std::string_view identity) {
    Meeting& meeting = meetings_[name];
    if (meeting.members.empty()) meeting.first = {from.rank, std::string(identity), staged.step};
    if (meeting.first.identity != identity || meeting.first.step != staged.step)
      throw mismatch(meeting.first, {from.rank, std::string(identity), staged.step});
    meeting.members[from.local_rank] = staged;
    if (meeting.members.size() < staged.members) return;
    for (const auto& [member, own] : meeting.members) {
      ++orders_[member].head.reductions;
      FrameWriter& writer = orders_[member].reductions.put(own.id).put(uint32_t(meeting.members.size()));
      for (const auto& [_, other] : meeting.members) writer.put(other.slot);
    }
    reductions_[name] = {std::move(meeting.members)};
    meetings_.erase(name);
  }

  void settle(const std::string& name, const Settled& settled) {
    const auto found = reductions_.find(name);
    if (found == reductions_.end()) return;  // a step boundary has dropped it
    Reduction& reduction = found->second;
    reduction.finite &= bool(settled.finite);
    reduction.whole &= bool(settled.whole);
    if (++reduction.settled < reduction.members.size()) return;
    for (const auto& [member, own] : reduction.members) {
      ++orders_[member].head.gathers;
      orders_[member].gathers.put(Settled{own.id, reduction.finite, reduction.whole});
    }
    reductions_.erase(found);
  }

  std::unordered_map<std::string, Meeting> meetings_;
  std::unordered_map<std::string, Reduction> reductions_;
  std::map<int, Order> orders_;
};

}  // namespace psrt
