#include "program.h"

namespace psrt::device {
namespace {

enum Family { kDense, kRotate, kGrid, kLevels, kSigns, kSparse, kFamilies };

// The entry points of csrc/cuda/kernels.cu.
constexpr const char* kCodecKernels[kFamilies][2] = {
    {"encode_dense", "decode_dense"},   {"encode_rotate", "decode_rotate"}, {"encode_grid", "decode_grid"},
    {"encode_levels", "decode_levels"}, {"encode_signs", "decode_signs"},   {"encode_sparse", "decode_sparse"}};
const char* const kRangesKernel = "encode_ranges";
const char* const kPairKernel = "decode_pair";
const char* const kDenoiseKernel = "denoise";
const char* const kMoveKernel = "move_bytes";

Family family_of(Kind kind) {
  switch (kind) {
    case Kind::float16:
    case Kind::bfloat16:
    case Kind::float32: return kDense;
    case Kind::rotate: return kRotate;
    case Kind::grid: return kGrid;
    case Kind::levels: return kLevels;
    case Kind::onebit:
    case Kind::sign:
    case Kind::vote: return kSigns;
    case Kind::topk:
    case Kind::randomk:
    case Kind::threshold: return kSparse;
    default: throw std::invalid_argument("the format has no kernel");
  }
}

const char* kernel_for(const Job& job) {
  require(job.format.block <= gpu::kTile && job.dtype <= Kind::float32, "the block or the dtype has no kernel");
  switch (job.verb) {
    case Verb::ranges: return kRangesKernel;
    case Verb::decode_pair:
    case Verb::second_of_pair: return kPairKernel;
    case Verb::denoise: return kDenoiseKernel;
    default: return kCodecKernels[family_of(job.format.kind)][job.verb == Verb::decode];
  }
}

}  // namespace

std::vector<const char*> kernel_names() {
  std::vector<const char*> names{kRangesKernel, kPairKernel, kDenoiseKernel, kMoveKernel};
  for (const auto& pair : kCodecKernels) names.insert(names.end(), pair, pair + 2);
  return names;
}

Place Program::reserve(Region region, size_t bytes) {
  const Place place{region, sizes_[region]};
  sizes_[region] += aligned(bytes);
  return place;
}

Place Program::upload(const std::vector<Bytes>& pieces) {
  size_t bytes = 0;
  for (const Bytes& piece : pieces) {
    input_.emplace_back(sizes_[kInput] + bytes, piece);
    bytes += piece.size;
  }
  return reserve(kInput, bytes);
}

// The kernels rely on the headers, and check all the rest. A peer may change shared memory at any time, so each header
// is read once, and the value that was checked goes to the device.
void Program::upload_payload(Job& job, const std::vector<std::pair<Bytes, size_t>>& pieces) {
  const Format& format = job.format;
  const Bytes offsets = format.framed() ? Bytes::allocate(8 * ((job.count + format.block - 1) / format.block)) : Bytes();
  auto* offset = reinterpret_cast<uint64_t*>(offsets.data);
  std::vector<Bytes> payload;
  size_t done = 0, bytes = 0;
  for (const auto& [piece, count] : pieces) {
    require(done % format.block == 0 && count <= job.count - done, "the payload is longer than its blocks");
    if (format.framed()) {
      BlockReader reader(format, piece.data, piece.size);
      for (size_t first = 0; first < count; first += format.block, ++offset) {
        *offset = bytes + piece.size - reader.left();
        const BlockReader::Block block = reader.next(std::min(format.block, count - first));
        require(block.body, kCorruptPayload);
        headers_.emplace_back(sizes_[kInput] + *offset, block.header);
      }
      require(!reader.left(), "the payload is longer than its blocks");
    } else {
      require_size(piece.size, format.payload_bytes(count));
    }
    payload.push_back(piece);
    done += count;
    bytes += piece.size;
  }
  require(done == job.count, "the payload is truncated");
  job.payload = upload(payload);
  if (format.framed()) job.offsets = upload({offsets});
}

size_t Program::add(const Job& job) {
  if (job.count) {
    const char* const kernel = kernel_for(job);
    auto table = std::find_if(tables_.begin(), tables_.end(), [&](const Table& any) { return any.kernel == kernel; });
    if (table == tables_.end()) table = tables_.insert(table, Table{kernel});
    table->jobs.push_back(jobs_.size());
    table->tiles += job.tiles();
  }
  jobs_.push_back(job);
  return jobs_.size() - 1;
}

void Program::reserve_tables() {
  reports_.resize(jobs_.size());
  for (Table& table : tables_) {
    table.records = Bytes::allocate(sizeof(gpu::Job) * table.jobs.size() + 4 * table.tiles);
    table.input = upload({table.records});
    table.reports = reserve(kOutput, 4 * table.tiles);
    size_t at = table.reports.offset;
    for (const size_t job : table.jobs) reports_[job] = std::exchange(at, at + 4 * jobs_[job].tiles());
  }
}

gpu::Job Program::record(const Job& job, size_t first_tile) const {
  const auto point = [&](auto*& field, Place place) { field = reinterpret_cast<std::remove_reference_t<decltype(field)>>(address(place)); };
  const Format& format = job.format;
  const size_t block = format.block == 1 ? gpu::kTile : format.block;
  gpu::Job out{};
  point(out.values, job.values);
  point(out.payload, job.payload);
  point(out.offsets, job.offsets);
  point(out.ranges, job.ranges);
  point(out.residual, job.residual);
  point(out.next_residual, job.next_residual);
  point(out.momentum, job.momentum);
  point(out.next_momentum, job.next_momentum);
  out.first = job.first;
  out.count = job.count;
  out.stream = job.stream;
  out.shared_stream = job.shared_stream;
  out.row_width = format.row_width;
  out.first_tile = u32(first_tile);
  out.dtype = job.dtype;
  out.kind = format.kind;
  out.norm = format.norm;
  out.block_shift = u32(bit_length(block) - 1);
  out.block_bytes = job.verb == Verb::ranges ? 4 : u32(format.payload_bytes(block));
  out.mask_bytes = u32(format.mask_bytes());
  out.bits = u32(format.bits);
  out.passes = u32(format.passes);
  out.keep = u32(format.keep);
  out.levels = u32(format.levels);
  out.geometric = format.geometric;
  out.stochastic = format.stochastic;
  out.rescaled = format.rescaled;
  out.clears_sent = job.factors.clears_sent;
  out.threshold = format.threshold * job.loss_scale;
  out.divisor = job.divisor;
  out.residual_factor = job.factors.residual_factor;
  out.momentum_factor = job.factors.momentum_factor;
  out.look_ahead = job.factors.look_ahead;
  out.gain = job.factors.gain;
  return out;
}

Launches Program::place(uint64_t memory, uint64_t state) {
  bases_ = {memory, memory + sizes_[kInput], memory + sizes_[kInput] + sizes_[kOutput], state, 0};
  Launches launches;
  for (const Table& table : tables_) {
    const size_t owners_at = sizeof(gpu::Job) * table.jobs.size();
    auto* const owners = reinterpret_cast<uint32_t*>(table.records.data + owners_at);
    size_t tiles = 0;
    for (size_t i = 0; i < table.jobs.size(); ++i) {
      const Job& job = jobs_[table.jobs[i]];
      const gpu::Job packed = record(job, tiles);
      std::memcpy(table.records.data + i * sizeof packed, &packed, sizeof packed);
      std::fill_n(owners + tiles, job.tiles(), uint32_t(i));
      tiles += job.tiles();
    }
    launches.push_back({table.kernel, tiles, {address(table.input), address(table.input + owners_at), address(table.reports)}});
  }
  return launches;
}

void Program::write_input(size_t start, const Bytes& out) const {
  const size_t end = start + out.size;
  auto next = std::partition_point(input_.begin(), input_.end(), [&](const auto& piece) { return piece.first + piece.second.size <= start; });
  for (; next != input_.end() && next->first < end; ++next) {
    const auto& [at, piece] = *next;
    const size_t from = std::max(at, start), length = std::min(at + piece.size, end) - from;
    copy(piece.part(from - at, length), out.part(from - start, length));
  }
  auto header = std::partition_point(headers_.begin(), headers_.end(), [&](const auto& one) { return one.first + 4 <= start; });
  for (; header != headers_.end() && header->first < end; ++header)
    for (size_t at = std::max(header->first, start); at < std::min(header->first + 4, end); ++at)
      out.data[at - start] = uint8_t(header->second >> 8 * (at - header->first));
}

uint32_t Program::report(const Bytes& output, size_t job, size_t tile) const {
  uint32_t word;
  std::memcpy(&word, output.data + reports_[job] + 4 * tile, 4);
  return word;
}

uint32_t Program::flags(const Bytes& output, size_t job) const {
  require_size(output.size, sizes_[kOutput]);
  uint32_t all = 0;
  for (size_t tile = 0; tile < jobs_.at(job).tiles(); ++tile) all |= report(output, job, tile);
  return all & (gpu::kNotFiniteFlag | gpu::kCorruptFlag);
}

Joining::Joining(const Program& encoders, const Bytes& output) : edges_(encoders.jobs().size()) {
  require_size(output.size, encoders.sizes()[kOutput]);
  size_t end = 0;
  for (size_t number = 0; number < edges_.size(); ++number) {
    const Job& job = encoders.jobs()[number];
    if (!job.leaves_gaps()) continue;
    const size_t room = job.format.payload_bytes(gpu::kTile);
    edges_[number] = {end};
    for (size_t tile = 0; tile < job.tiles(); ++tile) {
      const size_t bytes = encoders.report(output, number, tile) >> gpu::kFlagBits;
      moves_.push_back({reinterpret_cast<const u8*>(encoders.address(job.payload + tile * room)), nullptr, bytes});
      edges_[number].push_back(end += bytes);
    }
  }
  reserve(kOutput, end);
  upload({records_ = Bytes::allocate(sizeof(gpu::Move) * moves_.size())});
}

Launches Joining::place(uint64_t memory, uint64_t state) {
  Launches launches = Program::place(memory, state);
  if (moves_.empty()) return launches;
  uint64_t to = address({kOutput, 0});
  for (gpu::Move& move : moves_) move.to = reinterpret_cast<u8*>(std::exchange(to, to + move.bytes));
  std::memcpy(records_.data, moves_.data(), records_.size);
  launches.push_back({kMoveKernel, moves_.size(), {address({kInput, 0})}});
  return launches;
}

}  // namespace psrt::device
