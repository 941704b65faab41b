// The Python face of the kernels. It checks every length.
#include "bindings.h"

namespace psrt {
namespace {

float* floats_in(const Bytes& bytes, size_t count) {
  require_size(bytes.size, 4 * count);
  require(!count || reinterpret_cast<uintptr_t>(bytes.data) % alignof(float) == 0, "an fp32 array is not aligned");
  return bytes.floats();
}

Format make_format(Kind kind, size_t block, int bits, int passes, size_t keep, size_t row_width, int levels, Norm norm,
                   bool geometric, bool stochastic, bool rescaled, float threshold) {
  const Format format{kind, block, bits, passes, keep, row_width, levels, norm, geometric, stochastic, rescaled, threshold};
  check_format(format);
  return format;
}

// Where each block starts, for a decoder that does not walk them in order.
void locate_blocks(const Format& format, Bytes payload, size_t count, Writable out) {
  require(count <= kMaxElements, "the range is too long");
  require_size(out.size, (count + format.block - 1) / format.block * 8);
  const size_t length = measure(format, payload.data, payload.size, count, reinterpret_cast<uint64_t*>(out.data));
  require(length == payload.size, "the payload is longer than its blocks");
}

// The fields of kernels.h's Memory.
using MemoryFields = std::tuple<std::optional<Bytes>, std::optional<Writable>, float, std::optional<Bytes>, std::optional<Writable>,
                                float, float, float, bool>;

Memory memory_from(const MemoryFields& fields, size_t count) {
  const auto& [residual, next_residual, residual_factor, momentum, next_momentum, momentum_factor, look_ahead, gain, clears] = fields;
  const auto array = [count](const auto& bytes) { return bytes ? floats_in(*bytes, count) : nullptr; };
  return {array(residual), array(next_residual), residual_factor, array(momentum), array(next_momentum), momentum_factor, look_ahead, gain, clears};
}

// One call of the kernel, which the GPU's are compared with.
size_t transcode_buffers(const std::vector<std::tuple<Bytes, float, Format, uint64_t>>& inputs, float divisor, Writable out,
                         const Format& format, uint64_t stream, size_t first, size_t count, uint64_t shared_stream,
                         std::optional<Bytes> ranges, float loss_scale, const std::optional<MemoryFields>& memory) {
  std::vector<Source> sources;
  for (const auto& [bytes, weight, from, source_stream] : inputs) sources.push_back({BlockReader(from, bytes.data, bytes.size), weight, source_stream});
  const Transcoding task{sources.data(), sources.size(), divisor, &format, stream, out.data, first, count,
                         {shared_stream, ranges ? ranges->data : nullptr, loss_scale}, memory ? memory_from(*memory, count) : Memory()};
  return without_gil(count * sources.size(), [&] { return transcode(task, out.size, ranges ? ranges->size : 0); });
}

void grid_ranges(const Format& format, Bytes values, size_t count, uint64_t shared_stream, Writable out) {
  require(format.kind == Kind::grid && count <= kMaxElements, "only a grid has ranges");
  const float* x = floats_in(values, count);
  float* ranges = floats_in(out, (count + format.block - 1) / format.block);
  without_gil(count, [&] { kernels().grid_ranges(format, x, count, shared_stream, ranges); });
}

void multiply(Product product, nb::handle matrix, nb::handle left, nb::handle right, uint32_t rows, uint32_t columns, uint16_t rank) {
  require(size_t(rows) * columns <= kMaxElements, "the matrix is too large");
  Bytes arrays[3];
  const auto array = [&](Product part, nb::handle object, size_t count) {
    require(bytes_from(object, part == product, arrays[int(part)]), "expected a contiguous array");
    return floats_in(arrays[int(part)], count);
  };
  const Factors factors{array(Product::matrix, matrix, size_t(rows) * columns), array(Product::left, left, size_t(rank) * rows),
                        array(Product::right, right, size_t(rank) * columns), rows, columns, rank};
  without_gil(size_t(rows) * columns, [&] { kernels().multiply(product, factors); });
}

void orthonormalise(Writable vectors, uint16_t rank, uint32_t length) {
  float* data = floats_in(vectors, size_t(rank) * length);
  without_gil(size_t(rank) * rank * length, [&] { kernels().orthonormalise(data, rank, length); });
}

// Each has the addresses of an fp32 gradient and its moment, and then the rest of a Denoising.
void denoise(const std::vector<std::tuple<uintptr_t, uintptr_t, size_t, size_t, float, float>>& tensors) {
  without_gil([&] {
    for (const auto& [gradient, moment, count, block, noise, floor] : tensors) {
      check_format({Kind::rotate, block});
      require(count % block == 0, "a block is not whole");
      kernels().denoise({reinterpret_cast<const float*>(gradient), reinterpret_cast<float*>(moment), count, block, noise, floor});
    }
  });
}

// Of fp32 tensors that lie end to end.
std::vector<double> squared_norms(Bytes values, const std::vector<size_t>& lengths) {
  return without_gil(values.size / 32, [&] {
    std::vector<double> norms;
    size_t start = 0;
    for (const size_t length : lengths) {
      require(length <= kMaxElements, "the tensor is too long");
      norms.push_back(kernels().squared_norm(floats_in(values.part(start, 4 * length), length), length));
      start += 4 * length;
    }
    return norms;
  });
}

bool all_finite(const Format& format, Bytes values) {
  require(format.dense(), "only dense formats can be checked");
  const size_t count = values.size / format.payload_bytes(1);
  return without_gil(count / 8, [&] { return kernels().all_finite(format.kind, values.data, count); });
}

}  // namespace

void bind_kernels(nb::module_& module) {
  nb::enum_<Kind>(module, "Kind")
      .value("float16", Kind::float16).value("bfloat16", Kind::bfloat16)
      .value("float32", Kind::float32).value("float64", Kind::float64)
      .value("rotate", Kind::rotate).value("grid", Kind::grid).value("levels", Kind::levels)
      .value("onebit", Kind::onebit).value("sign", Kind::sign).value("vote", Kind::vote)
      .value("topk", Kind::topk).value("randomk", Kind::randomk).value("threshold", Kind::threshold)
      .value("blocks", Kind::blocks).value("opaque", Kind::opaque);
  nb::enum_<Norm>(module, "Norm")
      .value("max", Norm::max).value("l2", Norm::l2).value("clipped", Norm::clipped).value("power_of_two", Norm::power_of_two);
  nb::enum_<Product>(module, "Product").value("left", Product::left).value("right", Product::right).value("matrix", Product::matrix);
  nb::enum_<Dtype>(module, "Dtype")
      .value("float16", Dtype::float16).value("bfloat16", Dtype::bfloat16)
      .value("float32", Dtype::float32).value("float64", Dtype::float64)
      .value("int8", Dtype::int8).value("int16", Dtype::int16).value("int32", Dtype::int32).value("int64", Dtype::int64)
      .value("uint8", Dtype::uint8).value("uint16", Dtype::uint16).value("uint32", Dtype::uint32).value("uint64", Dtype::uint64);
  nb::enum_<Op>(module, "Op")
      .value("sum", Op::sum).value("prod", Op::prod).value("min", Op::min).value("max", Op::max)
      .value("band", Op::band).value("bor", Op::bor).value("bxor", Op::bxor);

  nb::class_<Format>(module, "Format")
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
      .def("payload_bytes", &Format::payload_bytes, "count"_a);

  module.def("transcode", &transcode_buffers, "sources"_a, "divisor"_a, "out"_a, "format"_a, "stream"_a, "first"_a, "count"_a,
             "shared_stream"_a = 0, "ranges"_a = nb::none(), "loss_scale"_a = 1.0f, "memory"_a = nb::none());
  module.def("grid_ranges", &grid_ranges, "format"_a, "values"_a, "count"_a, "shared_stream"_a, "out"_a);
  module.def("multiply", &multiply, "product"_a, "matrix"_a, "left"_a, "right"_a, "rows"_a, "columns"_a, "rank"_a);
  module.def("orthonormalise", &orthonormalise, "vectors"_a, "rank"_a, "length"_a);
  module.def("denoise", &denoise, "tensors"_a);
  module.def("squared_norms", &squared_norms, "values"_a, "lengths"_a);
  module.def("all_finite", &all_finite, "format"_a, "values"_a);

  module.def("simd_level", [] { return kernels().name; });
  module.def("simd_levels", [] {
    std::vector<std::string> names;
    for (const Kernels* usable : usable_kernels()) names.push_back(usable->name);
    return names;
  });
  module.def("use_simd_level", [](const std::string& name) {
    for (const Kernels* usable : usable_kernels())
      if (name == usable->name) return use_kernels(*usable);
    throw std::invalid_argument("this CPU has no " + name + " kernels");
  });
}

}  // namespace psrt
