// One tensor's exchange, or one stage of it, and the work on it that is left to Python.
#pragma once

#include <list>

#include "../tensor_spec.h"
#include "../topology.h"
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
  struct Array {
    uint64_t address = 0;  // of the buffer, which a bucket's tensors share
    size_t offset = 0;     // of this tensor's elements in it
  };

  std::shared_ptr<void> memory;  // Python's handle on the buffers
  Array source, target;
  // This rank's share of its machine's mean, if the ranks have reduced already. The result replaces it, and they gather.
  std::optional<Array> share;
  Kind dtype;
  bool has_kernels;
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
    Bytes second = {};  // a pair's result is the first machine's push, and this
  };

  enum class Awaits { nothing, reduction, gather };  // which order of its machine's local rank 0

  Seat seat;
  Awaits awaits = Awaits::nothing;
  Range share, gives, wants;
  std::vector<Bytes> sources, targets;  // whole dense tensors, one for each local rank that gives or wants
  size_t origin = 0;                    // the bytes that those lack at their start, if they hold only the share
  bool finite = true;
  bool whole = true;  // no rank that the result needed has died

  // A device or a plug-in encodes the whole share before any of it travels, and decodes it once all has returned.
  bool elsewhere = false;
  Bytes payload;
  std::vector<size_t> edges;  // of the share's chunks in the payload, if their length varies
  std::vector<Result> results;

  std::optional<Topology::Pair> pair;  // if a result may be the XOR of two machines' pushes
  std::vector<Result> pushes;          // of a pair or a relay. One without values has no data

  // Throws std::invalid_argument unless the chunks lie in one push.
  Bytes pushed(const Direction& way, Range chunks) const {
    const auto holds = [&](const Result& push) { return push.chunks.first <= chunks.first && chunks.end <= push.chunks.end; };
    const auto push = std::find_if(pushes.rbegin(), pushes.rend(), holds);
    require(push != pushes.rend(), "it answers no push");
    return push->payload.data ? way.cut(push->payload, push->chunks.first, chunks) : Bytes();
  }

  Result unpaired(const Direction& way, Range chunks, const Bytes& both) const {
    require(pair.has_value(), "it answers no push of a pair");
    Bytes own = pushed(way, chunks);
    if (!own.data) own = Bytes::zeros(both.size);
    const Bytes other = Bytes::allocate(both.size);
    xor_of({own, both}, other);
    return (*pair)[0].index == seat.machine ? Result{chunks, own, other} : Result{chunks, other, own};
  }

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
  enum class Moved { no, share, whole };

  std::shared_ptr<const Registration> registration;  // none for a stage
  TensorPtr tensor;                                  // in its phase, once it has started
  TensorPtr outer;                                   // of the operation whose stage this is

  // The whole tensor, and perhaps one memory. A rank without a source contributes nothing, and one without a
  // target gets no values back. Outside `gives`, the source must be zero.
  std::optional<Bytes> source, target;
  Range gives, wants;
  std::optional<Resident> resident;  // in place of both
  Moved moved = Moved::no;           // to the host: it has a source and a target for now, and its result must go back

  int64_t priority = 0;         // higher travels first
  std::optional<int64_t> step;  // kept steps; by default, the earlier rounds of this name that were finite
  double scale = kUnknownScale;
  bool checks_finite = false;

  TicketPtr ticket;
  NameEntry* name = nullptr;
  Progress progress = Progress::waiting;
  uint64_t first_round = 0, round = 0;
  bool finite = true;
  double dense_ratio = 1;  // how many bytes of gradient each of its dense bytes stands for
  std::optional<RoundState> state;
  std::optional<StateView> state_view;
  Bytes ranges, widened;  // thc's
  Bytes staged;           // its copy in the machine's shared memory
  std::shared_ptr<Cohort> cohort, moved_with;
  Transfer transfer;

  const Layout& layout() const { return *tensor->layout; }
  bool on_device() const { return resident && moved == Moved::no; }
  bool is_reduced() const { return resident && resident->share && moved != Moved::whole; }
  Run run(Range chunks) const { return {tensor->name, step.value_or(0), chunks, state_view ? &*state_view : nullptr, known_or_one(scale), ranges}; }

  // The chunks' bytes in one of the transfer's sources or targets.
  Bytes part(const Bytes& values, Range chunks) const {
    const size_t item = layout().item_bytes;
    return values.part(layout().first_element(chunks.first) * item - transfer.origin, layout().elements(chunks) * item);
  }

  // Into the transfer's targets.
  bool decode(const Transfer::Result& result, Plugins* plugins = nullptr) const {
    const auto& [chunks, payload, second] = result;
    const Bytes values = part(transfer.targets[0], chunks);
    if (second.data) {
      const auto [one, other] = *transfer.pair;
      layout().decode_pair(run(chunks), {{payload, one.ranks, one.index}, {second, other.ranks, other.index}}, values);
    } else {
      layout().decode(run(chunks), payload, values, plugins);
    }
    return spread(values, chunks);
  }

  size_t encode(Range chunks, const Bytes& out, Plugins* plugins = nullptr) const {
    std::vector<Bytes> sources;
    for (const Bytes& values : transfer.sources) sources.push_back(part(values, chunks));
    return layout().encode(run(chunks), sources, transfer.seat.machine, out, plugins);
  }

  // From the first target to the others. False if the result is known not to be finite.
  bool spread(const Bytes& result, Range chunks) const {
    for (size_t i = 1; i < transfer.targets.size(); ++i) copy(result, part(transfer.targets[i], chunks));
    return !checks_finite || layout().is_finite(result);
  }
};

// The core leaves a task's operations alone until it is done.
struct Task {
  enum class Kind {
    // A device's, each of one ticket.
    encode,       // fills `payload` and `edges`; if it stays on this machine, the target and `finite`
    decode,       // takes `results`, where they are whole, into the target, and sets `finite`
    ranges,       // fills `ranges` from the whole source
    to_host,      // gives it a `source` and a `target` for what has `moved`, in the dtype of its layout
    from_host,    // brings `target` back, where it is whole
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
