// Registered tensors, the tickets that submit them, and the tasks that come back.
#include "../core/hashing.h"
#include "../core/worker/partition_codec.h"
#include "../device/task_queues.h"
#include "bindings.h"
#include "handles.h"

namespace psrt {
namespace {

using RegistrationHandle = Handle<const Registration>;
using ByteRange = std::optional<std::pair<size_t, size_t>>;
// Python's handle on the memory, the addresses of the source and the target, their dtype, whether there are kernels, and the queues.
using ResidentFields = std::optional<std::tuple<nb::object, uint64_t, uint64_t, Kind, bool, Handle<device::TaskQueues>>>;
// The address of a bucket's reduced shares, and where each tensor's starts there, as int64.
using ShareFields = std::optional<std::pair<uint64_t, Bytes>>;

// Tensors that lie end to end in one buffer.
struct TensorList {
  std::vector<std::shared_ptr<const Registration>> tensors;
  size_t bytes = 0;
};

TensorHandle declare(const nb::bytes& identity, const nb::bytes& name, size_t owner_bytes, const nb::bytes& lineage, std::vector<int32_t> ranks,
                     bool may_shrink, const LayoutHandle& layout, const TensorHandle* ranges, const TensorHandle* summed) {
  auto tensor = std::make_shared<TensorSpec>(string_of(identity), string_of(name), owner_bytes, blake2b(string_of(lineage), 8), std::move(ranks), layout.pointer, may_shrink);
  require(tensor->declaration.size() <= kMaxDeclarationBytes, "a tensor's name and description exceed the limit of 1 MiB");
  tensor->ranges = ranges ? ranges->pointer : nullptr;
  tensor->summed = summed ? summed->pointer : nullptr;
  return {tensor};
}

std::optional<Resident> resident_of(const ResidentFields& fields) {
  if (!fields) return {};
  const auto& [memory, source, target, dtype, has_kernels, queues] = *fields;
  return Resident{hold(memory), {source}, {target}, {}, dtype, has_kernels, queues.pointer};
}

OperationPtr new_operation(const std::shared_ptr<const Registration>& tensor, std::optional<Bytes> source, std::optional<Bytes> target,
                           std::optional<Resident> resident, const ByteRange& gives = {}, const ByteRange& wants = {}) {
  const auto operation = std::make_shared<Operation>();
  const Layout& layout = *tensor->steady->layout;
  const auto chunks = [&](const std::optional<Bytes>& values, const ByteRange& range) {
    if (values && values->size != layout.dense_bytes)
      throw std::invalid_argument(in_quotes(tensor->steady->name) + " has " + std::to_string(values->size) + " bytes, not " + std::to_string(layout.dense_bytes));
    if (!values && !resident) return Range{};
    return range ? layout.chunks_covering(range->first, range->second) : layout.chunks_covering(0, layout.dense_bytes);
  };
  operation->registration = tensor;
  operation->tensor = tensor->steady;
  operation->gives = chunks(source, gives);
  operation->wants = chunks(target, wants);
  operation->source = std::move(source);
  operation->target = std::move(target);
  operation->resident = std::move(resident);
  operation->checks_finite = layout.codec.counts_steps;
  return operation;
}

TicketHandle single(const RegistrationHandle& tensor, std::optional<Bytes> source, std::optional<Writable> target, const ResidentFields& resident,
                    int64_t priority, std::optional<int64_t> step, double scale, const ByteRange& gives, const ByteRange& wants,
                    bool checks_finite) {
  const OperationPtr operation = new_operation(tensor.pointer, std::move(source), std::move(target), resident_of(resident), gives, wants);
  operation->priority = priority;
  operation->step = step;
  operation->scale = scale;
  operation->checks_finite |= checks_finite;
  return {std::make_shared<Ticket>(std::vector{operation})};
}

// In place. Priorities rise along the list. In a relay, a rank may only give or only want.
TicketHandle bucket(const TensorList& list, std::optional<Writable> memory, const ResidentFields& on_device, const ShareFields& shares,
                    int64_t priority, Bytes steps, double scale, bool checks_finite, bool gives, bool wants) {
  require_size(steps.size, 8 * list.tensors.size());
  require(memory.has_value() != on_device.has_value(), "a bucket lies on the host or on a device");
  if (memory) require_size(memory->size, list.bytes);
  std::optional<Resident> resident = resident_of(on_device);
  std::vector<OperationPtr> operations;
  require(on_device || !shares, "only a device holds reduced shares");
  FrameReader next_step(steps.view()), next_share(shares ? shares->second.view() : std::string_view());
  size_t offset = 0;
  for (const auto& tensor : list.tensors) {
    const size_t size = tensor->steady->layout->dense_bytes;
    const std::optional<Bytes> values = memory ? std::optional(memory->part(offset, size)) : std::nullopt;
    if (shares) resident->share = {shares->first, size_t(next_share.get<int64_t>())};
    Operation& operation = *operations.emplace_back(new_operation(tensor, values, values, resident));
    if (!gives) operation.gives = {};
    if (!wants) operation.wants = {};
    operation.priority = priority++;
    operation.step = next_step.get<int64_t>();
    operation.scale = scale;
    operation.checks_finite |= checks_finite;
    offset += size;
    if (resident) resident->target.offset = resident->source.offset += tensor->steady->layout->length;
  }
  return {std::make_shared<Ticket>(std::move(operations))};
}

void bind_tasks(nb::module_& module) {
  using Kind = Task::Kind;
  nb::enum_<Kind>(module, "TaskKind")
      .value("encode", Kind::encode).value("decode", Kind::decode).value("ranges", Kind::ranges)
      .value("to_host", Kind::to_host).value("from_host", Kind::from_host).value("fetch_state", Kind::fetch_state)
      .value("plugin_encode", Kind::plugin_encode).value("plugin_decode", Kind::plugin_decode).value("stages", Kind::stages);

  nb::class_<OperationHandle>(module, "TaskOperation")
      .def_prop_ro("identity", [](const OperationHandle& self) { return bytes_of(self->tensor->identity); })
      .def_prop_ro("step", [](const OperationHandle& self) { return self->step; })
      .def_prop_ro("loss_scale", [](const OperationHandle& self) { return known_or_one(self->scale); })
      .def_prop_ro("leaves_machine", [](const OperationHandle& self) { return self->transfer.seat.leaves_machine; })
      .def_prop_ro("ranks", [](const OperationHandle& self) { return self->transfer.seat.ranks; })
      .def_prop_ro("place", [](const OperationHandle& self) { return self->transfer.seat.place; })
      .def_prop_ro("stages_run", [](const OperationHandle& self) { return self->round - self->first_round; })
      .def_prop_ro("source", [](const OperationHandle& self) { return self->source; })
      .def_prop_ro("target", [](const OperationHandle& self) { return self->target; })
      .def_prop_ro("state", [](const OperationHandle& self) { return self->state; })
      .def("encode_share", [](const OperationHandle& self, nb::handle layout) {
        const auto plugins = plugins_of(layout);
        without_gil([&] { encode_share(*self, *plugins); });
      })
      .def("decode_share", [](const OperationHandle& self, nb::handle layout) {
        const auto plugins = plugins_of(layout);
        without_gil([&] { decode_share(*self, *plugins); });
      });

  nb::class_<TaskHandle>(module, "Task")
      .def_prop_ro("kind", [](const TaskHandle& self) { return self->kind; })
      .def_prop_ro("resident", [](const TaskHandle& self) { return held(self->operations[0]->resident.value().memory); })
      .def_prop_ro("operations", [](const TaskHandle& self) {
        std::vector<OperationHandle> handles;
        for (const OperationPtr& operation : self->operations) handles.push_back({operation});
        return handles;
      });
}

void bind_placement(nb::module_& module) {
  module.def("stripes", [](const std::vector<double>& shares, const nb::bytes& name, uint32_t chunks, size_t chunk_bytes) {
    require(!shares.empty() && chunk_bytes, "nothing to place");
    nb::list stripes;
    for (const auto& [server, run] : Placement(shares).stripes(name_point(string_of(name)), chunks, chunk_bytes))
      stripes.append(nb::make_tuple(server, run.first, run.end));
    return stripes;
  });
  module.def("local_elements", [](const nb::bytes& name, size_t length, size_t member, size_t members) {
    require(member < members, "no such member");
    return local_elements(name_point(string_of(name)), length, member, members);
  });
}

}  // namespace

void bind_operations(nb::module_& module) {
  bind_tasks(module);
  bind_placement(module);

  nb::class_<TensorHandle>(module, "Declaration")
      .def(nb::new_(&declare), "identity"_a, "name"_a, "owner_bytes"_a, "lineage"_a, "ranks"_a, "may_shrink"_a, "layout"_a, "ranges"_a.none(), "summed"_a.none())
      .def_prop_ro("bytes", [](const TensorHandle& self) { return bytes_of(self->declaration); });
  nb::class_<RegistrationHandle>(module, "Registration")
      .def(nb::new_([](const std::vector<std::pair<int64_t, TensorHandle>>& warm_up, const TensorHandle& steady, const TensorHandle& dense, bool meeting) {
        const auto made = std::make_shared<Registration>(Registration{{}, steady.pointer, dense.pointer, meeting});
        for (const auto& [end, tensor] : warm_up) made->warm_up.emplace_back(end, tensor.pointer);
        return RegistrationHandle{made};
      }));
  nb::class_<TensorList>(module, "TensorList").def(nb::new_([](const std::vector<RegistrationHandle>& tensors) {
    TensorList list;
    for (const RegistrationHandle& tensor : tensors) list.bytes += list.tensors.emplace_back(tensor.pointer)->steady->layout->dense_bytes;
    return list;
  }));

  nb::class_<TicketHandle>(module, "Ticket")
      .def_static("single", &single, "tensor"_a, "source"_a.none(), "target"_a.none(), "resident"_a.none(), "priority"_a, "step"_a.none(),
                  "scale"_a, "gives"_a.none(), "wants"_a.none(), "checks_finite"_a)
      .def_static("bucket", &bucket, "tensors"_a, "memory"_a.none(), "resident"_a.none(), "shares"_a.none(), "priority"_a, "steps"_a, "scale"_a, "checks_finite"_a,
                  "gives"_a, "wants"_a)
      .def_prop_rw("timeout", [](const TicketHandle& self) { return self->timeout; }, [](const TicketHandle& self, double seconds) { self->timeout = seconds; })
      .def_prop_rw("disposable", [](const TicketHandle& self) { return self->disposable; }, [](const TicketHandle& self, bool is) { self->disposable = is; })
      .def_prop_ro("done", [](const TicketHandle& self) { return self->done(); })
      .def_prop_ro("finite", [](const TicketHandle& self) { return !self->done() || self->finite(); })
      .def_prop_ro("error", [](const TicketHandle& self) -> nb::object {
        if (!self->done() || !self->error()) return nb::none();
        return nb::make_tuple(self->error()->kind, text_of(self->error()->what()));
      })
      .def("wait", [](const TicketHandle& self, double seconds) {
        const ReleasedGil released(!self->done());
        return self->done() || self->wait(seconds);
      });
}

}  // namespace psrt
