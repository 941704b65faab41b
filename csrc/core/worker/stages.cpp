// Operations that take several rounds under one name.
#include "../hashing.h"
#include "worker_core.h"

namespace psrt {

using Progress = Operation::Progress;

void WorkerCore::begin(const OperationPtr& operation) {
  if (fetches_state(operation)) return;
  const WorkerCodec& codec = operation->layout().codec;
  if ((codec.clips || codec.per_rank) && !operation->resident && !(operation->source && operation->target))
    throw Error("PsrtError", "the codec of " + in_quotes(operation->tensor->name) + " needs values from every rank");
  if (operation->progress == Progress::started && (codec.clips || codec.low_rank)) {
    operation->progress = Progress::python_stages;
    return defer(Task::Kind::stages, operation);
  }
  if (codec.per_rank) return begin_summed(operation);
  operation->progress = Progress::rounds;
  start_round(operation);
}

// Each rank applies its own state, and the servers add fp32 values, or integers on a grid that all have agreed on.
void WorkerCore::begin_summed(const OperationPtr& operation) {
  const Layout& layout = operation->layout();
  if (!operation->on_device()) operation->widened = layout.widened(operation->run({}).state, *operation->source);
  if (!operation->tensor->ranges) return sum(operation);
  operation->progress = Progress::ranges;
  operation->ranges = Bytes::allocate(operation->tensor->ranges->layout->dense_bytes);
  if (operation->on_device()) return defer(Task::Kind::ranges, operation);
  const uint64_t stream = layout.stream(operation->run({}), kEveryone);
  kernels().grid_ranges(layout.uplink.format, operation->widened.floats(), layout.length, stream, operation->ranges.floats());
  agree_on_ranges(operation);
}

void WorkerCore::agree_on_ranges(const OperationPtr& operation) {
  start_round(new_stage(operation, operation->tensor->ranges, operation->ranges, 0));
}

void WorkerCore::sum(const OperationPtr& operation) {
  operation->progress = Progress::summing;
  const bool on_device = operation->on_device();
  const OperationPtr stage = new_stage(operation, operation->tensor->summed, on_device ? std::nullopt : std::optional(operation->widened), 1);
  stage->ranges = operation->ranges;
  if (on_device) {
    stage->resident = operation->resident;
    stage->checks_finite = true;
  }
  start_round(stage);
}

OperationPtr WorkerCore::new_stage(const OperationPtr& operation, TensorPtr tensor, std::optional<Bytes> values, double dense_ratio) {
  require(operation->round - operation->first_round < kRoundsPerOperation, "an operation has too many stages");
  if (values) require_size(values->size, tensor->layout->dense_bytes);
  auto stage = operation->name->stage = std::make_shared<Operation>();
  stage->gives = stage->wants = tensor->layout->chunks_covering(0, tensor->layout->dense_bytes);
  stage->tensor = std::move(tensor);
  stage->source = stage->target = values;
  stage->priority = operation->priority;
  stage->step = operation->step;
  stage->scale = operation->scale;
  stage->ticket = operation->ticket;
  stage->name = operation->name;
  stage->progress = Progress::rounds;
  stage->round = operation->round++;
  stage->outer = operation->tensor;
  stage->dense_ratio = dense_ratio;
  stage->transfer.seat = operation->transfer.seat;
  return stage;
}

void WorkerCore::run_stage(const OperationPtr& operation, TensorPtr tensor, Bytes values, double dense_ratio) {
  if (!failure_) start_round(new_stage(operation, std::move(tensor), std::move(values), dense_ratio));
  close_tasks();
}

void WorkerCore::end_stages(const OperationPtr& operation, std::optional<Bytes> source) {
  if (failure_) return;
  if (source) {
    require_size(source->size, operation->layout().dense_bytes);
    operation->source = source;
    begin(operation);
  } else {
    complete(operation, operation->layout().is_finite(*operation->target), true);
  }
  close_tasks();
}

// An operation's or a stage's result is in its target.
void WorkerCore::complete(const OperationPtr& operation, bool finite, bool whole) {
  operation->finite = finite;
  if (operation->moved != Operation::Moved::no) {
    operation->transfer.whole = whole;
    for (const OperationPtr& member : arrive(operation, operation->moved_with)) defer(Task::Kind::from_host, member);
    return;
  }
  if (operation->outer) return on_stage_done(operation, whole);
  if (whole) return finish(operation, finite);
  const Error lost("PeerLostError", in_quotes(operation->tensor->name) + " needed a rank that has left the job; the log names it");
  finish(operation, false, &lost);
}

void WorkerCore::on_stage_done(const OperationPtr& stage, bool whole) {
  const OperationPtr operation = stage->name->turns.front();
  const bool finite = stage->finite;
  operation->name->stage = nullptr;
  operation->transfer.whole = whole;
  if (operation->progress == Progress::ranges) {
    for (const OperationPtr& member : arrive(operation, operation->cohort)) member->transfer.whole ? sum(member) : complete(member, false, false);
  } else if (!whole || operation->on_device()) {
    complete(operation, finite, whole);
  } else if (operation->progress == Progress::python_stages) {
    defer(Task::Kind::stages, operation);
  } else {
    const Layout& layout = operation->layout();
    layout.narrow(std::exchange(operation->widened, {}), *operation->target);
    complete(operation, layout.is_finite(*operation->target), true);
  }
}

}  // namespace psrt
