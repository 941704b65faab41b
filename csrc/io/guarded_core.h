// A WorkerCore that several threads share. Submitting never waits for its byte work.
#pragma once

#include "../core/worker/worker_core.h"
#include "event_queue.h"

namespace psrt {

// BYTEPS_THREADPOOL_SIZE. The calling thread is one of them.
class PooledCodecThreads : public CodecThreads {
 public:
  explicit PooledCodecThreads(size_t count) : count_(std::max<size_t>(1, count)), pool_("psrt-codec", count_ - 1) {}

  size_t count() const override { return count_; }

  uint64_t run(size_t shares, const std::function<void(size_t)>& work) override {
    std::mutex mutex;
    std::condition_variable ended;
    size_t running = shares;
    uint64_t spent = 0;
    std::exception_ptr failure;
    const auto timed = [&](size_t share) {
      const uint64_t started = nanoseconds(CLOCK_THREAD_CPUTIME_ID);
      std::exception_ptr thrown;
      try {
        work(share);
      } catch (...) {
        thrown = std::current_exception();
      }
      const std::lock_guard lock(mutex);
      spent += nanoseconds(CLOCK_THREAD_CPUTIME_ID) - started;
      if (!failure) failure = std::exchange(thrown, nullptr);
      if (!--running) ended.notify_one();
    };
    for (size_t share = 1; share < shares; ++share) try {
      pool_.submit([&timed, share] { timed(share); });
    } catch (const std::exception&) {  // earlier shares use this frame, so it must not unwind
      timed(share);
    }
    timed(0);
    std::unique_lock lock(mutex);
    ended.wait(lock, [&] { return !running; });
    if (failure) std::rethrow_exception(failure);
    return spent;
  }

 private:
  const size_t count_;
  ThreadPool pool_;
};

class GuardedCore {
 public:
  GuardedCore(WorkerSettings settings, std::shared_ptr<StateStore> states, std::shared_ptr<Counters> counters, size_t codec_threads)
      : counters(counters), threads_(codec_threads), core_(std::move(settings), std::move(states), std::move(counters), threads_) {}
  ~GuardedCore() {
    with([](WorkerCore& core) { core.fail(Error("PsrtError", "psrt has been shut down")); });
  }

  EventQueue events;
  const std::shared_ptr<Counters> counters;
  std::atomic<bool> traces{false};
  std::atomic<bool> watched{false};  // Python waits for the core to fall quiet, and must hear of every change

  // `work` sees everything that was submitted before.
  template <class Work>
  std::invoke_result_t<Work, WorkerCore&> with(Work work) {
    const std::lock_guard lock(mutex_);
    const Notifier notifier{*this, core_.completed(), watched && core_.exchange().settled()};
    core_.traces = traces;
    for (const TicketPtr& ticket : take(inbox_)) core_.submit(ticket);
    return work(core_);
  }

  // The same, for a change that the driver has to follow up.
  template <class Work>
  void change(Work work) {
    with(work);
    const std::lock_guard lock(inbox_mutex_);
    if (wake_driver_) wake_driver_();
  }

  void submit(const std::vector<TicketPtr>& tickets) {
    const double now = monotonic();
    for (const TicketPtr& ticket : tickets) {
      ticket->submitted_at = now;
      ticket->traced = traces;
    }
    const std::lock_guard lock(inbox_mutex_);
    if (inbox_.empty() && wake_driver_) wake_driver_();
    inbox_.insert(inbox_.end(), tickets.begin(), tickets.end());
  }

  void set_driver(std::function<void()> wake) {
    const std::lock_guard lock(inbox_mutex_);
    wake_driver_ = std::move(wake);
  }

  // False if the ticket is done already. Otherwise `take_done` will give the token.
  bool notify(Ticket& ticket, uint64_t token) {
    return ticket.on_done([this, token] {
      const std::lock_guard lock(inbox_mutex_);
      done_.push_back(token);
      if (done_.size() == 1) events.wakeup.raise();
    });
  }

  std::vector<uint64_t> take_done() { return take(done_); }
  bool has_news() const { return has_news_; }

 private:
  struct Notifier {
    GuardedCore& owner;
    uint64_t completed;
    bool settled;

    ~Notifier() {
      WorkerCore& core = owner.core_;
      for (const Pending& one : core.take_finished())
        owner.events.trace({"round", one.submitted_at, monotonic(), 0, 0, one.tensor->layout->dense_bytes, one.tensor, one.round});
      core.hand_over_device_tasks();
      const bool is_news = !owner.has_news_.exchange(core.has_news()) && core.has_news();
      if (is_news || (owner.watched && (core.completed() != completed || core.exchange().settled() != settled))) owner.events.wakeup.raise();
    }
  };

  template <class T>
  std::vector<T> take(std::vector<T>& items) {
    const std::lock_guard lock(inbox_mutex_);
    return std::exchange(items, {});
  }

  std::mutex inbox_mutex_;
  std::vector<TicketPtr> inbox_;
  std::vector<uint64_t> done_;
  std::function<void()> wake_driver_;
  std::atomic<bool> has_news_{false};

  FairMutex mutex_;
  PooledCodecThreads threads_;
  WorkerCore core_;
};

}  // namespace psrt
