// Which server owns which chunks, and which of a machine's ranks pushes them.
#pragma once

#include <cmath>

#include "../tensor_spec.h"
#include "../topology.h"

namespace psrt {

constexpr size_t kMinStripeBytes = 4096;
constexpr size_t kShareElements = 65536;  // the longest chunk, so that no change of codec moves state between ranks

struct Stripe {
  int server;
  Range chunks;
};

class Placement {
 public:
  // For each server: its fraction of the bytes, and the machine that it is on, if any.
  explicit Placement(const std::vector<double>& shares = {}, Topology topology = Topology(), std::vector<int> machines = {})
      : shares_(shares), topology_(std::move(topology)), machines_(std::move(machines)) {
    double bound = 0;
    for (size_t server = 0; server < shares.size(); bound += shares[server++])
      if (shares[server] > 0) {
        servers_.push_back(int(server));
        bounds_.push_back(bound);
      }
    require(shares.empty() || !servers_.empty(), "no server has a share");
  }

  const std::vector<double>& shares() const { return shares_; }
  size_t used_servers() const { return servers_.size(); }

  // One run of chunks for each server, in proportion to its share.
  // The shares divide a circle, and evenly spaced points from the name's point count out the chunks.
  // So chunk 0's owner depends on the name alone, and rounding favours no server.
  std::vector<Stripe> stripes(double point, uint32_t chunks, size_t chunk_bytes) const {
    const int64_t unit = (kMinStripeBytes + chunk_bytes - 1) / chunk_bytes, units = (chunks + unit - 1) / unit;
    const size_t count = servers_.size(), start = std::upper_bound(bounds_.begin(), bounds_.end(), point) - bounds_.begin() - 1;
    const auto below = [&](size_t i) { return int64_t(std::ceil((bounds_[i % count] - point) * double(units))) + int64_t(i / count) * units; };
    std::vector<Stripe> found;
    uint32_t first = 0;
    for (size_t i = start; i < start + count && first < chunks; ++i) {
      const auto end = uint32_t(std::min<int64_t>(chunks, first + (below(i + 1) - below(i)) * unit));
      if (end > first) found.push_back({servers_[i % count], {first, end}});
      first = end;
    }
    return found;
  }

  std::vector<Stripe> stripes(const TensorSpec& tensor) const {
    const Layout& layout = *tensor.layout;
    const std::vector<double> nearby = layout.relays ? shares_beside(tensor.ranks) : std::vector<double>();
    if (nearby.empty()) return stripes(tensor.owner_point, layout.chunks, layout.codec.placement_bytes);
    return Placement(nearby).stripes(tensor.owner_point, layout.chunks, layout.codec.placement_bytes);
  }

 private:
  // Empty if no server in use is on these ranks' machines. Through any other, a relay would cross the network once more.
  std::vector<double> shares_beside(const std::vector<int32_t>& ranks) const {
    std::vector<double> shares(shares_.size());
    const std::vector<Topology::Machine> members = topology_.machines_of(ranks);
    double sum = 0;
    for (size_t server = 0; server < std::min(machines_.size(), shares.size()); ++server)
      if (std::any_of(members.begin(), members.end(), [&](const auto& member) { return member.index == machines_[server]; }))
        sum += shares[server] = shares_[server];
    if (!sum) return {};
    for (double& share : shares) share /= sum;
    return shares;
  }

  std::vector<double> shares_;
  Topology topology_;
  std::vector<int> machines_;
  std::vector<int> servers_;
  std::vector<double> bounds_;
};

// The elements that one of a machine's ranks pushes and keeps state for. The name's point spreads small tensors.
inline std::pair<size_t, size_t> local_elements(double point, size_t length, size_t member, size_t members) {
  const size_t turn = (member + size_t(point * 0x1p32)) % members, units = (length + kShareElements - 1) / kShareElements;
  const auto edge = [&](size_t index) { return std::min(length, units * index / members * kShareElements); };
  return {edge(turn), edge(turn + 1)};
}

// The same, as chunks. Even an empty tensor has one.
inline Range local_share(double point, const Layout& layout, size_t member, size_t members) {
  const auto [first, end] = local_elements(point, std::max<size_t>(1, layout.length), member, members);
  const auto chunk = [&](size_t element) { return uint32_t((element + layout.chunk_length - 1) / layout.chunk_length); };
  return {chunk(first), chunk(end)};
}

}  // namespace psrt
