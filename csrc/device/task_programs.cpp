#include "task_programs.h"

#include "../core/hashing.h"
#include "../core/worker/placement.h"

namespace psrt::device {
namespace {

struct Elements {
  size_t first, count;
};

Elements share_of(const Operation& operation, int member) {
  const auto [first, end] = local_elements(operation.tensor->point, operation.layout().length, member, operation.transfer.seat.members);
  return {first, end - first};
}

Elements own_share(const Operation& operation) { return share_of(operation, operation.transfer.seat.position); }
Elements whole(const Operation& operation) { return {0, operation.layout().length}; }

// On some elements of the operation's source or target, which starts at `array`.
Job job_on(const Operation& operation, uint64_t array, Elements elements, Verb verb, const Format& format, Place payload = {}) {
  const Kind dtype = operation.resident->dtype;
  Job job{verb, format, dtype, Place::at(array) + elements.first * item_bytes(dtype), elements.count, payload};
  job.first = elements.first;
  return job;
}

void set_round(Job& job, const Operation& operation, int64_t sender) {
  if (!job.count || job.format.dense()) return;
  const Run run = operation.run({});
  job.stream = operation.layout().stream(run, sender);
  job.shared_stream = operation.layout().stream(run, kEveryone);
  job.loss_scale = float(run.loss_scale);
}

bool holds(const std::optional<DeviceCopy>& copy, Elements elements) {
  return copy && copy->first == elements.first && copy->memory.size == 4 * elements.count;
}

Place place_of(const DeviceCopy& copy) { return Place::at(reinterpret_cast<uintptr_t>(copy.memory.data)); }

Error corrupt_result(const Operation& operation, const std::string& cause) {
  return protocol_error("a server sent a corrupt result for " + in_quotes(operation.tensor->name) + ": " + cause);
}

// A row for each of the machine's ranks, which holds that rank's share of every tensor.
class Rows {
 public:
  Rows(const Task& task, bool wide) : operations_(task.operations), wide_(wide), cells_(seat().members) {
    for (int member = 0; member < seat().members; ++member) {
      size_t end = 0;
      for (const OperationPtr& operation : operations_)
        cells_[member].push_back(std::exchange(end, end + aligned(share_of(*operation, member).count * item_bytes(dtype(*operation)))));
      width_ = std::max(width_, end);
    }
  }

  const Seat& seat() const { return operations_[0]->transfer.seat; }
  size_t width() const { return width_; }
  size_t cell(int member, size_t operation) const { return cells_[member][operation]; }

  // Encoding fills the row, and decoding empties it.
  std::vector<Job> copies(Verb verb, uint64_t Resident::*array, int member, Place row) const {
    std::vector<Job> jobs;
    for (size_t i = 0; i < operations_.size(); ++i) {
      const Operation& operation = *operations_[i];
      if (const Elements share = share_of(operation, member); share.count)
        jobs.push_back(job_on(operation, *operation.resident.*array, share, verb, {dtype(operation)}, row + cell(member, i)));
    }
    return jobs;
  }

 private:
  Kind dtype(const Operation& operation) const { return wide_ ? Kind::float32 : operation.resident->dtype; }

