// The Python face of the kernels: checks every length, picks the instruction set, releases the GIL.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <cstring>
#include <memory>
#include <optional>
#include <stdexcept>

#include "../net/bindings.h"
#include "../net/released_gil.h"
#include "kernels.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace psrt;

namespace {

// Below this, getting the GIL back would cost more than the work.
constexpr size_t kReleaseGilElements = 16384;
constexpr size_t kMaxElements = size_t(1) << 48;

void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

std::vector<const Kernels*> usable_kernels() {
  std::vector<const Kernels*> found = {&portable::kernels};
#ifdef PSRT_HAS_AVX2
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx2")) found.push_back(&avx2::kernels);  // every such CPU has F16C
#endif
  return found;
}

const Kernels* active = usable_kernels().back();

// Keeps the buffers of one call alive and in place.
class Buffers {
 public:
  explicit Buffers(size_t capacity) { views_.reserve(capacity); }
  Buffers(const Buffers&) = delete;
  ~Buffers() {
    for (Py_buffer& view : views_) PyBuffer_Release(&view);
  }

  std::pair<uint8_t*, size_t> any(nb::handle object, int flags) {
    if (PyObject_GetBuffer(object.ptr(), &views_.emplace_back(), flags) != 0) {
      views_.pop_back();
      throw nb::python_error();
    }
    return {static_cast<uint8_t*>(views_.back().buf), size_t(views_.back().len)};
  }

  uint8_t* exactly(nb::handle object, size_t bytes, int flags = PyBUF_SIMPLE) {
    const auto [data, size] = any(object, flags);
    if (size != bytes)
      throw std::invalid_argument("expected " + std::to_string(bytes) + " bytes but got " + std::to_string(size));
    return data;
  }

  // Null for None.
  float* floats(nb::handle object, size_t count, int flags = PyBUF_SIMPLE) {
    uint8_t* data = object.is_none() ? nullptr : exactly(object, 4 * count, flags);
    require(!count || reinterpret_cast<uintptr_t>(data) % alignof(float) == 0, "an fp32 array is not aligned");
    return reinterpret_cast<float*>(data);
  }

