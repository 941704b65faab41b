// The door for work that Python directs: a device's kernels, plug-ins, clipping and PowerSGD.
#include "worker_core.h"

namespace psrt {
namespace {

// A task's operations are of one ticket. One that is in a cohort already stays there.
void form_cohort(const Task& task, std::shared_ptr<Cohort> Operation::*membership) {
  const auto cohort = std::make_shared<Cohort>();
  for (const OperationPtr& operation : task.operations) {
    if (*operation.*membership) continue;
    ++cohort->awaited;
    *operation.*membership = cohort;
  }
}

// Whether copies and casts, which need no kernel, are all its work.
bool is_only_cast(const Operation& operation) {
  const Layout& layout = operation.layout();
  const auto is_cast = [&](const Direction& way) { return way.plain || (way.format.dense() && layout.dtype == Dtype::float32); };
  return !operation.state && !layout.codec.per_rank && is_cast(layout.uplink) && is_cast(layout.downlink);
}

}  // namespace

// The whole cohort, once its last member has come.
std::vector<OperationPtr> WorkerCore::arrive(const OperationPtr& operation, std::shared_ptr<Cohort>& membership) {
  const std::shared_ptr<Cohort> cohort = std::exchange(membership, nullptr);
  if (!cohort) return {operation};
  cohort->arrived.push_back(operation);
  return --cohort->awaited ? std::vector<OperationPtr>() : std::move(cohort->arrived);
}

// Whether its result is on the device already.
bool WorkerCore::is_own_mean(const Operation& operation) {
  const Resident& resident = *operation.resident;
  const bool in_place = resident.share || resident.source.address == resident.target.address;
  return in_place && !operation.transfer.seat.leaves_machine && !operation.checks_finite;
}

bool WorkerCore::fits_device(const Operation& operation) {
  const WorkerCodec& codec = operation.layout().codec;
  const Seat& seat = operation.transfer.seat;
  if (!codec.has_kernels || (seat.members > 1 && !operation.resident->share)) return false;
  if (!operation.resident->has_kernels) return is_only_cast(operation) && (seat.leaves_machine || is_own_mean(operation));
  // The warm-up of a codec of several rounds is rare enough, and so is a residual that an earlier codec left to it.
  return !codec.per_rank || (operation.tensor->ranges && !operation.state);
}

void WorkerCore::move_to_host(const OperationPtr& operation, Operation::Moved what) {
  operation->moved = what;
  defer(Task::Kind::to_host, operation);
}

void WorkerCore::defer(Task::Kind kind, const OperationPtr& operation) {
  if (kind >= Task::Kind::plugin_encode) return news_.tasks.push_back(std::make_shared<Task>(Task{kind, {operation}}));
  const Ticket* const ticket = operation->ticket.get();
  const size_t length = operation->layout().length;
  const auto suits = [&](const OpenTask& any) { return any.task->kind == kind && any.ticket == ticket; };
  auto open = std::find_if(open_tasks_.rbegin(), open_tasks_.rend(), suits);
  if (open == open_tasks_.rend() || open->elements + length > task_elements) {
    news_.tasks.push_back(std::make_shared<Task>(Task{kind, {}}));
    open_tasks_.push_back({news_.tasks.back(), ticket, 0});
    open = open_tasks_.rbegin();
  }
  open->task->operations.push_back(operation);
  open->elements += length;
}

void WorkerCore::hand_over_device_tasks() {
  if (!open_tasks_.empty()) return;  // an error has cut them short
  const auto is_accepted = [](const TaskPtr& task) { return task->kind < Task::Kind::fetch_state && task->operations[0]->resident->tasks->accept(task); };
  news_.tasks.erase(std::remove_if(news_.tasks.begin(), news_.tasks.end(), is_accepted), news_.tasks.end());
}

void WorkerCore::task_done(const Task& task) {
  using Kind = Task::Kind;
  // A job of one replaces a core that has failed, and that core's tasks may still end.
  if (failure_ || task.operations[0]->ticket->done()) return;
  if (task.kind == Kind::encode || task.kind == Kind::ranges) form_cohort(task, &Operation::cohort);
  if (task.kind == Kind::to_host) form_cohort(task, &Operation::moved_with);
  for (const OperationPtr& operation : task.operations) {
    switch (task.kind) {
      case Kind::encode:
      case Kind::plugin_encode: carry(operation); break;
      case Kind::decode:
      case Kind::plugin_decode: on_decoded(operation); break;
      case Kind::ranges: agree_on_ranges(operation); break;
      case Kind::to_host:
      case Kind::fetch_state: operation->progress == Operation::Progress::rounds ? start_round(operation) : begin(operation); break;
      case Kind::from_host:
        operation->moved = Operation::Moved::no;
        complete(operation, operation->finite, operation->transfer.whole);
        break;
      case Kind::stages: throw std::invalid_argument("stages end with run_stage or end_stages");
    }
  }
  close_tasks();
}

}  // namespace psrt
