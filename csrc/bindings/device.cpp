// A device's programs. Python allocates their memory, uploads, launches and downloads.
#include <nanobind/stl/array.h>
#include <nanobind/stl/variant.h>

#include "../device/copying.h"
#include "../device/task_queues.h"
#include "bindings.h"
#include "handles.h"

namespace psrt {
namespace {

using namespace device;

// A job on memory that Python has placed.
struct PlacedJob {
  Job job;
  std::optional<Bytes> payload;  // a decoder's, if it is still on the host
};

struct JobList : Program {
  explicit JobList(const std::vector<PlacedJob>& placed) {
    for (auto [job, payload] : placed) {
      if (payload) upload_payload(job, {{*payload, job.count}});
      add(job);
    }
    reserve_tables();
  }
};

using FactorFields = std::tuple<float, float, float, float, bool>;

PlacedJob placed_job(Verb verb, const Format& format, Kind dtype, uint64_t values, size_t count, const std::variant<uint64_t, Bytes>& payload,
                     uint64_t first, uint64_t stream, uint64_t shared_stream, float loss_scale, float divisor, uint64_t ranges,
                     uint64_t offsets, const std::array<uint64_t, 4>& state, const FactorFields& factors) {
  const auto at = Place::at;
  const Bytes* const on_host = std::get_if<Bytes>(&payload);
  Job job{verb, format, dtype, at(values), count, at(on_host ? 0 : std::get<uint64_t>(payload)), first, stream, shared_stream, loss_scale,
          divisor, at(ranges), at(offsets), at(state[0]), at(state[1]), at(state[2]), at(state[3])};
  Memory& memory = job.factors;
  std::tie(memory.residual_factor, memory.momentum_factor, memory.look_ahead, memory.gain, memory.clears_sent) = factors;
  return {job, on_host ? std::optional(*on_host) : std::nullopt};
}

nb::list list_of(const std::vector<Launch>& launches) {
  nb::list list;
  for (const auto& [kernel, thread_blocks, arguments] : launches) list.append(nb::make_tuple(kernel, thread_blocks, arguments));
  return list;
}

template <class Made, class Base = TaskProgram>
auto bind_task_program(nb::module_& module, const char* name) {
  return nb::class_<Made, Base>(module, name).def("__init__", [](Made* self, const TaskHandle& task) { new (self) Made(task.pointer); });
}

void bind_jobs(nb::module_& module) {
  nb::enum_<Verb>(module, "Verb").value("encode", Verb::encode).value("decode", Verb::decode).value("ranges", Verb::ranges)
      .value("decode_pair", Verb::decode_pair).value("second_of_pair", Verb::second_of_pair).value("denoise", Verb::denoise);
  nb::class_<PlacedJob>(module, "Job")
      .def(nb::new_(&placed_job), "verb"_a, "format"_a, "dtype"_a, "values"_a, "count"_a, "payload"_a, "first"_a = 0, "stream"_a = 0,
           "shared_stream"_a = 0, "loss_scale"_a = 1.0f, "divisor"_a = 1.0f, "ranges"_a = 0, "offsets"_a = 0,
           "state"_a = std::array<uint64_t, 4>{}, "factors"_a = FactorFields{1, 0, 0, 1, false});
  nb::class_<JobList, Program>(module, "JobList")
      .def(nb::init<const std::vector<PlacedJob>&>())
      .def("flags", [](const JobList& self, Bytes output, size_t job) { return self.flags(output, job); });
  nb::class_<Joining, Program>(module, "Joining")
      .def(nb::init<const Program&, Bytes>())
      .def("span", [](const Joining& self, size_t job) {
        const std::vector<size_t>& edges = self.edges(job);
        require(!edges.empty(), "that job leaves no gaps");
        return std::pair(edges.front(), edges.back() - edges.front());
      });
}

void bind_task_programs(nb::module_& module) {
  bind_task_program<Encoding, Program>(module, "Encoding")
      .def_static("misplaced_state", [](const TaskHandle& task) {
        std::vector<SnapshotHandle> handles;
        for (const SnapshotPtr& snapshot : Encoding::misplaced_state(*task)) handles.push_back({snapshot});
        return handles;
      })
      .def("finish", [](Encoding& self, Bytes output, nb::handle state) {
        return self.finish(output, state.is_none() ? nullptr : hold(state)) ? std::nullopt : std::optional(Joining(self, output));
      }, "output"_a, "state"_a.none())
      .def("take_joined", &Encoding::take_joined);

  nb::class_<TaskProgram, Program>(module, "TaskProgram").def("finish", &TaskProgram::finish);
  bind_task_program<Decoding>(module, "Decoding");
  bind_task_program<RangeFinding>(module, "RangeFinding");
  bind_task_program<Copying>(module, "Copying")
      .def_prop_ro("goes_to_device", &Copying::goes_to_device)
      .def_prop_ro("strips", [](const Copying& self) {
        nb::list strips;
        for (const auto& [buffer, dtype, start, edges] : self.strips()) strips.append(nb::make_tuple(int(buffer), dtype, start, edges));
        return strips;
      });
}

}  // namespace

void bind_device(nb::module_& module) {
  nb::list names;
  for (const char* name : kernel_names()) names.append(name);
  module.attr("KERNELS") = nb::tuple(names);
  module.attr("KERNEL_THREADS") = gpu::kThreads;
  module.attr("NOT_FINITE_FLAG") = gpu::kNotFiniteFlag;
  module.attr("CORRUPT_FLAG") = gpu::kCorruptFlag;

  using Queues = Handle<TaskQueues>;
  nb::class_<Queues>(module, "TaskQueues")
      .def(nb::new_([](const std::vector<std::vector<Task::Kind>>& kinds) { return Queues{with_threads<TaskQueues>(kinds)}; }))
      .def("take", [](const Queues& self, size_t number) {
        const TaskPtr task = without_gil([&] { return self->take(number); });
        return task ? std::optional(TaskHandle{task}) : std::nullopt;
      })
      .def("close", [](const Queues& self) { self->close(); });

  nb::class_<Program>(module, "Program")
      .def_prop_ro("sizes", [](const Program& self) { return std::apply([](auto... sizes) { return nb::make_tuple(sizes...); }, self.sizes()); })
      .def("place", [](Program& self, uint64_t memory, uint64_t state) { return list_of(self.place(memory, state)); })
      .def("write_input", [](const Program& self, size_t start, Writable out) { without_gil(out.size / 16, [&] { self.write_input(start, out); }); });
  bind_jobs(module);
  bind_task_programs(module);
}

}  // namespace psrt
