// One connection that speaks ZMTP without libzmq, straight between the kernel and payloads.
#pragma once

#include <linux/sockios.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include "sockets.h"
#include "zmtp.h"

namespace psrt {

// Its loop reads. Any thread writes, and leaves to the loop what the kernel will not take.
class Stream : public Pollable, public Carrier, public std::enable_shared_from_this<Stream> {
 public:
  // Without a link it was accepted, and finds one by its peer's identity.
  static void open(Sockets& sockets, Descriptor socket, const LinkPtr& link, const std::string& identity) {
    const auto stream = std::make_shared<Stream>(sockets, std::move(socket), link);
    stream->outgoing_.push_back(Bytes::copy_of(zmtp::greeting(link ? "DEALER" : "ROUTER", identity)));
    stream->queued_bytes_ = stream->outgoing_.front().size;
    if (link) link->use(stream, Link::State::connecting);
    try {
      stream->loop_.add(stream, EPOLLIN | EPOLLOUT);
    } catch (...) {
      if (link) link->lose(stream.get());  // or it would never be dialled again
      throw;
    }
  }

  Stream(Sockets& sockets, Descriptor socket, LinkPtr link)
      : sockets_(sockets), loop_(sockets.least_busy_loop()), socket_(std::move(socket)), link_(std::move(link)) {
    // No ZMTP heartbeats, which close a healthy connection whose queue is full. TCP notices a cut link.
    set_option(SOL_SOCKET, SO_KEEPALIVE, 1);
    is_tcp_ = set_option(IPPROTO_TCP, TCP_NODELAY, 1);
    set_option(IPPROTO_TCP, TCP_KEEPIDLE, kKeepaliveIdleSeconds);
    set_option(IPPROTO_TCP, TCP_KEEPINTVL, 1);
    set_timeout(sockets.settings.timeout + sockets.patience);
  }

  int descriptor() const override { return socket_; }

  bool send(const std::string&, Message message) override {
    const auto& [header, payload] = message;
    std::string head = zmtp::prefix(payload.size ? zmtp::kMore : 0, header.size).append(header.view());
    if (payload.size) head += zmtp::prefix(0, payload.size);
    const std::lock_guard lock(mutex_);
    if (closed_) return false;
    queued_bytes_ += head.size() + payload.size;
    outgoing_.push_back(Bytes::copy_of(head));
    std::move(message.payload.pieces.begin(), message.payload.pieces.end(), std::back_inserter(outgoing_));
    if (!awaits_room_) flush();
    return !closed_;
  }

  size_t queued_bytes() override {
    int in_kernel = 0;
    ioctl(socket_, SIOCOUTQ, &in_kernel);
    return queued_bytes_ + size_t(in_kernel);
  }

  // The loop sees the end, and drops it. A forked child's copy of the descriptor cannot keep it open.
  void close() override {
    const std::lock_guard lock(mutex_);
    shut();
  }

  bool is_accepted() const {
    sockaddr_storage address;
    socklen_t length = sizeof address;
    return !getpeername(socket_, reinterpret_cast<sockaddr*>(&address), &length);
  }

  bool on_ready(uint32_t events) override {
    if (events & ~EPOLLIN) {
      const std::lock_guard lock(mutex_);
      flush();
    }
    try {
      if (events == EPOLLOUT || read()) return true;
    } catch (const std::exception&) {  // it is out of memory or descriptors, and a stranger must not end the job
      if (link_ && link_->number >= 0) sockets_.fail();
    }
    return end();
  }

  bool look(double now) override {
    if (is_tcp_ && !decoder_.peer && now - opened_at_ > kHandshakeSeconds) return end();
    if (is_tcp_) set_timeout(is_held_up_by_reader() ? kLongestTimeout : sockets_.settings.timeout + sockets_.patience);
    if (paused_ && sockets_.may_read()) pause(false);
    return true;
  }

 private:
  static constexpr int kKeepaliveIdleSeconds = 2;
  static constexpr double kHandshakeSeconds = 30, kLongestTimeout = 2e6;
  static constexpr size_t kMaxVectors = 256, kMaxLowWater = 1 << 20, kBytesPerTurn = 256 << 10;

  bool set_option(int level, int option, int value) { return !setsockopt(socket_, level, option, &value, sizeof value); }

  void set_timeout(double seconds) {
    if (std::exchange(timeout_, seconds) != seconds)
      set_option(IPPROTO_TCP, TCP_USER_TIMEOUT, int(1000 * std::clamp(seconds, 1e-3, kLongestTimeout)));
  }

  // The peer's window is full, and it answers the probes of it. TCP_USER_TIMEOUT would count that as silence.
  bool is_held_up_by_reader() {
    tcp_info info{};
    socklen_t length = sizeof info;
    int unsent = 0;
    if (getsockopt(socket_, IPPROTO_TCP, TCP_INFO, &info, &length) || ioctl(socket_, SIOCOUTQNSD, &unsent)) return false;
    return unsent > 0 && !info.tcpi_unacked && info.tcpi_probes <= 1;
  }

  void watch() { loop_.watch(*this, (paused_ ? 0u : EPOLLIN) | (awaits_room_ ? EPOLLOUT : 0u)); }

