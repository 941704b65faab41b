// Python's hold on objects that native threads share. Those threads could not drop a Python object's last reference.
#pragma once

#include "../core/worker/operation.h"
#include "bindings.h"

namespace psrt {

template <class T>
struct Handle {
  std::shared_ptr<T> pointer;

  ~Handle() {
    pointer.reset();
    release_dropped();
  }

  T* operator->() const { return pointer.get(); }
  T& operator*() const { return *pointer; }
};

using LayoutHandle = Handle<const Layout>;
using SnapshotHandle = Handle<Snapshot>;
using StateStoreHandle = Handle<StateStore>;
using TensorHandle = Handle<const TensorSpec>;
using TicketHandle = Handle<Ticket>;
using OperationHandle = Handle<Operation>;
using TaskHandle = Handle<Task>;

}  // namespace psrt
