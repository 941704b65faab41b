// One round: through the machine's other ranks, to the servers, and back.
#include "worker_core.h"

namespace psrt {

Seat WorkerCore::seat_of(const Operation& operation) const {
  const std::vector<int32_t>& ranks = operation.tensor->ranks;
  if (ranks.empty()) return {topology_.local_size(machine_) > 1 ? local_rank_ : 0, topology_.local_size(machine_), machine_, topology_.size(), has_servers_, rank_};
  const bool rising = std::adjacent_find(ranks.begin(), ranks.end(), std::greater_equal()) == ranks.end();
  if (!rising || ranks[0] < 0 || ranks.back() >= topology_.size() || !std::binary_search(ranks.begin(), ranks.end(), rank_))
    throw Error("PsrtError", "the ranks of " + in_quotes(operation.tensor->name) + " are not a group of this job that holds rank " + std::to_string(rank_));
  const std::vector<int> members = topology_.members_on(machine_, ranks);
  const auto position = std::find(members.begin(), members.end(), local_rank_) - members.begin();
  const bool shared = members.size() < ranks.size() || operation.layout().move != StateMove::none;
  return {members.size() > 1 ? int(position) : 0, int(members.size()), machine_, int(ranks.size()), shared && has_servers_,
          int(std::lower_bound(ranks.begin(), ranks.end(), rank_) - ranks.begin())};
}

// Before work on the host. True if the operation has to wait for that.
bool WorkerCore::fetches_state(const OperationPtr& operation) {
  if (!operation->state || operation->on_device()) return false;
  for (const int slot : {kResidual, kMomentum}) operation->state->candidate->set_on_device(slot, std::nullopt);
  if (!operation->state->kept->uses_device()) return false;
  defer(Task::Kind::fetch_state, operation);
  return true;
}

void WorkerCore::start_round(const OperationPtr& operation) {
  if (fetches_state(operation)) return;
  Transfer& transfer = operation->transfer;
  if (operation->is_reduced()) return report_staged(*operation, {0, operation->gives, operation->wants, true});
  if (transfer.seat.members > 1) return report_staged(*operation, staging_.stage(*operation));
  transfer.share = {0, operation->layout().chunks};
  transfer.gives = operation->gives;
  transfer.wants = operation->wants;
  if (operation->source) transfer.sources = {*operation->source};
  if (operation->target) transfer.targets = {*operation->target};
  encode(operation);
}

void WorkerCore::report_staged(Operation& operation, const Slot& slot) {
  operation.transfer.awaits = Transfer::Awaits::reduction;
  ++report_.staged;
  staged_.put(Staged{operation.name->id, uint32_t(operation.transfer.seat.members), *operation.step, slot});
  staged_.put_text(operation.tensor->name).put_text(operation.tensor->identity);
}

void WorkerCore::send_report(Sink& sink) {
  if (report_.settled || report_.staged) {
    const ReportHead head{rank_, local_rank_, report_.settled, report_.staged};
    const Bytes frame = Bytes::copy_of(FrameWriter(FrameKind::report, 0).put(head).bytes() + settled_.bytes() + staged_.bytes());
    report_ = {};
    settled_ = staged_ = {};
    local_rank_ ? sink.to_local_rank(0, frame) : on_local_frame(frame);
  }
  // Its own last, so that the others work meanwhile.
  std::vector<Bytes> own;
  for (auto& [member, frame] : std::exchange(orders_, {})) member ? sink.to_local_rank(member, std::move(frame)) : own.push_back(std::move(frame));
  for (const Bytes& frame : own) on_local_frame(frame);
}

void WorkerCore::on_local_frame(const Bytes& frame) {
  if (failure_) return;
  FrameReader reader(frame.view());
  const FrameKind kind = reader.get_head().kind;
  if (kind == FrameKind::order) return on_order(reader);
  if (kind != FrameKind::report || local_rank_) throw unexpected(kind);
  for (auto& order : ordering_.on_report(reader, staging_.local_size())) orders_.push_back(std::move(order));
}

// Null if a step boundary has dropped it, or if the order is out of turn.
OperationPtr WorkerCore::take_ordered(uint32_t id, Transfer::Awaits order) {
  if (id >= by_id_.size() || by_id_[id]->turns.empty()) return nullptr;
  const OperationPtr& operation = by_id_[id]->stage ? by_id_[id]->stage : by_id_[id]->turns.front();
  if (operation->transfer.awaits != order) return nullptr;
  operation->transfer.awaits = Transfer::Awaits::nothing;
  return operation;
}

void WorkerCore::on_order(FrameReader& reader) {
  const auto head = reader.get<OrderHead>();
  for (uint32_t i = 0; i < head.gathers; ++i) {
    const auto settled = reader.get<Settled>();
    const OperationPtr operation = take_ordered(settled.id, Transfer::Awaits::gather);
    if (!operation) continue;
    operation->transfer.finite = settled.finite;
    operation->transfer.whole = settled.whole;
    if (!operation->is_reduced()) staging_.all_gather(*operation);
    complete(operation, settled.finite, settled.whole);
  }
  for (uint32_t i = 0; i < head.reductions; ++i) {
    const auto id = reader.get<uint32_t>();
    std::vector<Slot> slots;
    for (auto count = reader.get<uint32_t>(); count; --count) slots.push_back(reader.get<Slot>());
    if (const OperationPtr operation = take_ordered(id, Transfer::Awaits::reduction)) reduce(operation, slots);
  }
  close_tasks();
}

// If only some ranks bring a reduced share, all meet again with their whole tensors, in host memory.
void WorkerCore::reduce(const OperationPtr& operation, const std::vector<Slot>& slots) {
  Transfer& transfer = operation->transfer;
  if (slots.size() != size_t(transfer.seat.members)) throw protocol_error("local rank 0 counts other ranks for " + in_quotes(operation->tensor->name));
  const size_t reduced = std::count_if(slots.begin(), slots.end(), [](const Slot& slot) { return slot.is_reduced; });
  if (reduced && reduced < slots.size())
    return operation->is_reduced() ? move_to_host(operation, Operation::Moved::whole) : report_staged(*operation, slots[transfer.seat.position]);
  transfer.share = local_share(operation->tensor->point, operation->layout(), transfer.seat.position, transfer.seat.members);
  transfer.gives = operation->gives;
  transfer.wants = operation->wants;
  if (!operation->is_reduced()) {
    staging_.reduce_scatter(*operation, topology_.members_on(machine_, operation->tensor->ranks), slots);
  } else if (!operation->on_device()) {
    transfer.sources = transfer.targets = {*operation->target};
    transfer.origin = operation->layout().first_element(transfer.share.first) * operation->layout().item_bytes;
  }
  encode(operation);
}

void WorkerCore::encode(const OperationPtr& operation) {
  Transfer& transfer = operation->transfer;
  const bool uses_plugin = operation->layout().uses_plugin() && !transfer.share.empty();
  transfer.elsewhere = operation->on_device() || uses_plugin;
  if (!operation->on_device()) return uses_plugin ? defer(Task::Kind::plugin_encode, operation) : carry(operation);
  is_own_mean(*operation) ? carry(operation) : defer(Task::Kind::encode, operation);
}

void WorkerCore::carry(const OperationPtr& operation) {
  Transfer& transfer = operation->transfer;
  if (!transfer.share.empty() && transfer.seat.leaves_machine) {
    if (operation->layout().pairs()) transfer.pair = topology_.pair_of(operation->tensor->ranks);
    return exchange_.submit(operation);
  }
  // A round that never leaves the machine is exact. A device's encoder has done this already.
  if (!transfer.share.empty() && !transfer.sources.empty() && !transfer.targets.empty()) {
    const Bytes result = operation->part(transfer.targets[0], transfer.share);
    operation->encode(transfer.share, result);
    transfer.finite = operation->spread(result, transfer.share);
  }
  on_carried(operation);
}

void WorkerCore::on_carried(const OperationPtr& operation) {
  if (!operation->transfer.elsewhere) return on_decoded(operation);
  const std::vector<OperationPtr> members = arrive(operation, operation->cohort);
  const auto has_results = [](const OperationPtr& member) { return member->transfer.whole && !member->transfer.results.empty(); };
  const bool decodes = std::any_of(members.begin(), members.end(), has_results);
  for (const OperationPtr& member : members)
    decodes ? defer(member->on_device() ? Task::Kind::decode : Task::Kind::plugin_decode, member) : on_decoded(member);
}

void WorkerCore::on_decoded(const OperationPtr& operation) {
  Transfer& transfer = operation->transfer;
  transfer.payload = {};
  transfer.results.clear();
  transfer.pushes.clear();
  if (transfer.seat.members == 1) return complete(operation, transfer.finite, transfer.whole);
  transfer.awaits = Transfer::Awaits::gather;
  ++report_.settled;
  settled_.put(Settled{operation->name->id, transfer.finite, transfer.whole}).put_text(operation->tensor->name);
}

}  // namespace psrt
