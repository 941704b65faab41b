// Drives a ServerCore from several I/O threads. The core is locked only to file a frame: reads, folds and writes overlap.
#pragma once

#include "../core/server/server_core.h"
#include "sockets.h"

namespace psrt {

class ServerIo : Sockets::Handler {
 public:
  ServerIo(int number, SocketSettings settings, size_t fold_threads, bool traces)
      : sockets(*this, events, settings), number_(number), traces_(traces), pool_("psrt-fold", fold_threads) {
    sockets.start();
  }
  ~ServerIo() override { stop(); }

  void stop() {
    pool_.stop();
    sockets.stop();
  }

  // `members` is by rank, with -1 for those that have gone.
  void begin_epoch(Topology topology, uint32_t epoch, const std::vector<int64_t>& members);

  // For its residuals.
  template <class Work>
  std::invoke_result_t<Work, ServerCore&> with_core(Work work) {
    const std::lock_guard lock(mutex_);
    return work(core_);
  }

  // Folds that need a plug-in, for Python to pass to `fold`.
  std::vector<ReplyPtr> take_plugin_folds();
  // On any thread. A failure goes to the event queue.
  void fold(const ReplyPtr& reply, const Reply::PluginFinder& find_plugins = nullptr);

  EventQueue events;
  Sockets sockets;
  std::atomic<uint64_t> bytes_sent{0}, bytes_received{0};

 private:
  using Sends = std::vector<std::pair<LinkPtr, Message>>;

  void on_data(const LinkPtr& link, const Bytes& header, const Bytes& payload) override;
  Sends take_sends();
  void send(Sends sends);

  const int number_;
  const bool traces_;
  std::mutex mutex_;
  ServerCore core_;
  std::unordered_map<int64_t, int> rank_of_;
  // By rank. A connection counts once data has come over it in this epoch, so no result goes to one that was lost before.
  std::vector<LinkGroup> links_;
  std::vector<ReplyPtr> plugin_folds_;
  std::condition_variable folds_ended_;
  size_t running_folds_ = 0;
  bool changing_epoch_ = false;
  bool broken_ = false;  // a frame threw halfway, and other threads may come before the failure is known
  ThreadPool pool_;
};

}  // namespace psrt
