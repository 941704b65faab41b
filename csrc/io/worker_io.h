// Drives a WorkerCore from one thread: its connections to the servers, and to the other ranks of its machine.
#pragma once

#include "guarded_core.h"
#include "sockets.h"

namespace psrt {

class WorkerIo : Sockets::Handler, WorkerCore::Sink {
 public:
  WorkerIo(std::shared_ptr<GuardedCore> core, SocketSettings settings) : core_(std::move(core)), sockets(*this, core_->events, settings) {
    sockets.start();  // if it throws, no driver is left behind
    core_->set_driver([this] { sockets.wake(); });
    sockets.wake();
  }
  ~WorkerIo() override { stop(); }

  void stop() {
    core_->set_driver(nullptr);
    sockets.stop();
  }

  // `servers` has their numbers, in the order of the shares. Frames from any other are ignored from here on.
  void begin_epoch(const Epoch& epoch, const std::vector<int64_t>& servers) {
    core_->change([&](WorkerCore& core) {
      lanes_.clear();
      std::unordered_map<int64_t, Route> routes;
      for (const int64_t number : servers) {
        Route& route = routes[number] = std::move(routes_[number]);
        route.index = int(lanes_.size());
        route.unsent.clear();
        for (const LinkPtr& link : route.group.links()) link->shared.reclaim();
        lanes_.push_back(&route);
      }
      routes_.swap(routes);
      core.begin_epoch(epoch);
    });
  }

  // The server has welcomed this connection.
  void add_server_link(int64_t number, const LinkPtr& link) {
    core_->with([&](WorkerCore&) {
      Route& route = routes_[number];
      route.group.include(link);
      link->number = number;
      for (Message& message : std::exchange(route.unsent, {})) send(route, std::move(message));
    });
  }

  // One of Python's own messages.
  void send_to_server(int server, Message message) {
    core_->counters->bytes_sent += message.size();
    core_->with([&](WorkerCore&) { send(*lanes_.at(server), std::move(message)); });
  }

  void add_local_link(int local_rank, const LinkPtr& link) {
    core_->with([&](WorkerCore&) { local_links_[local_rank] = link; });
    link->number = kLocal;
  }

 private:
  static constexpr int64_t kLocal = INT64_MAX;
  static constexpr double kConfirmSeconds = 0.1, kHeldBackSeconds = 0.005, kShortestTracedTurn = 50e-6;

  struct Route {
    int index = -1;
    LinkGroup group;
    std::vector<Message> unsent;
  };

  void send(Route& route, Message message) {
    if (route.group.links().empty()) route.unsent.push_back(std::move(message));
    else core_->counters->shared_memory_bytes_sent += route.group.next()->send(std::move(message));
  }

  void to_server(int server, Message message, uint64_t trace) override {
    if (trace) core_->events.trace({"encode", encoding_since_, monotonic(), server, trace, message.payload.size});
    send(*lanes_[server], std::move(message));
    if (core_->traces) encoding_since_ = monotonic();
  }

  void to_local_rank(int local_rank, Bytes frame) override { local_links_.at(local_rank)->send({std::move(frame), {}}); }

  void on_data(const LinkPtr& link, const Bytes& header, const Bytes& payload) override {
    core_->with([&](WorkerCore& core) {
      if (link->number == kLocal) return core.on_local_frame(header);
      const auto route = routes_.find(link->number);
      if (route == routes_.end() || route->second.index < 0) return;
      const int server = route->second.index;
      const double arrived = monotonic();
      try {
        const auto [answers, complete, tensor, span] = core.on_server_frame(server, header, payload, arrived);
        if (core.traces && tensor) core_->events.trace({"decode", arrived, monotonic(), server, 0, payload.size, tensor, span.round, span.chunks.first});
      } catch (const Error& error) {
        if (error.kind != "ProtocolError") throw;
        throw protocol_error("server " + std::to_string(route->first) + " broke the protocol: " + error.what());
      }
    });
  }

  double on_turn(double woke) override {
    return core_->with([&](WorkerCore& core) {
      const double now = encoding_since_ = monotonic();
      const double period = core.exchange().retains_too_much() ? kHeldBackSeconds : kConfirmSeconds;
      if (now >= confirmed_at_ + period) {
        confirmed_at_ = now;
        core.confirm();
      }
      const bool more = core.drain(now, *this);
      if (const double ended = core.traces ? monotonic() : 0; ended - woke > kShortestTracedTurn) core_->events.trace({"engine", woke, ended});
      return more ? 0 : core.exchange().settled() ? 1 : confirmed_at_ + period - now;
    });
  }

  const std::shared_ptr<GuardedCore> core_;
  // The core's lock guards these.
  std::unordered_map<int64_t, Route> routes_;  // by the server's number
  std::vector<Route*> lanes_;
  std::unordered_map<int, LinkPtr> local_links_;
  double confirmed_at_ = 0, encoding_since_ = 0;

 public:
  Sockets sockets;
};

}  // namespace psrt
