#include "exchange.h"

#include <set>

namespace psrt {
namespace {

constexpr double kPingSeconds = 0.1, kLongestRoundTrip = 1;

}  // namespace

void Exchange::begin_epoch(Placement placement, uint32_t epoch, int machine, bool afresh) {
  placement_ = std::move(placement);
  const std::vector<double>& shares = placement_.shares();
  const std::vector<Lane> old = std::exchange(lanes_, std::vector<Lane>(shares.size()));
  for (size_t server = 0; server < shares.size(); ++server) {
    lanes_[server].server = int(server);
    lanes_[server].share = shares[server];
  }
  epoch_ = epoch;
  // Machines start at different servers, or all would crowd the first one's link.
  first_lane_ = size_t(machine);
  window_.share_among(placement_.used_servers());
  declared_.clear();
  messages_.clear();
  if (afresh) entries_.clear();

  for (size_t i = 0; i < old.size() && !afresh; ++i)
    for (const auto& [tensor, span, payload] : old[i].retention.everything())
      for (const auto& [server, stripe] : placement_.stripes(*tensor))
        if (const Range run = stripe & span.chunks; !run.empty()) {
          const Bytes part = tensor->layout->way_back(span.paired).cut(payload, span.chunks.first, run);
          lanes_[server].retention.inherited.push_back({tensor, {span.round, run, span.id, uint32_t(part.size), span.whole, span.paired}, part});
        }

  // Inputs stay untouched until their results arrive, and encoding repeats, so a lost push is made again.
  std::vector<std::vector<std::pair<Span, std::string_view>>> needs(lanes_.size());
  for (auto& [id, entry] : entries_) {
    ChunkSet unanswered;
    for (const auto& [server, chunks] : entry.unanswered) unanswered |= chunks;
    place(entry, unanswered);
    for (const auto& [server, chunks] : entry.unanswered)
      for (const Range run : chunks & entry.in_flight) needs[server].push_back({{entry.operation->round, run, id, 0, true, false}, entry.operation->tensor->name});
  }
  for (const Lane& lane : lanes_) {
    uint32_t held = 0;
    for (const auto& [tensor, span, payload] : lane.retention.inherited)
      messages_.push_back({lane.server, {FrameWriter(FrameKind::held, epoch).put(HeldHead{held++, span}).put_text(tensor->declaration).frame(), payload}});
    FrameWriter writer(FrameKind::needs, epoch);
    writer.put(NeedsHead{held, uint32_t(needs[lane.server].size())});
    for (const auto& [span, name] : needs[lane.server]) writer.put(span).put_text(name);
    messages_.push_back({lane.server, {writer.frame(), {}}});
  }
}

// Nobody holds the result of what is still in flight, so it is pushed again.
void Exchange::resume(Lane& lane) {
  lane.recovering = false;
  lane.in_flight_bytes = 0;
  for (auto& [id, entry] : entries_)
    if (const auto unanswered = entry.unanswered.find(lane.server); unanswered != entry.unanswered.end()) {
      const ChunkSet lost = entry.in_flight & unanswered->second;
      entry.in_flight -= lost;
      enqueue(lane, entry, lost);
    }
}

void Exchange::abandon() {
  lanes_.clear();
  entries_.clear();
  messages_.clear();
}

void Exchange::submit(const OperationPtr& operation) {
  place(entries_[operation->name->id] = {operation, {}, {}, {}}, operation->transfer.share);
}

void Exchange::place(Entry& entry, const ChunkSet& chunks) {
  entry.unanswered.clear();
  entry.segments.clear();
  for (const auto& [server, stripe] : placement_.stripes(*entry.operation->tensor))
    if (const ChunkSet owned = chunks & stripe; !owned.empty()) {
      entry.unanswered[server] = owned;
      for (const Range run : owned) lanes_[server].unanswered_bytes += entry.operation->layout().wider().most_bytes(run);
      enqueue(lanes_[server], entry, owned - entry.in_flight);
    }
}

void Exchange::enqueue(Lane& lane, Entry& entry, const ChunkSet& chunks) {
  for (const bool gives : {true, false}) {
    ChunkSet part = gives ? chunks & entry.operation->transfer.gives : chunks - entry.operation->transfer.gives;
    if (part.empty()) continue;
    const auto segment = std::make_shared<Segment>(Segment{entry.operation, std::move(part), gives});
    entry.segments.push_back(segment);
    lane.queue.push({entry.operation->priority, arrivals_++, segment});
    lane.unannounced.push_back(segment);
  }
}

Exchange::Declared* Exchange::declared(const Operation& operation) {
  if (!operation.tensor->remembered_as(operation.name->id)) {
    declared_.erase(operation.name->id * kRoundsPerOperation + operation.round % kRoundsPerOperation);
    return nullptr;
  }
  Declared& known = declared_[operation.name->id * kRoundsPerOperation + operation.round % kRoundsPerOperation];
  if (known.tensor != operation.tensor) known = {operation.tensor, std::vector<bool>(lanes_.size())};
  return &known;
}

Part Exchange::part_of(const Lane& lane, const Segment& segment, Range chunks) {
  const Declared* known = declared(*segment.operation);
  return {segment.operation, chunks, segment.gives, !known || !known->servers[lane.server]};
}

std::vector<Partition> Exchange::next_partitions(double now) {
  std::vector<Partition> partitions;
  const bool holds_back = retains_too_much();
  double longest_backlog = 0;
  for (const Lane& lane : lanes_) longest_backlog = std::max(longest_backlog, lane.backlog());
  for (size_t turn = 0; turn < lanes_.size(); ++turn) {
    Lane& lane = lanes_[(first_lane_ + turn) % lanes_.size()];
    if (lane.recovering || (lane.queue.empty() && lane.granted.empty())) continue;
    const bool was_idle = !lane.in_flight_bytes || window_.has_drained(now);
    Partition partition = next_partition(lane, holds_back ? 0 : room_in(lane, longest_backlog));
    if (partition.pushed.empty() && partition.announced.empty()) continue;
    // Ahead of a backlog, so that it meets no queue of this worker's own.
    if (was_idle && !lane.queue.empty() && (!lane.pinged_at || now - *lane.pinged_at >= kPingSeconds)) {
      lane.pinged_at = now;
      messages_.push_back({lane.server, {FrameWriter(FrameKind::ping, epoch_).put(now).frame(), {}}});
    }
    lane.has_pushed = true;
    partitions.push_back(std::move(partition));
  }
  return partitions;
}

// A lane that is ahead yields to the others. If it finished early, they could no longer fill all the links.
size_t Exchange::room_in(const Lane& lane, double longest_backlog) const {
  if (window_.needs_round_trip()) return 1;
  const auto window = double(window_.bytes());
  return size_t(std::ceil(lane.share * std::max(window / 4, window - (longest_backlog - lane.backlog()))));
}

Exchange::Segment* Exchange::next_segment(Lane& lane, size_t room) {
  while (!lane.granted.empty() && lane.granted.front()->chunks.empty()) lane.granted.pop_front();
  while (!lane.queue.empty() && lane.queue.top().segment->chunks.empty()) lane.queue.pop();
  if (!lane.granted.empty()) return lane.granted.front().get();
  return !lane.queue.empty() && lane.in_flight_bytes < room ? lane.queue.top().segment.get() : nullptr;
}

Partition Exchange::next_partition(Lane& lane, size_t room) {
  Partition partition{lane.server, lane.retention.received(), {}, {}};
  const size_t limit = window_.partition_bytes(lane.share);
  size_t size = 0, header_bytes = 0;
  const auto add = [&](std::vector<Part>& parts, const Segment& segment, Range run) {
    parts.push_back(part_of(lane, segment, run));
    header_bytes += sizeof(Offer) + (parts.back().declares ? segment.operation->tensor->declaration.size() : 0);
  };
  while (Segment* segment = next_segment(lane, room)) {
    const Direction& wider = segment->operation->layout().wider();
    Range run = segment->chunks.front();
    if (run.count() * wider.chunk_bytes > limit) {
      // Cutting at multiples of a power of two lets the runs of differently tuned senders nest.
      const uint32_t stride = 1u << (bit_length(std::max<size_t>(1, limit / wider.chunk_bytes)) - 1);
      run.end = run.first - run.first % stride + stride;
    }
    const size_t length = wider.most_bytes(run);
    if (!partition.pushed.empty() && (size + length > limit || header_bytes > kMaxHeaderBytes / 4)) return partition;
    segment->chunks -= run;
    entries_.at(segment->operation->name->id).in_flight |= run;
    lane.in_flight_bytes += length;
    size += length;
    add(partition.pushed, *segment, run);
  }
  size_t done = 0;
  for (; done < lane.unannounced.size() && header_bytes < kMaxHeaderBytes / 2; ++done)
    for (const Range run : lane.unannounced[done]->chunks) add(partition.announced, *lane.unannounced[done], run);
  lane.unannounced.erase(lane.unannounced.begin(), lane.unannounced.begin() + done);
  return partition;
}

void Exchange::confirm() {
  for (Lane& lane : lanes_) {
    if (!lane.retention.empty() && !lane.recovering && !lane.has_pushed)
      messages_.push_back({lane.server, {FrameWriter(FrameKind::push, epoch_).put(PushHead{lane.retention.received(), 0, 0, 0}).frame(), {}}});
    lane.has_pushed = false;
  }
}

Exchange::Arrival Exchange::on_frame(int server, const Bytes& header, const Bytes& payload, double now) {
  FrameReader reader(header.view());
  const auto [mark, version, kind, epoch] = reader.get_head();
  if (epoch != epoch_) return {};
  Lane& lane = lanes_.at(server);
  if (kind == FrameKind::result) return on_result(lane, reader, payload, now);
  if (kind == FrameKind::grant) on_grant(lane, reader);
  else if (kind == FrameKind::stable) lane.retention.release(reader.get<uint64_t>());
  else if (kind == FrameKind::pong) on_pong(lane, reader.get<double>(), now);
  else throw unexpected(kind);
  return {};
}

void Exchange::on_pong(Lane& lane, double sent_at, double now) {
  if (!(sent_at <= now)) return;
  lane.round_trip = std::min(now - sent_at, kLongestRoundTrip);
  double longest = 0;
  for (const Lane& other : lanes_) longest = std::max(longest, other.round_trip);
  window_.measured_round_trip(longest, now);
}

// Null for a repeat from a round that is over.
Exchange::Entry* Exchange::current(const Span& span) {
  const auto found = entries_.find(span.id);
  if (found == entries_.end() || found->second.operation->round != span.round) return nullptr;
  const TensorSpec& tensor = *found->second.operation->tensor;
  if (span.chunks.empty() || span.chunks.end > tensor.layout->chunks)
    throw protocol_error(in_quotes(tensor.name) + " has no chunks " + std::to_string(span.chunks.first) + " to " + std::to_string(span.chunks.end));
  return &found->second;
}

void Exchange::on_grant(Lane& lane, FrameReader& reader) {
  for (auto count = reader.get<uint32_t>(); count; --count) {
    const auto span = reader.get<Span>();
    Entry* entry = current(span);
    if (!entry || !entry->unanswered.count(lane.server)) continue;
    for (const SegmentPtr& segment : entry->segments)
      if (ChunkSet chunks = segment->chunks & span.chunks & entry->unanswered[lane.server]; !chunks.empty()) {
        segment->chunks -= chunks;
        lane.granted.push_back(std::make_shared<Segment>(Segment{entry->operation, std::move(chunks), segment->gives}));
      }
  }
}

Exchange::Arrival Exchange::on_result(Lane& lane, FrameReader& reader, const Bytes& payload, double now) {
  const auto head = reader.get<ResultHead>();
  if (!lane.retention.is_new(head)) return {};
  Arrival arrival;
  std::vector<Kept> kept;
  size_t offset = 0, delivered = 0;
  for (uint32_t i = 0; i < head.spans; ++i) {
    const auto span = reader.get<Span>();
    if (span.payload_bytes > payload.size - offset) throw protocol_error("a result is shorter than its chunks");
    Bytes values = payload.part(offset, span.payload_bytes);
    offset += values.size;
    Entry* entry = current(span);
    if (!entry) continue;
    const auto unanswered = entry->unanswered.find(lane.server);
    if (unanswered == entry->unanswered.end() || !(entry->in_flight & unanswered->second).contains(span.chunks)) continue;
    const OperationPtr operation = entry->operation;
    Transfer::Result result{span.chunks, values};
    try {
      const Direction& way = operation->layout().way_back(span.paired);
      if (operation->layout().relays && !values.size) result.payload = values = operation->transfer.pushed(way, span.chunks);
      require_size(values.size, way.measure(values, span.chunks));
      if (span.paired && values.size) result = operation->transfer.unpaired(way, span.chunks, values);
    } catch (const std::invalid_argument& error) {
      throw protocol_error("the result for " + in_quotes(operation->tensor->name) + " is corrupt: " + error.what());
    }
    if (Declared* known = declared(*operation); known && !lane.recovering) known->servers[lane.server] = true;
    if (kept.empty()) std::tie(arrival.first_tensor, arrival.first_span) = std::tie(operation->tensor, span);
    kept.push_back({operation->tensor, span, values});
    delivered += operation->layout().wider().most_bytes(span.chunks);
    operation->transfer.whole &= span.whole;
    if (values.size && span.whole && !(span.chunks & operation->transfer.wants).empty())
      arrival.answers.push_back({operation, std::move(result)});
    entry->in_flight -= span.chunks;
    unanswered->second -= span.chunks;
    if (unanswered->second.empty()) entry->unanswered.erase(unanswered);
    if (entry->unanswered.empty()) {
      entries_.erase(span.id);
      arrival.complete.push_back(operation);
    }
  }
  lane.unanswered_bytes -= delivered;
  if (!lane.recovering) {
    lane.in_flight_bytes -= delivered;
    window_.delivered(delivered, std::any_of(lanes_.begin(), lanes_.end(), [](const Lane& any) { return !any.queue.empty(); }), now);
  }
  if (lane.retention.keep(head, std::move(kept))) resume(lane);
  return arrival;
}

bool Exchange::settled() const {
  return std::all_of(lanes_.begin(), lanes_.end(), [](const Lane& lane) { return !lane.recovering && lane.retention.empty(); });
}

size_t Exchange::retained_bytes() const {
  size_t bytes = 0;
  for (const Lane& lane : lanes_) bytes += lane.retention.bytes();
  return bytes;
}

std::vector<int> Exchange::awaited_servers(uint32_t id) const {
  std::vector<int> servers;
  if (const auto found = entries_.find(id); found != entries_.end())
    for (const auto& [server, chunks] : found->second.unanswered) servers.push_back(server);
  return servers;
}

void Exchange::check() const {
  const auto expect = [](bool holds, const char* what) {
    if (!holds) throw std::logic_error(std::string("the worker's books are wrong: ") + what);
  };
  std::vector<size_t> in_flight(lanes_.size()), awaited(lanes_.size());
  for (const auto& [id, entry] : entries_) {
    ChunkSet unanswered, queued;
    for (const SegmentPtr& segment : entry.segments) queued |= segment->chunks;
    for (const auto& [server, chunks] : entry.unanswered) {
      expect((unanswered & chunks).empty(), "two servers owe one chunk");
      unanswered |= chunks;
      for (const Range run : chunks) awaited[server] += entry.operation->layout().wider().most_bytes(run);
      for (const Range run : chunks & entry.in_flight) in_flight[server] += entry.operation->layout().wider().most_bytes(run);
      for (const SegmentPtr& segment : lanes_[server].granted)
        if (segment->operation == entry.operation) queued |= segment->chunks;
    }
    expect((queued & entry.in_flight).empty(), "a chunk is both queued and in flight");
    expect(unanswered.contains(queued | entry.in_flight) && (queued | entry.in_flight).contains(unanswered), "a chunk is lost");
  }
  for (const Lane& lane : lanes_) {
    expect(lane.recovering || lane.in_flight_bytes == in_flight[lane.server], "bytes in flight");
    expect(lane.unanswered_bytes == awaited[lane.server], "unanswered bytes");
  }
}

}  // namespace psrt
