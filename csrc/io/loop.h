// A thread that waits on descriptors.
#pragma once

#include <sys/epoll.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <memory>

#include "system.h"

namespace psrt {

// Only its loop's thread calls these. Either returns false once the source has ended, and the loop then drops it.
struct Pollable {
  virtual ~Pollable() = default;
  virtual int descriptor() const = 0;
  virtual bool on_ready(uint32_t events) = 0;
  // Every second, and when the loop is asked to look.
  virtual bool look(double now) = 0;
};

class Loop {
 public:
  // `on_turn` follows each wait, gets the time at which that ended, and returns how long the next may last.
  // `on_failure` is called in a handler of whatever that or a source throws.
  Loop(std::function<double(double)> on_turn, std::function<void()> on_failure) : on_turn_(std::move(on_turn)), on_failure_(std::move(on_failure)) {
    control(EPOLL_CTL_ADD, wakeup_.descriptor(), nullptr, EPOLLIN);
  }
  ~Loop() { stop(); }

  void start(const char* name = "psrt-io") { thread_ = start_thread(name, [this] { run(); }); }

  void stop() {
    stopping_ = true;
    wake();
    if (thread_.joinable()) thread_.join();
  }

  // Any thread may call the rest.
  void wake() { wakeup_.raise(); }

  void look_soon() {
    looks_soon_ = true;
    wake();
  }

  void add(std::shared_ptr<Pollable> source, uint32_t events) {
    const std::lock_guard lock(mutex_);
    checked(control(EPOLL_CTL_ADD, source->descriptor(), source.get(), events), "epoll_ctl");
    sources_.push_back(std::move(source));
  }

  void watch(Pollable& source, uint32_t events) { control(EPOLL_CTL_MOD, source.descriptor(), &source, events); }
  // Before its descriptor closes: a forked child's copy would keep it in the set.
  void ignore(Pollable& source) { control(EPOLL_CTL_DEL, source.descriptor(), nullptr, 0); }

  std::vector<std::shared_ptr<Pollable>> sources() {
    const std::lock_guard lock(mutex_);
    return sources_;
  }

  size_t size() {
    const std::lock_guard lock(mutex_);
    return sources_.size();
  }

  // Once it has stopped.
  void clear() { sources_.clear(); }

 private:
  static constexpr int kMaxEvents = 64;

  int control(int verb, int descriptor, Pollable* source, uint32_t events) {
    epoll_event event{events, {source}};
    return epoll_ctl(epoll_, verb, descriptor, &event);
  }

  void drop(Pollable* source) {
    std::shared_ptr<Pollable> last;
    const std::lock_guard lock(mutex_);
    const auto found = std::find_if(sources_.begin(), sources_.end(), [source](const auto& any) { return any.get() == source; });
    last = std::move(*found);
    sources_.erase(found);
  }

  void run() {
    double seconds = 0, next_look = 0;
    while (!stopping_) try {
      epoll_event events[kMaxEvents];
      const int count = epoll_wait(epoll_, events, kMaxEvents, int(std::ceil(1000 * std::clamp(seconds, 0.0, 1.0))));
      const double woke = monotonic();
      for (int i = 0; i < count; ++i) {
        auto* source = static_cast<Pollable*>(events[i].data.ptr);
        if (!source) wakeup_.clear();
        else if (!source->on_ready(events[i].events)) drop(source);
      }
      if (looks_soon_.exchange(false) || woke >= next_look) {
        next_look = woke + 1;
        for (const auto& source : sources())
          if (!source->look(woke)) drop(source.get());
      }
      seconds = on_turn_(woke);
    } catch (...) {
      on_failure_();
    }
  }

  const std::function<double(double)> on_turn_;
  const std::function<void()> on_failure_;
  Descriptor epoll_{checked(epoll_create1(EPOLL_CLOEXEC), "epoll_create1")};
  Wakeup wakeup_;
  std::mutex mutex_;
  std::vector<std::shared_ptr<Pollable>> sources_;
  std::atomic<bool> stopping_{false}, looks_soon_{false};
  std::thread thread_;
};

}  // namespace psrt
