// A worker as a state machine. An operation's way: its turn under its name, the reduction inside the machine, the
// servers, and back. It has no sockets, threads or clocks.
#pragma once

#include <set>

#include "../topology.h"
#include "partition_codec.h"
#include "staging.h"

namespace psrt {

struct WorkerSettings {
  int local_rank = 0;
  std::vector<Bytes> staging;  // a region for each local rank, if there are several
  size_t partition_bytes = 0, credit = 0, retained_bytes = kRetainedBytes;
};

struct Epoch {
  uint32_t number;
  std::vector<int> local_sizes;
  int rank;
  std::vector<double> shares;  // by server; a job on one machine has none
  bool renumbers;              // a step boundary at which the members changed
  std::vector<int> server_machines = {};  // by server: the machine that it is on, or -1
};

// A barrier or a join, of which the scheduler must hear.
struct Meeting {
  std::string name;
  uint64_t round;
};

// A round under way, which the ranks that have joined must answer.
struct Demand {
  TensorPtr tensor;
  uint64_t round;
  int64_t step;
  double scale;
};

// What Python has to deal with.
struct News {
  std::vector<TaskPtr> tasks;
  std::vector<Meeting> meetings;
  std::vector<Demand> demands;

  bool empty() const { return tasks.empty() && meetings.empty() && demands.empty(); }
};

struct Pending {
  TensorPtr tensor;
  uint64_t round;
  double submitted_at, timeout;
  std::vector<int> servers;  // those that owe a result
};

class WorkerCore {
 public:
  struct Sink {
    virtual ~Sink() = default;
    virtual void to_server(int server, Message message, uint64_t trace) = 0;
    virtual void to_local_rank(int local_rank, Bytes frame) = 0;
  };

  // Until its first epoch it is a job of one.
  WorkerCore(WorkerSettings settings, std::shared_ptr<StateStore> states, std::shared_ptr<Counters> counters, CodecThreads& threads);
  ~WorkerCore() { fail(Error("PsrtError", "psrt has been shut down")); }

  // Events. An Error from any of them ends the job.
  void begin_epoch(const Epoch& epoch);
  void submit(const TicketPtr& ticket);
  Exchange::Arrival on_server_frame(int server, const Bytes& header, const Bytes& payload, double now);
  void on_local_frame(const Bytes& frame);
  void confirm() { exchange_.confirm(); }
  void release(const std::string& meeting);
  void collect_demands(bool collects);
  void task_done(const Task& task);
  // An exact round, in place, after which the operation comes back in another task.
  void run_stage(const OperationPtr& operation, TensorPtr tensor, Bytes values, double dense_ratio);
  // With a source, the operation goes on from that. Without one, its target is complete.
  void end_stages(const OperationPtr& operation, std::optional<Bytes> source);
  void fail(const Error& error);

  // Starts what is due, and sends up to one partition to each server. True if more may follow.
  bool drain(double now, Sink& sink);
  void hand_over_device_tasks();
  bool has_news() const { return !news_.empty(); }
  News take_news() { return std::exchange(news_, {}); }
  // Traced operations that have finished.
  std::vector<Pending> take_finished() { return std::exchange(finished_, {}); }
  bool traces = false;
  size_t task_elements = 32 << 20;  // bounds a device's scratch memory in DDP's first step, whose one bucket is the whole model

  size_t under_way() const { return under_way_.size(); }
  uint64_t completed() const { return completed_; }
  const Exchange& exchange() const { return exchange_; }
  uint64_t next_round(const std::string& name) const;
  std::optional<int64_t> step_under_way(const std::string& name) const;
  void restart_clock(const std::string& name, double now);
  std::vector<Pending> pending() const;
  // The most recently used names first, each with its next round.
  std::vector<std::pair<std::string, uint64_t>> submitted(size_t most) const;

 private:
  // worker_core.cpp: names and their turns.
  void start(const OperationPtr& operation);
  void prepare_codec(Operation& operation);
  void demand(const Operation& operation);
  void finish(OperationPtr operation, bool finite, const Error* error = nullptr);
  void renumber();
  const OperationPtr* first_turn(const std::string& name) const;

  // stages.cpp: operations of several rounds.
  void begin(const OperationPtr& operation);
  void begin_summed(const OperationPtr& operation);
  void agree_on_ranges(const OperationPtr& operation);
  void sum(const OperationPtr& operation);
  OperationPtr new_stage(const OperationPtr& operation, TensorPtr tensor, std::optional<Bytes> values, double dense_ratio);
  void complete(const OperationPtr& operation, bool finite, bool whole);
  void on_stage_done(const OperationPtr& stage, bool whole);

  // rounds.cpp: one round.
  Seat seat_of(const Operation& operation) const;
  bool fetches_state(const OperationPtr& operation);
  void start_round(const OperationPtr& operation);
  void report_staged(Operation& operation, const Slot& slot);
  void send_report(Sink& sink);
  void on_order(FrameReader& reader);
  OperationPtr take_ordered(uint32_t id, Transfer::Awaits order);
  void reduce(const OperationPtr& operation, const std::vector<Slot>& slots);
  void encode(const OperationPtr& operation);
  void carry(const OperationPtr& operation);
  void on_carried(const OperationPtr& operation);
  void on_decoded(const OperationPtr& operation);

  // tasks.cpp: work that is done elsewhere.
  void defer(Task::Kind kind, const OperationPtr& operation);
  void close_tasks() { open_tasks_.clear(); }
  static std::vector<OperationPtr> arrive(const OperationPtr& operation, std::shared_ptr<Cohort>& membership);
  static bool is_own_mean(const Operation& operation);
  static bool fits_device(const Operation& operation);
  void move_to_host(const OperationPtr& operation, Operation::Moved what);

  struct OpenTask {
    TaskPtr task;
    const Ticket* ticket;
    size_t elements;
  };

  const int local_rank_;
  const std::shared_ptr<StateStore> states_;
  const std::shared_ptr<Counters> counters_;
  CodecThreads& threads_;
  Staging staging_;
  Exchange exchange_;
  LocalOrdering ordering_;
  Topology topology_;
  int rank_ = 0, machine_ = 0;
  bool has_servers_ = false, collects_demands_ = false;
  std::optional<Error> failure_;

  std::unordered_map<std::string, NameEntry> names_;
  std::vector<NameEntry*> by_id_;
  std::set<uint32_t> under_way_;
  std::deque<OperationPtr> due_;
  uint64_t uses_ = 0, completed_ = 0, traced_pushes_ = 0;

  ReportHead report_{};
  FrameWriter settled_, staged_;
  std::deque<std::pair<int, Bytes>> orders_;
  std::vector<OpenTask> open_tasks_;
  News news_;
  std::vector<Pending> finished_;
};

}  // namespace psrt
