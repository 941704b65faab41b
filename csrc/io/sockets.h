// A process's data connections and the threads that move their bytes, without the GIL.
#pragma once

#include <unordered_map>

#include "event_queue.h"
#include "link.h"
#include "loop.h"

namespace psrt {

struct SocketSettings {
  size_t threads = 1;
  double timeout = 5;                   // seconds without an answer, after which the kernel gives a connection up
  bool waits_for_whole_frames = false;  // an older kernel may never wake a reader that asks for more than its buffer holds
  bool logs_messages = false;
  bool trusts_strangers = true;  // otherwise only those that Python has let in
  bool encrypts = false;
};

class Sockets {
 public:
  // Its calls come on the I/O threads. What they throw ends the job.
  struct Handler {
    virtual ~Handler() = default;
    // A frame of the data protocol, on a link that has a number. All else goes to Python.
    virtual void on_data(const LinkPtr& link, const Bytes& header, const Bytes& payload) = 0;
    // Returns how long the thread may now wait.
    virtual double on_turn(double) { return 1; }
  };

  Sockets(Handler& handler, EventQueue& events, SocketSettings settings);
  ~Sockets() { stop(); }

  void start(const char* thread_name = "psrt-io");
  void stop();
  void wake() { loops_[0]->wake(); }

  // Each takes the descriptor over. Peers that dial in are known by their identities, and a socket may still be connecting.
  void listen(Descriptor listener);
  void connect(const LinkPtr& link, Descriptor socket, const std::string& identity);
  // A libzmq socket from the library at `library`: a router, or the dealer of one link.
  void adopt(const std::string& library, void* socket, const LinkPtr& dealer);

  // It lasts until it is forgotten.
  LinkPtr keep(const std::string& peer, bool dials);
  // Also ends its connection.
  void forget(const std::string& peer);
  // Until its connection ends, unless it is kept.
  void trust(const std::string& peer) { routed(peer)->trusted = true; }
  // False if the peer is gone.
  bool send(const std::string& peer, Message message);
  // Throws the failure, if there is one.
  std::vector<Received> take_messages();

  // The rest is for the carriers.
  const SocketSettings settings;
  std::atomic<double> patience{0};  // seconds that a script adds to the settings' timeout
  Loop& least_busy_loop();
  LinkPtr on_connected(const std::string& peer, const std::shared_ptr<Carrier>& carrier);
  void on_ended(const LinkPtr& link, const Carrier* carrier);
  LinkPtr routed(const std::string& peer);
  // False if the carrier should stop reading until `may_read`.
  bool deliver(const LinkPtr& link, std::vector<Bytes> frames);
  bool may_read() { return !events_.is_full(); }
  // Call it in a handler of the exception.
  void fail() { events_.fail(); }

 private:
  struct Entry {
    LinkPtr link;
    bool kept = false;
  };

  // Call it under the lock.
  LinkPtr new_link(const std::string& peer, bool dials);

  Handler& handler_;
  EventQueue& events_;
  std::vector<std::unique_ptr<Loop>> loops_;
  std::mutex mutex_;
  std::unordered_map<std::string, Entry> links_;
  std::shared_ptr<Carrier> router_;
};

// For connections that carry only Python's messages.
struct ControlIo : Sockets::Handler {
  explicit ControlIo(SocketSettings settings) : sockets(*this, events, settings) { sockets.start("psrt-control"); }
  void on_data(const LinkPtr&, const Bytes&, const Bytes&) override {}

  EventQueue events;
  Sockets sockets;
};

}  // namespace psrt
