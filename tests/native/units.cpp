// The core's small parts, each against a plain model of it.
#include <bitset>
#include <random>

#include "core/server/receipts.h"
#include "io/shared_slots.h"
#include "io/zmtp.h"
#include "support.h"

using namespace psrt;
using namespace psrt::testing;

namespace {

std::mt19937 draw(1);

std::string random_text(size_t size) {
  std::string text(size, 0);
  for (char& byte : text) byte = char(draw());
  return text;
}

void chunk_sets_act_as_bit_sets() {
  using Bits = std::bitset<40>;
  for (const uint32_t base : {0u, UINT32_MAX - 40}) {
    const auto bits_of = [base](const ChunkSet& set) {
      Bits bits;
      int64_t last_end = -1;
      for (const Range run : set) {
        CHECK(!run.empty() && run.first > last_end);  // runs that touch are joined
        for (uint32_t chunk = run.first; chunk < run.end; ++chunk) bits.set(chunk - base);
        last_end = run.end;
      }
      return bits;
    };
    for (int trial = 0; trial < 2000; ++trial) {
      ChunkSet sets[2];
      Bits bits[2];
      for (int edit = 0; edit < 10; ++edit) {
        const uint32_t first = draw() % 41, end = std::min<uint32_t>(40, first + draw() % 12), which = draw() % 2, adds = draw() % 4;
        const Range run{base + first, base + end};
        adds ? sets[which] |= run : sets[which] -= run;
        for (uint32_t chunk = first; chunk < end; ++chunk) bits[which][chunk] = adds;
      }
      const auto& [a, b] = sets;
      const auto& [x, y] = bits;
      CHECK(bits_of(a | b) == (x | y) && bits_of(a & b) == (x & y) && bits_of(a - b) == (x & ~y));
      CHECK(a.count() == int64_t(x.count()) && a.empty() == x.none() && a.contains(b) == (y & ~x).none());
    }
  }
}

void the_allocator_never_overlaps_and_takes_everything_back() {
  constexpr size_t kLines = 200, kLine = Allocator::kAlignment;
  Allocator allocator(kLines * kLine);
  std::string lines(kLines, '.');
  std::vector<std::pair<size_t, size_t>> taken;
  const auto lines_for = [](size_t length) { return length ? (length - 1) / kLine + 1 : 1; };
  size_t refusals = 0;
  for (int turn = 0; turn < 5000 || !taken.empty(); ++turn) {
    if (turn < 5000 && (taken.empty() || draw() % 5 < 3)) {
      const size_t length = draw() % 8 ? draw() % 1000 : 0, count = lines_for(length), first_fit = lines.find(std::string(count, '.'));
      const std::optional<size_t> start = allocator.allocate(length);
      CHECK(start ? *start == first_fit * kLine : first_fit == lines.npos);
      if (start) lines.replace(first_fit, count, count, '#'), taken.emplace_back(*start, length);
      refusals += !start;
    } else {
      std::swap(taken[draw() % taken.size()], taken.back());
      const auto [start, length] = taken.back();
      taken.pop_back();
      allocator.free(start, length);
      lines.replace(start / kLine, lines_for(length), lines_for(length), '.');
    }
  }
  CHECK(refusals && allocator.allocate(kLines * kLine) == 0 && !allocator.allocate(0));
}

struct SharedPair {
  SharedSlots worker, server;