 private:
  std::vector<Py_buffer> views_;
};

template <class Work>
auto without_gil(size_t elements, Work work) {
  const ReleasedGil released(elements >= kReleaseGilElements);
  return work();
}

Format make_format(Kind kind, size_t block, int bits, int passes, size_t keep, size_t row_width, int levels, Norm norm,
                   bool geometric, bool stochastic, bool rescaled, float threshold) {
  const Format format{kind, block, bits, passes, keep, row_width, levels, norm, geometric, stochastic, rescaled, threshold};
  const size_t least = kind == Kind::rotate || kind == Kind::grid ? kMinRotation : 1;
  const size_t most = format.dense() ? 1 : kind >= Kind::topk ? kMaxSparseBlock : kMaxScaledBlock;
  require(least <= block && block <= most && !(block & (block - 1)), "unsupported block length");
  const bool few_bits = 1 + format.sparse() <= bits && bits <= (kind == Kind::rotate ? 4 : 8);
  require(few_bits || (format.sparse() && (bits == 16 || bits == 32)), "unsupported bits");
  require(1 <= passes && passes <= 2 && 1 <= levels && levels <= (geometric ? 127 : 32767), "unsupported passes or levels");
  const bool keeps = kind == Kind::topk || kind == Kind::randomk || kind == Kind::blocks;
  require(!keeps || (1 <= keep && keep <= block), "a block keeps between one and all of its elements");
  require(keep <= 1 << 20 && (keep || kind != Kind::grid), "unsupported largest header");
  require(row_width <= kMaxElements, "the rows are too wide");
  return format;
}

constexpr const char* kCorruptPayload = "the payload is truncated, or a count or index in it lies outside its block";

size_t measure(const Format& format, nb::handle payload, size_t count) {
  Buffers buffers(1);
  const auto [data, bytes] = buffers.any(payload, PyBUF_SIMPLE);
  BlockReader reader(format, data, bytes);
  for (size_t done = 0; done < count; done += format.block)
    require(reader.next(std::min(format.block, count - done)).body, kCorruptPayload);
  return bytes - reader.left();
}

// Where each block starts, for a decoder that does not walk them in order.
void locate_blocks(const Format& format, nb::handle payload, size_t count, nb::handle out) {
  require(count <= kMaxElements, "the range is too long");
  Buffers buffers(2);
  const auto [data, bytes] = buffers.any(payload, PyBUF_SIMPLE);
  uint8_t* offsets = buffers.exactly(out, (count + format.block - 1) / format.block * 8, PyBUF_WRITABLE);
  BlockReader reader(format, data, bytes);
  for (size_t done = 0; done < count; done += format.block, offsets += 8) {
    const uint64_t offset = bytes - reader.left();
    std::memcpy(offsets, &offset, 8);
    require(reader.next(std::min(format.block, count - done)).body, kCorruptPayload);
  }
  require(!reader.left(), "the payload is longer than its blocks");
}

size_t item_size(Dtype dtype) {
  constexpr size_t sizes[] = {2, 2, 4, 8, 1, 2, 4, 8, 1, 2, 4, 8};
  return sizes[int(dtype)];
}

void reduce(Dtype dtype, Op op, const std::vector<std::tuple<nb::object, float>>& inputs, float divisor, nb::handle out) {
  const bool floating = dtype <= Dtype::float64, scalable = floating && op == Op::sum;
  require(!inputs.empty(), "nothing to reduce");
  require(!floating || op < Op::band, "bitwise operations need integers");
  Buffers buffers(inputs.size() + 1);
  const auto [target, bytes] = buffers.any(out, PyBUF_WRITABLE);
  require(bytes % item_size(dtype) == 0, "the output holds a fraction of an element");
  std::vector<Operand> sources;
  for (const auto& [data, weight] : inputs) {
    require(scalable || (weight == 1 && divisor == 1), "only floating-point sums take weights");
    sources.push_back({buffers.exactly(data, bytes), weight});
  }
  const Reduction task{dtype, op, sources.data(), sources.size(), divisor, target, bytes / item_size(dtype)};
  without_gil(task.count * sources.size(), [&] { active->reduce(task); });
}

using MemoryFields = std::tuple<nb::handle, nb::handle, float, nb::handle, nb::handle, float, float, float, bool>;

Memory memory_from(const MemoryFields& fields, size_t count, Buffers& buffers) {
  const auto& [residual, next_residual, residual_factor, momentum, next_momentum, momentum_factor, look_ahead, gain, clears] = fields;
  return {buffers.floats(residual, count), buffers.floats(next_residual, count, PyBUF_WRITABLE), residual_factor,
          buffers.floats(momentum, count), buffers.floats(next_momentum, count, PyBUF_WRITABLE), momentum_factor,
          look_ahead, gain, clears};
}

size_t transcode(const std::vector<std::tuple<nb::object, float, Format, uint64_t>>& inputs, float divisor, nb::handle out,
                 const Format& format, uint64_t stream, size_t first, size_t count, uint64_t shared_stream,
                 nb::handle ranges, float loss_scale, const std::optional<MemoryFields>& memory) {
  require(!inputs.empty(), "nothing to transcode");
  require(first <= kMaxElements && count <= kMaxElements, "the range is too long");
  Buffers buffers(inputs.size() + 6);
  const auto [range_data, range_bytes] = ranges.is_none() ? std::pair<uint8_t*, size_t>() : buffers.any(ranges, PyBUF_SIMPLE);
  const auto check = [&, data = range_data, bytes = range_bytes](const Format& used) {
    require(first % used.block == 0, "the range starts inside a block");
    require(used.kind != Kind::opaque, "only a plug-in can read or write its payloads");
    require(used.kind != Kind::grid || !data || bytes / 4 * used.block >= first + count, "a block has no shared range");
  };
  check(format);
  std::vector<Source> sources;
  for (const auto& [data, weight, from, source_stream] : inputs) {
    check(from);
    const size_t fixed = from.payload_bytes(count);
    const auto view = from.framed() ? buffers.any(data, PyBUF_SIMPLE) : std::pair(buffers.exactly(data, fixed), fixed);
    sources.push_back({BlockReader(from, view.first, view.second), weight, source_stream});
  }
  uint8_t* target = buffers.exactly(out, format.payload_bytes(count), PyBUF_WRITABLE);
  const Transcoding task{sources.data(), sources.size(), divisor, &format, stream, target, first, count,
                         {shared_stream, range_data, loss_scale}, memory ? memory_from(*memory, count, buffers) : Memory()};
  struct alignas(64) Line { float values[16]; };
  const std::unique_ptr<Line[]> floats(new Line[kScratchFloats * tile_length(task) / 16]);
  const std::unique_ptr<uint16_t[]> places(new uint16_t[kScratchPlaces * tile_length(task)]);
  const size_t written = without_gil(count * sources.size(), [&] {
    return active->transcode(task, {reinterpret_cast<float*>(floats.get()), places.get()});
  });
  require(written != kCorrupt, kCorruptPayload);
  for (const Source& source : sources) require(!source.reader.left(), "the payload is longer than its blocks");
  return written;
}

void grid_ranges(const Format& format, nb::handle values, size_t count, uint64_t shared_stream, nb::handle out) {
  require(format.kind == Kind::grid && count <= kMaxElements, "only a grid has ranges");
  Buffers buffers(2);
  const float* x = buffers.floats(values, count);
  float* ranges = buffers.floats(out, (count + format.block - 1) / format.block, PyBUF_WRITABLE);
  without_gil(count, [&] { active->grid_ranges(format, x, count, shared_stream, ranges); });
}

void multiply(Product product, nb::handle matrix, nb::handle left, nb::handle right, uint32_t rows, uint32_t columns, uint16_t rank) {
  require(size_t(rows) * columns <= kMaxElements, "the matrix is too large");
  Buffers buffers(3);
  const auto access = [&](Product part) { return part == product ? PyBUF_WRITABLE : PyBUF_SIMPLE; };
  const Factors factors{buffers.floats(matrix, size_t(rows) * columns, access(Product::matrix)),
                        buffers.floats(left, size_t(rank) * rows, access(Product::left)),
                        buffers.floats(right, size_t(rank) * columns, access(Product::right)), rows, columns, rank};
  without_gil(size_t(rows) * columns, [&] { active->multiply(product, factors); });
}

void orthonormalise(nb::handle vectors, uint16_t rank, uint32_t length) {
  Buffers buffers(1);
  float* data = buffers.floats(vectors, size_t(rank) * length, PyBUF_WRITABLE);
  without_gil(size_t(rank) * rank * length, [&] { active->orthonormalise(data, rank, length); });
}

bool all_finite(const Format& format, nb::handle values) {
  require(format.dense(), "only dense formats can be checked");
  Buffers buffers(1);
  const auto view = buffers.any(values, PyBUF_SIMPLE);
  const size_t count = view.second / format.payload_bytes(1);
  return without_gil(count / 8, [&] { return active->all_finite(format.kind, view.first, count); });
}

void copy(nb::handle source, nb::handle out) {
  Buffers buffers(2);
  const auto target = buffers.any(out, PyBUF_WRITABLE);
  const uint8_t* data = buffers.exactly(source, target.second);
  if (target.second && data != target.first)
    without_gil(target.second / 16, [&] { std::memmove(target.first, data, target.second); });
}

}  // namespace

