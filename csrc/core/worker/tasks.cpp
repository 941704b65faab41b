// The door for work that Python directs: a device's kernels, plug-ins, clipping and PowerSGD.
#include "worker_core.h"

namespace psrt {
namespace {

void form_cohorts(const std::vector<OperationPtr>& operations) {
  std::map<const Ticket*, std::shared_ptr<Cohort>> cohorts;
  for (const OperationPtr& operation : operations) {
    std::shared_ptr<Cohort>& cohort = cohorts[operation->ticket.get()];
    if (!cohort) cohort = std::make_shared<Cohort>();
    ++cohort->awaited;
    operation->cohort = cohort;
  }
}

}  // namespace

// The whole cohort, once its last member has come.
std::vector<OperationPtr> WorkerCore::arrive(const OperationPtr& operation) {
  const std::shared_ptr<Cohort> cohort = std::exchange(operation->cohort, nullptr);
  if (!cohort) return {operation};
  cohort->arrived.push_back(operation);
  return --cohort->awaited ? std::vector<OperationPtr>() : std::move(cohort->arrived);
}

void WorkerCore::defer(Task::Kind kind, const OperationPtr& operation) {
  using Kind = Task::Kind;
  // Without collectives to keep in step, an early bucket need not wait for a later one's gradients.
  const bool collective = operation->transfer.seat.members > 1 && (kind == Kind::encode || kind == Kind::gather);
  const void* group = collective || kind == Kind::decode ? nullptr : operation->ticket.get();
  if (kind >= Kind::plugin_encode) return news_.tasks.push_back(std::make_shared<Task>(Task{kind, {operation}}));
  const size_t length = operation->layout().length;
  const auto suits = [&](const OpenTask& any) { return any.task->kind == kind && any.group == group; };
  auto open = std::find_if(open_tasks_.rbegin(), open_tasks_.rend(), suits);
  if (open == open_tasks_.rend() || open->elements + length > task_elements) {
    news_.tasks.push_back(std::make_shared<Task>(Task{kind, {}}));
    open_tasks_.push_back({news_.tasks.back(), group, 0});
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
  if (task.kind == Kind::encode || task.kind == Kind::ranges) form_cohorts(task.operations);
  for (const OperationPtr& operation : task.operations) {
    switch (task.kind) {
      case Kind::encode:
      case Kind::plugin_encode: carry(operation); break;
      case Kind::decode:
      case Kind::plugin_decode: on_decoded(operation); break;
      case Kind::gather: complete(operation, operation->transfer.finite, operation->transfer.whole); break;
      case Kind::ranges: agree_on_ranges(operation); break;
      case Kind::to_host: operation->moved_to_host = true; [[fallthrough]];
      case Kind::fetch_state: operation->progress == Operation::Progress::rounds ? start_round(operation) : begin(operation); break;
      case Kind::from_host:
        operation->moved_to_host = false;
        complete(operation, operation->finite, true);
        break;
      case Kind::stages: throw std::invalid_argument("stages end with run_stage or end_stages");
    }
  }
  close_tasks();
}

}  // namespace psrt
