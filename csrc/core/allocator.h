// Places in a region of shared memory: first fit from the low end, which keeps few pages in use.
#pragma once

#include <algorithm>
#include <map>
#include <optional>

namespace psrt {

class Allocator {
 public:
  static constexpr size_t kAlignment = 64;

  explicit Allocator(size_t size = 0) : holes_{{0, size}} {}

  std::optional<size_t> allocate(size_t length) {
    const size_t room = rounded(length);
    const auto hole = std::find_if(holes_.begin(), holes_.end(), [room](const auto& any) { return any.second - any.first >= room; });
    if (hole == holes_.end()) return {};
    const auto [start, end] = *hole;
    holes_.erase(hole);
    if (end - start > room) holes_[start + room] = end;
    return start;
  }

  void free(size_t start, size_t length) {
    size_t end = start + rounded(length);
    auto after = holes_.lower_bound(start);
    if (after != holes_.end() && after->first == end) {
      end = after->second;
      after = holes_.erase(after);
    }
    if (after != holes_.begin() && std::prev(after)->second == start) std::prev(after)->second = end;
    else holes_[start] = end;
  }

 private:
  static size_t rounded(size_t length) { return std::max<size_t>(1, (length + kAlignment - 1) / kAlignment) * kAlignment; }

  std::map<size_t, size_t> holes_;  // from start to end
};

}  // namespace psrt
