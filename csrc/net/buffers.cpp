// Payload memory that knows when its last view is gone. The GIL guards everything here.
#include <algorithm>
#include <cstdlib>
#include <stdexcept>
#include <vector>

#include "bindings.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace psrt {
namespace {

// malloc hands blocks of this size back to the kernel, which clears each page again on its next use.
constexpr size_t kMinPooledBytes = 32 << 10;
constexpr size_t kMaxPoolBytes = 64 << 20, kMaxPoolBlocks = 256;
constexpr size_t kAlignment = 64;

struct Block {
  char* data;
  size_t capacity;
};

class Pool {
 public:
  Block take(size_t length) {
    size_t step = kAlignment;
    while (length >= kMinPooledBytes && step * 8 < length) step *= 2;
    const size_t capacity = std::max(step, (length + step - 1) / step * step);
    // The newest first: it is the likeliest to be in a cache.
    for (size_t i = capacity < kMinPooledBytes ? 0 : idle_.size(); i--;)
      if (idle_[i].capacity == capacity) return remove(i);
    char* data = static_cast<char*>(std::aligned_alloc(kAlignment, capacity));
    if (!data) throw std::bad_alloc();
    return {data, capacity};
  }

  void give(Block block) {
    if (block.capacity < kMinPooledBytes || block.capacity > kMaxPoolBytes / 4) return std::free(block.data);
    while (bytes_ + block.capacity > kMaxPoolBytes || idle_.size() >= kMaxPoolBlocks) std::free(remove(0).data);
    idle_.push_back(block);
    bytes_ += block.capacity;
  }

 private:
  Block remove(size_t index) {
    const Block block = idle_[index];
    idle_.erase(idle_.begin() + index);
    bytes_ -= block.capacity;
    return block;
  }

  std::vector<Block> idle_;
  size_t bytes_ = 0;
};

Pool& pool = *new Pool;  // never destroyed, as views may outlive the module

struct Bytes {
  PyObject_HEAD
  Block block;
  size_t length;
  PyObject* lender;  // keeps the memory alive; null for a block of the pool
  char* busy;        // cleared at the end, if there is one
};

int get_buffer(PyObject* self, Py_buffer* view, int flags) {
  const auto* bytes = reinterpret_cast<Bytes*>(self);
  return PyBuffer_FillInfo(view, self, bytes->block.data, Py_ssize_t(bytes->length), 0, flags);
}

void deallocate(PyObject* self) {
  const auto* bytes = reinterpret_cast<Bytes*>(self);
  if (bytes->lender) {
    if (bytes->busy) __atomic_store_n(bytes->busy, 0, __ATOMIC_RELEASE);
    Py_DECREF(bytes->lender);
  } else if (bytes->block.data) {
    pool.give(bytes->block);
  }
  PyTypeObject* type = Py_TYPE(self);
  type->tp_free(self);
  Py_DECREF(type);
}

PyTypeObject* bytes_type;

nb::object checked(PyObject* made) {
  if (!made) throw nb::python_error();
  return nb::steal(made);
}

nb::object view(Block block, size_t length, nb::handle lender = {}, char* busy = nullptr) {
  const nb::object owner = checked(bytes_type->tp_alloc(bytes_type, 0));
  auto* bytes = reinterpret_cast<Bytes*>(owner.ptr());
  bytes->block = block;
  bytes->length = length;
  bytes->lender = lender.inc_ref().ptr();
  bytes->busy = busy;
  return checked(PyMemoryView_FromObject(owner.ptr()));
}

nb::object lease(nb::handle memory, size_t offset, size_t length, size_t busy_offset) {
  const nb::object lender = checked(PyMemoryView_GetContiguous(memory.ptr(), PyBUF_WRITE, 'C'));
  const Py_buffer& whole = *PyMemoryView_GET_BUFFER(lender.ptr());
  const size_t size = whole.len;
  if (offset > size || length > size - offset || busy_offset >= size) throw std::invalid_argument("outside the memory");
  char* start = static_cast<char*>(whole.buf);
  return view({start + offset, 0}, length, lender, start + busy_offset);
}

nb::object borrow(uintptr_t address, size_t length, nb::handle owner) {
  return view({reinterpret_cast<char*>(address), 0}, length, owner);
}

}  // namespace

nb::object new_buffer(size_t length) {
  if (length > size_t(1) << 48) throw std::bad_alloc();
  return view(pool.take(length), length);
}

void bind_buffers(nb::module_& module) {
  static PyType_Slot slots[] = {
      {Py_bf_getbuffer, reinterpret_cast<void*>(get_buffer)}, {Py_tp_dealloc, reinterpret_cast<void*>(deallocate)}, {0, nullptr}};
  static PyType_Spec spec = {"psrt._native.Bytes", sizeof(Bytes), 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
  bytes_type = reinterpret_cast<PyTypeObject*>(checked(PyType_FromSpec(&spec)).release().ptr());
  module.def("new_buffer", &new_buffer, "length"_a);
  module.def("borrow", &borrow, "address"_a, "length"_a, "owner"_a);
  module.def("lease", &lease, "memory"_a, "offset"_a, "length"_a, "busy_offset"_a);
}

}  // namespace psrt
