// Python's memory for native code, and native memory for Python.
#include <atomic>

#include "bindings.h"

namespace psrt {
namespace {

struct Held {
  PyObject* object = nullptr;
  Py_buffer view{};
  Held* next = nullptr;
};

std::atomic<Held*> dropped{nullptr};

std::shared_ptr<void> holder_of(Held* held) {
  return std::shared_ptr<void>(held, [](Held* last) {
    last->next = dropped.load();
    while (!dropped.compare_exchange_weak(last->next, last)) continue;
  });
}

struct BytesObject {
  PyObject_HEAD
  Bytes bytes;
};

int get_buffer(PyObject* self, Py_buffer* view, int flags) {
  static uint8_t nothing;
  const Bytes& bytes = reinterpret_cast<BytesObject*>(self)->bytes;
  return PyBuffer_FillInfo(view, self, bytes.data ? bytes.data : &nothing, Py_ssize_t(bytes.size), 0, flags);
}

void deallocate(PyObject* self) {
  reinterpret_cast<BytesObject*>(self)->bytes.~Bytes();
  PyTypeObject* type = Py_TYPE(self);
  type->tp_free(self);
  Py_DECREF(type);
  release_dropped();
}

PyTypeObject* bytes_type;

}  // namespace

std::shared_ptr<void> hold(nb::handle object) { return holder_of(new Held{object.inc_ref().ptr()}); }

nb::object held(const std::shared_ptr<void>& holder) { return nb::borrow(static_cast<Held*>(holder.get())->object); }

void release_dropped() {
  for (Held* next = dropped.load(std::memory_order_relaxed) ? dropped.exchange(nullptr) : nullptr; next;) {
    const std::unique_ptr<Held> last(next);
    next = last->next;
    Py_XDECREF(last->object);
    PyBuffer_Release(&last->view);
  }
}

bool bytes_from(nb::handle object, bool writable, Bytes& out) {
  auto made = std::make_unique<Held>();
  if (PyObject_GetBuffer(object.ptr(), &made->view, writable ? PyBUF_WRITABLE : PyBUF_SIMPLE) != 0) {
    PyErr_Clear();
    return false;
  }
  const Py_buffer& view = made->view;
  out = {holder_of(made.release()), static_cast<uint8_t*>(view.buf), size_t(view.len)};
  return true;
}

nb::object view_of(Bytes bytes) {
  const nb::object owner = nb::steal(bytes_type->tp_alloc(bytes_type, 0));
  if (!owner) return {};
  new (&reinterpret_cast<BytesObject*>(owner.ptr())->bytes) Bytes(std::move(bytes));
  return nb::steal(PyMemoryView_FromObject(owner.ptr()));
}

void bind_buffers(nb::module_& module) {
  static PyType_Slot slots[] = {
      {Py_bf_getbuffer, reinterpret_cast<void*>(get_buffer)}, {Py_tp_dealloc, reinterpret_cast<void*>(deallocate)}, {0, nullptr}};
  static PyType_Spec spec = {"psrt._native.Bytes", sizeof(BytesObject), 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
  bytes_type = reinterpret_cast<PyTypeObject*>(PyType_FromSpec(&spec));
  if (!bytes_type) throw nb::python_error();
  module.def("new_buffer", &Bytes::allocate, "length"_a);
  module.def(
      "borrow", [](uintptr_t address, size_t length, nb::handle owner) { return Bytes{hold(owner), reinterpret_cast<uint8_t*>(address), length}; },
      "address"_a, "length"_a, "owner"_a);
  module.def("copy", [](Bytes source, Writable out) { without_gil(out.size / 16, [&] { copy(source, out); }); }, "source"_a, "out"_a);
}

}  // namespace psrt
