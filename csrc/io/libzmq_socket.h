// A socket of pyzmq's own libzmq, which encrypts, as another pump of frames into the same cores.
#pragma once

#include <dlfcn.h>

#include "pieces.h"
#include "sockets.h"

namespace psrt {

class LibzmqSocket : public Pollable, public Carrier {
 public:
  // `library` is a loaded file that links libzmq. Python closes the socket, after `close` here.
  LibzmqSocket(Sockets& sockets, Loop& loop, const std::string& library, void* socket, LinkPtr dealer)
      : sockets_(sockets), loop_(loop), zmq_(library), socket_(socket), dealer_(std::move(dealer)), routes_(!dealer_), descriptor_(option(kFd)) {}

  int descriptor() const override { return descriptor_; }

  bool send(const std::string& peer, Message message) override {
    const Bytes payload = message.payload.size ? message.payload.joined() : Bytes();
    const std::vector<Bytes> frames = frames_of(message.header, payload, !routes_ && sockets_.settings.encrypts);
    const std::lock_guard lock(mutex_);
    if (!socket_) return false;
    bool sent = !routes_ || send_frame(Bytes::copy_of(peer), kSendMore);
    for (size_t i = 0; sent && i < frames.size(); ++i) sent = send_frame(frames[i], i + 1 < frames.size() ? kSendMore : 0);
    // Its descriptor signals only changes, and any call may use the signal up.
    if (option(kEvents) & kPollIn) loop_.look_soon();
    return sent;
  }

  void close() override {
    const std::lock_guard lock(mutex_);
    if (std::exchange(socket_, nullptr)) loop_.ignore(*this);
    loop_.look_soon();
  }

  bool on_ready(uint32_t) override { return look(0); }

  bool look(double) override {
    for (int turn = 0; turn < kMessagesPerTurn; ++turn) {
      std::unique_lock lock(mutex_);
      if (!socket_) return false;
      if (!(option(kEvents) & kPollIn) || !sockets_.may_read()) return true;
      std::vector<Bytes> frames = receive();
      lock.unlock();
      const LinkPtr link = routes_ && !frames.empty() ? sockets_.routed(std::string(frames[0].view())) : dealer_;
      if (routes_ && !frames.empty()) frames.erase(frames.begin());
      if (!frames.empty()) sockets_.deliver(link, joined(std::move(frames)));
    }
    loop_.look_soon();
    return true;
  }

 private:
  // zmq.h's.
  static constexpr int kFd = 14, kEvents = 15, kPollIn = 1, kDontWait = 1, kSendMore = 2;
  struct alignas(16) Frame { char opaque[64]; };

  static constexpr int kMessagesPerTurn = 8;

  struct Library {
    explicit Library(const std::string& path) : handle(dlopen(path.c_str(), RTLD_NOW | RTLD_NOLOAD)) {}

    template <class Function>
    Function* find(const char* name) {
      void* found = handle ? dlsym(handle, name) : nullptr;
      if (!found) throw Error("SetupError", "PSRT_ENCRYPT and BYTEPS_ZMQ_NTHREADS need a pyzmq with a shared libzmq: install pyzmq's own wheel");
      return reinterpret_cast<Function*>(found);
    }

    void* const handle;
    int (*getsockopt)(void*, int, void*, size_t*) = find<int(void*, int, void*, size_t*)>("zmq_getsockopt");
    int (*init)(Frame*) = find<int(Frame*)>("zmq_msg_init");
    using InitData = int(Frame*, void*, size_t, void (*)(void*, void*), void*);
    InitData* init_data = find<InitData>("zmq_msg_init_data");
    int (*send)(Frame*, void*, int) = find<int(Frame*, void*, int)>("zmq_msg_send");
    int (*receive)(Frame*, void*, int) = find<int(Frame*, void*, int)>("zmq_msg_recv");
    int (*close)(Frame*) = find<int(Frame*)>("zmq_msg_close");
    int (*more)(Frame*) = find<int(Frame*)>("zmq_msg_more");
    void* (*data)(Frame*) = find<void*(Frame*)>("zmq_msg_data");
    size_t (*size)(Frame*) = find<size_t(Frame*)>("zmq_msg_size");
  };

  int option(int name) {
    int value = 0;
    size_t length = sizeof value;
    zmq_.getsockopt(socket_, name, &value, &length);
    return value;
  }

  bool send_frame(const Bytes& bytes, int flags) {
    Frame frame;
    auto held = std::make_unique<Bytes>(bytes);
    if (zmq_.init_data(&frame, bytes.data, bytes.size, [](void*, void* hint) { delete static_cast<Bytes*>(hint); }, held.get())) throw std::bad_alloc();
    held.release();
    if (zmq_.send(&frame, socket_, flags | kDontWait) >= 0) return true;
    zmq_.close(&frame);
    return false;
  }

  std::vector<Bytes> receive() {
    std::vector<Bytes> frames;
    for (bool more = true; more;) {
      const std::shared_ptr<Frame> frame(new Frame, [close = zmq_.close](Frame* done) { close(done), delete done; });
      zmq_.init(frame.get());
      if (zmq_.receive(frame.get(), socket_, kDontWait) < 0) return {};
      more = zmq_.more(frame.get());
      frames.push_back({frame, static_cast<uint8_t*>(zmq_.data(frame.get())), zmq_.size(frame.get())});
    }
    return frames;
  }

  Sockets& sockets_;
  Loop& loop_;
  Library zmq_;
  std::mutex mutex_;
  void* socket_;
  const LinkPtr dealer_;
  const bool routes_;
  const int descriptor_;
};

}  // namespace psrt
