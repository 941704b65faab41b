// Layouts, codec state and tensors' declarations.
#include <nanobind/stl/array.h>

#include "../core/hashing.h"
#include "../core/tensor_spec.h"
#include "bindings.h"
#include "handles.h"

namespace psrt {
namespace {

class PythonPlugins : public Plugins {
 public:
  explicit PythonPlugins(nb::handle layout) : layout_(hold(layout)) {}

  size_t encode(const Blocks& blocks, const Bytes& floats, const Bytes& out) override { return call("encode_blocks", blocks, floats, out); }
  void decode(const Blocks& blocks, const Bytes& payload, const Bytes& floats) override { call("decode_blocks", blocks, payload, floats); }

 private:
  size_t call(const char* method, const Blocks& blocks, const Bytes& in, const Bytes& out) {
    const nb::gil_scoped_acquire gil;
    try {
      const nb::object written = held(layout_).attr(method)(blocks.downlink, blocks.first, blocks.stream, blocks.loss_scale, in, out);
      return written.is_none() ? 0 : nb::cast<size_t>(written);
    } catch (nb::python_error& error) {
      if (!error.matches(PyExc_Exception)) throw;
      throw std::invalid_argument(nb::str(error.value()).c_str());
    }
  }

  const std::shared_ptr<void> layout_;
};

// What psrt.compression.layout.Run holds.
struct PythonRun {
  PythonRun(const LayoutHandle& layout, const nb::bytes& name, int64_t step, uint32_t first, uint32_t end, const std::optional<RoundState>& state,
            double loss_scale, const std::optional<Bytes>& ranges)
      : name(string_of(name)), state(state ? std::optional(state->view(layout->length)) : std::nullopt),
        run{this->name, step, {first, end}, state ? &*this->state : nullptr, loss_scale, ranges.value_or(Bytes())} {
    require(first <= end && end <= layout->chunks, "the tensor has no such chunks");
  }
  PythonRun(const PythonRun&) = delete;

