#include "server_io.h"

namespace psrt {
namespace {

constexpr size_t kPoolWork = 2 << 20;  // less is over sooner than a hand-over to another thread

// Call it in the handler of `error`. Only a peer's mistake gets the server's name.
[[noreturn]] void rethrow_as_refusal(const Error& error, int server, const std::string& what) {
  if (error.kind != "ProtocolError") throw;
  throw protocol_error("server " + std::to_string(server) + " refused " + what + ": " + error.what());
}

}  // namespace

void ServerIo::begin_epoch(Topology topology, uint32_t epoch, const std::vector<int64_t>& members) {
  std::unique_lock lock(mutex_);
  // They write residuals that the new epoch may fold again.
  changing_epoch_ = true;
  folds_ended_.wait(lock, [this] { return !running_folds_; });
  changing_epoch_ = false;
  for (const LinkGroup& group : std::exchange(links_, std::vector<LinkGroup>(members.size())))
    for (const LinkPtr& link : group.links()) link->shared.reclaim();
  rank_of_.clear();
  std::vector<int> ranks;
  for (int rank = 0; rank < int(members.size()); ++rank)
    if (members[rank] >= 0) ranks.push_back(rank_of_[members[rank]] = rank);
  plugin_folds_.clear();
  core_.begin_epoch(std::move(topology), epoch, ranks);
}

void ServerIo::on_data(const LinkPtr& link, const Bytes& header, const Bytes& payload) {
  const double arrived = traces_ ? monotonic() : 0;
  std::unique_lock lock(mutex_);
  const auto found = rank_of_.find(link->number);
  if (found == rank_of_.end() || broken_) return;
  const int rank = found->second;
  std::optional<PushHead> push;
  try {
    if (FrameReader(header.view()).get_head().epoch != core_.epoch()) return;
    links_[rank].include(link);
    broken_ = true;
    push = core_.on_frame(rank, header, payload);
    broken_ = false;
  } catch (const Error& error) {
    rethrow_as_refusal(error, number_, "a message from rank " + std::to_string(rank));
  }
  std::vector<ReplyPtr> replies;
  for (ReplyPtr& reply : core_.take_folds()) {
    // A server counts no steps. It traces the pushes that workers have marked, and the folds that those complete.
    reply->traced = traces_ && push && push->trace;
    if (reply->uses_plugins) events.wakeup.raise();
    (reply->uses_plugins ? plugin_folds_ : replies).push_back(std::move(reply));
  }
  Sends sends = take_sends();
  lock.unlock();

  bytes_received += payload.size;
  if (traces_ && push && push->trace) events.trace({"receive", arrived, monotonic(), rank, push->trace, payload.size});
  send(std::move(sends));
  for (const ReplyPtr& reply : replies) reply->work() < kPoolWork ? fold(reply) : pool_.submit([this, reply] { fold(reply); });
}

std::vector<ReplyPtr> ServerIo::take_plugin_folds() {
  const std::lock_guard lock(mutex_);
  return std::exchange(plugin_folds_, {});
}

void ServerIo::fold(const ReplyPtr& reply, const Reply::PluginFinder& find_plugins) {
  std::unique_lock lock(mutex_);
  if (changing_epoch_ || reply->epoch != core_.epoch() || events.failed()) return;
  ++running_folds_;
  lock.unlock();
  Sends sends;
  try {
    const double started = reply->traced ? monotonic() : 0;
    try {
      reply->run(find_plugins);
    } catch (const Error& error) {
      rethrow_as_refusal(error, number_, "a round");
    }
    const Fold& first = reply->folds[0];
    if (reply->traced) events.trace({"fold", started, monotonic(), 0, 0, 0, first.tensor, first.span.round, first.span.chunks.first});
    lock.lock();
    core_.fold_done(*reply);
    sends = take_sends();
  } catch (...) {
    events.fail();
    if (!lock) lock.lock();
  }
  if (!--running_folds_ && changing_epoch_) folds_ended_.notify_all();
  lock.unlock();
  send(std::move(sends));
}

ServerIo::Sends ServerIo::take_sends() {
  Sends sends;
  for (auto& [rank, message] : core_.drain())
    if (!links_[rank].links().empty()) sends.emplace_back(links_[rank].next(), std::move(message));
  return sends;
}

void ServerIo::send(Sends sends) {
  try {
    for (auto& [link, message] : sends) {
      bytes_sent += message.payload.size;
      link->send(std::move(message));
    }
  } catch (...) {
    events.fail();
  }
}

}  // namespace psrt
