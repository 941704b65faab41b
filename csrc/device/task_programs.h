// A program for each kind of the core's tasks. csrc/core/worker/operation.h says what each must fill in.
#pragma once

#include "../core/worker/operation.h"
#include "program.h"

namespace psrt::device {

struct Elements {
  size_t first, count;
};

// Those that this rank pushes.
Elements own_share(const Operation& operation);
Error corrupt_result(const Operation& operation, const std::string& cause);
// In the order of their chunks.
const std::vector<Transfer::Result>& sorted_results(Operation& operation);

class TaskProgram : public Program {
 public:
  explicit TaskProgram(TaskPtr task) : task_(std::move(task)) {}

  // Once the host has seen the kernels end.
  virtual void finish(const Bytes& output) = 0;
  const std::vector<OperationPtr>& operations() const { return task_->operations; }

 private:
  const TaskPtr task_;
};

// Encodes this rank's shares. One that stays on this machine is exact, and goes straight to its target.
class Encoding : public Program {
 public:
  explicit Encoding(TaskPtr task);
  // State that lies on the device for another share than today's. It must come to the host first.
  static std::vector<SnapshotPtr> misplaced_state(const Task& task);

  // `state_owner` keeps the state's allocation. False if some payloads have gaps, and still await `take_joined`.
  bool finish(const Bytes& output, const std::shared_ptr<void>& state_owner);
  void take_joined(const Joining& joining, const Bytes& output);

 private:
  struct Written {
    SnapshotPtr snapshot;
    int slot;
    std::shared_ptr<void> owner;  // none in the new allocation
    Place place;
    size_t first, count;
  };

  void add_state(const Operation& operation, Job& job);
  Place kept_array(const Operation& operation, int slot, const Bytes& on_host, const Job& job);
  Place next_array(const Operation& operation, int slot, const Bytes& on_host, const Job& job);

  const TaskPtr task_;
  std::vector<size_t> encoders_;  // each operation's job
  std::vector<Bytes> read_;       // another thread may fetch kept state, and so free it, while a kernel reads it
  std::vector<Written> written_;
};

// Throws a ProtocolError for a corrupt result.
class Decoding : public TaskProgram {
 public:
  explicit Decoding(TaskPtr task);
  void finish(const Bytes& output) override;

 private:
  using Results = std::vector<Transfer::Result>::const_iterator;

  // Neighbours that are all a pair's, or none. They start `offset` elements into the share. Returns their elements.
  size_t add_run(Operation& operation, Results first, Results end, size_t offset);

  std::vector<Operation*> decoded_;  // by job
};

class RangeFinding : public TaskProgram {
 public:
  explicit RangeFinding(TaskPtr task);
  void finish(const Bytes& output) override;
};

}  // namespace psrt::device
