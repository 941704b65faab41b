// Codec state in two phases, because a loss scaler may skip a step after its rounds have run.
#pragma once

#include <array>
#include <mutex>
#include <optional>
#include <string>
#include <unordered_map>

#include "bytes.h"

namespace psrt {

// A loss scale that is not known is taken not to have changed.
constexpr double kUnknownScale = -1;

inline double known_or_one(double scale) { return scale < 0 ? 1 : scale; }

enum StateSlot { kResidual, kMomentum, kWarmStart, kStateSlots };
using StateLengths = std::array<std::optional<size_t>, kStateSlots>;

// Some of an array's values, in a device's memory.
struct DeviceCopy {
  Bytes memory;
  size_t first;
};

// Arrays are fp32 and span the whole tensor. A process pays only for the pages of its own chunks.
class Snapshot {
 public:
  explicit Snapshot(double scale = kUnknownScale) : scale_(scale) {}

  // Out of date where the slot is on a device.
  std::optional<Bytes> on_host(int slot) const { return read(on_host_[slot]); }
  std::optional<DeviceCopy> on_device(int slot) const { return read(on_device_[slot]); }
  double scale() const { return read(scale_); }
  void set_on_host(int slot, std::optional<Bytes> array) { write(on_host_[slot], std::move(array)); }
  void set_on_device(int slot, std::optional<DeviceCopy> values) { write(on_device_[slot], std::move(values)); }
  void set_scale(double scale) { write(scale_, scale); }

  bool empty() const { return !on_host(kResidual) && !on_host(kMomentum) && !on_host(kWarmStart); }
  bool uses_device() const { return on_device(kResidual) || on_device(kMomentum); }

 private:
  template <class T>
  T read(const T& field) const {
    const std::lock_guard lock(mutex_);
    return field;
  }

  template <class T>
  void write(T& field, T value) {
    const std::lock_guard lock(mutex_);
    std::swap(field, value);
  }

  mutable std::mutex mutex_;
  std::array<std::optional<Bytes>, kStateSlots> on_host_;
  std::array<std::optional<DeviceCopy>, kStateSlots> on_device_;
  double scale_;  // the loss scale of the step that wrote it
};

using SnapshotPtr = std::shared_ptr<Snapshot>;

// What the kernels need of a round's state. An absent array has no data.
struct StateView {
  Bytes residual, next_residual, momentum, next_momentum;
  double scale_factor = 1;
};

// A round reads what was kept, and writes the candidate.
struct RoundState {
  SnapshotPtr kept, candidate;

  StateView view(size_t length) const;
};

// Some elements of a server's residual, on their way to another server. An absent array has no data.
struct ResidualPart {
  uint64_t lineage;
  int64_t step;
  size_t length, first;         // of the tensor, and in it
  std::array<double, 2> scales;  // of the kept copy and the candidate
  std::array<Bytes, 2> values;
};

// Each tensor's state. A round with a higher step count says that the last was kept; a lower one starts afresh.
// A server's state belongs to a lineage, which changes when the workers have taken it over or replaced it.
class StateStore {
 public:
  bool contains(const std::string& name) const;
  bool empty() const;
  void forget(const std::string& name);
  void forget_all_under(const std::string& prefix);
  void replace(const std::string& name, int64_t step, SnapshotPtr kept);

  // What a round of that step would read.
  SnapshotPtr kept(const std::string& name, int64_t step, uint64_t lineage = 0) const;
  // The same, but changes to it last.
  SnapshotPtr settled(const std::string& name, int64_t step, uint64_t lineage = 0);
  RoundState begin(const std::string& name, int64_t step, double scale, const StateLengths& lengths, uint64_t lineage = 0);

  // It leaves zeros behind.
  std::optional<ResidualPart> take_residual(const std::string& name, size_t length, size_t first, size_t end);
  void put_residual(const std::string& name, ResidualPart part);

 private:
  struct Entry {
    uint64_t lineage = 0;
    int64_t step = 0;
    SnapshotPtr kept, candidate;
  };

  Entry& settle(const std::string& name, int64_t step, uint64_t lineage);

  mutable std::mutex mutex_;
  std::unordered_map<std::string, Entry> entries_;
};

}  // namespace psrt
