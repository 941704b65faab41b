// A small job of real cores. Its frames seed the fuzzer, which then plays their variations to one core alone.
#pragma once

#include "core/server/server_core.h"
#include "support.h"

namespace psrt::testing {

// An input is a Target, a codec's number, and then that target's bytes.
enum Target : uint8_t { kRank0, kRank1, kRank2, kServerCore, kDecoder, kDeclaration, kTargets };

// A core's bytes are events, each followed by its header and its payload. Below these two, `from` is a rank or a Target.
enum Sender : uint8_t { kNewEpoch = 4, kConfirm, kSenders };
struct [[gnu::packed]] Event {
  uint8_t from;
  uint16_t header_bytes, payload_bytes;
};

inline const std::vector<int> kLocalSizes = {2, 1}, kRanks = {0, 1, 2};
constexpr size_t kSmallGrantBytes = 8192;

inline std::vector<LayoutSettings> codecs() {
  const Format grid{Kind::grid, 64, 4, 1, 65536, 10}, threshold{Kind::threshold, 4096, 4, 1, 0, 0, 1, Norm::max, false, true, false, 0.9f};
  const Format topk{Kind::topk, 4096, 32, 1, 41}, onebit{Kind::onebit, 256, 1, 1, 0, 100};
  std::vector<LayoutSettings> all = {{}, {Dtype::bfloat16, Op::sum, true}, {Dtype::float64, Op::min}, {Dtype::int8, Op::prod}, {Dtype::uint32, Op::bxor}};
  for (const StateMove move : {StateMove::fetch, StateMove::store}) all.push_back({Dtype::float32, Op::sum, false, false, false, move});
  for (const Format& format : std::vector<Format>{
           {Kind::float16}, onebit, {Kind::sign, 256, 1, 1, 0, 7}, {Kind::vote, 4096}, {Kind::blocks, 4096, 1, 1, 8}, topk,
           {Kind::topk, 64, 3, 1, 5}, {Kind::randomk, 4096, 16, 1, 400}, threshold, {Kind::rotate, 256, 2, 1, 0, 3},
           {Kind::rotate, 64, 3, 2}, {Kind::levels, 256, 1, 1, 0, 0, 7, Norm::l2, false, true},
           {Kind::levels, 8, 1, 1, 0, 0, 4, Norm::power_of_two, true, true}})
    for (const bool feedback : {false, true}) all.push_back(compressed(format, format, feedback));
  all.push_back(compressed(topk, threshold, false));
  all.push_back(compressed(threshold, onebit, true));
  for (const LayoutSettings& relayed : {LayoutSettings(), compressed(threshold, threshold, false)}) all.emplace_back(relayed).relays = true;
  all.push_back(compressed(grid, grid, false));
  all.back().averages = true;
  return all;
}

// Between -1 and 1 as fp32, with runs of zeros.
inline Bytes sample_values(size_t size, uint32_t seed) {
  const Bytes values = Bytes::zeros(size);
  for (size_t i = 0; i < size / 4; ++i) values.floats()[i] = i / 16 % 16 == 1 ? float(int32_t(seed = seed * 1664525 + 1013904223)) * 0x1p-31f : 0;
  return values;
}

// A worker with rounds under way, and a window so small that it needs grants.
class Rank : WorkerCore::Sink {
 public:
  struct Frame {
    int to;  // a rank or kServerCore
    Message message;
  };

  Rank(int rank, const LayoutSettings& codec, const std::vector<Bytes>& staging)
      : rank_(rank), core_({rank % 2, rank < 2 ? staging : std::vector<Bytes>(), 64, 1}, std::make_shared<StateStore>(), std::make_shared<Counters>(), threads_) {
    handle(kNewEpoch, {}, {});
    const bool is_small = codec.up && !codec.up->dense();
    int64_t priority = 0;
    for (const auto& [name, length] : {std::pair{"a", 100}, {"b", 0}, {"c", is_small ? 4200 : 90}, {"d", 97}, {"a", 100}}) {
      const RegistrationPtr tensor = registered(name, codec, length);
      tickets.push_back(ticket_for(tensor, sample_values(tensor->steady->layout->dense_bytes, rank), priority += rank < 2 ? 1 : -1));
      core_.submit(tickets.back());
    }
    handle(kConfirm, {}, {});
  }

