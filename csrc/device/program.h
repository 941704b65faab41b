// All that a device is to do for a batch: the memory to allocate, one upload, a launch for each kernel, and one download.
#pragma once

#include <array>
#include <utility>

#include "../core/bytes.h"
#include "../cpu/dispatch.h"
#include "../shared/job.h"

namespace psrt::device {

// Input, output and scratch lie in one allocation, in this order. State has its own, since it outlives the program.
enum Region { kInput, kOutput, kScratch, kState, kAbsolute };

// An address on the device, which may be named before its memory has been allocated.
struct Place {
  Region region = kAbsolute;
  uint64_t offset = 0;

  static Place at(uint64_t address) { return {kAbsolute, address}; }
  Place operator+(size_t bytes) const { return {region, offset + bytes}; }
};

constexpr size_t aligned(size_t bytes) { return (bytes + 15) / 16 * 16; }  // for the kernels' widest loads
inline size_t item_bytes(Kind dtype) { return dtype == Kind::float32 ? 4 : 2; }

enum class Verb {
  encode,
  decode,
  ranges,       // the payload is what thc's blocks need
  decode_pair,  // with the next job: the sum of both, each times its gain, over the divisor
  second_of_pair,
  denoise,  // the values are a gradient, and the payload is Adam's second moment
};

// Consecutive elements of one tensor, from a multiple of a tile on. It becomes a gpu::Job.
struct Job {
  Verb verb;
  Format format;
  Kind dtype;
  Place values;
  size_t count;
  Place payload;  // an encoder leaves a block of variable length at the start of the most room that it could take
  uint64_t first = 0, stream = 0, shared_stream = 0;
  float loss_scale = 1, divisor = 1;
  Place ranges{}, offsets{};
  Place residual{}, next_residual{}, momentum{}, next_momentum{};
  Memory factors{};  // without its arrays

  size_t tiles() const { return verb == Verb::second_of_pair ? 0 : (count + gpu::kTile - 1) / gpu::kTile; }
  bool leaves_gaps() const { return verb == Verb::encode && format.kind == Kind::threshold; }
};

struct Launch {
  const char* kernel;
  size_t thread_blocks;
  std::vector<uint64_t> arguments;
};

using Launches = std::vector<Launch>;

std::vector<const char*> kernel_names();

class Program {
 public:
  virtual ~Program() = default;

  const std::array<size_t, kAbsolute>& sizes() const { return sizes_; }
  // Once the memory has been allocated. This completes the input.
  virtual Launches place(uint64_t memory, uint64_t state);
  // The input from `start` on.
  void write_input(size_t start, const Bytes& out) const;

  uint64_t address(Place place) const { return bases_[place.region] + place.offset; }
  const std::vector<Job>& jobs() const { return jobs_; }
  // These read the downloaded output.
  uint32_t report(const Bytes& output, size_t job, size_t tile) const;
  uint32_t flags(const Bytes& output, size_t job) const;

 protected:
  Place reserve(Region region, size_t bytes);
  Place upload(const std::vector<Bytes>& pieces);  // end to end
  // A decoder's payload, from pieces that each hold that many elements. Throws std::invalid_argument if it is corrupt.
  void upload_payload(Job& job, const std::vector<std::pair<Bytes, size_t>>& pieces);
  // Returns its number. The jobs must not depend on each other.
  size_t add(const Job& job);
  // After the last job.
  void reserve_tables();

 private:
  // The jobs of one launch.
  struct Table {
    const char* kernel;
    std::vector<size_t> jobs{};
    size_t tiles = 0;
    Bytes records{};  // a gpu::Job for each job, and then the number of each tile's job
    Place input{}, reports{};
  };

  gpu::Job record(const Job& job, size_t first_tile) const;

  std::array<size_t, kAbsolute> sizes_{};
  std::array<uint64_t, kAbsolute + 1> bases_{};
  std::vector<std::pair<size_t, Bytes>> input_;  // by rising offset
  std::vector<std::pair<size_t, uint32_t>> headers_;  // the same: checked words, which overwrite the input's
  std::vector<Job> jobs_;
  std::vector<size_t> reports_;  // where each job's start in the output
  std::vector<Table> tables_;
};

// Closes the gaps that another program's encoders have left. Its output is their payloads, end to end.
class Joining : public Program {
 public:
  Joining(const Program& encoders, const Bytes& output);

  Launches place(uint64_t memory, uint64_t state) override;
  // Where each of that job's tiles starts in the output, and where the last ends.
  const std::vector<size_t>& edges(size_t job) const { return edges_.at(job); }

 private:
  std::vector<std::vector<size_t>> edges_;
  std::vector<gpu::Move> moves_;
  Bytes records_;
};

}  // namespace psrt::device
