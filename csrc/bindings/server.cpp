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

}  // namespace

void bind_server(nb::module_& module) {
  nb::class_<ReplyHandle>(module, "Reply").def("run", [](const ReplyHandle& self, nb::handle layout_of) {
    without_gil([&] { self->run(finder_of(layout_of)); });
  });

  nb::class_<ServerCore>(module, "ServerCore")
      .def(nb::init<size_t>(), "grant_bytes"_a = kGrantBytes)
      .def("begin_epoch", [](ServerCore& self, const std::vector<int>& local_sizes, const std::vector<int>& absent, uint32_t epoch,
                             const std::vector<int>& ranks, bool chunks_move) { self.begin_epoch(Topology(local_sizes, absent), epoch, ranks, chunks_move); },
           "local_sizes"_a, "absent"_a, "epoch"_a, "ranks"_a, "chunks_move"_a)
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

  nb::class_<Server>(module, "ServerIo")
      .def(nb::new_([](int number, SocketSettings settings, size_t fold_threads, bool traces) {
        return Server{with_threads<ServerIo>(number, settings, fold_threads, traces)};
      }))
      .def_prop_ro("sockets", [](Server& self) -> Sockets& { return self->sockets; })
      .def_prop_ro("descriptor", [](Server& self) { return self->events.wakeup.descriptor(); })
      .def_prop_ro("bytes_sent", [](Server& self) { return self->bytes_sent.load(); })
      .def_prop_ro("bytes_received", [](Server& self) { return self->bytes_received.load(); })
      .def("clear_wakeup", [](Server& self) { self->events.wakeup.clear(); })
      .def("begin_epoch", [](Server& self, const std::vector<int>& local_sizes, const std::vector<int>& absent, uint32_t epoch,
                             const std::vector<int64_t>& members, bool chunks_move) {
        Topology topology(local_sizes, absent);
        require(members.size() == size_t(topology.size()), "each rank needs a member");
        without_gil([&] { self->begin_epoch(std::move(topology), epoch, members, chunks_move); });
      })
      .def("forget_state_under", [](Server& self, const nb::bytes& prefix) {
        without_gil([&self, text = string_of(prefix)] { self->forget_state_under(text); });
      })
      .def("take_plugin_folds", [](Server& self) { return handles_of(without_gil([&] { return self->take_plugin_folds(); })); })
      .def("fold", [](Server& self, const ReplyHandle& folds, nb::handle layout_of) { without_gil([&] { self->fold(folds.pointer, finder_of(layout_of)); }); })
      .def("take_trace", [](Server& self) { return trace_of(self->events); })
      .def("stop", [](Server& self) { without_gil([&] { self->stop(); }); });
}

}  // namespace psrt
