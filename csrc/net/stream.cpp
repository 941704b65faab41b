// ZMTP 3.0 frames on a non-blocking TCP socket, moved by the calling thread straight between the kernel and payloads.
#include <nanobind/stl/vector.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cstring>
#include <deque>
#include <optional>
#include <system_error>
#include <utility>
#include <vector>

#include "bindings.h"
#include "released_gil.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace psrt {
namespace {

constexpr uint8_t kMore = 1, kLong = 2, kCommand = 4;
constexpr size_t kGreetingBytes = 64, kLongPrefixBytes = 9;
constexpr size_t kMaxFrames = 8;
constexpr size_t kReadAheadBytes = 4096;
constexpr size_t kReleaseGilBytes = 64 << 10;  // below this, getting the GIL back would cost more than the call
constexpr size_t kMaxLowWater = 1 << 20;
constexpr size_t kMaxVectors = 64, kMaxEvents = 64;

// Returns the call's result, or minus its errno.
template <class Call>
ssize_t system_call(size_t bytes, Call call) {
  const ReleasedGil released(bytes >= kReleaseGilBytes);
  ssize_t result;
  do result = call();
  while (result < 0 && errno == EINTR);
  return result < 0 ? -errno : result;
}

class Outgoing {
 public:
  // Without flags the bytes go as they are.
  Outgoing(nb::handle bytes, std::optional<uint8_t> flags) {
    if (PyObject_GetBuffer(bytes.ptr(), &view_, PyBUF_SIMPLE) != 0) throw nb::python_error();
    if (!flags) return;
    const size_t length = view_.len;
    prefix_bytes_ = length > 255 ? kLongPrefixBytes : 2;
    prefix_[0] = *flags | (length > 255 ? kLong : 0);
    for (size_t i = 1; i < prefix_bytes_; ++i) prefix_[i] = uint8_t(length >> 8 * (prefix_bytes_ - 1 - i));
  }
  Outgoing(const Outgoing&) = delete;
  ~Outgoing() { PyBuffer_Release(&view_); }

  size_t left() const { return prefix_bytes_ + view_.len - sent_; }
  void advance(size_t bytes) { sent_ += bytes; }

  void describe(iovec* two) {
    const size_t of_prefix = std::min(sent_, prefix_bytes_), of_body = sent_ - of_prefix;
    two[0] = {prefix_ + of_prefix, prefix_bytes_ - of_prefix};
    two[1] = {static_cast<char*>(view_.buf) + of_body, view_.len - of_body};
  }

 private:
  Py_buffer view_;
  uint8_t prefix_[kLongPrefixBytes];
  size_t prefix_bytes_ = 0, sent_ = 0;
};

// The caller owns both descriptors, and has registered the socket for reading. One thread uses a stream at a time.
class Stream {
 public:
  Stream(int socket, int epoll, size_t max_frame_bytes, bool waits_for_whole_frames)
      : socket_(socket), epoll_(epoll), max_frame_bytes_(max_frame_bytes), waits_for_whole_frames_(waits_for_whole_frames) {
    begin_frame(kCommand, kGreetingBytes);
  }
  Stream(const Stream&) = delete;

  void send_raw(nb::handle bytes) {
    outgoing_.emplace_back(bytes, std::nullopt);
    flush();
  }

  // The frames must not change until the peer has them.
  void send(const std::vector<nb::object>& frames) {
    const size_t before = outgoing_.size();
    try {
      for (const nb::object& frame : frames) outgoing_.emplace_back(frame, &frame == &frames.back() ? 0 : kMore);
    } catch (...) {
      while (outgoing_.size() > before) outgoing_.pop_back();
      throw;
    }
    if (!awaits_room_) flush();
  }

  // What has arrived whole: a list of frames for a message, and a lone memoryview for the greeting or a command.
  nb::list take() { return std::exchange(arrived_, nb::list()); }

  bool has_news() const { return ended || nb::len(arrived_); }

  void advance(uint32_t events) {
    if (events & ~EPOLLIN && awaits_room_) flush();
    if (events == EPOLLOUT) return;
    while (!has_news() && read_once()) continue;
    // Waking for each packet would cost more than reading it.
    const size_t lacking = frame_bytes_ - filled_;
    const int low_water = int(waits_for_whole_frames_ && lacking > kReadAheadBytes ? std::min(lacking, kMaxLowWater) : 1);
    if (low_water != low_water_) setsockopt(socket_, SOL_SOCKET, SO_RCVLOWAT, &(low_water_ = low_water), sizeof(int));
  }

  bool ended = false;  // the peer has hung up, or does not speak ZMTP

 private:
  void flush() {
    bool full = false;
    while (!outgoing_.empty() && !full) {
      iovec vectors[kMaxVectors];
      msghdr message{};
      message.msg_iov = vectors;
      size_t offered = 0;
      for (auto next = outgoing_.begin(); next != outgoing_.end() && message.msg_iovlen < kMaxVectors; ++next) {
        next->describe(vectors + message.msg_iovlen);
        message.msg_iovlen += 2;
        offered += next->left();
      }
      const ssize_t result = system_call(offered, [&] { return sendmsg(socket_, &message, MSG_NOSIGNAL | MSG_DONTWAIT); });
      if (result < 0 && result != -EAGAIN) {
        shutdown(socket_, SHUT_RDWR);  // so that the next read reports it
        outgoing_.clear();
        break;
      }
      size_t sent = std::max<ssize_t>(result, 0);
      full = sent < offered;
      for (; !outgoing_.empty() && sent >= outgoing_.front().left(); outgoing_.pop_front()) sent -= outgoing_.front().left();
      if (sent) outgoing_.front().advance(sent);
    }
    if (full != awaits_room_) {
      awaits_room_ = full;
      epoll_event event{};
      event.events = full ? EPOLLIN | EPOLLOUT : EPOLLIN;
      event.data.fd = socket_;
      epoll_ctl(epoll_, EPOLL_CTL_MOD, socket_, &event);
    }
  }

