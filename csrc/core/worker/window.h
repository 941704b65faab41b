// Partition size and window, fitted to the link unless the user has set them.
#pragma once

#include <cmath>
#include <deque>
#include <optional>

#include "../../cpu/format.h"
#include "../frames.h"

namespace psrt {

class Window {
 public:
  // Zero leaves either to the link. The credit counts partitions.
  explicit Window(size_t fixed_partition = 0, size_t credit = 0) : fixed_partition_(fixed_partition), credit_(credit) { fit(); }

  size_t bytes() const { return bytes_; }
  // For a server with this share of the bytes. A power of two, unless the user has set it.
  size_t partition_bytes(double share) const {
    if (fixed_partition_) return std::min(fixed_partition_, kMaxPartitionBytes);
    const auto fitted = size_t(queue_bytes_ * (credit_ ? 1 / double(servers_) : share) / kPartitionsPerServer);
    return size_t(1) << (bit_length(std::clamp(fitted, kMinPartition, kMaxPartition)) - 1);
  }
  double round_trip() const { return round_trip_; }
  // The best recent one counts, so that waiting for a late rank does not pass for a slow link.
  double rate() const { return rates_.empty() ? kFirstRate : *std::max_element(rates_.begin(), rates_.end()); }
  // The rate has fallen. Only an empty queue can show whether that is because the round trip has grown.
  bool needs_round_trip() const { return drained_at_.has_value(); }
  // Whatever is still in flight by then waits for a peer, as a posted receive does, and is in no queue.
  bool has_drained(double now) const { return drained_at_ && now >= *drained_at_; }

  void share_among(size_t servers) {
    servers_ = std::max<size_t>(1, servers);
    backlog_since_.reset();  // a recovery says nothing about the link
    fit();
  }

  // To the farthest server, with nothing of this worker's queued on the way.
  void measured_round_trip(double seconds, double now) {
    round_trip_ = seconds;
    measured_at_ = now;
    drained_at_.reset();
    fit();
  }

  // Only time with chunks waiting for the window says anything about the link.
  void delivered(size_t payload_bytes, bool backlog, double now) {
    if (backlog_since_) {
      sample_bytes_ += double(payload_bytes);
      sample_seconds_ += now - *backlog_since_;
    }
    backlog_since_ = backlog && !drained_at_ ? std::optional(now) : std::nullopt;
    const bool long_enough = sample_seconds_ >= kSampleSeconds + round_trip_ || sample_bytes_ >= kSampleWindows * double(bytes_);
    if (!long_enough || sample_seconds_ <= 0) return;
    const double sampled = sample_bytes_ / sample_seconds_;
    if (!credit_ && !drained_at_ && !rates_.empty() && sampled < kFallenRate * rate() && now - measured_at_ > kProbeSeconds)
      drained_at_ = now + std::min(2 * double(bytes_) / sampled, kProbeSeconds);
    rates_.push_back(sampled);
    if (rates_.size() > kRatesKept) rates_.pop_front();
    sample_bytes_ = sample_seconds_ = 0;
    fit();
  }

 private:
  // A longer queue rides out more jitter and makes fewer messages, but the last results lag by all of it.
  // The best balance grows with the rate's square root: 2.2 MB at 1 Gbit/s. The limit keeps it within a switch's buffer.
  static constexpr double kQueueByteSeconds = 40e3, kMaxQueueSeconds = 0.05;
  static constexpr size_t kPartitionsPerServer = 3, kMinPartition = 32 << 10, kMaxPartition = 1 << 20;
  static constexpr size_t kRatesKept = 16;
  static constexpr double kSampleSeconds = 0.1, kSampleWindows = 4, kFallenRate = 0.6, kProbeSeconds = 1;
  // A window that is too small shows itself by filling up, and one that is too large does not. So start low.
  static constexpr double kFirstRate = 10e6;

  void fit() {
    queue_bytes_ = std::min(std::sqrt(rate() * kQueueByteSeconds), rate() * kMaxQueueSeconds);
    const size_t partition = partition_bytes(1 / double(servers_));
    const auto fitted = size_t(std::min<double>(queue_bytes_ + 2 * rate() * round_trip_, kMaxWindowBytes));
    bytes_ = std::min(credit_ ? credit_ * partition : std::max(fitted, 2 * partition * servers_), kMaxWindowBytes);
  }

  size_t fixed_partition_, credit_, servers_ = 1, bytes_;
  double queue_bytes_ = 0, round_trip_ = 0, measured_at_ = 0;
  std::deque<double> rates_;
  std::optional<double> backlog_since_, drained_at_;
  double sample_bytes_ = 0, sample_seconds_ = 0;
};

}  // namespace psrt
