// The Python face of the kernels: checks every length, picks the instruction set, releases the GIL.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <cstring>
#include <memory>
#include <optional>
#include <stdexcept>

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

 private:
  std::vector<Py_buffer> views_;
};

template <class Work>
auto without_gil(size_t elements, Work work) {
  std::optional<nb::gil_scoped_release> released;
  if (elements >= kReleaseGilElements) released.emplace();
  return work();
}

Format make_format(Kind kind, size_t block, int bits, int passes, size_t keep, size_t row_width) {
  const Format format{kind, block, bits, passes, keep, row_width};
  const size_t least = kind == Kind::rotate ? kMinRotation : 1;
  const size_t most = format.dense() ? 1 : kind == Kind::topk ? kMaxSparseBlock : kMaxScaledBlock;
  require(least <= block && block <= most && !(block & (block - 1)), "unsupported block length");
  require(1 <= bits && bits <= 4 && 1 <= passes && passes <= 2, "unsupported bits or passes");
  require(kind != Kind::topk || (1 <= keep && keep <= block), "a block keeps between one and all of its elements");
  require(row_width <= kMaxElements, "the rows are too wide");
  return format;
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
  std::vector<Source> sources;
  for (const auto& [data, weight] : inputs) {
    require(scalable || (weight == 1 && divisor == 1), "only floating-point sums take weights");
    sources.push_back({buffers.exactly(data, bytes), weight, nullptr, 0});
  }
  const Reduction task{dtype, op, sources.data(), sources.size(), divisor, target, bytes / item_size(dtype)};
  without_gil(task.count * sources.size(), [&] { active->reduce(task); });
}

void transcode(const std::vector<std::tuple<nb::object, float, Format, uint64_t>>& inputs, float divisor, nb::handle out,
               const Format& format, uint64_t stream, size_t first, size_t count, nb::handle residual,
               nb::handle next_residual) {
  require(!inputs.empty(), "nothing to transcode");
  require(first <= kMaxElements && count <= kMaxElements, "the range is too long");
  require(first % format.block == 0, "the range starts inside a block");
  Buffers buffers(inputs.size() + 3);
  std::vector<Source> sources;
  for (const auto& [data, weight, source_format, source_stream] : inputs) {
    require(first % source_format.block == 0, "the range starts inside a block");
    sources.push_back({buffers.exactly(data, source_format.payload_bytes(count)), weight, &source_format, source_stream});
  }
  uint8_t* target = buffers.exactly(out, format.payload_bytes(count), PyBUF_WRITABLE);
  Transcoding task{sources.data(), sources.size(), divisor, &format, stream, target, first, count, nullptr, nullptr};
  if (!residual.is_none()) {
    task.residual = buffers.exactly(residual, 4 * count);
    task.next_residual = buffers.exactly(next_residual, 4 * count, PyBUF_WRITABLE);
  }
  struct alignas(64) Line { float values[16]; };
  const std::unique_ptr<Line[]> scratch(new Line[kScratchTiles * tile_length(task) / 16]);
  const bool sound = without_gil(count * sources.size(), [&] {
    return active->transcode(task, reinterpret_cast<float*>(scratch.get()));
  });
  require(sound, "an index in the payload lies outside its block");
}

bool all_finite(const Format& format, nb::handle values) {
  require(format.dense(), "only dense formats can be checked");
  Buffers buffers(1);
  const auto view = buffers.any(values, PyBUF_SIMPLE);
  const size_t count = view.second / format.body_bytes(1);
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
  nb::enum_<Kind>(m, "Kind")
      .value("float16", Kind::float16).value("bfloat16", Kind::bfloat16)
      .value("float32", Kind::float32).value("float64", Kind::float64)
      .value("rotate", Kind::rotate).value("onebit", Kind::onebit).value("topk", Kind::topk);
  nb::enum_<Dtype>(m, "Dtype")
      .value("float16", Dtype::float16).value("bfloat16", Dtype::bfloat16)
      .value("float32", Dtype::float32).value("float64", Dtype::float64)
      .value("int8", Dtype::int8).value("int16", Dtype::int16).value("int32", Dtype::int32).value("int64", Dtype::int64)
      .value("uint8", Dtype::uint8).value("uint16", Dtype::uint16).value("uint32", Dtype::uint32).value("uint64", Dtype::uint64);
  nb::enum_<Op>(m, "Op")
      .value("sum", Op::sum).value("prod", Op::prod).value("min", Op::min).value("max", Op::max)
      .value("band", Op::band).value("bor", Op::bor).value("bxor", Op::bxor);

  nb::class_<Format>(m, "Format")
      .def(nb::new_(&make_format), "kind"_a, "block"_a = 1, "bits"_a = 1, "passes"_a = 1, "keep"_a = 0, "row_width"_a = 0)
      .def_ro("block", &Format::block)
      .def("payload_bytes", &Format::payload_bytes, "count"_a);

  m.def("reduce", &reduce, "dtype"_a, "op"_a, "sources"_a, "divisor"_a, "out"_a);
  m.def("transcode", &transcode, "sources"_a, "divisor"_a, "out"_a, "format"_a, "stream"_a, "first"_a, "count"_a,
        "residual"_a = nb::none(), "next_residual"_a = nb::none());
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
