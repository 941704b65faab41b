// Which ranks share a machine.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

namespace psrt {

class Topology {
 public:
  struct Machine {
    int index, ranks;
  };
  using Pair = std::array<Machine, 2>;

  // The ranks of machines that have died keep their numbers.
  explicit Topology(const std::vector<int>& local_sizes = {1}, const std::vector<int>& absent = {}) : absent_(local_sizes.size()) {
    for (const int machine : absent) absent_.at(machine) = has_absent_ = true;
    for (int machine = 0; machine < int(local_sizes.size()); ++machine) {
      first_rank_.push_back(size());
      machine_of_.insert(machine_of_.end(), local_sizes[machine], machine);
      if (!absent_[machine] && local_sizes[machine]) everyone_.push_back({machine, local_sizes[machine]});
    }
    first_rank_.push_back(size());
  }

  int size() const { return int(machine_of_.size()); }
  bool has_absent() const { return has_absent_; }
  int machine_of(int rank) const { return machine_of_.at(rank); }
  int first_rank(int machine) const { return first_rank_[machine]; }
  int local_size(int machine) const { return first_rank_[machine + 1] - first_rank_[machine]; }

  // The living machines of a group, in order. No ranks means everyone.
  std::vector<Machine> machines_of(const std::vector<int32_t>& ranks) const {
    if (ranks.empty()) return everyone_;
    if (std::adjacent_find(ranks.begin(), ranks.end(), std::greater_equal()) != ranks.end() || ranks[0] < 0 || ranks.back() >= size())
      throw std::invalid_argument("its ranks are not rising ranks of a job of " + std::to_string(size()));
    std::vector<Machine> machines;
    for (const int32_t rank : ranks) {
      if (absent_[machine_of_[rank]]) continue;
      if (machines.empty() || machines.back().index != machine_of_[rank]) machines.push_back({machine_of_[rank], 0});
      ++machines.back().ranks;
    }
    return machines;
  }

  // A valid group's machines, if they are two with the dead counted, since workers are not told who is.
  std::optional<Pair> pair_of(const std::vector<int32_t>& ranks) const {
    Pair pair{};
    size_t found = 0;
    for (int place = 0; place < (ranks.empty() ? size() : int(ranks.size())); ++place) {
      const int machine = machine_of_[ranks.empty() ? place : ranks[place]];
      if (!found || pair[found - 1].index != machine) {
        if (found == pair.size()) return {};
        pair[found++].index = machine;
      }
      ++pair[found - 1].ranks;
    }
    return found == pair.size() ? std::optional(pair) : std::nullopt;
  }

  // The local ranks of a group's members on one machine.
  std::vector<int> members_on(int machine, const std::vector<int32_t>& ranks) const {
    std::vector<int> members;
    for (int local = 0; local < local_size(machine); ++local)
      if (ranks.empty() || std::binary_search(ranks.begin(), ranks.end(), first_rank_[machine] + local)) members.push_back(local);
    return members;
  }

 private:
  std::vector<bool> absent_;
  bool has_absent_ = false;
  std::vector<int> first_rank_, machine_of_;
  std::vector<Machine> everyone_;
};

}  // namespace psrt
