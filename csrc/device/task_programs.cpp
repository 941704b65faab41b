#include "task_programs.h"

#include "../core/hashing.h"
#include "../core/worker/placement.h"

namespace psrt::device {

Elements own_share(const Operation& operation) {
  const Seat& seat = operation.transfer.seat;
  const auto [first, end] = local_elements(operation.tensor->point, operation.layout().length, seat.position, seat.members);
  return {first, end - first};
}

Error corrupt_result(const Operation& operation, const std::string& cause) {
  return protocol_error("a server sent a corrupt result for " + in_quotes(operation.tensor->name) + ": " + cause);
}

const std::vector<Transfer::Result>& sorted_results(Operation& operation) {
  std::vector<Transfer::Result>& results = operation.transfer.results;
  std::sort(results.begin(), results.end(), [](const auto& one, const auto& other) { return one.chunks.first < other.chunks.first; });
  return results;
}

namespace {

Place place_of(const Resident& resident, Resident::Array array) { return Place::at(array.address) + array.offset * item_bytes(resident.dtype); }

// On this rank's share. Without a reduced one it is alone on its machine, and takes all of `whole`.
Job job_on_share(const Operation& operation, Resident::Array whole, Verb verb, const Format& format) {
  const Resident& resident = *operation.resident;
  const Elements share = own_share(operation);
  Job job{verb, format, resident.dtype, place_of(resident, resident.share.value_or(whole)), share.count, {}};
  job.first = share.first;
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

}  // namespace

Encoding::Encoding(TaskPtr task) : task_(std::move(task)) {
  for (const OperationPtr& pointer : task_->operations) {
    const Operation& operation = *pointer;
    const Resident& resident = *operation.resident;
    const Seat& seat = operation.transfer.seat;
    Job job = job_on_share(operation, resident.source, Verb::encode, operation.layout().uplink.format);
    if (seat.leaves_machine) job.payload = reserve(job.leaves_gaps() ? kScratch : kOutput, job.format.payload_bytes(job.count));
    else job.payload = place_of(resident, resident.share.value_or(resident.target));
    set_round(job, operation, seat.machine);
    if (job.count && operation.ranges.size) job.ranges = upload({operation.ranges});
    if (job.count && operation.state) add_state(operation, job);
    encoders_.push_back(add(job));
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

Decoding::Decoding(TaskPtr task) : TaskProgram(std::move(task)) {
  for (const OperationPtr& operation : operations()) {
    if (!operation->transfer.whole || operation->transfer.results.empty()) continue;
    const std::vector<Transfer::Result>& results = sorted_results(*operation);
    try {
      size_t done = 0;
      // If one of two machines dies, the later results are no pair's.
      for (auto first = results.begin(); first != results.end();) {
        const auto end = std::find_if(first, results.end(), [&](const auto& result) { return !result.second.data != !first->second.data; });
        done += add_run(*operation, first, end, done);
        first = end;
      }
      require(done == own_share(*operation).count, "the payload is truncated");
    } catch (const std::invalid_argument& error) {
      throw corrupt_result(*operation, error.what());
    }
  }
  reserve_tables();
}

size_t Decoding::add_run(Operation& operation, Results first, Results end, size_t offset) {
  const Layout& layout = operation.layout();
  const bool paired = first->second.data;
  Job job = job_on_share(operation, operation.resident->target, Verb::decode, layout.way_back(paired).format);
  job.values = job.values + offset * item_bytes(job.dtype);
  job.first += offset;
  job.count = layout.elements({first->chunks.first, std::prev(end)->chunks.end});
  const auto add_payloads = [&](Bytes Transfer::Result::*payload, int64_t sender) {
    std::vector<std::pair<Bytes, size_t>> pieces;
    for (auto result = first; result != end; ++result) pieces.emplace_back(*result.*payload, layout.elements(result->chunks));
    upload_payload(job, pieces);
    set_round(job, operation, sender);
    if (operation.ranges.size) job.ranges = upload({operation.ranges});
    add(job);
    decoded_.push_back(&operation);
  };
  if (!paired) {
    add_payloads(&Transfer::Result::payload, kServer);
    return job.count;
  }
  const Topology::Pair pair = *operation.transfer.pair;
  job.divisor = layout.averages ? float(pair[0].ranks + pair[1].ranks) : 1;
  for (const bool second : {false, true}) {
    job.verb = second ? Verb::second_of_pair : Verb::decode_pair;
    job.factors.gain = layout.averages ? float(pair[second].ranks) : 1;
    add_payloads(second ? &Transfer::Result::second : &Transfer::Result::payload, pair[second].index);
  }
  return job.count;
}

void Decoding::finish(const Bytes& output) {
  for (size_t job = 0; job < decoded_.size(); ++job) {
    Operation& operation = *decoded_[job];
    const uint32_t found = flags(output, job);
    if (found & gpu::kCorruptFlag) throw corrupt_result(operation, "an index lies outside its block");
    operation.transfer.finite &= !(operation.checks_finite && found);
  }
}

RangeFinding::RangeFinding(TaskPtr task) : TaskProgram(std::move(task)) {
  for (const OperationPtr& operation : operations()) {
    const Place ranges = reserve(kOutput, operation->ranges.size);
    const Resident& resident = *operation->resident;
    const Layout& layout = operation->layout();
    Job job{Verb::ranges, layout.uplink.format, resident.dtype, place_of(resident, resident.source), layout.length, ranges};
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

}  // namespace psrt::device