  void handle(uint8_t from, const Bytes& header, const Bytes& payload) {
    now_ += 0.03;
    if (from == kNewEpoch) core_.begin_epoch({++epoch_, kLocalSizes, rank_, {1.0}, false});
    else if (from == kConfirm) core_.confirm();
    else if (from == kServerCore) core_.on_server_frame(0, header, payload, now_);
    else core_.on_local_frame(header);
    while (core_.drain(now_, *this)) continue;
    core_.exchange().check();
  }

  std::vector<Frame> sent;
  std::vector<TicketPtr> tickets;

 private:
  void to_server(int, Message message, uint64_t) override { sent.push_back({kServerCore, std::move(message)}); }
  void to_local_rank(int local_rank, Bytes frame) override { sent.push_back({local_rank, {std::move(frame), {}}}); }

  const int rank_;
  uint32_t epoch_ = 0;
  double now_ = 0;
  CodecThreads threads_;
  WorkerCore core_;
};

class Server {
 public:
  explicit Server(bool recovers = true) : recovers_(recovers) { handle(kNewEpoch, {}, {}); }

  void handle(uint8_t from, const Bytes& header, const Bytes& payload) {
    if (from == kNewEpoch) core.begin_epoch(Topology(kLocalSizes), core.epoch() + 1, recovers_ ? kRanks : std::vector<int>());
    else if (from != kConfirm) core.on_frame(from, header, payload);
    for (const ReplyPtr& reply : core.take_folds()) {
      size_t elements = 0;
      for (const Fold& fold : reply->folds) elements += fold.tensor->layout->elements(fold.span.chunks);
      if (elements > kMostElements) continue;
      reply->run();
      core.fold_done(*reply);
    }
    core.check();
  }

  static constexpr size_t kMostElements = 70'000;  // more than the longest block
  ServerCore core{kSmallGrantBytes};

 private:
  const bool recovers_;
};

inline std::vector<Bytes> new_staging() { return {Bytes::zeros(128 << 10), Bytes::zeros(128 << 10)}; }

// The events of a whole job, by Target. After `cut_after` frames, those on their way to and from the server are lost.
inline std::vector<std::string> recorded_job(const LayoutSettings& codec, size_t cut_after) {
  std::vector<std::string> events(kServerCore + 1);
  const std::vector<Bytes> staging = new_staging();
  std::deque<Rank> ranks;
  for (const int rank : kRanks) ranks.emplace_back(rank, codec, staging);
  Server server;
  std::deque<std::pair<uint8_t, Rank::Frame>> travelling;
  const auto deliver = [&](uint8_t from, int to, const Message& message) {
    const Bytes &header = message.header, payload = message.payload.joined();
    CHECK(header.size <= UINT16_MAX && payload.size <= UINT16_MAX);
    events[to].append(FrameWriter().put(Event{from, uint16_t(header.size), uint16_t(payload.size)}).bytes()).append(header.view()).append(payload.view());
    to == kServerCore ? server.handle(from, header, payload) : ranks[to].handle(from, header, payload);
  };
  for (size_t frames = 0, confirmations = 0;; ++frames) {
    for (const int rank : kRanks)
      for (Rank::Frame& frame : std::exchange(ranks[rank].sent, {})) travelling.emplace_back(rank, std::move(frame));
    for (auto& [rank, message] : server.core.drain()) travelling.push_back({kServerCore, {rank, std::move(message)}});
    if (frames == cut_after) {
      const auto is_lost = [](const auto& one) { return one.first == kServerCore || one.second.to == kServerCore; };
      travelling.erase(std::remove_if(travelling.begin(), travelling.end(), is_lost), travelling.end());
      for (int to = kServerCore; to >= 0; --to) deliver(kNewEpoch, to, {});
    } else if (!travelling.empty()) {
      deliver(travelling.front().first, travelling.front().second.to, travelling.front().second.message);
      travelling.pop_front();
    } else if (confirmations++ < 2) {
      for (const int rank : kRanks) deliver(kConfirm, rank, {});
    } else {
      break;
    }
  }
  for (const Rank& rank : ranks)
    for (const TicketPtr& ticket : rank.tickets) CHECK(ticket->done() && !ticket->error());
  return events;
}

}  // namespace psrt::testing
