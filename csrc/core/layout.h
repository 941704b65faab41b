// How a tensor divides into chunks, and the byte work on a run of them. Bad payloads throw std::invalid_argument.
#pragma once

#include <optional>
#include <string_view>

#include "../cpu/dispatch.h"
#include "bytes.h"
#include "chunk_set.h"
#include "codec_state.h"

namespace psrt {

constexpr size_t kMaxTensorBytes = size_t(1) << 37;

// How a tensor's chunks travel one way.
struct Direction {
  Format format;      // fp32 for integers, which are never transcoded
  bool plain = true;  // the elements travel as they are
  size_t length = 0, chunk_length = 1, chunk_bytes = 0, total_bytes = 0;

  bool is_plugin() const { return format.kind == Kind::opaque; }
  // Exact, unless the format is framed.
  size_t most_bytes(Range chunks) const {
    // A short last chunk can take more bytes than a whole one.
    const size_t end = chunks.end * chunk_length < length ? chunks.end * chunk_bytes : total_bytes;
    return chunks.empty() ? 0 : end - chunks.first * chunk_bytes;
  }
  // How many of the payload's first bytes hold these chunks.
  size_t measure(const Bytes& payload, Range chunks) const;
  // Some chunks of a payload that begins at chunk `start`.
  Bytes cut(const Bytes& payload, uint32_t start, Range chunks) const;
};

// Consecutive chunks of one round of one tensor.
struct Run {
  std::string_view name;
  int64_t step = 0;
  Range chunks;
  const StateView* state = nullptr;  // the sender's
  double loss_scale = 1;
  Bytes ranges;  // thc's
};

struct Contribution {
  Bytes payload;
  int ranks;  // how many ranks the machine reduced into it
  int machine;
};

// The codecs of a tensor that are written in Python. Only Python's own threads pass one.
struct Plugins {
  struct Blocks {
    bool downlink;
    size_t first;
    uint64_t stream;
    double loss_scale;
  };

  virtual ~Plugins() = default;
  virtual size_t encode(const Blocks& blocks, const Bytes& floats, const Bytes& out) = 0;
  virtual void decode(const Blocks& blocks, const Bytes& payload, const Bytes& floats) = 0;
};

// The two that move a tensor's residual from and to the servers that own its chunks, as fp32.
enum class StateMove : uint8_t { none, fetch, store };

// All that a server must know of one phase of a codec. psrt/compression/layout.py decides it.
struct LayoutSettings {
  Dtype dtype = Dtype::float32;
  Op op = Op::sum;
  bool averages = false, server_feedback = false;
  bool copies = false;  // it merges bytes that are zero on all ranks but one
  StateMove move = StateMove::none;
  uint64_t length = 0, chunk_length = 4096, seed = 0;
  std::optional<Format> up, down;
  bool relays = false;  // one machine gives, and its push is the result, which only the others are sent
};

// What only workers must know.
struct WorkerCodec {
  size_t placement_bytes = 16384;  // of a chunk in the steady phase, so that no residual has to move
  bool carries_floats = false, counts_steps = false, keeps_state = false;
  bool clips = false, per_rank = false, low_rank = false, has_kernels = false, clears_sent = false;
  double beta = 1, momentum = 0, look_ahead = 0, gain = 1;
  StateLengths state_lengths;
};

class Layout : public LayoutSettings {
 public:
  explicit Layout(const LayoutSettings& settings, const WorkerCodec& codec = {});

  WorkerCodec codec;
  Direction plain, uplink, downlink;
  size_t item_bytes, dense_bytes;
  uint32_t chunks;  // an empty tensor has one too, so that ranks that disagree about it still meet

  bool transcodes() const { return up || down; }
  bool uses_plugin() const { return uplink.is_plugin() || downlink.is_plugin(); }
  // Between two machines the result is then the XOR of their pushes. From that each gets the other's, and decodes both,
  // so the way down adds no error and no bytes.
  bool pairs() const {
    return !relays && up && down && up->kind == Kind::rotate && down->kind == Kind::rotate && !server_feedback && uplink.chunk_bytes <= downlink.chunk_bytes;
  }
  const Direction& way_back(bool paired) const { return paired ? uplink : downlink; }
  // The most that chunks weigh in either direction, which is what windows count.
  const Direction& wider() const { return uplink.chunk_bytes >= downlink.chunk_bytes ? uplink : downlink; }
  size_t first_element(uint32_t chunk) const { return std::min(chunk * chunk_length, length); }
  size_t elements(Range run) const { return first_element(run.end) - first_element(run.first); }
  Range chunks_covering(size_t start_byte, size_t end_byte) const;
  // The bytes of a whole dense tensor that the chunks cover.
  Bytes dense(const Bytes& values, Range run) const { return values.part(first_element(run.first) * item_bytes, elements(run) * item_bytes); }
  bool is_finite(const Bytes& values) const;
  uint64_t stream(const Run& run, int64_t sender) const;
  // A worker's factors, without the arrays.
  Memory worker_factors(const StateView& state) const;

  // Combines the dense values of a machine's ranks into that machine's payload, and returns its length.
  size_t encode(const Run& run, const std::vector<Bytes>& sources, int machine, const Bytes& out, Plugins* plugins = nullptr) const;
  // Combines the machines' payloads, in the order given, into the result's payload, and returns its length.
  size_t fold(const Run& run, const std::vector<Contribution>& parts, int ranks, const Bytes& out, Plugins* plugins = nullptr) const;
  void decode(const Run& run, const Bytes& payload, const Bytes& out, Plugins* plugins = nullptr) const;
  // What `fold` would make of a pair's pushes, if it did not encode that.
  void decode_pair(const Run& run, const std::vector<Contribution>& parts, const Bytes& out) const;
  // What one sender encoded, on its own.
  void decode_push(const Run& run, const Bytes& payload, int sender, const Bytes& out, Plugins* plugins = nullptr) const;

  // A whole tensor in fp32, with the state's momentum and residual. Whoever sends it writes the next residual.
  Bytes widened(const StateView* state, const Bytes& values) const;
  void narrow(const Bytes& floats, const Bytes& out) const;

 private:
  struct Input {
    Bytes payload;
    float weight;
    uint64_t stream;
  };

  std::vector<Input> inputs_of(const Run& run, const std::vector<Contribution>& parts) const;
  Direction direction(const std::optional<Format>& format) const;
  Memory worker_memory(const StateView& state, Range run) const;
  void reduce(const std::vector<Operand>& sources, float divisor, const Bytes& out) const;
  void move_state(const Run& run, const std::vector<Contribution>& parts, const Bytes& out) const;
  size_t convert(const Run& run, std::vector<Input> inputs, const Direction& in, float divisor, const Bytes& out, const Direction& way_out,
                 int64_t sender, const Memory& memory, Plugins* plugins) const;
};

// Zeros if there are no payloads, which is also what a machine without values pushes in effect.
void xor_of(const std::vector<Bytes>& payloads, const Bytes& out);

using LayoutPtr = std::shared_ptr<const Layout>;

}  // namespace psrt
