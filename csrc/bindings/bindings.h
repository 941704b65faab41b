// What the parts of the native module have in common. Only this folder knows of Python.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include "../core/layout.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace psrt {

// Keeps an object alive for native code, whose threads never take the GIL. `release_dropped` lets go of it afterwards.
std::shared_ptr<void> hold(nb::handle object);
nb::object held(const std::shared_ptr<void>& holder);
void release_dropped();

bool bytes_from(nb::handle object, bool writable, Bytes& out);
nb::object view_of(Bytes bytes);

// A buffer that native code may write to.
struct Writable : Bytes {};

inline nb::bytes bytes_of(std::string_view bytes) { return nb::bytes(bytes.data(), bytes.size()); }
inline std::string string_of(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }
// A peer's text need not be UTF-8.
inline nb::object text_of(std::string_view text) { return nb::steal(PyUnicode_DecodeUTF8(text.data(), text.size(), "backslashreplace")); }

// Lets other Python threads run while it lives.
class ReleasedGil {
 public:
  explicit ReleasedGil(bool worthwhile = true) : state_(worthwhile ? PyEval_SaveThread() : nullptr) {}
  ReleasedGil(const ReleasedGil&) = delete;

  // While the interpreter exits, it ends a thread that asks for the GIL by unwinding it, which would abort the process.
  ~ReleasedGil() {
    try {
      if (state_) PyEval_RestoreThread(state_);
      release_dropped();
    } catch (...) {
      for (;;) pause();
    }
  }

 private:
  PyThreadState* const state_;
};

// Below this many elements, getting the GIL back would cost more than the work.
constexpr size_t kReleaseGilElements = 16384;

template <class Work>
auto without_gil(size_t elements, Work work) {
  const ReleasedGil released(elements >= kReleaseGilElements);
  return work();
}

template <class Work>
auto without_gil(Work work) {
  return without_gil(kReleaseGilElements, work);
}

// The plug-ins of a psrt.compression.layout.Layout. Its methods take the GIL.
std::unique_ptr<Plugins> plugins_of(nb::handle layout);

// For an object with threads: a forked child has none of them to join, and their locks may be taken for good.
template <class T, class... Arguments>
std::shared_ptr<T> with_threads(Arguments&&... arguments) {
  return {new T(std::forward<Arguments>(arguments)...), [pid = getpid()](T* made) {
            if (pid == getpid()) delete made;
          }};
}

void bind_buffers(nb::module_& module);
void bind_digests(nb::module_& module);
void bind_interrupts(nb::module_& module);
void bind_schema(nb::module_& module);
void bind_kernels(nb::module_& module);
void bind_layout(nb::module_& module);
void bind_sockets(nb::module_& module);
void bind_server(nb::module_& module);
void bind_operations(nb::module_& module);
void bind_worker(nb::module_& module);
void bind_device(nb::module_& module);

}  // namespace psrt

namespace nanobind::detail {

template <class T, bool kWritable>
struct buffer_caster {
  NB_TYPE_CASTER(T, const_name("memoryview"))

  ~buffer_caster() {
    value = {};
    psrt::release_dropped();
  }

  bool from_python(handle source, uint8_t, cleanup_list*) noexcept { return psrt::bytes_from(source, kWritable, value); }
  static handle from_cpp(psrt::Bytes bytes, rv_policy, cleanup_list*) noexcept { return psrt::view_of(std::move(bytes)).release(); }
};

template <>
struct type_caster<psrt::Bytes> : buffer_caster<psrt::Bytes, false> {};
template <>
struct type_caster<psrt::Writable> : buffer_caster<psrt::Writable, true> {};

}  // namespace nanobind::detail
