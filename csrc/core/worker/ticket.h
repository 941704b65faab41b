// Operations that are submitted together, and their outcome. Any thread may wait for it.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <optional>
#include <utility>

#include "../errors.h"

namespace psrt {

struct Operation;
using OperationPtr = std::shared_ptr<Operation>;

class Ticket {
 public:
  explicit Ticket(std::vector<OperationPtr> operations) : unsubmitted_(std::move(operations)), unfinished_(unsubmitted_.size()) {
    if (!unfinished_) throw std::invalid_argument("a ticket needs a tensor");
  }

  // These are set before it is submitted.
  double timeout = 0;  // or the job's
  double submitted_at = 0;
  bool traced = false;
  bool disposable = false;  // a step boundary may drop it

  std::vector<OperationPtr> take_operations() { return std::exchange(unsubmitted_, {}); }

  bool done() const { return done_; }
  // These two hold once it is done.
  bool finite() const { return finite_; }
  const std::optional<Error>& error() const { return error_; }

  // False if `seconds` passed first.
  bool wait(double seconds) {
    std::unique_lock lock(mutex_);
    return finished_.wait_for(lock, std::chrono::duration<double>(seconds), [this] { return done(); });
  }

  // False if it is done already. Otherwise the thread that finishes it makes the call, which must not block.
  bool on_done(std::function<void()> call) {
    const std::lock_guard lock(mutex_);
    if (!done_) listeners_.push_back(std::move(call));
    return !done_;
  }

  void finish_one(bool finite, const Error* error) {
    finite_ &= finite;
    if (error && !error_) error_ = *error;
    if (--unfinished_) return;
    std::unique_lock lock(mutex_);
    done_ = true;
    const auto listeners = std::exchange(listeners_, {});
    lock.unlock();
    finished_.notify_all();
    for (const auto& call : listeners) call();
  }

 private:
  std::vector<OperationPtr> unsubmitted_;
  size_t unfinished_;
  bool finite_ = true;
  std::optional<Error> error_;
  std::atomic<bool> done_{false};
  std::mutex mutex_;
  std::condition_variable finished_;
  std::vector<std::function<void()>> listeners_;
};

using TicketPtr = std::shared_ptr<Ticket>;

}  // namespace psrt
