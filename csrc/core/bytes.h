// Memory that lives as long as any view of it. Any thread may drop the last.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string_view>
#include <vector>

namespace psrt {

struct Bytes {
  std::shared_ptr<void> owner;
  uint8_t* data = nullptr;
  size_t size = 0;

  static Bytes allocate(size_t size);  // uninitialised, from a pool
  static Bytes zeros(size_t size);     // pages cost nothing until they are touched
  static Bytes copy_of(std::string_view bytes);

  Bytes part(size_t start, size_t length) const {
    if (start > size || length > size - start) throw std::invalid_argument("the payload is truncated");
    return {owner, data + start, length};
  }
  Bytes from(size_t start) const { return part(start, size - start); }
  std::string_view view() const { return {reinterpret_cast<const char*>(data), size}; }
  float* floats() const { return reinterpret_cast<float*>(data); }
};

// The sizes must be equal. The two may overlap.
void copy(const Bytes& source, const Bytes& out);

// A message's payload, in pieces that need not be joined to be sent.
struct Payload {
  std::vector<Bytes> pieces;
  size_t size = 0;

  Payload() = default;
  Payload(Bytes whole) { append(std::move(whole)); }

  void append(Bytes piece);
  void copy_to(uint8_t* out) const;
  Bytes joined() const;
};

}  // namespace psrt