  // Into the open frame, and a little beyond for the next one's prefix. Says whether more may be waiting.
  bool read_once() {
    const size_t lacking = frame_bytes_ - filled_, room = kReadAheadBytes - ahead_bytes_;
    iovec vectors[] = {{frame_data_ + filled_, lacking}, {ahead_ + ahead_bytes_, room}};
    msghdr message{};
    message.msg_iov = vectors;
    message.msg_iovlen = 2;
    const ssize_t result = system_call(lacking, [&] { return recvmsg(socket_, &message, MSG_DONTWAIT); });
    if (result <= 0) {
      ended = result != -EAGAIN;
      return false;
    }
    filled_ += std::min<size_t>(result, lacking);
    ahead_bytes_ += result - std::min<size_t>(result, lacking);
    parse();
    return size_t(result) == lacking + room;
  }

  // Leaves less than a prefix in `ahead_`, and nothing while a frame is open.
  void parse() {
    const uint8_t *next = ahead_, *end = ahead_ + ahead_bytes_;
    while (!ended) {
      if (frame_) {
        const size_t taken = std::min<size_t>(end - next, frame_bytes_ - filled_);
        std::memcpy(frame_data_ + filled_, next, taken);
        next += taken;
        if ((filled_ += taken) < frame_bytes_) break;
        end_frame();
      }
      const size_t prefix_bytes = next < end && *next & kLong ? kLongPrefixBytes : 2;
      if (size_t(end - next) < prefix_bytes) break;
      uint64_t length = 0;
      for (size_t i = 1; i < prefix_bytes; ++i) length = length << 8 | next[i];
      ended = length > max_frame_bytes_ || nb::len(frames_) >= kMaxFrames;
      if (!ended) begin_frame(*next, length);
      next += prefix_bytes;
    }
    std::memmove(ahead_, next, ahead_bytes_ = end - next);
  }

  void begin_frame(uint8_t flags, size_t length) {
    try {
      frame_ = new_buffer(length);
    } catch (const std::bad_alloc&) {
      ended = true;
      return;
    }
    frame_data_ = static_cast<char*>(PyMemoryView_GET_BUFFER(frame_.ptr())->buf);
    frame_bytes_ = length;
    flags_ = flags;
  }

  void end_frame() {
    (flags_ & kCommand ? arrived_ : frames_).append(std::exchange(frame_, nb::object()));
    if (!(flags_ & (kCommand | kMore))) arrived_.append(std::exchange(frames_, nb::list()));
    frame_bytes_ = filled_ = 0;
  }

  const int socket_, epoll_;
  const size_t max_frame_bytes_;
  const bool waits_for_whole_frames_;

  std::deque<Outgoing> outgoing_;
  bool awaits_room_ = false;

  nb::list arrived_, frames_;
  nb::object frame_;
  char* frame_data_ = nullptr;
  size_t frame_bytes_ = 0, filled_ = 0;
  uint8_t flags_ = 0;
  uint8_t ahead_[kReadAheadBytes];
  size_t ahead_bytes_ = 0;
  int low_water_ = 1;
};

// Moves the streams' bytes until one has news, another descriptor is ready, or the time is up. Returns those descriptors.
nb::list wait_for_news(int epoll, const nb::dict& streams, double seconds) {
  using Clock = std::chrono::steady_clock;
  const auto deadline = Clock::now() + std::chrono::duration<double>(seconds);
  nb::list ready;
  for (const auto [descriptor, stream] : streams)
    if (nb::cast<Stream&>(stream).has_news()) ready.append(descriptor);
  const bool had_news = nb::len(ready);
  do {
    const int timeout = had_news ? 0 : std::max<int>(0, std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now()).count());
    epoll_event events[kMaxEvents];
    int count;
    {
      const ReleasedGil released;
      count = epoll_wait(epoll, events, kMaxEvents, timeout);
      if (count < 0 && errno != EINTR) throw std::system_error(errno, std::generic_category(), "epoll_wait");
    }
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
    for (int i = 0; i < count; ++i) {
      const nb::int_ descriptor(int(events[i].data.fd));
      if (PyObject* found = PyDict_GetItem(streams.ptr(), descriptor.ptr())) {
        Stream& stream = nb::cast<Stream&>(nb::handle(found));
        if (stream.has_news()) continue;
        stream.advance(events[i].events);
        if (!stream.has_news()) continue;
      }
      ready.append(descriptor);
    }
  } while (!nb::len(ready) && Clock::now() < deadline);
  return ready;
}

}  // namespace

void bind_stream(nb::module_& module) {
  nb::class_<Stream>(module, "Stream")
      .def(nb::init<int, int, size_t, bool>(), "socket"_a, "epoll"_a, "max_frame_bytes"_a, "waits_for_whole_frames"_a)
      .def("send_raw", &Stream::send_raw, "data"_a)
      .def("send", &Stream::send, "frames"_a)
      .def("take", &Stream::take)
      .def_ro("ended", &Stream::ended);
  module.def("wait_for_news", &wait_for_news, "epoll"_a, "streams"_a, "seconds"_a);
}

}  // namespace psrt
