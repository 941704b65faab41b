#include "worker_core.h"

namespace psrt {

WorkerCore::WorkerCore(WorkerSettings settings, std::shared_ptr<StateStore> states, std::shared_ptr<Counters> counters, CodecThreads& threads)
    : local_rank_(settings.local_rank), states_(std::move(states)), counters_(std::move(counters)), threads_(threads),
      staging_(settings.local_rank, std::move(settings.staging)),
      exchange_(Window(settings.partition_bytes, settings.credit), settings.retained_bytes) {}

void WorkerCore::begin_epoch(const Epoch& epoch) {
  if (failure_) return;
  topology_ = Topology(epoch.local_sizes);
  rank_ = epoch.rank;
  machine_ = topology_.machine_of(rank_);
  has_servers_ = !epoch.shares.empty();
  if (has_servers_) exchange_.begin_epoch(Placement(epoch.shares, topology_, epoch.server_machines), epoch.number, machine_, epoch.renumbers);
  if (epoch.renumbers) renumber();
}

// Rounds count from 0 again, as a newcomer's do. Nothing but the boundary's own barrier may be under way.
void WorkerCore::renumber() {
  const Error dropped("PeerLostError", "the job's members changed before codec state had been collected");
  for (const uint32_t id : std::set(under_way_))
    for (const auto& turns = by_id_[id]->turns; !turns.empty() && turns.front()->ticket->disposable;) finish(turns.front(), false, &dropped);
  due_.clear();
  ordering_ = {};
  if (under_way_.size() > 1) throw Error("PsrtError", "another thread submitted a tensor while sync() was changing the job's members");
  for (NameEntry* name : by_id_) name->next_round = name->kept_steps = 0;
}

void WorkerCore::submit(const TicketPtr& ticket) {
  for (const OperationPtr& operation : ticket->take_operations()) {
    if (failure_) {
      ticket->finish_one(false, &*failure_);
      continue;
    }
    const auto [found, is_new] = names_.try_emplace(operation->tensor->name);
    NameEntry& name = found->second;
    if (is_new) {
      name.id = uint32_t(by_id_.size());
      by_id_.push_back(&name);
    }
    operation->ticket = ticket;
    operation->name = &name;
    operation->first_round = operation->round = name.next_round;
    name.next_round += kRoundsPerOperation;
    name.last_use = ++uses_;
    name.turns.push_back(operation);
    if (name.turns.size() == 1) {
      under_way_.insert(name.id);
      due_.push_back(operation);
    }
  }
}

bool WorkerCore::drain(double now, Sink& sink) {
  if (failure_) return false;
  while (!due_.empty() || report_.settled || report_.staged || !orders_.empty()) {
    for (; !due_.empty(); due_.pop_front()) start(OperationPtr(due_.front()));
    close_tasks();
    send_report(sink);
  }
  close_tasks();
  const std::vector<Partition> partitions = exchange_.next_partitions(now);
  const auto send = [&](int server, Message message, uint64_t trace) {
    counters_->bytes_sent += message.size();
    sink.to_server(server, std::move(message), trace);
  };
  for (auto& [server, message] : exchange_.take_messages()) send(server, std::move(message), 0);
  for (const Partition& partition : partitions) {
    const uint64_t trace = traces && !partition.pushed.empty() ? ++traced_pushes_ : 0;
    send(partition.server, encode_partition(partition, exchange_.epoch(), trace, threads_, *counters_), trace);
  }
  return !partitions.empty();
}

Exchange::Arrival WorkerCore::on_server_frame(int server, const Bytes& header, const Bytes& payload, double now) {
  if (failure_) return {};
  counters_->bytes_received += header.size + payload.size;
  Exchange::Arrival arrival = exchange_.on_frame(server, header, payload, now);
  decode_answers(arrival.answers, threads_, *counters_);
  for (const OperationPtr& operation : arrival.complete) on_carried(operation);
  close_tasks();
  return arrival;
}

void WorkerCore::start(const OperationPtr& operation) {
  operation->progress = Operation::Progress::started;
  operation->step = operation->step.value_or(operation->name->kept_steps);
  if (operation->registration->meeting && (topology_.size() > 1 || has_servers_))
    return news_.meetings.push_back({operation->tensor->name, operation->round});
  demand(*operation);
  operation->transfer.seat = seat_of(*operation);
  if (operation->layout().move == StateMove::none) prepare_codec(*operation);
  if (!operation->resident || fits_device(*operation)) return begin(operation);
  const WorkerCodec& codec = operation->layout().codec;
  const bool needs_whole = !operation->resident->share || codec.per_rank || codec.clips;
  move_to_host(operation, needs_whole ? Operation::Moved::whole : Operation::Moved::share);
}

// Picks the warm-up phase and the state.
void WorkerCore::prepare_codec(Operation& operation) {
  const bool has_state = states_->contains(operation.tensor->name);
  if (!operation.layout().codec.counts_steps && !has_state) return;
  operation.tensor = operation.transfer.seat.leaves_machine ? operation.registration->at(*operation.step) : operation.registration->dense;
  const std::string& name = operation.tensor->name;
  const WorkerCodec& codec = operation.layout().codec;
  // A residual that an earlier codec left goes out with this round.
  if (codec.keeps_state || (has_state && codec.carries_floats && !states_->kept(name, *operation.step)->empty())) {
    operation.state = states_->begin(name, *operation.step, operation.scale, codec.state_lengths);
    operation.state_view = operation.state->view(operation.layout().length);
    operation.checks_finite = true;
  } else if (has_state) {
    states_->forget(name);
  }
}

void WorkerCore::finish(OperationPtr operation, bool finite, const Error* error) {
  NameEntry& name = *operation->name;
  if (name.stage) staging_.release(*name.stage);
  staging_.release(*operation);
  name.stage = nullptr;
  name.turns.pop_front();
  if (name.turns.empty()) under_way_.erase(name.id);
  else due_.push_back(name.turns.front());
  if (operation->layout().codec.counts_steps || operation->state) name.kept_steps = operation->step.value_or(0) + finite;
  ++completed_;
  const TicketPtr ticket = operation->ticket;
  if (ticket->traced) finished_.push_back({operation->tensor, operation->first_round, ticket->submitted_at, 0, {}});
  // Queues may point to it for a while yet. After an error, so may a task that still uses its memory.
  if (!error) {
    operation->source = operation->target = std::nullopt;
    operation->resident.reset();
    operation->transfer = {};
  }
  ticket->finish_one(finite, error);
}

void WorkerCore::fail(const Error& error) {
  if (failure_) return;
  failure_ = error;
  exchange_.abandon();
  close_tasks();
  news_ = {};
  while (!under_way_.empty()) finish(by_id_[*under_way_.begin()]->turns.front(), false, &error);
  due_.clear();
}

const OperationPtr* WorkerCore::first_turn(const std::string& name) const {
  const auto found = names_.find(name);
  return found == names_.end() || found->second.turns.empty() ? nullptr : &found->second.turns.front();
}

void WorkerCore::release(const std::string& meeting) {
  if (const OperationPtr* operation = first_turn(meeting)) finish(*operation, true);
}

void WorkerCore::collect_demands(bool collects) {
  collects_demands_ = collects;
  news_.demands.clear();
  for (const uint32_t id : under_way_) demand(*by_id_[id]->turns.front());
}

void WorkerCore::demand(const Operation& operation) {
  if (collects_demands_ && operation.progress != Operation::Progress::waiting && !operation.registration->meeting)
    news_.demands.push_back({operation.tensor, operation.first_round, *operation.step, operation.scale});
}

uint64_t WorkerCore::next_round(const std::string& name) const {
  const auto found = names_.find(name);
  return found == names_.end() ? 0 : found->second.next_round;
}

std::optional<int64_t> WorkerCore::step_under_way(const std::string& name) const {
  const OperationPtr* operation = first_turn(name);
  return operation ? std::optional((*operation)->step.value_or(0)) : std::nullopt;
}

void WorkerCore::restart_clock(const std::string& name, double now) {
  if (const OperationPtr* operation = first_turn(name)) (*operation)->ticket->submitted_at = now;
}

std::vector<Pending> WorkerCore::pending() const {
  std::vector<Pending> all;
  for (const uint32_t id : under_way_) {
    const Operation& operation = *by_id_[id]->turns.front();
    all.push_back({operation.tensor, operation.first_round, operation.ticket->submitted_at, operation.ticket->timeout, exchange_.awaited_servers(id)});
  }
  return all;
}

std::vector<std::pair<std::string, uint64_t>> WorkerCore::submitted(size_t most) const {
  std::map<uint64_t, std::pair<std::string, uint64_t>, std::greater<>> recent;
  for (const auto& [text, name] : names_) {
    if (name.next_round) recent[name.last_use] = {text, name.next_round};
    if (recent.size() > most) recent.erase(std::prev(recent.end()));
  }
  std::vector<std::pair<std::string, uint64_t>> counts;
  for (auto& [use, count] : recent) counts.push_back(std::move(count));
  return counts;
}

}  // namespace psrt