NB_MODULE(_native, m) {
  nb::set_leak_warnings(false);  // torch keeps hook state, and so formats, alive past the interpreter
  bind_buffers(m);
  bind_schema(m);
  bind_stream(m);

  nb::enum_<Kind>(m, "Kind")
      .value("float16", Kind::float16).value("bfloat16", Kind::bfloat16)
      .value("float32", Kind::float32).value("float64", Kind::float64)
      .value("rotate", Kind::rotate).value("grid", Kind::grid).value("levels", Kind::levels)
      .value("onebit", Kind::onebit).value("sign", Kind::sign).value("vote", Kind::vote)
      .value("topk", Kind::topk).value("randomk", Kind::randomk).value("threshold", Kind::threshold)
      .value("blocks", Kind::blocks).value("opaque", Kind::opaque);
  nb::enum_<Norm>(m, "Norm")
      .value("max", Norm::max).value("l2", Norm::l2).value("clipped", Norm::clipped).value("power_of_two", Norm::power_of_two);
  nb::enum_<Product>(m, "Product").value("left", Product::left).value("right", Product::right).value("matrix", Product::matrix);
  nb::enum_<Dtype>(m, "Dtype")
      .value("float16", Dtype::float16).value("bfloat16", Dtype::bfloat16)
      .value("float32", Dtype::float32).value("float64", Dtype::float64)
      .value("int8", Dtype::int8).value("int16", Dtype::int16).value("int32", Dtype::int32).value("int64", Dtype::int64)
      .value("uint8", Dtype::uint8).value("uint16", Dtype::uint16).value("uint32", Dtype::uint32).value("uint64", Dtype::uint64);
  nb::enum_<Op>(m, "Op")
      .value("sum", Op::sum).value("prod", Op::prod).value("min", Op::min).value("max", Op::max)
      .value("band", Op::band).value("bor", Op::bor).value("bxor", Op::bxor);

  nb::class_<Format>(m, "Format")
      .def(nb::new_(&make_format), "kind"_a, "block"_a = 1, "bits"_a = 1, "passes"_a = 1, "keep"_a = 0, "row_width"_a = 0,
           "levels"_a = 1, "norm"_a = Norm::max, "geometric"_a = false, "stochastic"_a = false, "rescaled"_a = false,
           "threshold"_a = 0.0f)
      .def_ro("kind", &Format::kind).def_ro("block", &Format::block).def_ro("bits", &Format::bits)
      .def_ro("passes", &Format::passes).def_ro("keep", &Format::keep).def_ro("row_width", &Format::row_width)
      .def_ro("levels", &Format::levels).def_ro("norm", &Format::norm).def_ro("geometric", &Format::geometric)
      .def_ro("stochastic", &Format::stochastic).def_ro("rescaled", &Format::rescaled).def_ro("threshold", &Format::threshold)
      .def_prop_ro("framed", &Format::framed)
      .def_prop_ro("mask_bytes", &Format::mask_bytes)
      .def("locate_blocks", &locate_blocks, "payload"_a, "count"_a, "out"_a)
      .def("payload_bytes", &Format::payload_bytes, "count"_a)
      .def("measure", &measure, "payload"_a, "count"_a);

  m.def("reduce", &reduce, "dtype"_a, "op"_a, "sources"_a, "divisor"_a, "out"_a);
  m.def("transcode", &transcode, "sources"_a, "divisor"_a, "out"_a, "format"_a, "stream"_a, "first"_a, "count"_a,
        "shared_stream"_a = 0, "ranges"_a = nb::none(), "loss_scale"_a = 1.0f, "memory"_a = nb::none());
  m.def("grid_ranges", &grid_ranges, "format"_a, "values"_a, "count"_a, "shared_stream"_a, "out"_a);
  m.def("multiply", &multiply, "product"_a, "matrix"_a, "left"_a, "right"_a, "rows"_a, "columns"_a, "rank"_a);
  m.def("orthonormalise", &orthonormalise, "vectors"_a, "rank"_a, "length"_a);
  m.def("all_finite", &all_finite, "format"_a, "values"_a);
  m.def("copy", &copy, "source"_a, "out"_a);

  m.def("simd_level", [] { return active->name; });
  m.def("simd_levels", [] {
    std::vector<std::string> names;
    for (const Kernels* kernels : usable_kernels()) names.push_back(kernels->name);
    return names;
  });
  m.def("use_simd_level", [](const std::string& name) {
    for (const Kernels* kernels : usable_kernels())
      if (name == kernels->name) return void(active = kernels);
    throw std::invalid_argument("this CPU has no " + name + " kernels");
  });
}
