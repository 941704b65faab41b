// A worker's flow control and recovery: which chunks go to which server next, and what a result completes.
#pragma once

#include <queue>
#include <unordered_map>

#include "operation.h"
#include "placement.h"
#include "retention.h"
#include "window.h"

namespace psrt {

// Above this, or four windows, a worker pushes no more until other machines have caught up with its results.
constexpr size_t kRetainedBytes = 64 << 20;

// Consecutive chunks of a transfer.
struct Part {
  OperationPtr operation;
  Range chunks;
  bool gives, declares;
};

struct Answer {
  OperationPtr operation;
  Transfer::Result result;
};

struct Partition {
  int server;
  uint64_t received;
  std::vector<Part> pushed, announced;
};

struct ServerMessage {
  int server;
  Message message;
};

class Exchange {
 public:
  struct Arrival {
    std::vector<Answer> answers;         // to decode
    std::vector<OperationPtr> complete;  // after that
    TensorPtr first_tensor;              // these two identify it in a trace
    Span first_span{};
  };

  explicit Exchange(Window window, size_t retained_bytes) : window_(std::move(window)), retained_bytes_(retained_bytes) {}

  // `afresh` if every machine has every result.
  void begin_epoch(Placement placement, uint32_t epoch, int machine, bool afresh);
  // The share must not be empty, and no other round of its name may be under way.
  void submit(const OperationPtr& operation);
  // At most one for each server.
  std::vector<Partition> next_partitions(double now);
  // Pushes confirm results and results report what is stable, so a quiet lane has to ask.
  void confirm();
  // What is to be sent besides partitions, and before them.
  std::vector<ServerMessage> take_messages() { return std::exchange(messages_, {}); }
  Arrival on_frame(int server, const Bytes& header, const Bytes& payload, double now);
  void abandon();

  uint32_t epoch() const { return epoch_; }
  const Window& window() const { return window_; }
  // No other machine can still need anything from this worker.
  bool settled() const;
  size_t retained_bytes() const;
  bool retains_too_much() const { return retained_bytes() > std::max(retained_bytes_, 4 * window_.bytes()); }
  std::vector<int> awaited_servers(uint32_t id) const;
  void check() const;

 private:
  // Queued chunks of one transfer for one server.
  struct Segment {
    OperationPtr operation;
    ChunkSet chunks;
    bool gives;
  };
  using SegmentPtr = std::shared_ptr<Segment>;

  struct Queued {
    int64_t priority;
    uint64_t arrival;
    SegmentPtr segment;

    bool operator<(const Queued& other) const { return priority != other.priority ? priority < other.priority : arrival > other.arrival; }
  };

  struct Lane {
    int server;
    double share;
    size_t in_flight_bytes = 0, unanswered_bytes = 0;
    std::priority_queue<Queued> queue;
    std::deque<SegmentPtr> granted;
    std::vector<SegmentPtr> unannounced;
    Retention retention;
    bool recovering = true;   // nothing is pushed until the server resumes
    bool has_pushed = false;  // since the last call of `confirm`
    std::optional<double> pinged_at;
    double round_trip = 0;

    // In bytes of all lanes together.
    double backlog() const { return share > 0 ? double(unanswered_bytes) / share : 0; }
  };

  struct Entry {
    OperationPtr operation;
    ChunkSet in_flight;                  // pushed, and not yet answered
    std::map<int, ChunkSet> unanswered;  // by server: queued or in flight
    std::vector<SegmentPtr> segments;
  };

  // The servers that have answered a tensor in this epoch, and so hold its declaration.
  struct Declared {
    TensorPtr tensor;
    std::vector<bool> servers;
  };

  void place(Entry& entry, const ChunkSet& chunks);
  void enqueue(Lane& lane, Entry& entry, const ChunkSet& chunks);
  void resume(Lane& lane);
  Declared* declared(const Operation& operation);
  Part part_of(const Lane& lane, const Segment& segment, Range chunks);
  size_t room_in(const Lane& lane, double longest_backlog) const;
  Segment* next_segment(Lane& lane, size_t room);
  Partition next_partition(Lane& lane, size_t room);
  Entry* current(const Span& span);
  void on_grant(Lane& lane, FrameReader& reader);
  void on_pong(Lane& lane, double sent_at, double now);
  Arrival on_result(Lane& lane, FrameReader& reader, const Bytes& payload, double now);

  Window window_;
  const size_t retained_bytes_;
  Placement placement_;
  uint32_t epoch_ = 0;
  size_t first_lane_ = 0;
  uint64_t arrivals_ = 0;
  std::vector<Lane> lanes_;
  std::unordered_map<uint32_t, Entry> entries_;  // by id
  std::unordered_map<uint64_t, Declared> declared_;
  std::vector<ServerMessage> messages_;
};

}  // namespace psrt