  const std::vector<OperationPtr>& operations_;
  const bool wide_;
  std::vector<std::vector<size_t>> cells_;
  size_t width_ = 16;  // no collective is empty
};

}  // namespace

Encoding::Encoding(TaskPtr task, bool reduces) : task_(std::move(task)) {
  const Rows rows(*task_, true);
  const Place summed = reserve(kRow, reduces ? rows.width() : 0);
  for (int member = 0; reduces && member < rows.seat().members; ++member)
    for (const Job& job : rows.copies(Verb::encode, &Resident::source, member, reserve(kRows, rows.width()))) add(job);

  for (size_t i = 0; i < task_->operations.size(); ++i) {
    const Operation& operation = *task_->operations[i];
    const Layout& layout = operation.layout();
    const Seat& seat = operation.transfer.seat;
    Job job = job_on(operation, operation.resident->source, own_share(operation), Verb::encode, layout.uplink.format);
    if (seat.leaves_machine) job.payload = reserve(job.leaves_gaps() ? kScratch : kOutput, job.format.payload_bytes(job.count));
    else job.payload = Place::at(operation.resident->target) + job.first * item_bytes(job.dtype);
    if (reduces) job.dtype = Kind::float32, job.values = summed + rows.cell(seat.position, i);
    job.divisor = layout.averages ? float(seat.members) : 1;
    set_round(job, operation, seat.machine);
    if (job.count && operation.ranges.size) job.ranges = upload({operation.ranges});
    if (job.count && operation.state) add_state(operation, job);
    encoders_.push_back(add(job, kAfterCollective));
  }
  reserve_tables();
}

std::vector<SnapshotPtr> Encoding::misplaced_state(const Task& task) {
  std::vector<SnapshotPtr> found;
  for (const OperationPtr& operation : task.operations) {
    const auto is_misplaced = [&](int slot) {
      const std::optional<DeviceCopy> copy = operation->state->kept->on_device(slot);
      return copy && !holds(copy, own_share(*operation));
    };
    if (operation->state && (is_misplaced(kResidual) || is_misplaced(kMomentum))) found.push_back(operation->state->kept);
  }
  return found;
}

void Encoding::add_state(const Operation& operation, Job& job) {
  const StateView& view = *operation.state_view;
  job.factors = operation.layout().worker_factors(view);
  job.residual = kept_array(operation, kResidual, view.residual, job);
  job.momentum = kept_array(operation, kMomentum, view.momentum, job);
  job.next_residual = next_array(operation, kResidual, view.next_residual, job);
  job.next_momentum = next_array(operation, kMomentum, view.next_momentum, job);
}

Place Encoding::kept_array(const Operation& operation, int slot, const Bytes& on_host, const Job& job) {
  if (!on_host.data) return {};
  const std::optional<DeviceCopy> copy = operation.state->kept->on_device(slot);
  if (!copy) return upload({on_host.part(4 * job.first, 4 * job.count)});
  require(holds(copy, {job.first, job.count}), "state on the device is another share's");
  read_.push_back(copy->memory);
  return place_of(*copy);
}

// The array of two rounds ago serves again, so a steady step allocates no state.
Place Encoding::next_array(const Operation& operation, int slot, const Bytes& on_host, const Job& job) {
  if (!on_host.data) return {};
  const SnapshotPtr& candidate = operation.state->candidate;
  const std::optional<DeviceCopy> spare = candidate->on_device(slot);
  candidate->set_on_device(slot, std::nullopt);
  const bool fits = holds(spare, {job.first, job.count});
  written_.push_back({candidate, slot, fits ? spare->memory.owner : nullptr, fits ? place_of(*spare) : reserve(kState, 4 * job.count), job.first, job.count});
  return written_.back().place;
}

bool Encoding::finish(const Bytes& output, const std::shared_ptr<void>& state_owner) {
  require(state_owner || !sizes()[kState], "new state needs an owner");
  for (const auto& [snapshot, slot, owner, place, first, count] : written_)
    snapshot->set_on_device(slot, DeviceCopy{{owner ? owner : state_owner, reinterpret_cast<uint8_t*>(address(place)), 4 * count}, first});
  bool complete = true;
  for (size_t i = 0; i < encoders_.size(); ++i) {
    Operation& operation = *task_->operations[i];
    const Job& job = jobs()[encoders_[i]];
    if (!operation.transfer.seat.leaves_machine) operation.transfer.finite = !(operation.checks_finite && flags(output, encoders_[i]));
    else if (!job.leaves_gaps()) operation.transfer.payload = output.part(job.payload.offset, job.format.payload_bytes(job.count));
    else if (job.count) complete = false;
  }
  return complete;
}

// A tile is a chunk, for every codec that has a kernel.
void Encoding::take_joined(const Joining& joining, const Bytes& output) {
  for (size_t i = 0; i < encoders_.size(); ++i) {
    if (!jobs()[encoders_[i]].leaves_gaps()) continue;
    task_->operations[i]->transfer.payload = output;
    task_->operations[i]->transfer.edges = joining.edges(encoders_[i]);
  }
}

Gathering::Gathering(const TaskPtr& task) {
  const Rows rows(*task, false);
  const Seat& seat = rows.seat();
  for (const Job& job : rows.copies(Verb::encode, &Resident::target, seat.position, reserve(kRow, rows.width()))) add(job);
  for (int member = 0; member < seat.members; ++member)
    if (const Place row = reserve(kRows, rows.width()); member != seat.position)
      for (const Job& job : rows.copies(Verb::decode, &Resident::target, member, row)) add(job, kAfterCollective);
  reserve_tables();
}

Decoding::Decoding(TaskPtr task) : TaskProgram(std::move(task)) {
  for (const OperationPtr& operation : operations()) {
    std::vector<Transfer::Result>& results = operation->transfer.results;
    if (!operation->transfer.whole || results.empty()) continue;
    const Layout& layout = operation->layout();
    Job job = job_on(*operation, operation->resident->target, own_share(*operation), Verb::decode, layout.downlink.format);
    std::sort(results.begin(), results.end(), [](const auto& one, const auto& other) { return one.chunks.first < other.chunks.first; });
    std::vector<std::pair<Bytes, size_t>> pieces;
    for (const auto& [chunks, payload] : results) pieces.emplace_back(payload, layout.elements(chunks));
    try {
      upload_payload(job, pieces);
    } catch (const std::invalid_argument& error) {
      throw corrupt_result(*operation, error.what());
    }
    set_round(job, *operation, kServer);
    if (operation->ranges.size) job.ranges = upload({operation->ranges});
    add(job);
    decoded_.push_back(operation.get());
  }
  reserve_tables();
}

void Decoding::finish(const Bytes& output) {
  for (size_t job = 0; job < decoded_.size(); ++job) {
    Operation& operation = *decoded_[job];
    const uint32_t found = flags(output, job);
    if (found & gpu::kCorruptFlag) throw corrupt_result(operation, "an index lies outside its block");
    operation.transfer.finite = !(operation.checks_finite && found);
  }
}

RangeFinding::RangeFinding(TaskPtr task) : TaskProgram(std::move(task)) {
  for (const OperationPtr& operation : operations()) {
    const Place ranges = reserve(kOutput, operation->ranges.size);
    Job job = job_on(*operation, operation->resident->source, whole(*operation), Verb::ranges, operation->layout().uplink.format, ranges);
    set_round(job, *operation, kEveryone);
    add(job);
  }
  reserve_tables();
}

void RangeFinding::finish(const Bytes& output) {
  for (size_t i = 0; i < operations().size(); ++i) {
    const Bytes& ranges = operations()[i]->ranges;
    copy(output.part(jobs()[i].payload.offset, ranges.size), ranges);
  }
}

ToHost::ToHost(TaskPtr task) : TaskProgram(std::move(task)) {
  for (const OperationPtr& operation : operations()) {
    const Layout& layout = operation->layout();
    add(job_on(*operation, operation->resident->source, whole(*operation), Verb::encode, layout.plain.format, reserve(kOutput, layout.dense_bytes)));
  }
  reserve_tables();
}

void ToHost::finish(const Bytes& output) {
  for (size_t i = 0; i < operations().size(); ++i) {
    Operation& operation = *operations()[i];
    operation.source = operation.target = output.part(jobs()[i].payload.offset, operation.layout().dense_bytes);
  }
}

FromHost::FromHost(TaskPtr task) : TaskProgram(std::move(task)) {
  for (const OperationPtr& operation : operations()) {
    const Format& format = operation->layout().plain.format;
    add(job_on(*operation, operation->resident->target, whole(*operation), Verb::decode, format, upload({*operation->target})));
  }
  reserve_tables();
}

void FromHost::finish(const Bytes& output) {
  for (size_t i = 0; i < operations().size(); ++i)
    if (Operation& operation = *operations()[i]; operation.checks_finite && flags(output, i)) operation.finite = false;
}

}  // namespace psrt::device
