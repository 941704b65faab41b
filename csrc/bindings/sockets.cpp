// Connections, for Python to dial, admit and send its own messages on.
#include "../io/pieces.h"
#include "../io/stream.h"
#include "bindings.h"
#include "drivers.h"

namespace psrt {

void bind_sockets(nb::module_& module) {
  module.attr("SHARED_REGION_BYTES") = kSharedRegionBytes;
  module.attr("FRAME_PIECE_BYTES") = kPieceBytes;
  module.def("frames_of", [](Bytes header, Bytes payload, bool in_pieces) { return frames_of(header, payload, in_pieces); });
  module.def("anonymous_file", &anonymous_file, "name"_a, "sealed_size"_a = 0);

  nb::class_<SocketSettings>(module, "SocketSettings")
      .def(nb::new_([](size_t threads, double timeout, bool waits, bool logs, bool trusts, bool encrypts) {
             return SocketSettings{threads, timeout, waits, logs, trusts, encrypts};
           }),
           "threads"_a, "timeout"_a, "waits_for_whole_frames"_a, "logs_messages"_a = false, "trusts_strangers"_a = true, "encrypts"_a = false);

  nb::class_<LinkHandle>(module, "Link")
      .def_prop_ro("up", [](const LinkHandle& self) { return self->state() == Link::State::up; })
      .def_prop_ro("down", [](const LinkHandle& self) { return self->state() == Link::State::down; })
      .def_prop_ro("last_send_left", [](const LinkHandle& self) { return self->last_send_left.load(); })
      .def_prop_ro("accepted", [](const LinkHandle& self) {
        const auto stream = std::dynamic_pointer_cast<Stream>(self->carrier());
        return stream && stream->is_accepted();
      })
      .def_prop_ro("handshakes", [](const LinkHandle& self) { return self->handshakes.load(); })
      .def_prop_ro("echoes", [](const LinkHandle& self) { return self->echoes.load(); })
      .def_prop_ro("timeouts", [](const LinkHandle& self) { return self->timeouts.load(); })
      .def_prop_ro("is_sending", [](const LinkHandle& self) { return self->state() == Link::State::up && self->queued_bytes(); })
      .def("ask_for_echo", [](const LinkHandle& self, size_t bytes) { without_gil([&] { self->ask_for_echo(bytes); }); })
      .def_prop_ro("peer_encrypts", [](const LinkHandle& self) { return self->peer_encrypts.load(); })
      .def_prop_ro("lent_slots", [](const LinkHandle& self) { return self->shared.lent(); })
      .def("admit", [](const LinkHandle& self, int64_t member) { self->number = member; })
      .def("attach", [](const LinkHandle& self, Writable region, bool is_server, bool sends) { self->shared.attach(region, is_server, sends); },
           "region"_a, "is_server"_a, "sends"_a);

  nb::class_<Sockets>(module, "Sockets")
      .def_prop_rw("patience", [](Sockets& self) { return self.patience.load(); }, [](Sockets& self, double seconds) { self.patience = seconds; })
      .def("listen", [](Sockets& self, int descriptor) { self.listen(Descriptor(descriptor)); })
      .def("connect", [](Sockets& self, const LinkHandle& link, int descriptor, const nb::bytes& identity) {
        require(identity.size() <= 128, "the identity is too long");
        self.connect(link.pointer, Descriptor(descriptor), string_of(identity));
      })
      .def("adopt", [](Sockets& self, const std::string& library, uintptr_t socket, const LinkHandle* dealer) {
        self.adopt(library, reinterpret_cast<void*>(socket), dealer ? dealer->pointer : nullptr);
      }, "library"_a, "socket"_a, "dealer"_a.none())
      .def("keep", [](Sockets& self, const nb::bytes& peer, bool dials) { return LinkHandle{self.keep(string_of(peer), dials)}; }, "peer"_a, "dials"_a)
      .def("forget", [](Sockets& self, const nb::bytes& peer) { self.forget(string_of(peer)); })
      .def("trust", [](Sockets& self, const nb::bytes& peer) { self.trust(string_of(peer)); })
      .def("send", [](Sockets& self, const nb::bytes& peer, Bytes header, Bytes payload) {
        const std::string name = string_of(peer);
        return without_gil([&] { return self.send(name, {std::move(header), std::move(payload)}); });
      })
      .def("take_messages", [](Sockets& self) {
        nb::list messages;
        for (auto& [peer, header, payload] : self.take_messages()) messages.append(nb::make_tuple(bytes_of(peer), header, payload));
        return messages;
      });

  using Control = Handle<ControlIo>;
  nb::class_<Control>(module, "ControlIo")
      .def(nb::new_([](SocketSettings settings) { return Control{with_threads<ControlIo>(settings)}; }))
      .def_prop_ro("sockets", [](Control& self) -> Sockets& { return self->sockets; })
      .def_prop_ro("descriptor", [](Control& self) { return self->events.wakeup.descriptor(); })
      .def("clear_wakeup", [](Control& self) { self->events.wakeup.clear(); })
      .def("stop", [](Control& self) { without_gil([&] { self->sockets.stop(); }); });
}

}  // namespace psrt
