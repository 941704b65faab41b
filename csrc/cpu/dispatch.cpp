#include "dispatch.h"

#include <atomic>
#include <string>

namespace psrt {
namespace {

std::atomic<const Kernels*> active{usable_kernels().back()};

Scratch scratch_for(size_t tile) {
  struct alignas(64) Line { float values[16]; };
  thread_local std::vector<Line> floats;
  thread_local std::vector<uint16_t> places;
  if (places.size() < kScratchPlaces * tile) {
    floats.resize(kScratchFloats * tile / 16);
    places.resize(kScratchPlaces * tile);
  }
  return {reinterpret_cast<float*>(floats.data()), places.data()};
}

}  // namespace

void require_size(size_t bytes, size_t expected) {
  if (bytes != expected) throw std::invalid_argument("expected " + std::to_string(expected) + " bytes but got " + std::to_string(bytes));
}

std::vector<const Kernels*> usable_kernels() {
  std::vector<const Kernels*> found = {&portable::kernels};
#ifdef PSRT_HAS_AVX2
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) found.push_back(&avx2::kernels);  // every such CPU has F16C
#endif
  return found;
}

const Kernels& kernels() { return *active.load(std::memory_order_relaxed); }
void use_kernels(const Kernels& chosen) { active = &chosen; }

size_t item_size(Dtype dtype) {
  constexpr size_t sizes[] = {2, 2, 4, 8, 1, 2, 4, 8, 1, 2, 4, 8};
  return sizes[int(dtype)];
}

void check_format(const Format& format) {
  const Kind kind = format.kind;
  const size_t block = format.block, least = kind == Kind::rotate || kind == Kind::grid ? kMinRotation : 1;
  const size_t most = format.dense() ? 1 : kind >= Kind::topk ? kMaxSparseBlock : kMaxScaledBlock;
  require(least <= block && block <= most && !(block & (block - 1)), "unsupported block length");
  const bool few_bits = 1 + format.sparse() <= format.bits && format.bits <= (kind == Kind::rotate ? 4 : 8);
  require(few_bits || (format.sparse() && (format.bits == 16 || format.bits == 32)), "unsupported bits");
  require(1 <= format.passes && format.passes <= 2, "unsupported passes");
  require(1 <= format.levels && format.levels <= (format.geometric ? 127 : 32767), "unsupported levels");
  const bool keeps = kind == Kind::topk || kind == Kind::randomk || kind == Kind::blocks;
  require(!keeps || (1 <= format.keep && format.keep <= block), "a block keeps between one and all of its elements");
  require(format.keep <= 1 << 20 && (format.keep || kind != Kind::grid), "unsupported largest header");
  require(format.row_width <= kMaxElements, "the rows are too wide");
}

size_t measure(const Format& format, const uint8_t* data, size_t bytes, size_t count, uint64_t* offsets) {
  BlockReader reader(format, data, bytes);
  for (size_t done = 0; done < count; done += format.block) {
    if (offsets) *offsets++ = bytes - reader.left();
    require(reader.next(std::min(format.block, count - done)).body, kCorruptPayload);
  }
  return bytes - reader.left();
}

size_t transcode(const Transcoding& task, size_t out_bytes, size_t range_bytes) {
  require(task.source_count, "nothing to transcode");
  require(task.first <= kMaxElements && task.count <= kMaxElements, "the range is too long");
  const auto check = [&](const Format& used) {
    require(task.first % used.block == 0, "the range starts inside a block");
    require(used.kind != Kind::opaque, "only a plug-in can read or write its payloads");
    const bool has_ranges = range_bytes / 4 * used.block >= task.first + task.count;
    require(used.kind != Kind::grid || !task.round.ranges || has_ranges, "a block has no shared range");
  };
  check(*task.format);
  require_size(out_bytes, task.format->payload_bytes(task.count));
  for (size_t i = 0; i < task.source_count; ++i) {
    const BlockReader& reader = task.sources[i].reader;
    check(reader.format());
    if (!reader.format().framed()) require_size(reader.left(), reader.format().payload_bytes(task.count));
  }
  const size_t written = kernels().transcode(task, scratch_for(tile_length(task)));
  require(written != kCorrupt, kCorruptPayload);
  for (size_t i = 0; i < task.source_count; ++i) require(!task.sources[i].reader.left(), "the payload is longer than its blocks");
  return written;
}

}  // namespace psrt
