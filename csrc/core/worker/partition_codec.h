// The byte work on partitions: encodes what the exchange releases, and decodes what returns.
#pragma once

#include "exchange.h"

namespace psrt {

// One rank's totals. Any thread may read them.
struct Counters {
  std::atomic<uint64_t> bytes_sent{0}, bytes_received{0}, dense_bytes_sent{0}, shared_memory_bytes_sent{0};
  std::atomic<uint64_t> encode_nanoseconds{0}, decode_nanoseconds{0};
};

// Whoever drives the core may lend it threads, and a clock to time them by.
struct CodecThreads {
  virtual ~CodecThreads() = default;
  virtual size_t count() const { return 1; }
  // Calls `work` with each number below `shares`, and returns the CPU time spent, in nanoseconds.
  virtual uint64_t run(size_t shares, const std::function<void(size_t)>& work) {
    for (size_t share = 0; share < shares; ++share) work(share);
    return 0;
  }
};

Message encode_partition(const Partition& partition, uint32_t epoch, uint64_t trace, CodecThreads& threads, Counters& counters);
void decode_answers(const std::vector<Answer>& answers, CodecThreads& threads, Counters& counters);

// The two halves of a plug-in's task.
void encode_share(Operation& operation, Plugins& plugins);
void decode_share(Operation& operation, Plugins& plugins);

}  // namespace psrt