  const std::string name;
  const std::optional<StateView> state;
  const Run run;
};

// Calls `work(run, plugins)` without the GIL.
template <class Work>
auto on_run(const Layout& layout, const PythonRun& run, nb::handle owner, Work work) {
  const std::unique_ptr<Plugins> plugins = layout.uses_plugin() ? plugins_of(owner) : nullptr;
  return without_gil(layout.elements(run.run.chunks), [&] { return work(run.run, plugins.get()); });
}

void bind_state(nb::module_& module) {
  const auto checked_slot = [](int slot) { return require(0 <= slot && slot < kStateSlots, "no such slot"), slot; };
  nb::class_<SnapshotHandle>(module, "Snapshot")
      .def(nb::new_([](double scale) { return SnapshotHandle{std::make_shared<Snapshot>(scale)}; }))
      .def_prop_ro("scale", [](const SnapshotHandle& self) { return self->scale(); })
      .def("on_host", [=](const SnapshotHandle& self, int slot) { return self->on_host(checked_slot(slot)); })
      .def("set_on_host", [=](const SnapshotHandle& self, int slot, Writable array) {
        require(reinterpret_cast<uintptr_t>(array.data) % alignof(float) == 0, "an fp32 array is not aligned");
        self->set_on_host(checked_slot(slot), array);
        self->set_on_device(slot, std::nullopt);
      })
      .def("on_device", [=](const SnapshotHandle& self, int slot) -> nb::object {
        const std::optional<DeviceCopy> found = self->on_device(checked_slot(slot));
        if (!found) return nb::none();
        return nb::make_tuple(held(found->memory.owner), reinterpret_cast<uintptr_t>(found->memory.data), found->memory.size, found->first);
      });

  nb::class_<RoundState>(module, "RoundState")
      .def(nb::new_([](const SnapshotHandle& kept, const SnapshotHandle& candidate) { return RoundState{kept.pointer, candidate.pointer}; }))
      .def_prop_ro("kept", [](const RoundState& self) { return SnapshotHandle{self.kept}; })
      .def_prop_ro("candidate", [](const RoundState& self) { return SnapshotHandle{self.candidate}; });

  using Store = const StateStoreHandle&;
  nb::class_<StateStoreHandle>(module, "StateStore")
      .def(nb::new_([] { return StateStoreHandle{std::make_shared<StateStore>()}; }))
      .def_prop_ro("empty", [](Store self) { return self->empty(); })
      .def("contains", [](Store self, const nb::bytes& name) { return self->contains(string_of(name)); })
      .def("forget_all_under", [](Store self, const nb::bytes& prefix) { self->forget_all_under(string_of(prefix)); })
      .def("kept", [](Store self, const nb::bytes& name, int64_t step) { return SnapshotHandle{self->kept(string_of(name), step)}; })
      .def("settled", [](Store self, const nb::bytes& name, int64_t step) { return SnapshotHandle{self->settled(string_of(name), step)}; })
      .def("replace", [](Store self, const nb::bytes& name, int64_t step, const SnapshotHandle& kept) { self->replace(string_of(name), step, kept.pointer); })
      .def("begin", [](Store self, const nb::bytes& name, int64_t step, double scale, const StateLengths& lengths) {
        return self->begin(string_of(name), step, scale, lengths);
      });
}

void bind_settings(nb::module_& module) {
  nb::enum_<StateMove>(module, "StateMove").value("none", StateMove::none).value("fetch", StateMove::fetch).value("store", StateMove::store);
  nb::class_<LayoutSettings>(module, "LayoutSettings")
      .def(nb::new_([](Dtype dtype, Op op, bool averages, bool server_feedback, bool copies, StateMove move, uint64_t length,
                       uint64_t chunk_length, uint64_t seed, std::optional<Format> up, std::optional<Format> down, bool relays) {
             return LayoutSettings{dtype, op, averages, server_feedback, copies, move, length, chunk_length, seed, up, down, relays};
           }),
           "dtype"_a, "op"_a, "averages"_a, "server_feedback"_a, "copies"_a, "move"_a, "length"_a, "chunk_length"_a, "seed"_a,
           "up"_a.none(), "down"_a.none(), "relays"_a);
  nb::class_<WorkerCodec>(module, "WorkerCodec")
      .def(nb::new_([](size_t placement_bytes, bool carries_floats, bool counts_steps, bool keeps_state, bool clips, bool per_rank,
                       bool low_rank, bool has_kernels, bool clears_sent, double beta, double momentum, double look_ahead, double gain,
                       const StateLengths& lengths) {
             require(placement_bytes, "a chunk has no bytes");
             return WorkerCodec{placement_bytes, carries_floats, counts_steps, keeps_state, clips, per_rank, low_rank, has_kernels,
                                clears_sent, beta, momentum, look_ahead, gain, lengths};
           }),
           "placement_bytes"_a, "carries_floats"_a, "counts_steps"_a, "keeps_state"_a, "clips"_a, "per_rank"_a, "low_rank"_a,
           "has_kernels"_a, "clears_sent"_a, "beta"_a, "momentum"_a, "look_ahead"_a, "gain"_a, "state_lengths"_a);
}

}  // namespace

std::unique_ptr<Plugins> plugins_of(nb::handle layout) { return std::make_unique<PythonPlugins>(layout); }

void bind_layout(nb::module_& module) {
  bind_state(module);
  bind_settings(module);
  module.def("stream_key", [](uint64_t seed, const nb::bytes& name, int64_t step, int64_t sender) { return stream_key(seed, string_of(name), step, sender); });

  nb::class_<Direction>(module, "Direction")
      .def_ro("format", &Direction::format)
      .def_ro("chunk_bytes", &Direction::chunk_bytes)
      .def_ro("total_bytes", &Direction::total_bytes)
      .def("most_bytes", [](const Direction& self, uint32_t first, uint32_t end) { return self.most_bytes({first, end}); })
      .def("measure", [](const Direction& self, Bytes payload, uint32_t first, uint32_t end) { return self.measure(payload, {first, end}); })
      .def("cut", [](const Direction& self, Bytes payload, uint32_t start, uint32_t first, uint32_t end) { return self.cut(payload, start, {first, end}); });

  nb::class_<LayoutHandle>(module, "Layout")
      .def(nb::new_([](const LayoutSettings& settings, const WorkerCodec& codec) { return LayoutHandle{std::make_shared<Layout>(settings, codec)}; }))
      .def_prop_ro("up", [](const LayoutHandle& self) { return self->uplink; })
      .def_prop_ro("pairs", [](const LayoutHandle& self) { return self->pairs(); })
      .def_prop_ro("down", [](const LayoutHandle& self) { return self->downlink; })
      .def("encode", [](const LayoutHandle& self, const PythonRun& run, const std::vector<Bytes>& sources, int machine, Writable out, nb::handle owner) {
        return on_run(*self, run, owner, [&](const Run& own, Plugins* plugins) { return self->encode(own, sources, machine, out, plugins); });
      })
      .def("fold", [](const LayoutHandle& self, const PythonRun& run, const std::vector<std::tuple<Bytes, int, int>>& given, int ranks, Writable out,
                      nb::handle owner) {
        std::vector<Contribution> parts;
        for (const auto& [payload, count, machine] : given) parts.push_back({payload, count, machine});
        return on_run(*self, run, owner, [&](const Run& own, Plugins* plugins) { return self->fold(own, parts, ranks, out, plugins); });
      })
      .def("decode", [](const LayoutHandle& self, const PythonRun& run, Bytes payload, Writable out, nb::handle owner) {
        on_run(*self, run, owner, [&](const Run& own, Plugins* plugins) { self->decode(own, payload, out, plugins); });
      })
      .def("decode_push", [](const LayoutHandle& self, const PythonRun& run, Bytes payload, int sender, Writable out, nb::handle owner) {
        on_run(*self, run, owner, [&](const Run& own, Plugins* plugins) { self->decode_push(own, payload, sender, out, plugins); });
      })
      .def("widened", [](const LayoutHandle& self, const std::optional<RoundState>& state, Bytes values) {
        const StateView view = state ? state->view(self->length) : StateView();
        return without_gil(self->length, [&] { return self->widened(state ? &view : nullptr, values); });
      }, "state"_a.none(), "values"_a)
      .def("narrow", [](const LayoutHandle& self, Bytes floats, Writable out) {
        without_gil(self->length, [&] { self->narrow(floats, out); });
      });

  nb::class_<PythonRun>(module, "Run")
      .def(nb::init<const LayoutHandle&, const nb::bytes&, int64_t, uint32_t, uint32_t, const std::optional<RoundState>&, double, const std::optional<Bytes>&>(),
           "layout"_a, "name"_a, "step"_a, "first"_a, "end"_a, "state"_a.none(), "loss_scale"_a, "ranges"_a.none());
}

}  // namespace psrt
