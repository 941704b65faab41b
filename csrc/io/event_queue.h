// What native threads leave for Python's: its own messages, traces, and the first failure.
#pragma once

#include <atomic>
#include <exception>

#include "../core/tensor_spec.h"
#include "system.h"

namespace psrt {

// A message that is not part of the data protocol.
struct Received {
  std::string peer;
  Bytes header, payload;
};

struct TraceEvent {
  const char* stage;
  double start, end;
  int peer = 0;  // the rank or the server
  uint64_t push = 0, bytes = 0;
  TensorPtr tensor = nullptr;
  uint64_t round = 0;
  uint32_t chunk = 0;
};

class EventQueue {
 public:
  Wakeup wakeup;

  // False if Python has fallen so far behind that the sender should wait.
  bool add(Received message) {
    const std::lock_guard lock(mutex_);
    bytes_ += message.header.size + message.payload.size + kMessageWeight;
    messages_.push_back(std::move(message));
    if (messages_.size() == 1) wakeup.raise();
    return bytes_ < kMaxBytes;
  }

  // Also says whether a sender may be waiting.
  std::pair<std::vector<Received>, bool> take_messages() {
    const std::lock_guard lock(mutex_);
    return {std::exchange(messages_, {}), std::exchange(bytes_, 0) >= kMaxBytes};
  }

  bool is_full() {
    const std::lock_guard lock(mutex_);
    return bytes_ >= kMaxBytes;
  }

  // Call it in a handler of the exception.
  void fail() {
    const std::lock_guard lock(mutex_);
    if (!failure_) failure_ = std::current_exception();
    failed_ = true;
    wakeup.raise();
  }

  bool failed() const { return failed_; }

  void throw_failure() {
    const std::lock_guard lock(mutex_);
    if (failure_) std::rethrow_exception(failure_);
  }

  void trace(TraceEvent event) {
    const std::lock_guard lock(mutex_);
    if (trace_.size() < kMaxTraceEvents) trace_.push_back(std::move(event));
  }

  std::vector<TraceEvent> take_trace() {
    const std::lock_guard lock(mutex_);
    return std::exchange(trace_, {});
  }

 private:
  static constexpr size_t kMaxBytes = 16 << 20, kMessageWeight = 4096, kMaxTraceEvents = 1'000'000;

  std::mutex mutex_;
  std::vector<Received> messages_;
  size_t bytes_ = 0;
  std::vector<TraceEvent> trace_;
  std::exception_ptr failure_;
  std::atomic<bool> failed_{false};
};

}  // namespace psrt
