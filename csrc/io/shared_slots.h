// Payloads between a worker and a server on one host, in a region of shared memory with a half for each direction.
#pragma once

#include <linux/fcntl.h>
#include <linux/memfd.h>
#include <sys/syscall.h>

#include "../core/allocator.h"
#include "../core/frames.h"
#include "system.h"

namespace psrt {

constexpr size_t kSharedRegionBytes = 128 << 20;

// It has no name in /dev/shm, so it cannot collide, outlive the job, or hit that mount's size limit.
// System calls, since some builds of Python, and the C libraries that they target, lack these.
inline int anonymous_file(const std::string& name, size_t size) {
  Descriptor file(checked(syscall(SYS_memfd_create, name.c_str(), MFD_CLOEXEC | MFD_ALLOW_SEALING), "memfd_create"));
  checked(ftruncate(file, off_t(size)), "ftruncate");
  // A peer that shrank the file would kill this process with SIGBUS.
  if (size) checked(syscall(SYS_fcntl, int(file), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_SEAL), "fcntl");
  return file.release();
}

// A slot starts with a word: its lease while it is sent, one more once the receiver has it, and zero when it is free.
class SharedSlots {
 public:
  struct Location {
    uint64_t offset, size, lease;
  };

  void attach(const Bytes& region, bool is_server, bool sends) {
    const Bytes to_server = region.part(0, kSharedRegionBytes / 2), to_worker = region.part(kSharedRegionBytes / 2, kSharedRegionBytes / 2);
    const std::lock_guard lock(mutex_);
    inbox_ = is_server ? to_server : to_worker;
    if (sends) outbox_ = is_server ? to_worker : to_server;
  }

  // Nothing for a payload that is cheaper as a frame, or that does not fit.
  std::optional<Location> put(const Payload& payload) {
    if (payload.size < kMinSharedBytes) return {};
    std::unique_lock lock(mutex_);
    if (!outbox_.data) return {};
    collect();
    const std::optional<size_t> offset = allocator_.allocate(kWordRoom + payload.size);
    if (!offset) return {};
    const Location location{*offset, payload.size, lease_ += 2};
    uint8_t* const slot = outbox_.data + *offset;
    __atomic_store_n(word(slot), location.lease + 1, __ATOMIC_RELAXED);  // not to be reclaimed while it fills
    lent_.push_back(location);
    lock.unlock();
    payload.copy_to(slot + kWordRoom);
    __atomic_store_n(word(slot), location.lease, __ATOMIC_RELEASE);
    return location;
  }

  // The sender gets the slot back when the last view is dropped. Nothing if it has reclaimed it already.
  std::optional<Bytes> take(const Location& location) {
    std::unique_lock lock(mutex_);
    const Bytes inbox = inbox_;
    lock.unlock();
    const auto [offset, size, lease] = location;
    if (offset % kWordRoom || offset >= inbox.size || size > inbox.size - offset - kWordRoom) throw protocol_error("a payload outside the shared memory");
    uint8_t* const slot = inbox.data + offset;
    if (!exchange(slot, lease, lease + 1)) return {};
    const auto give_back = [region = inbox.owner](uint8_t* taken) { __atomic_store_n(word(taken), 0, __ATOMIC_RELEASE); };
    return Bytes{std::shared_ptr<void>(slot, give_back), slot + kWordRoom, size};
  }

  // Takes back the slots whose messages have not arrived, as after a dropped connection they never will.
  void reclaim() {
    const std::lock_guard lock(mutex_);
    for (const Location& location : lent_) exchange(outbox_.data + location.offset, location.lease, 0);
    collect();
  }

  size_t lent() {
    const std::lock_guard lock(mutex_);
    collect();
    return lent_.size();
  }

 private:
  static constexpr size_t kWordRoom = Allocator::kAlignment, kMinSharedBytes = 16384;

  static uint64_t* word(uint8_t* slot) { return reinterpret_cast<uint64_t*>(slot); }
  static bool exchange(uint8_t* slot, uint64_t expected, uint64_t value) {
    return __atomic_compare_exchange_n(word(slot), &expected, value, false, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE);
  }

  void collect() {
    const auto is_back = [this](const Location& location) {
      if (__atomic_load_n(word(outbox_.data + location.offset), __ATOMIC_ACQUIRE)) return false;
      allocator_.free(location.offset, kWordRoom + location.size);
      return true;
    };
    lent_.erase(std::remove_if(lent_.begin(), lent_.end(), is_back), lent_.end());
  }

  std::mutex mutex_;
  Bytes inbox_, outbox_;
  Allocator allocator_{kSharedRegionBytes / 2};
  std::vector<Location> lent_;
  // A late message may point into the middle of another payload, which must not pass for its lease.
  uint64_t lease_ = nanoseconds(CLOCK_MONOTONIC) * 0x9e3779b97f4a7c16 >> 2 << 1;
};

}  // namespace psrt
