#include "bytes.h"

#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <mutex>

#include "../cpu/dispatch.h"

namespace psrt {
namespace {

// malloc hands larger blocks back to the kernel, which clears each page again on its next use.
constexpr size_t kMinPooledBytes = 32 << 10;
constexpr size_t kMaxPoolBytes = 64 << 20, kMaxPoolBlocks = 1024;
constexpr size_t kAlignment = 64, kMinMappedBytes = 128 << 10;

struct Block {
  void* data;
  size_t capacity;
};

class Pool {
 public:
  Block take(size_t size) {
    size_t step = kAlignment;
    while (step * 8 < size) step *= 2;
    const size_t capacity = (size + step - 1) / step * step;
    {
      const std::lock_guard lock(mutex);
      // The newest first: it is the likeliest to be in a cache.
      for (size_t i = idle_.size(); i--;)
        if (idle_[i].capacity == capacity) return remove(i);
    }
    return {std::aligned_alloc(kAlignment, capacity), capacity};
  }

  void give(Block block) {
    if (block.capacity > kMaxPoolBytes / 4) return std::free(block.data);
    const std::lock_guard lock(mutex);
    while (bytes_ + block.capacity > kMaxPoolBytes || idle_.size() >= kMaxPoolBlocks) std::free(remove(0).data);
    idle_.push_back(block);
    bytes_ += block.capacity;
  }

  std::mutex mutex;

 private:
  Block remove(size_t index) {
    const Block block = idle_[index];
    idle_.erase(idle_.begin() + index);
    bytes_ -= block.capacity;
    return block;
  }

  std::vector<Block> idle_;
  size_t bytes_ = 0;
};

Pool& pool = *new Pool;  // never destroyed, as threads may outlive the program's end

// A forked child must not inherit the lock from a thread that it lacks.
const int at_fork = pthread_atfork([] { pool.mutex.lock(); }, [] { pool.mutex.unlock(); }, [] { pool.mutex.unlock(); });

template <class Release>
Bytes owned(void* data, size_t size, Release release) {
  if (!data) throw std::bad_alloc();
  return {std::shared_ptr<void>(data, release), static_cast<uint8_t*>(data), size};
}

}  // namespace

Bytes Bytes::allocate(size_t size) {
  if (size > kMaxElements) throw std::bad_alloc();
  if (size < kMinPooledBytes) return owned(std::malloc(size + !size), size, [](void* data) { std::free(data); });
  const Block block = pool.take(size);
  return owned(block.data, size, [block](void*) { pool.give(block); });
}

Bytes Bytes::zeros(size_t size) {
  if (size < kMinMappedBytes) return owned(std::calloc(size + !size, 1), size, [](void* data) { std::free(data); });
  void* mapped = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return owned(mapped == MAP_FAILED ? nullptr : mapped, size, [size](void* data) { munmap(data, size); });
}

Bytes Bytes::copy_of(std::string_view bytes) {
  Bytes made = allocate(bytes.size());
  std::copy(bytes.begin(), bytes.end(), reinterpret_cast<char*>(made.data));
  return made;
}

void copy(const Bytes& source, const Bytes& out) {
  require_size(source.size, out.size);
  if (out.size && source.data != out.data) std::memmove(out.data, source.data, out.size);
}

void Payload::append(Bytes piece) {
  if (!piece.size) return;
  size += piece.size;
  const bool continues = !pieces.empty() && pieces.back().owner == piece.owner && pieces.back().data + pieces.back().size == piece.data;
  if (continues) pieces.back().size += piece.size;
  else pieces.push_back(std::move(piece));
}

void Payload::copy_to(uint8_t* out) const {
  for (const Bytes& piece : pieces) out = std::copy_n(piece.data, piece.size, out);
}

Bytes Payload::joined() const {
  if (pieces.size() == 1) return pieces[0];
  Bytes whole = Bytes::allocate(size);
  copy_to(whole.data);
  return whole;
}

}  // namespace psrt
