// What the core's native tests share: checks, tensors of many codecs, and tickets for them.
#pragma once

#include <cstdio>
#include <cstdlib>

#include "core/worker/worker_core.h"

// Aborts, so that a sanitizer prints the stack and the fuzzer keeps the input.
#define CHECK(...) ((__VA_ARGS__) ? void() : (std::fprintf(stderr, "%s:%d: not so: %s\n", __FILE__, __LINE__, #__VA_ARGS__), std::abort()))

namespace psrt::testing {

using RegistrationPtr = std::shared_ptr<const Registration>;

template <class Work>
bool refused(Work work) {
  try {
    work();
  } catch (const Error& error) {
    return error.kind == "ProtocolError";
  }
  return false;
}

inline LayoutSettings compressed(const Format& up, const Format& down, bool feedback) {
  LayoutSettings settings;
  settings.up = up;
  settings.down = down;
  settings.server_feedback = feedback;
  return settings;
}

// Workers keep a residual if the server does.
inline RegistrationPtr registered(const std::string& name, LayoutSettings settings, size_t length) {
  const auto spec = [&](const LayoutSettings& own, const WorkerCodec& codec) {
    return std::make_shared<TensorSpec>(name, name, name.size(), 0, std::vector<int32_t>(), std::make_shared<Layout>(own, codec));
  };
  settings.length = length;
  WorkerCodec codec;
  codec.carries_floats = codec.counts_steps = settings.up.has_value();
  codec.per_rank = settings.up && settings.up->kind == Kind::grid;
  if ((codec.keeps_state = settings.server_feedback)) codec.state_lengths[kResidual] = length;
  const auto tensor = spec(settings, codec);
  if (codec.per_rank) {
    LayoutSettings ranges;
    ranges.op = Op::max;
    ranges.length = (length + settings.up->block - 1) / settings.up->block;
    tensor->ranges = spec(ranges, {});
    tensor->summed = spec(settings, {});
  }
  return std::make_shared<Registration>(Registration{{}, tensor, tensor, false});
}

// In place.
inline TicketPtr ticket_for(const RegistrationPtr& tensor, const Bytes& values, int64_t priority) {
  const auto operation = std::make_shared<Operation>();
  operation->registration = tensor;
  operation->tensor = tensor->steady;
  operation->source = operation->target = values;
  operation->gives = operation->wants = operation->layout().chunks_covering(0, values.size);
  operation->checks_finite = operation->layout().codec.counts_steps;
  operation->priority = priority;
  return std::make_shared<Ticket>(std::vector{operation});
}

}  // namespace psrt::testing
