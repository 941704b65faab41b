// One tensor's exchange, or one stage of it, and the work on it that is left to Python.
#pragma once

#include <list>

#include "../tensor_spec.h"
#include "ticket.h"

namespace psrt {

struct Task;

// Where a device's tasks go.
struct TaskSink {
  virtual ~TaskSink() = default;
  // Must not block. A task that it refuses is left to Python, as news.
  virtual bool accept(const std::shared_ptr<Task>& task) = 0;
};

// A source and a target in a device's memory.
struct Resident {
  std::shared_ptr<void> memory;  // Python's handle on it, which a bucket's tensors share
  uint32_t device;               // differs among a machine's devices
  uint64_t source, target;       // addresses
  Kind dtype;
  std::shared_ptr<TaskSink> tasks;
};

// A rank's part in one round.
struct Seat {
  int position = 0, members = 1;  // among those of its machine
  int machine = 0, ranks = 1;    // all that take part
  bool leaves_machine = false;
  int place = 0;  // among all that take part
};

// One rank's share of one round.
struct Transfer {
  struct Result {
    Range chunks;
    Bytes payload;
  };

  enum class Awaits { nothing, reduction, gather };  // which order of its machine's local rank 0

  Seat seat;
  Awaits awaits = Awaits::nothing;
  Range share, gives, wants;
  std::vector<Bytes> sources, targets;  // whole dense tensors, one for each local rank that gives or wants
  bool finite = true;
  bool whole = true;  // no rank that the result needed has died

  // A device or a plug-in encodes the whole share before any of it travels, and decodes it once all has returned.
  bool elsewhere = false;
  bool shares_device = false;  // with another rank of the machine, which is why it has to move to the host
  Bytes payload;
  std::vector<size_t> edges;  // of the share's chunks in the payload, if their length varies
  std::vector<Result> results;

  Bytes encoded(const Layout& layout, Range run) const {
    if (edges.empty()) return payload.part(layout.uplink.most_bytes({share.first, run.first}), layout.uplink.most_bytes(run));
    const size_t start = edges.at(run.first - share.first);
    return payload.part(start, edges.at(run.end - share.first) - start);
  }
};

// A bucket's tensors on a device go on together, so that Python and the kernels run once for all of them.
struct Cohort {
  size_t awaited = 0;
  std::vector<OperationPtr> arrived;
};

// What a worker keeps for each name. The rounds of a name run one after another.
struct NameEntry {
  uint32_t id = 0;
  uint64_t next_round = 0, last_use = 0;
  int64_t kept_steps = 0;
  std::list<OperationPtr> turns;  // the first is under way
  OperationPtr stage;             // of that one
};

struct Operation {
  enum class Progress { waiting, started, python_stages, ranges, summing, rounds };

  std::shared_ptr<const Registration> registration;  // none for a stage
  TensorPtr tensor;                                  // in its phase, once it has started

  // The whole tensor, and perhaps one memory. A rank without a source contributes nothing, and one without a
  // target gets no values back. Outside `gives`, the source must be zero.
  std::optional<Bytes> source, target;
  Range gives, wants;
  std::optional<Resident> resident;  // in place of both
  bool moved_to_host = false;        // it has a source and a target for now, and its result must go back

  int64_t priority = 0;         // higher travels first
  std::optional<int64_t> step;  // kept steps; by default, the earlier rounds of this name that were finite
  double scale = kUnknownScale;
  bool checks_finite = false;

  TicketPtr ticket;
  NameEntry* name = nullptr;
  Progress progress = Progress::waiting;
  uint64_t first_round = 0, round = 0;
  bool is_stage = false, finite = true;
  double dense_ratio = 1;  // how many bytes of gradient each of its dense bytes stands for
  std::optional<RoundState> state;
  std::optional<StateView> state_view;
  Bytes ranges, widened;  // thc's
  Bytes staged;           // its copy in the machine's shared memory
  std::shared_ptr<Cohort> cohort;
  Transfer transfer;

  const Layout& layout() const { return *tensor->layout; }
  bool on_device() const { return resident && !moved_to_host; }
  Run run(Range chunks) const { return {tensor->name, step.value_or(0), chunks, state_view ? &*state_view : nullptr, known_or_one(scale), ranges}; }

  // Into the transfer's targets.
  bool decode(Range chunks, const Bytes& payload, Plugins* plugins = nullptr) const {
    const Bytes result = layout().dense(transfer.targets[0], chunks);
    layout().decode(run(chunks), payload, result, plugins);
    return spread(result, chunks);
  }

  size_t encode(Range chunks, const Bytes& out, Plugins* plugins = nullptr) const {
    std::vector<Bytes> sources;
    for (const Bytes& whole : transfer.sources) sources.push_back(layout().dense(whole, chunks));
    return layout().encode(run(chunks), sources, transfer.seat.machine, out, plugins);
  }

  // From the first target to the others. False if the result is known not to be finite.
  bool spread(const Bytes& result, Range chunks) const {
    for (size_t i = 1; i < transfer.targets.size(); ++i) copy(result, layout().dense(transfer.targets[i], chunks));
    return !checks_finite || layout().is_finite(result);
  }
};

// The core leaves a task's operations alone until it is done.
struct Task {
  enum class Kind {
    // A device's. A machine's ranks get those that need a collective in one order, with the same tensors.
    encode,       // reduces among the seat's members, then fills `payload` and `edges`; if it stays here, the target and `finite`
    decode,       // takes `results`, where they are whole, into the target, and sets `finite`
    gather,       // completes the target with the other members' shares
    ranges,       // fills `ranges` from the whole source
    to_host,      // gives it a `source` and a `target`, in the dtype of its layout
    from_host,    // brings `target` back, and clears the operation's `finite` if it must
    fetch_state,  // brings the kept state to the host
    // One operation each.
    plugin_encode,
    plugin_decode,
    stages,  // clipping or PowerSGD, which answer with `run_stage` or `end_stages`
  };

  Kind kind;
  std::vector<OperationPtr> operations;
};

using TaskPtr = std::shared_ptr<Task>;

}  // namespace psrt