  SharedPair() {
    const Bytes region = Bytes::zeros(kSharedRegionBytes);
    worker.attach(region, false, true);
    server.attach(region, true, true);
  }
};

void a_slot_is_lent_until_its_last_view_is_gone() {
  SharedPair pair;
  const std::string up = random_text(20'000), down = random_text(30'000);
  CHECK(!pair.worker.put(Bytes::copy_of("cheaper as a frame")) && !pair.worker.put(Bytes::zeros(kSharedRegionBytes / 2)));
  CHECK(!SharedSlots().put(Bytes::copy_of(up)));
  const auto sent = pair.worker.put(Bytes::copy_of(up)).value(), returned = pair.server.put(Bytes::copy_of(down)).value();
  Bytes view = pair.server.take(sent).value().from(5);
  CHECK(pair.worker.take(returned).value().view() == down);
  CHECK(pair.server.lent() == 0 && !pair.server.take(sent));
  CHECK(pair.worker.put(Bytes::copy_of(down)).value().offset >= sent.offset + up.size());
  CHECK(view.view() == up.substr(5) && pair.worker.lent() == 2);
  view = {};
  CHECK(pair.worker.lent() == 1 && pair.worker.put(Bytes::copy_of(up)).value().offset == sent.offset);

  constexpr uint64_t kHalf = kSharedRegionBytes / 2;
  for (const SharedSlots::Location& outside : {SharedSlots::Location{8, 1, 2}, {kHalf, 0, 2}, {kHalf - 64, 1, 2}, {64, UINT64_MAX - 63, 2}})
    CHECK(refused([&] { pair.server.take(outside); }));
  CHECK(refused([&] { SharedSlots().take(sent); }));
}

void slots_whose_messages_were_lost_are_reclaimed() {
  SharedPair pair;
  const std::string first = random_text(20'000), longer = random_text(50'000);
  const auto put = [&](const std::string& text) { return pair.worker.put(Bytes::copy_of(text)).value(); };
  const Bytes arrived = pair.server.take(put(first)).value();
  const auto lost = put(first), also_lost = put(first);
  pair.worker.reclaim();
  CHECK(pair.worker.lent() == 1 && !pair.server.take(lost));
  // The late messages now point at the start of another payload, and into its middle.
  const auto next = put(longer);
  CHECK(next.offset == lost.offset && also_lost.offset < next.offset + longer.size());
  CHECK(!pair.server.take(lost) && !pair.server.take(also_lost));
  CHECK(pair.server.take(next).value().view() == longer && arrived.view() == first);
}

void reclaiming_races_with_the_receiver() {
  SharedPair pair;
  for (int turn = 0; turn < 200; ++turn) {
    const std::string text(20'000, char(turn));
    const auto location = pair.worker.put(Bytes::copy_of(text)).value();
    std::thread receiver([&] {
      if (const std::optional<Bytes> payload = pair.server.take(location)) CHECK(payload->view() == text);
    });
    if (turn % 2) std::this_thread::yield();
    pair.worker.reclaim();
    receiver.join();
    CHECK(pair.worker.lent() == 0);
  }
}

// `cut` says how many bytes each read may bring.
template <class Cut>
void feed(zmtp::Decoder& decoder, std::string_view bytes, Cut cut) {
  while (!bytes.empty() && !decoder.broken) {
    size_t taken = 0;
    const size_t most = cut();
    for (const iovec& room : decoder.room()) taken += bytes.copy(static_cast<char*>(room.iov_base), std::min(room.iov_len, most - taken), taken);
    CHECK(taken);
    decoder.received(taken);
    bytes.remove_prefix(taken);
  }
}

void the_decoder_may_be_cut_anywhere() {
  std::vector<std::vector<std::string>> messages;
  std::string bytes = zmtp::greeting("DEALER", "me");
  for (const size_t length : {0, 1, 255, 256, 4087, 4097, 0}) {
    const auto& frames = messages.emplace_back(std::vector{random_text(length % 7), random_text(length)});
    bytes += zmtp::prefix(zmtp::kMore, frames[0].size()) + frames[0] + zmtp::prefix(0, length) + frames[1];
    bytes += zmtp::prefix(zmtp::kCommand, 5) + "\4PING";
  }
  const auto check = [&](auto cut) {
    zmtp::Decoder decoder;
    feed(decoder, bytes, cut);
    CHECK(!decoder.broken && decoder.peer == "me" && decoder.messages.size() == messages.size());
    for (size_t i = 0; i < messages.size(); ++i) {
      const std::vector<Bytes>& frames = decoder.messages[i];
      CHECK(frames.size() == 2 && frames[0].view() == messages[i][0] && frames[1].view() == messages[i][1]);
    }
  };
  for (size_t first = 1; first < bytes.size(); ++first) check([next = first]() mutable { return std::exchange(next, SIZE_MAX); });
  for (const size_t most : {1, 2, 9, 300, 5000}) check([most] { return 1 + draw() % most; });
}

void the_decoder_refuses_broken_framing() {
  const std::string hello = zmtp::greeting("DEALER", "me"), unready = hello.substr(0, zmtp::kGreetingBytes);
  std::string most_frames;
  for (size_t i = 1; i < zmtp::kMaxFrames; ++i) most_frames += zmtp::prefix(zmtp::kMore, 0);
  const auto breaks = [](const std::string& bytes) {
    zmtp::Decoder decoder;
    feed(decoder, bytes, [] { return SIZE_MAX; });
    return decoder.broken;
  };
  CHECK(!breaks(hello + most_frames + zmtp::prefix(0, 0)) && breaks(hello + most_frames + zmtp::prefix(zmtp::kMore, 0) + zmtp::prefix(0, 0)));
  CHECK(!breaks(unready + zmtp::prefix(zmtp::kCommand, zmtp::kMaxStrangerBytes)));
  CHECK(breaks(unready + zmtp::prefix(zmtp::kCommand, zmtp::kMaxStrangerBytes + 1)));
  CHECK(breaks(hello + zmtp::prefix(0, zmtp::kMaxFrameBytes + 1)) && breaks(hello + zmtp::prefix(0, SIZE_MAX)));
  CHECK(breaks(unready + zmtp::prefix(0, 6) + "\5READY") && breaks(std::string(hello).replace(12, 5, "CURVE")) && breaks(random_text(64)));
}

void a_result_is_stable_once_all_its_receivers_have_confirmed() {
  constexpr int kRanks = 4;
  Receipts receipts;
  std::vector<uint64_t> serials[kRanks];
  uint64_t confirmed[kRanks] = {}, stamped = 0;
  const auto stable = [&] {
    uint64_t lowest = stamped;
    for (int rank = 0; rank < kRanks; ++rank)
      if (confirmed[rank] < serials[rank].size()) lowest = std::min(lowest, serials[rank][confirmed[rank]]);
    return lowest;
  };
  for (int turn = 0; turn < 5000; ++turn) {
    const int rank = draw() % kRanks;
    if (draw() % 2) {
      const std::vector<int> ranks = draw() % 2 ? std::vector{rank} : std::vector{rank, (rank + 1) % kRanks};
      const std::vector<ResultHead> heads = receipts.stamp(ranks);
      for (size_t i = 0; i < ranks.size(); ++i) {
        CHECK(heads[i].serial == stamped && heads[i].stable == stable() && heads[i].number == serials[ranks[i]].size() + 1);
        serials[ranks[i]].push_back(stamped);
      }
      ++stamped;
    } else {
      // Confirmations overtake each other, and one may claim more than was sent.
      const uint64_t claimed = std::max<int64_t>(0, int64_t(serials[rank].size()) + 1 - int64_t(draw() % 6));
      receipts.confirm(rank, claimed);
      confirmed[rank] = std::clamp<uint64_t>(claimed, confirmed[rank], serials[rank].size());
    }
    CHECK(receipts.stable() == stable());
  }
  CHECK(receipts.stable() > 1000);
}

void state_is_kept_only_when_the_step_advances() {
  StateStore store;
  // Leaves `next` as the residual, and returns the one that the round read, at its own loss scale.
  const auto round = [&](int64_t step, float next, double scale = 1, uint64_t lineage = 0, size_t length = 1) {
    const StateView view = store.begin("w", step, scale, {length}, lineage).view(length);
    *view.next_residual.floats() = next;
    return view.residual.data ? *view.residual.floats() * view.scale_factor : 0;
  };
  CHECK(store.empty() && round(0, 1) == 0 && round(1, 2) == 1);
  CHECK(round(1, 3) == 1);  // the step was skipped
  CHECK(*store.kept("w", 1)->on_host(kResidual)->floats() == 1 && *store.kept("w", 2)->on_host(kResidual)->floats() == 3);
  CHECK(store.kept("w", 0)->empty() && store.kept("w", 2, 7)->empty() && store.kept("other", 2)->empty());
  CHECK(round(2, 4, 4) == 3 * 4 && round(3, 5, 4) == 4 && round(4, 6, 2) == 2.5);
  CHECK(round(5, 7, kUnknownScale) == 6);
  CHECK(round(2, 8) == 0 && round(3, 9) == 8);  // a lower step starts afresh
  CHECK(round(4, 10, 1, 7) == 0 && round(5, 11, 1, 7) == 10 && round(6, 12, 1, 7, 2) == 0);
  store.forget_all_under("wide");
  CHECK(store.contains("w"));
  store.forget_all_under("w");
  CHECK(!store.contains("w"));
}

}  // namespace

int main() {
  chunk_sets_act_as_bit_sets();
  the_allocator_never_overlaps_and_takes_everything_back();
  a_slot_is_lent_until_its_last_view_is_gone();
  slots_whose_messages_were_lost_are_reclaimed();
  reclaiming_races_with_the_receiver();
  the_decoder_may_be_cut_anywhere();
  the_decoder_refuses_broken_framing();
  a_result_is_stable_once_all_its_receivers_have_confirmed();
  state_is_kept_only_when_the_step_advances();
}
