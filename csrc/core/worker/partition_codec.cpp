#include "partition_codec.h"

namespace psrt {
namespace {

constexpr size_t kSliceElements = 1 << 16;  // what is checked and copied after decoding should still be in a cache
constexpr size_t kSharedElements = 1 << 17;  // less work than this is over before another thread has woken

struct Slice : Transfer::Result {
  Operation* operation;
  size_t part;
  bool finite = true;
};

// Chunks of variable length can be found only by walking them, so those stay whole.
void cut(const Slice& whole, const Direction& way, std::vector<Slice>& slices) {
  if (way.format.framed()) return slices.push_back(whole);
  const auto stride = uint32_t(kSliceElements / way.chunk_length);
  for (uint32_t first = whole.chunks.first; first < whole.chunks.end; first += stride) {
    const Range run{first, std::min(whole.chunks.end, first + stride)};
    const auto of = [&](const Bytes& bytes) { return bytes.data ? way.cut(bytes, whole.chunks.first, run) : Bytes(); };
    slices.push_back({{run, of(whole.payload), of(whole.second)}, whole.operation, whole.part});
  }
}

template <class Work>
uint64_t work_on(std::vector<Slice>& slices, CodecThreads& threads, Work work) {
  size_t elements = 0;
  for (const Slice& slice : slices) elements += slice.operation->layout().elements(slice.chunks);
  const size_t shares = std::min(slices.size(), elements < kSharedElements ? 1 : threads.count());
  return !shares ? 0 : threads.run(shares, [&](size_t share) {
    for (size_t i = share; i < slices.size(); i += shares) work(*slices[i].operation, slices[i]);
  });
}

Error cannot_encode(const Operation& operation, const std::exception& cause) {
  return {"PsrtError", "cannot encode " + in_quotes(operation.tensor->name) + ": " + cause.what()};
}

Error corrupt_result(const Operation& operation, const std::exception& cause) {
  return protocol_error("the result for " + in_quotes(operation.tensor->name) + " is corrupt: " + cause.what());
}

// The source's own bytes, or what was encoded elsewhere.
std::optional<Bytes> ready_payload(const Part& part) {
  const Operation& operation = *part.operation;
  const Transfer& transfer = operation.transfer;
  if (!part.gives) return Bytes();
  if (transfer.elsewhere) return transfer.encoded(operation.layout(), part.chunks);
  // A relay's push is kept for a recovery, after the source has been given back.
  const bool untouched = transfer.sources.size() == 1 && operation.layout().uplink.plain && !operation.state_view && !operation.layout().relays;
  return untouched ? std::optional(operation.part(transfer.sources[0], part.chunks)) : std::nullopt;
}

void put_offer(FrameWriter& writer, const Part& part, int32_t payload_bytes) {
  const Operation& operation = *part.operation;
  writer.put(Offer{operation.round, *operation.step, operation.scale, part.chunks, operation.name->id, payload_bytes});
  writer.put_text(part.declares ? operation.tensor->declaration : std::string_view());
}

}  // namespace

Message encode_partition(const Partition& partition, uint32_t epoch, uint64_t trace, CodecThreads& threads, Counters& counters) {
  const std::vector<Part>& parts = partition.pushed;
  std::vector<std::optional<Bytes>> payloads;
  size_t room = 0;
  double dense_bytes = 0;
  for (const Part& part : parts) {
    const Layout& layout = part.operation->layout();
    if (!payloads.emplace_back(ready_payload(part))) room += layout.uplink.most_bytes(part.chunks);
    if (part.gives) dense_bytes += double(layout.plain.most_bytes(part.chunks)) * part.operation->dense_ratio;
  }
  counters.dense_bytes_sent += uint64_t(dense_bytes + 0.5);

  std::vector<Slice> slices;
  Bytes rest = room ? Bytes::allocate(room) : Bytes();
  for (size_t i = 0; i < parts.size(); ++i) {
    if (payloads[i]) continue;
    const Direction& way = parts[i].operation->layout().uplink;
    payloads[i] = rest.part(0, way.most_bytes(parts[i].chunks));
    rest = rest.from(payloads[i]->size);
    cut({{parts[i].chunks, *payloads[i]}, parts[i].operation.get(), i}, way, slices);
  }
  counters.encode_nanoseconds += work_on(slices, threads, [&](const Operation& operation, const Slice& slice) {
    try {
      const size_t written = operation.encode(slice.chunks, slice.payload);
      if (operation.layout().uplink.format.framed()) payloads[slice.part]->size = written;
    } catch (const std::invalid_argument& error) {
      throw cannot_encode(operation, error);
    }
  });

  FrameWriter writer(FrameKind::push, epoch);
  writer.put(PushHead{partition.received, trace, uint32_t(parts.size()), uint32_t(partition.announced.size())});
  Payload payload;
  for (size_t i = 0; i < parts.size(); ++i) {
    put_offer(writer, parts[i], parts[i].gives ? int32_t(payloads[i]->size) : -1);
    Operation& operation = *parts[i].operation;
    if (operation.transfer.pair || operation.layout().relays) operation.transfer.pushes.push_back({parts[i].chunks, *payloads[i]});
    payload.append(std::move(*payloads[i]));
  }
  for (const Part& part : partition.announced) put_offer(writer, part, -1);
  return {writer.frame(), std::move(payload)};
}

void decode_answers(const std::vector<Answer>& answers, CodecThreads& threads, Counters& counters) {
  std::vector<Slice> slices;
  for (const auto& [operation, result] : answers) {
    if (operation->transfer.elsewhere) operation->transfer.results.push_back(result);
    else cut({result, operation.get(), 0}, operation->layout().way_back(result.second.data), slices);
  }
  counters.decode_nanoseconds += work_on(slices, threads, [](const Operation& operation, Slice& slice) {
    try {
      slice.finite = operation.decode(slice);
    } catch (const std::invalid_argument& error) {
      throw corrupt_result(operation, error);
    }
  });
  for (const Slice& slice : slices) slice.operation->transfer.finite &= slice.finite;
}

void encode_share(Operation& operation, Plugins& plugins) {
  Transfer& transfer = operation.transfer;
  const Direction& way = operation.layout().uplink;
  const Range given = transfer.share & transfer.gives;
  const Bytes room = Bytes::allocate(way.most_bytes(transfer.share));
  transfer.edges = {0};
  try {
    for (uint32_t chunk = transfer.share.first; chunk < transfer.share.end; ++chunk) {
      const Range run = given & Range{chunk, chunk + 1};
      const size_t start = transfer.edges.back();
      transfer.edges.push_back(start + (run.empty() ? 0 : operation.encode(run, room.part(start, way.most_bytes(run)), &plugins)));
    }
  } catch (const std::invalid_argument& error) {
    throw cannot_encode(operation, error);
  }
  transfer.payload = room;
}

void decode_share(Operation& operation, Plugins& plugins) {
  try {
    for (const Transfer::Result& result : operation.transfer.results) operation.transfer.finite &= operation.decode(result, &plugins);
  } catch (const std::invalid_argument& error) {
    throw corrupt_result(operation, error);
  }
}

}  // namespace psrt
