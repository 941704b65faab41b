// One peer. It outlasts its connections, and any thread may send on it.
#pragma once

#include <atomic>

#include "shared_slots.h"

namespace psrt {

// A connection, or a libzmq socket. A message for a peer that is gone is dropped: the scheduler reports that.
struct Carrier {
  virtual ~Carrier() = default;
  // Neither part may change until the peer has it. False if the peer is gone.
  virtual bool send(const std::string& peer, Message message) = 0;
  virtual size_t queued_bytes() { return 0; }
  virtual void close() = 0;
};

class Link {
 public:
  enum class State { down, connecting, up };

  // A link that is dialled keeps its messages until it is up.
  Link(std::string name, bool dials, bool trusted, bool logs) : name(std::move(name)), trusted(trusted), dials_(dials), logs_(logs) {}

  const std::string name;
  std::atomic<int64_t> number{-1};  // of the member or the server, once Python has let its data through
  std::atomic<bool> trusted;        // it may send long messages, and ask for echoes
  SharedSlots shared;

  // Returns the bytes that went through shared memory.
  size_t send(Message message) {
    if (logs_) std::fprintf(stderr, "psrt: sending %s with %zu bytes\n", kind_of(message.header), message.payload.size);
    const std::optional<SharedSlots::Location> location = shared.put(message.payload);
    if (location) message = {FrameWriter(FrameKind::shared, 0).put(*location).frame(), message.header};
    std::unique_lock lock(mutex_);
    const std::shared_ptr<Carrier> carrier = state_ == State::up ? carrier_ : nullptr;
    if (!carrier && dials_) unsent_.push_back(std::move(message));
    lock.unlock();
    last_send_left = carrier && carrier->send(name, std::move(message));
    return location ? location->size : 0;
  }

  // The peer answers without its GIL.
  void ask_for_echo(size_t bytes) { send({FrameWriter(FrameKind::echo, 0).frame(), Bytes::copy_of(std::string(bytes, 0))}); }

  size_t queued_bytes() {
    const std::shared_ptr<Carrier> current = carrier();
    return current ? current->queued_bytes() : SIZE_MAX;
  }

  State state() {
    const std::lock_guard lock(mutex_);
    return state_;
  }

  std::shared_ptr<Carrier> carrier() {
    const std::lock_guard lock(mutex_);
    return carrier_;
  }

  // Returns the carrier that it replaces.
  std::shared_ptr<Carrier> use(std::shared_ptr<Carrier> carrier, State state) {
    const std::lock_guard lock(mutex_);
    state_ = state;
    std::swap(carrier_, carrier);
    if (state == State::up) {
      ++handshakes;
      for (Message& message : std::exchange(unsent_, {})) carrier_->send(name, std::move(message));
    }
    return carrier == carrier_ ? nullptr : carrier;
  }

  void lose(const Carrier* carrier) {
    const std::lock_guard lock(mutex_);
    if (carrier_.get() != carrier) return;
    carrier_ = nullptr;
    state_ = State::down;
  }

  std::atomic<uint64_t> handshakes{0}, echoes{0};
  std::atomic<uint64_t> timeouts{0};  // connections that ended in silence, and not with a reset
  std::atomic<bool> peer_encrypts{false}, last_send_left{false};

 private:
  const bool dials_, logs_;
  std::mutex mutex_;
  State state_ = State::down;
  std::shared_ptr<Carrier> carrier_;
  std::vector<Message> unsent_;
};

using LinkPtr = std::shared_ptr<Link>;

// The connections to one peer, which share its traffic.
class LinkGroup {
 public:
  const std::vector<LinkPtr>& links() const { return links_; }

  void include(const LinkPtr& link) {
    if (std::find(links_.begin(), links_.end(), link) == links_.end()) links_.push_back(link);
  }

  // The least busy, taking turns among equals. It must have one.
  const LinkPtr& next() {
    if (links_.size() == 1) return links_[0];
    size_t best = 0, least = SIZE_MAX;
    for (size_t i = 1; i <= links_.size() && least; ++i) {
      const size_t index = (last_ + i) % links_.size();
      if (const size_t queued = links_[index]->queued_bytes(); queued < least) std::tie(best, least) = std::tie(index, queued);
    }
    return links_[last_ = best];
  }

 private:
  std::vector<LinkPtr> links_;
  size_t last_ = 0;
};

}  // namespace psrt
