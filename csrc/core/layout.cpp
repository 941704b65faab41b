#include "layout.h"

#include "hashing.h"

namespace psrt {
namespace {

constexpr size_t kMinChunkLength = 4096;
const Format kFloat32;

float* from_element(const Bytes& array, size_t first) { return array.data ? array.floats() + first : nullptr; }

size_t convert_whole(const Format& from, const Bytes& values, const Format& to, const Bytes& out, size_t length, const Memory& memory) {
  Source source{BlockReader(from, values.data, values.size), 1, 0};
  return transcode({&source, 1, 1, &to, 0, out.data, 0, length, {}, memory}, out.size, 0);
}

}  // namespace

void xor_of(const std::vector<Bytes>& payloads, const Bytes& out) {
  std::vector<Operand> operands;
  for (const Bytes& payload : payloads) {
    require_size(payload.size, out.size);
    operands.push_back({payload.data, 1});
  }
  if (operands.empty()) std::fill_n(out.data, out.size, 0);
  else kernels().reduce({Dtype::uint8, Op::bxor, operands.data(), operands.size(), 1, out.data, out.size});
}

size_t Direction::measure(const Bytes& payload, Range chunks) const {
  if (!format.framed() || chunks.empty()) return most_bytes(chunks);
  return psrt::measure(format, payload.data, payload.size, std::min(chunks.end * chunk_length, length) - chunks.first * chunk_length);
}

Bytes Direction::cut(const Bytes& payload, uint32_t start, Range chunks) const {
  const Bytes rest = payload.from(measure(payload, {start, chunks.first}));
  return rest.part(0, measure(rest, chunks));
}

Layout::Layout(const LayoutSettings& settings, const WorkerCodec& codec) : LayoutSettings(settings), codec(codec) {
  require(dtype <= Dtype::uint64 && op <= Op::bxor && move <= StateMove::store, "an unknown dtype or operation");
  const bool floating = dtype <= Dtype::float64, sums_floats = floating && op == Op::sum;
  require(!floating || op < Op::band, "bitwise operations need integers");
  require(sums_floats || !(averages || transcodes()), "only floating-point sums can be averaged or compressed");
  require(!relays || !(averages || server_feedback || move != StateMove::none), "a relay passes its payloads on as they are");
  require(move == StateMove::none || (dtype == Dtype::float32 && !transcodes()), "state moves as fp32");
  require(kMinChunkLength <= chunk_length && chunk_length <= kMaxSparseBlock && !(chunk_length & (chunk_length - 1)), "unsupported chunks");
  item_bytes = item_size(dtype);
  require(length <= kMaxTensorBytes / item_bytes, "the tensor exceeds the limit of 128 GiB");
  dense_bytes = length * item_bytes;
  chunks = uint32_t(std::max<size_t>(1, (length + chunk_length - 1) / chunk_length));
  plain = {floating ? Format{Kind(int(dtype))} : kFloat32, true, length, chunk_length, chunk_length * item_bytes, dense_bytes};
  uplink = direction(up);
  if (relays) down = up;
  downlink = direction(down);
}

Direction Layout::direction(const std::optional<Format>& format) const {
  if (!format) return plain;
  check_format(*format);
  require(format->block <= chunk_length, "a block is longer than a chunk");
  return {*format, false, length, chunk_length, format->payload_bytes(chunk_length), format->payload_bytes(length)};
}

Range Layout::chunks_covering(size_t start_byte, size_t end_byte) const {
  const size_t stride = plain.chunk_bytes;
  end_byte = std::min(end_byte, dense_bytes);
  return end_byte > start_byte ? Range{uint32_t(start_byte / stride), uint32_t((end_byte + stride - 1) / stride)} : Range{};
}

bool Layout::is_finite(const Bytes& values) const {
  return dtype > Dtype::float64 || kernels().all_finite(plain.format.kind, values.data, values.size / item_bytes);
}

uint64_t Layout::stream(const Run& run, int64_t sender) const {
  return stream_key(seed, run.name, run.step, relays && sender != kEveryone ? kServer : sender);
}

Memory Layout::worker_factors(const StateView& state) const {
  Memory memory;
  memory.residual_factor = float(state.scale_factor * codec.beta);
  memory.momentum_factor = float(codec.momentum * state.scale_factor);
  memory.look_ahead = float(codec.look_ahead);
  memory.gain = float(codec.gain);
  memory.clears_sent = codec.clears_sent;
  return memory;
}

Memory Layout::worker_memory(const StateView& state, Range run) const {
  Memory memory = worker_factors(state);
  const size_t first = first_element(run.first);
  memory.residual = from_element(state.residual, first);
  memory.next_residual = from_element(state.next_residual, first);
  memory.momentum = from_element(state.momentum, first);
  memory.next_momentum = from_element(state.next_momentum, first);
  return memory;
}

void Layout::reduce(const std::vector<Operand>& sources, float divisor, const Bytes& out) const {
  if (out.size) kernels().reduce({dtype, op, sources.data(), sources.size(), divisor, out.data, out.size / item_bytes});
}

size_t Layout::encode(const Run& run, const std::vector<Bytes>& sources, int machine, const Bytes& out, Plugins* plugins) const {
  require(!sources.empty(), "nothing to encode");
  const float divisor = averages ? float(sources.size()) : 1;
  if (!uplink.plain || run.state) {
    std::vector<Input> inputs;
    for (const Bytes& source : sources) inputs.push_back({source, 1, 0});
    const Memory memory = run.state ? worker_memory(*run.state, run.chunks) : Memory();
    return convert(run, std::move(inputs), plain, divisor, out, uplink, machine, memory, plugins);
  }
  std::vector<Operand> operands;
  for (const Bytes& source : sources) {
    require_size(source.size, out.size);
    operands.push_back({source.data, 1});
  }
  sources.size() == 1 ? copy(sources[0], out) : reduce(operands, divisor, out);
  return out.size;
}

std::vector<Layout::Input> Layout::inputs_of(const Run& run, const std::vector<Contribution>& parts) const {
  std::vector<Input> inputs;
  for (const Contribution& part : parts) inputs.push_back({part.payload, averages ? float(part.ranks) : 1, stream(run, part.machine)});
  return inputs;
}

size_t Layout::fold(const Run& run, const std::vector<Contribution>& parts, int ranks, const Bytes& out, Plugins* plugins) const {
  if (!length) return 0;
  if (relays && parts.size() == 1) return copy(parts[0].payload, out.part(0, parts[0].payload.size)), parts[0].payload.size;
  const float divisor = averages ? float(ranks) : 1;
  if (transcodes()) {
    std::vector<Input> inputs = inputs_of(run, parts);
    if (parts.empty()) inputs.push_back({Bytes::zeros(plain.most_bytes(run.chunks)), 1, 0});
    Memory memory;
    if (const size_t first = first_element(run.chunks.first); run.state)
      memory = {from_element(run.state->residual, first), from_element(run.state->next_residual, first), float(run.state->scale_factor)};
    return convert(run, std::move(inputs), parts.empty() ? plain : uplink, divisor, out, downlink, kServer, memory, plugins);
  }
  require_size(out.size, plain.most_bytes(run.chunks));
  std::vector<Operand> operands;
  for (const Contribution& part : parts) {
    require_size(part.payload.size, out.size);
    operands.push_back({part.payload.data, averages ? float(part.ranks) : 1});
  }
  if (move != StateMove::none) move_state(run, parts, out);
  else if (parts.empty()) std::fill_n(out.data, out.size, 0);
  else reduce(operands, divisor, out);
  return out.size;
}

void Layout::move_state(const Run& run, const std::vector<Contribution>& parts, const Bytes& out) const {
  if (!run.state || !run.state->residual.data) return void(std::fill_n(out.data, out.size, 0));
  const Bytes residual = dense(run.state->residual, run.chunks);
  if (!parts.empty()) copy(parts[0].payload, residual);
  copy(residual, out);
}

void Layout::decode(const Run& run, const Bytes& payload, const Bytes& out, Plugins* plugins) const {
  if (downlink.plain) return copy(payload, out);
  convert(run, {{payload, 1, stream(run, kServer)}}, downlink, 1, out, plain, kEveryone, {}, plugins);
}

void Layout::decode_pair(const Run& run, const std::vector<Contribution>& parts, const Bytes& out) const {
  convert(run, inputs_of(run, parts), uplink, averages ? float(parts[0].ranks + parts[1].ranks) : 1, out, plain, kEveryone, {}, nullptr);
}

void Layout::decode_push(const Run& run, const Bytes& payload, int sender, const Bytes& out, Plugins* plugins) const {
  convert(run, {{payload, 1, stream(run, sender)}}, uplink, 1, out, plain, kEveryone, {}, plugins);
}

Bytes Layout::widened(const StateView* state, const Bytes& values) const {
  Memory memory = state ? worker_memory(*state, {}) : Memory();
  memory.next_residual = nullptr;
  const Bytes floats = Bytes::allocate(4 * length);
  convert_whole(plain.format, values, kFloat32, floats, length, memory);
  return floats;
}

void Layout::narrow(const Bytes& floats, const Bytes& out) const {
  convert_whole(kFloat32, floats, plain.format, out, length, {});
}

// Encodes the inputs' weighted sum over `divisor`, and returns the bytes written. A plug-in's side passes through fp32.
size_t Layout::convert(const Run& run, std::vector<Input> inputs, const Direction& in, float divisor, const Bytes& out,
                       const Direction& way_out, int64_t sender, const Memory& memory, Plugins* plugins) const {
  require(dtype <= Dtype::float64, "only floating-point values can be transcoded");
  require(plugins || !(in.is_plugin() || way_out.is_plugin()), "only a plug-in can read or write its payloads");
  const size_t first = run.chunks.first * chunk_length, count = elements(run.chunks);
  const auto blocks = [&](const Direction& way, uint64_t key) { return Plugins::Blocks{&way == &downlink, first, key, run.loss_scale}; };
  std::vector<Source> sources;
  for (Input& input : inputs) {
    if (in.is_plugin()) {
      const Bytes floats = Bytes::allocate(4 * count);
      plugins->decode(blocks(in, input.stream), input.payload, floats);
      input.payload = floats;
    }
    sources.push_back({BlockReader(in.is_plugin() ? kFloat32 : in.format, input.payload.data, input.payload.size), input.weight, input.stream});
  }
  const Round round{stream(run, kEveryone), run.ranges.data, float(run.loss_scale)};
  const uint64_t own_stream = sender == kEveryone ? round.shared_stream : stream(run, sender);
  Transcoding task{sources.data(), sources.size(), divisor, &way_out.format, own_stream, out.data, first, count, round, memory};
  if (!way_out.is_plugin()) return transcode(task, out.size, run.ranges.size);

  const Bytes floats = Bytes::allocate(4 * count);
  task.format = &kFloat32;
  task.out = floats.data;
  task.memory.next_residual = nullptr;
  transcode(task, floats.size, run.ranges.size);
  const size_t written = out.part(0, plugins->encode(blocks(way_out, own_stream), floats, out)).size;
  if (memory.next_residual) {
    const Bytes sent = Bytes::allocate(4 * count);
    plugins->decode(blocks(way_out, own_stream), out.part(0, written), sent);
    for (size_t i = 0; i < count; ++i) memory.next_residual[i] = floats.floats()[i] - sent.floats()[i];
  }
  return written;
}

}  // namespace psrt
