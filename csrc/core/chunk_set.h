// Sets of chunks as runs, so that the work on a run does not grow with its length.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>

namespace psrt {

struct Range {
  uint32_t first = 0, end = 0;

  bool empty() const { return end <= first; }
  uint32_t count() const { return empty() ? 0 : end - first; }
  Range operator&(Range other) const { return {std::max(first, other.first), std::min(end, other.end)}; }
  bool operator==(Range other) const { return first == other.first && end == other.end; }
};

class ChunkSet {
 public:
  ChunkSet() = default;
  ChunkSet(Range run) {
    if (!run.empty()) edges_ = {run.first, run.end};
  }

  struct Iterator {
    const char32_t* at;

    Range operator*() const { return {at[0], at[1]}; }
    void operator++() { at += 2; }
    bool operator!=(Iterator other) const { return at != other.at; }
  };

  Iterator begin() const { return {edges_.data()}; }
  Iterator end() const { return {edges_.data() + edges_.size()}; }
  Range front() const { return *begin(); }
  bool empty() const { return edges_.empty(); }
  bool contains(const ChunkSet& other) const { return (other - *this).empty(); }

  int64_t count() const {
    int64_t chunks = 0;
    for (const Range run : *this) chunks += run.count();
    return chunks;
  }

  friend ChunkSet operator|(const ChunkSet& a, const ChunkSet& b) { return merge(a, b, [](bool x, bool y) { return x || y; }); }
  friend ChunkSet operator&(const ChunkSet& a, const ChunkSet& b) { return merge(a, b, [](bool x, bool y) { return x && y; }); }
  friend ChunkSet operator-(const ChunkSet& a, const ChunkSet& b) { return merge(a, b, [](bool x, bool y) { return x && !y; }); }
  void operator|=(const ChunkSet& other) { *this = *this | other; }
  void operator&=(const ChunkSet& other) { *this = *this & other; }
  void operator-=(const ChunkSet& other) { *this = *this - other; }

 private:
  template <class Keeps>
  static ChunkSet merge(const ChunkSet& a, const ChunkSet& b, Keeps keeps) {
    ChunkSet merged;
    const auto edge = [](const ChunkSet& set, size_t i) { return i < set.edges_.size() ? uint64_t(set.edges_[i]) : UINT64_MAX; };
    for (size_t i = 0, j = 0; i < a.edges_.size() || j < b.edges_.size();) {
      const uint64_t next = std::min(edge(a, i), edge(b, j));
      i += edge(a, i) == next;
      j += edge(b, j) == next;
      if (keeps(i % 2, j % 2) != bool(merged.edges_.size() % 2)) merged.edges_.push_back(char32_t(next));
    }
    return merged;
  }

  std::u32string edges_;  // where runs start and end, rising; a string holds one run without allocating
};

}  // namespace psrt
