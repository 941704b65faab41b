// The parts of the native module that carry messages.
#pragma once

#include <nanobind/nanobind.h>

namespace psrt {

// A memoryview of uninitialised bytes, which go back to a pool with their last view. Needs the GIL.
nanobind::object new_buffer(size_t length);

void bind_buffers(nanobind::module_& module);
void bind_schema(nanobind::module_& module);
void bind_stream(nanobind::module_& module);

}  // namespace psrt
