// What the bindings of the server and the worker share.
#pragma once

#include "../io/event_queue.h"
#include "../io/link.h"
#include "bindings.h"
#include "handles.h"

namespace psrt {

using LinkHandle = Handle<Link>;

inline nb::list trace_of(EventQueue& events) {
  nb::list records;
  for (const TraceEvent& e : events.take_trace()) {
    const nb::object name = e.tensor ? text_of(e.tensor->name) : nb::str("");
    records.append(nb::make_tuple(e.stage, e.start, e.end, e.peer, e.push, e.bytes, name, bytes_of(e.tensor ? e.tensor->identity : ""), e.round, e.chunk));
  }
  return records;
}

}  // namespace psrt
