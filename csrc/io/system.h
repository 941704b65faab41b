// Clocks, descriptors and threads.
#pragma once

#include <pthread.h>
#include <signal.h>
#include <sys/eventfd.h>
#include <time.h>
#include <unistd.h>

#include <cerrno>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

namespace psrt {

inline uint64_t nanoseconds(clockid_t clock) {
  timespec time;
  clock_gettime(clock, &time);
  return uint64_t(time.tv_sec) * 1'000'000'000 + time.tv_nsec;
}

// As Python's time.monotonic().
inline double monotonic() { return double(nanoseconds(CLOCK_MONOTONIC)) * 1e-9; }

inline int checked(long result, const char* call) {
  if (result < 0) throw std::system_error(errno, std::generic_category(), call);
  return int(result);
}

class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(other.release()) {}
  ~Descriptor() {
    if (number_ >= 0) close(number_);
  }

  operator int() const { return number_; }
  int release() { return std::exchange(number_, -1); }

 private:
  int number_;
};

// Lets any thread end another's poll.
class Wakeup {
 public:
  int descriptor() const { return descriptor_; }
  void raise() { eventfd_write(descriptor_, 1); }
  void clear() {
    eventfd_t count;
    eventfd_read(descriptor_, &count);
  }

 private:
  Descriptor descriptor_{checked(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "eventfd")};
};

// Signals are left to Python's threads.
inline std::thread start_thread(const char* name, std::function<void()> run) {
  return std::thread([name, run = std::move(run)] {
    sigset_t signals;
    sigfillset(&signals);
    for (const int fault : {SIGSEGV, SIGBUS, SIGILL, SIGFPE}) sigdelset(&signals, fault);
    pthread_sigmask(SIG_BLOCK, &signals, nullptr);
    pthread_setname_np(pthread_self(), name);
    run();
  });
}

// A thread that has just let go cannot take it again ahead of one that waits.
class FairMutex {
 public:
  void lock() {
    const std::lock_guard next(turnstile_);
    mutex_.lock();
  }
  void unlock() { mutex_.unlock(); }

 private:
  std::mutex turnstile_, mutex_;
};

// Starts its threads as they are needed. Work must not throw.
class ThreadPool {
 public:
  ThreadPool(const char* name, size_t size) : name_(name), size_(size) {}
  ~ThreadPool() { stop(); }

  // If it throws, as when it cannot start a thread, the work has not been queued.
  void submit(std::function<void()> work) {
    const std::lock_guard lock(mutex_);
    if (stopped_) return;
    threads_.reserve(size_);
    if (queue_.size() >= idle_ && threads_.size() < size_) threads_.push_back(start_thread(name_, [this] { serve(); }));
    queue_.push_back(std::move(work));
    changed_.notify_one();
  }

  // Drops the work that has not begun.
  void stop() {
    std::unique_lock lock(mutex_);
    stopped_ = true;
    std::vector<std::thread> threads = std::exchange(threads_, {});
    lock.unlock();
    changed_.notify_all();
    for (std::thread& thread : threads) thread.join();
  }

 private:
  void serve() {
    for (;;) {
      std::unique_lock lock(mutex_);
      ++idle_;
      changed_.wait(lock, [this] { return stopped_ || !queue_.empty(); });
      --idle_;
      if (stopped_) return;
      const std::function<void()> work = std::move(queue_.front());
      queue_.pop_front();
      lock.unlock();
      work();
    }
  }

  const char* const name_;
  const size_t size_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> queue_;
  std::vector<std::thread> threads_;
  size_t idle_ = 0;
  bool stopped_ = false;
};

}  // namespace psrt