  void pause(bool paused) {
    const std::lock_guard lock(mutex_);
    paused_ = paused;
    watch();
  }

  void note_error() { timed_out_ = errno == ETIMEDOUT || errno == EHOSTUNREACH || errno == ENETUNREACH || timed_out_; }

  void shut() {
    closed_ = true;
    outgoing_.clear();
    shutdown(socket_, SHUT_RDWR);
  }

  bool end() {
    close();
    loop_.ignore(*this);
    if (link_) {
      link_->peer_encrypts = decoder_.peer_encrypts;
      link_->timeouts += timed_out_ && decoder_.peer;
      sockets_.on_ended(std::exchange(link_, nullptr), this);
    }
    return false;
  }

  void flush() {
    bool full = false;
    while (!outgoing_.empty() && !full) {
      iovec vectors[kMaxVectors];
      msghdr message{};
      message.msg_iov = vectors;
      size_t offered = 0;
      for (auto next = outgoing_.begin(); next != outgoing_.end() && message.msg_iovlen < kMaxVectors; offered += next++->size)
        vectors[message.msg_iovlen++] = {next->data, next->size};
      const ssize_t result = sendmsg(socket_, &message, MSG_NOSIGNAL | MSG_DONTWAIT);
      if (result < 0 && errno == EINTR) continue;
      if (result < 0 && errno != EAGAIN) return note_error(), shut();
      size_t sent = std::max<ssize_t>(result, 0);
      full = sent < offered;
      queued_bytes_ -= sent;
      for (; !outgoing_.empty() && sent >= outgoing_.front().size; outgoing_.pop_front()) sent -= outgoing_.front().size;
      if (sent) outgoing_.front() = outgoing_.front().from(sent);
    }
    if (std::exchange(awaits_room_, full) != full) watch();
  }

  // False at the end.
  bool read() {
    bool more = true;
    for (size_t total = 0; more && total < kBytesPerTurn;) {
      std::array<iovec, 2> room = decoder_.room();
      msghdr message{};
      message.msg_iov = room.data();
      message.msg_iovlen = room.size();
      const ssize_t result = recvmsg(socket_, &message, MSG_DONTWAIT);
      if (result < 0 && (errno == EAGAIN || errno == EINTR)) break;
      if (result < 0) note_error();
      if (result <= 0) return false;
      total += result;
      more = size_t(result) == room[0].iov_len + room[1].iov_len;
      const bool was_known = decoder_.peer.has_value();
      decoder_.trusts_peer = link_ ? link_->trusted.load() : sockets_.settings.trusts_strangers;
      decoder_.received(result);
      if (decoder_.peer && !was_known) on_handshake();
      for (; !decoder_.messages.empty(); decoder_.messages.pop_front())
        if (!sockets_.deliver(link_, std::move(decoder_.messages.front()))) pause(true), more = false;
      if (decoder_.broken) return false;
    }
    // Waking for each packet would cost more than reading it.
    const size_t lacking = sockets_.settings.waits_for_whole_frames ? decoder_.lacking() : 0;
    const int low_water = lacking > zmtp::kReadAheadBytes ? int(std::min(lacking, kMaxLowWater)) : 1;
    if (low_water != low_water_) set_option(SOL_SOCKET, SO_RCVLOWAT, low_water_ = low_water);
    return true;
  }

  void on_handshake() {
    if (link_) link_->use(shared_from_this(), Link::State::up);
    else link_ = sockets_.on_connected(*decoder_.peer, shared_from_this());
  }

  Sockets& sockets_;
  Loop& loop_;
  const Descriptor socket_;
  const double opened_at_ = monotonic();
  LinkPtr link_;
  zmtp::Decoder decoder_;
  int low_water_ = 1;
  double timeout_ = 0;
  bool is_tcp_;  // or to a rank of this machine, which would not be dialled again

  std::mutex mutex_;
  std::deque<Bytes> outgoing_;
  std::atomic<size_t> queued_bytes_{0};
  std::atomic<bool> timed_out_{false};
  bool awaits_room_ = true, paused_ = false, closed_ = false;
};

class Listener : public Pollable {
 public:
  Listener(Sockets& sockets, Loop& loop, Descriptor socket) : sockets_(sockets), loop_(loop), socket_(std::move(socket)) {}

  int descriptor() const override { return socket_; }

  bool on_ready(uint32_t) override {
    Descriptor accepted(accept4(socket_, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
    bool exhausted = accepted < 0 && errno != EAGAIN && errno != ECONNABORTED;
    try {
      if (accepted >= 0 && !is_other_user(accepted)) Stream::open(sockets_, std::move(accepted), nullptr, "");
    } catch (const std::exception&) {
      exhausted = true;
    }
    if (exhausted) loop_.watch(*this, 0);  // of descriptors or memory, so wait until the next look
    return true;
  }

  bool look(double) override {
    loop_.watch(*this, EPOLLIN);
    return true;
  }

 private:
  // An abstract Unix socket has no permissions of its own.
  static bool is_other_user(int socket) {
    ucred peer{};
    socklen_t length = sizeof peer;
    return !getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &length) && peer.uid != uid_t(-1) && peer.uid != geteuid();
  }

  Sockets& sockets_;
  Loop& loop_;
  const Descriptor socket_;
};

}  // namespace psrt
