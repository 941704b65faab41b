#include "codec_state.h"

#include <algorithm>

namespace psrt {

StateView RoundState::view(size_t length) const {
  // State of another length was another tensor's, under the same name.
  const auto array = [length](const SnapshotPtr& snapshot, int slot) {
    const std::optional<Bytes> found = snapshot->on_host(slot);
    return found && found->size == 4 * length ? *found : Bytes();
  };
  // State follows the loss scale. Following the learning rate would inflate it without limit as a schedule nears zero.
  const double before = kept->scale(), now = candidate->scale();
  return {array(kept, kResidual), array(candidate, kResidual), array(kept, kMomentum), array(candidate, kMomentum),
          before > 0 && now > 0 ? now / before : 1};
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

void StateStore::forget_all_under(const std::string& prefix) {
  const std::lock_guard lock(mutex_);
  for (auto entry = entries_.begin(); entry != entries_.end();) entry = entry->first.rfind(prefix, 0) ? std::next(entry) : entries_.erase(entry);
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

RoundState StateStore::begin(const std::string& name, int64_t step, double scale, const StateLengths& lengths, uint64_t lineage) {
  const std::lock_guard lock(mutex_);
  Entry& entry = settle(name, step, lineage);
  auto candidate = std::make_shared<Snapshot>(scale);
  for (int slot = 0; slot < kStateSlots; ++slot) {
    if (!lengths[slot]) continue;
    const std::optional<Bytes> spare = entry.candidate ? entry.candidate->on_host(slot) : std::nullopt;
    const bool fits = spare && spare->size == 4 * *lengths[slot];
    candidate->set_on_host(slot, fits ? *spare : Bytes::zeros(4 * *lengths[slot]));
    if (fits) candidate->set_on_device(slot, entry.candidate->on_device(slot));
  }
  return {entry.kept, entry.candidate = std::move(candidate)};
}

std::optional<ResidualPart> StateStore::take_residual(const std::string& name, size_t length, size_t first, size_t end) {
  const std::lock_guard lock(mutex_);
  const auto found = entries_.find(name);
  if (found == entries_.end()) return {};
  const Entry& entry = found->second;
  ResidualPart part{entry.lineage, entry.step, length, first, {kUnknownScale, kUnknownScale}, {}};
  for (const int phase : {0, 1}) {
    const SnapshotPtr& snapshot = phase ? entry.candidate : entry.kept;
    const std::optional<Bytes> array = snapshot ? snapshot->on_host(kResidual) : std::nullopt;
    if (!array || array->size != 4 * length) continue;
    const Bytes values = array->part(4 * first, 4 * (end - first));
    part.values[phase] = Bytes::copy_of(values.view());
    part.scales[phase] = snapshot->scale();
    std::fill_n(values.data, values.size, 0);
  }
  return part;
}

// A round may have begun on only one of the two servers. The one that is behind has not folded any of it.
void StateStore::put_residual(const std::string& name, ResidualPart part) {
  const std::lock_guard lock(mutex_);
  Entry& entry = entries_[name];
  if (entry.kept && entry.lineage != part.lineage) return;
  const bool is_ahead = !entry.kept || part.step > entry.step;
  if (is_ahead) settle(name, part.step, part.lineage);
  if (part.step < entry.step && part.values[1].size) {
    part.values = {part.values[1], Bytes()};
    part.scales[0] = part.scales[1];
  }
  for (const int phase : {0, 1}) {
    if (!part.values[phase].size) continue;
    SnapshotPtr& snapshot = phase ? entry.candidate : entry.kept;
    if (!snapshot) snapshot = std::make_shared<Snapshot>();
    const bool is_new = snapshot->on_host(kResidual).value_or(Bytes()).size != 4 * part.length;
    if (is_new) snapshot->set_on_host(kResidual, Bytes::zeros(4 * part.length));
    if (is_new || is_ahead) snapshot->set_scale(part.scales[phase]);
    copy(part.values[phase], snapshot->on_host(kResidual)->part(4 * part.first, part.values[phase].size));
  }
}

}  // namespace psrt
