#include <system_error>

#include "../core/frames.h"
#include "bindings.h"

using namespace psrt;

namespace {

void translate(const std::exception_ptr& thrown, void*) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    nb::list sides;
    for (const auto& [rank, identity, step] : error.disagreement) sides.append(nb::make_tuple(rank, bytes_of(identity), step));
    const nb::object raised = nb::module_::import_("psrt.protocol.agreement").attr("native_error")(error.kind, text_of(error.what()), sides);
    PyErr_SetObject(raised.type().ptr(), raised.ptr());
  } catch (const std::system_error& error) {
    PyErr_SetObject(PyExc_OSError, nb::make_tuple(error.code().value(), error.what()).ptr());
  }
}

}  // namespace

NB_MODULE(_native, module) {
  nb::set_leak_warnings(false);  // torch keeps hook state, and so formats, alive past the interpreter
  nb::register_exception_translator(translate);
  module.attr("PROTOCOL_VERSION") = int(kProtocolVersion);
  bind_buffers(module);
  bind_digests(module);
  bind_interrupts(module);
  bind_schema(module);
  bind_kernels(module);
  bind_layout(module);
  bind_sockets(module);
  bind_server(module);
  bind_operations(module);
  bind_worker(module);
  bind_device(module);
}
