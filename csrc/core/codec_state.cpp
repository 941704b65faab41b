#include "codec_state.h"

namespace psrt {
namespace {

double ratio(double numerator, double denominator) { return numerator >= 0 && denominator > 0 ? numerator / denominator : 1; }

}  // namespace

StateView RoundState::view(size_t length) const {
  // State of another length was another tensor's, under the same name.
  const auto array = [length](const SnapshotPtr& snapshot, int slot) {
    const std::optional<Bytes> found = snapshot->on_host(slot);
    return found && found->size == 4 * length ? *found : Bytes();
  };
  // A residual is owed at the old learning rate and loss scale.
  const Units before = kept->units(), now = candidate->units();
  const double scale_factor = ratio(now.scale, before.scale);
  return {array(kept, kResidual), array(candidate, kResidual), array(kept, kMomentum), array(candidate, kMomentum),
          scale_factor, scale_factor * ratio(before.rate, now.rate)};
}

bool StateStore::contains(const std::string& name) const {
  const std::lock_guard lock(mutex_);
  return entries_.count(name);
}

bool StateStore::empty() const {
  const std::lock_guard lock(mutex_);
  return entries_.empty();
}

void StateStore::forget(const std::string& name) {
  const std::lock_guard lock(mutex_);
  entries_.erase(name);
}

void StateStore::replace(const std::string& name, int64_t step, SnapshotPtr kept) {
  const std::lock_guard lock(mutex_);
  entries_[name] = {0, step, std::move(kept), nullptr};
}

SnapshotPtr StateStore::kept(const std::string& name, int64_t step, uint64_t lineage) const {
  const std::lock_guard lock(mutex_);
  const auto found = entries_.find(name);
  if (found == entries_.end() || found->second.lineage != lineage || step < found->second.step) return std::make_shared<Snapshot>();
  const Entry& entry = found->second;
  return entry.candidate && step != entry.step ? entry.candidate : entry.kept;
}

StateStore::Entry& StateStore::settle(const std::string& name, int64_t step, uint64_t lineage) {
  Entry& entry = entries_[name];
  if (!entry.kept || entry.lineage != lineage || step < entry.step) return entry = {lineage, step, std::make_shared<Snapshot>(), nullptr};
  // The old arrays serve as the next candidate's.
  if (step != entry.step && entry.candidate) std::swap(entry.kept, entry.candidate);
  entry.step = step;
  return entry;
}

SnapshotPtr StateStore::settled(const std::string& name, int64_t step, uint64_t lineage) {
  const std::lock_guard lock(mutex_);
  return settle(name, step, lineage).kept;
}

RoundState StateStore::begin(const std::string& name, int64_t step, Units units, const StateLengths& lengths, uint64_t lineage) {
  const std::lock_guard lock(mutex_);
  Entry& entry = settle(name, step, lineage);
  // A step at a rate of zero pays nothing off, so the debt stays as it was.
  auto candidate = std::make_shared<Snapshot>(Units{units.rate ? units.rate : entry.kept->units().rate, units.scale});
  for (int slot = 0; slot < kStateSlots; ++slot) {
    if (!lengths[slot]) continue;
    const std::optional<Bytes> spare = entry.candidate ? entry.candidate->on_host(slot) : std::nullopt;
    const bool fits = spare && spare->size == 4 * *lengths[slot];
    candidate->set_on_host(slot, fits ? *spare : Bytes::zeros(4 * *lengths[slot]));
    if (fits) candidate->set_on_device(slot, entry.candidate->on_device(slot));
  }
  return {entry.kept, entry.candidate = std::move(candidate)};
}

}  // namespace psrt
