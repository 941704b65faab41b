// Takes a device's tasks from the core straight to the threads of its streams, without waking the engine's thread.
#pragma once

#include <deque>

#include "../core/worker/operation.h"

namespace psrt::device {

class TaskQueues : public TaskSink {
 public:
  // The kinds that each queue takes. They stay in the core's order there.
  explicit TaskQueues(const std::vector<std::vector<Task::Kind>>& kinds) : queues_(kinds.size()) {
    for (size_t i = 0; i < kinds.size(); ++i) queues_[i].kinds = kinds[i];
  }

  bool accept(const TaskPtr& task) override {
    for (Queue& queue : queues_) {
      if (!std::count(queue.kinds.begin(), queue.kinds.end(), task->kind)) continue;
      std::unique_lock lock(mutex_);
      if (closed_) return false;
      queue.tasks.push_back(task);
      lock.unlock();
      queue.changed.notify_one();
      return true;
    }
    return false;
  }

  // Waits for one. Null once it is closed and empty.
  TaskPtr take(size_t number) {
    Queue& queue = queues_.at(number);
    std::unique_lock lock(mutex_);
    queue.changed.wait(lock, [&] { return closed_ || !queue.tasks.empty(); });
    if (queue.tasks.empty()) return nullptr;
    TaskPtr task = std::move(queue.tasks.front());
    queue.tasks.pop_front();
    return task;
  }

  void close() {
    const std::lock_guard lock(mutex_);
    closed_ = true;
    for (Queue& queue : queues_) queue.changed.notify_all();
  }

 private:
  struct Queue {
    std::vector<Task::Kind> kinds;
    std::deque<TaskPtr> tasks;
    std::condition_variable changed;
  };

  std::mutex mutex_;
  std::vector<Queue> queues_;
  bool closed_ = false;
};

}  // namespace psrt::device
