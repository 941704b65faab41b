// The server's core, for a simulator to drive, and the threads that drive it in a job.
#include "../io/server_io.h"
#include "drivers.h"

namespace psrt {
namespace {

using ReplyHandle = Handle<Reply>;
using Server = Handle<ServerIo>;

std::vector<ReplyHandle> handles_of(const std::vector<ReplyPtr>& replies) {
  std::vector<ReplyHandle> handles;
  for (const ReplyPtr& reply : replies) handles.push_back({reply});
  return handles;
}

// `layout_of(identity, step)` raises if the server lacks the plug-in.
Reply::PluginFinder finder_of(nb::handle layout_of) {
  return [layout_of](const Fold& fold) {
    const nb::gil_scoped_acquire gil;
    try {
      return plugins_of(layout_of(bytes_of(fold.tensor->identity), fold.step));
    } catch (nb::python_error& error) {
      throw protocol_error("cannot aggregate " + in_quotes(fold.tensor->name) + ": " + nb::str(error.value()).c_str());
    }
  };
}

template <class Work>
auto on_core(ServerCore& core, Work work) { return work(core); }

template <class Work>
auto on_core(Server& server, Work work) { return without_gil([&] { return server->with_core(work); }); }

template <class Owner>
nb::class_<Owner> with_residuals(nb::class_<Owner> bound) {
  return bound
      .def("forget_state_under", [](Owner& self, const nb::bytes& prefix) {
        on_core(self, [text = string_of(prefix)](ServerCore& core) { core.forget_state_under(text); });
      })
      .def("residuals", [](Owner& self) {
        nb::list identities;
        for (const auto& [name, identity] : on_core(self, [](ServerCore& core) { return core.residuals(); })) identities.append(bytes_of(identity));
        return identities;
      })
      .def("forget_residual", [](Owner& self, const nb::bytes& name) {
        on_core(self, [text = string_of(name)](ServerCore& core) { core.forget_residual(text); });
      })
      .def("take_residual", [](Owner& self, const nb::bytes& name, size_t length, size_t first, size_t end) -> nb::object {
        require(first <= end && end <= length, "no such elements");
        const auto part = on_core(self, [=, text = string_of(name)](ServerCore& core) { return core.take_residual(text, length, first, end); });
        if (!part) return nb::none();
        const auto& [kept, candidate] = part->values;
        return nb::make_tuple(part->lineage, part->step, part->scales[0], part->scales[1], nb::bytes(kept.view().data(), kept.size),
                              nb::bytes(candidate.view().data(), candidate.size));
      })
      .def("put_residual", [](Owner& self, const nb::bytes& name, const nb::bytes& identity, size_t length, size_t first, uint64_t lineage,
                              int64_t step, double kept_scale, double candidate_scale, Bytes kept, Bytes candidate) {
        require(first <= length, "no such elements");
        const ResidualPart part{lineage, step, length, first, {kept_scale, candidate_scale}, {kept, candidate}};
        on_core(self, [&part, text = string_of(name), packed = string_of(identity)](ServerCore& core) { core.put_residual(text, packed, part); });
      });
}

}  // namespace

void bind_server(nb::module_& module) {
  nb::class_<ReplyHandle>(module, "Reply").def("run", [](const ReplyHandle& self, nb::handle layout_of) {
    without_gil([&] { self->run(finder_of(layout_of)); });
  });

  with_residuals(nb::class_<ServerCore>(module, "ServerCore"))
      .def(nb::init<size_t>(), "grant_bytes"_a = kGrantBytes)
      .def("begin_epoch", [](ServerCore& self, const std::vector<int>& local_sizes, const std::vector<int>& absent, uint32_t epoch,
                             const std::vector<int>& ranks) { self.begin_epoch(Topology(local_sizes, absent), epoch, ranks); },
           "local_sizes"_a, "absent"_a, "epoch"_a, "ranks"_a)
      .def("on_frame", [](ServerCore& self, int rank, Bytes header, Bytes payload) { self.on_frame(rank, header, payload); })
      .def("take_folds", [](ServerCore& self) { return handles_of(self.take_folds()); })
      .def("fold_done", [](ServerCore& self, const ReplyHandle& done) { self.fold_done(*done); })
      .def("drain", [](ServerCore& self) {
        nb::list frames;
        for (const auto& [rank, message] : self.drain()) frames.append(nb::make_tuple(rank, message.header, message.payload.joined()));
        return frames;
      })
      .def_prop_ro("idle", &ServerCore::idle)
      .def("held_bytes", &ServerCore::held_bytes)
      .def("check", &ServerCore::check);

  with_residuals(nb::class_<Server>(module, "ServerIo"))
      .def(nb::new_([](int number, SocketSettings settings, size_t fold_threads, bool traces) {
        return Server{with_threads<ServerIo>(number, settings, fold_threads, traces)};
      }))
      .def_prop_ro("sockets", [](Server& self) -> Sockets& { return self->sockets; })
      .def_prop_ro("descriptor", [](Server& self) { return self->events.wakeup.descriptor(); })
      .def_prop_ro("bytes_sent", [](Server& self) { return self->bytes_sent.load(); })
      .def_prop_ro("bytes_received", [](Server& self) { return self->bytes_received.load(); })
      .def("clear_wakeup", [](Server& self) { self->events.wakeup.clear(); })
      .def("begin_epoch", [](Server& self, const std::vector<int>& local_sizes, const std::vector<int>& absent, uint32_t epoch,
                             const std::vector<int64_t>& members) {
        Topology topology(local_sizes, absent);
        require(members.size() == size_t(topology.size()), "each rank needs a member");
        without_gil([&] { self->begin_epoch(std::move(topology), epoch, members); });
      })
      .def("take_plugin_folds", [](Server& self) { return handles_of(without_gil([&] { return self->take_plugin_folds(); })); })
      .def("fold", [](Server& self, const ReplyHandle& folds, nb::handle layout_of) { without_gil([&] { self->fold(folds.pointer, finder_of(layout_of)); }); })
      .def("take_trace", [](Server& self) { return trace_of(self->events); })
      .def("stop", [](Server& self) { without_gil([&] { self->stop(); }); });
}

}  // namespace psrt
