// The data protocol's wire contract: little-endian records, in a header frame that the payload's frame follows.
// Any change to it raises kProtocolVersion, which control messages carry too.
#pragma once

#include <cstring>
#include <string>
#include <type_traits>

#include "bytes.h"
#include "chunk_set.h"
#include "errors.h"

namespace psrt {

constexpr uint8_t kProtocolVersion = 15;
constexpr uint8_t kDataMark = 0xc1;  // no msgpack value starts with it
constexpr size_t kMaxHeaderBytes = 32 << 20, kMaxPartitionBytes = 64 << 20, kMaxWindowBytes = 256 << 20;
constexpr uint64_t kRoundsPerOperation = 4;  // numbers set aside for its stages

// "text" is a 32-bit length and that many bytes.
enum class FrameKind : uint16_t {
  push,    // PushHead; for each pushed and then each announced offer, Offer and its tensor's declaration as text
  result,  // ResultHead; Spans, whose payloads follow each other
  grant,   // a 32-bit count; Spans to push now, whatever the window says
  stable,  // 64 bits: the answer to a push of nothing
  held,    // HeldHead; the declaration as text. A result from an earlier epoch that some machine may lack
  needs,   // NeedsHead; for each run that was pushed and has no result, Span and the name as text
  ping,    // the sender's time, as a double
  pong,    // the same, returned
  report,  // local_order.h: to a machine's local rank 0
  order,   // local_order.h: from it
  shared,  // io/shared_slots.h: where the payload is; the message's own header is the second frame
  echo,    // io/sockets.h: any payload, which the peer's I/O thread returns
  echoed,  // the same, returned
  pieces,  // io/pieces.h: the size of a header. Further frames have that header and then the payload
};

struct FrameHead {
  uint8_t mark, version;
  FrameKind kind;
  uint32_t epoch;
};

struct PushHead {
  uint64_t received;  // results of this epoch, without a gap
  uint64_t trace;     // its number in the sender's trace, or 0
  uint32_t pushed, announced;
};

// Some chunks of one round. `id` is the sender's number for the name. The declaration is empty once the server has it.
struct Offer {
  uint64_t round;
  int64_t step;  // how many of the tensor's earlier steps were kept
  double scale;  // the step's loss scale, by which a server corrects its residual
  Range chunks;
  uint32_t id;
  int32_t payload_bytes;  // negative if the machine contributes no values
};

// The same, on the way back. `id` is the worker's.
struct Span {
  uint64_t round;
  Range chunks;
  uint32_t id;
  uint32_t payload_bytes : 30;
  uint32_t whole : 1;   // no rank that the result needed has died
  uint32_t paired : 1;  // the payload is the XOR of two machines' pushes
};

struct ResultHead {
  uint64_t number;  // among this epoch's results for the receiver, from 1
  uint64_t serial;  // among all of the server's in this epoch
  uint64_t stable;  // all results with lower serials have reached all their receivers
  uint32_t spans;
  uint32_t resumes;  // the recovery is over: push again whatever is still unanswered
};

struct HeldHead {
  uint64_t number;
  Span span;
};

struct NeedsHead {
  uint32_t held;  // how many held results go with this
  uint32_t spans;
};

static_assert(sizeof(FrameHead) == 8 && sizeof(Offer) == 40 && sizeof(Span) == 24 && sizeof(ResultHead) == 32);

struct Message {
  Bytes header;
  Payload payload;

  size_t size() const { return header.size + payload.size; }
};

inline bool is_data_frame(const Bytes& header) { return header.size && header.data[0] == kDataMark; }

// Of a frame that this process made, for its log.
inline const char* kind_of(const Bytes& header) {
  constexpr const char* names[] = {"Push", "Result", "Grant", "Stable", "Held", "Needs", "Ping", "Pong", "Report", "Order", "Shared", "Echo", "Echoed"};
  return is_data_frame(header) ? names[header.data[offsetof(FrameHead, kind)]] : "a control message";
}

class FrameWriter {
 public:
  FrameWriter() = default;
  FrameWriter(FrameKind kind, uint32_t epoch) { put(FrameHead{kDataMark, kProtocolVersion, kind, epoch}); }

  template <class Record>
  FrameWriter& put(const Record& record) {
    static_assert(std::is_trivially_copyable_v<Record>);
    bytes_.append(reinterpret_cast<const char*>(&record), sizeof record);
    return *this;
  }

  FrameWriter& put_text(std::string_view text) {
    put(uint32_t(text.size())).bytes_.append(text);
    return *this;
  }

  const std::string& bytes() const { return bytes_; }
  Bytes frame() const { return Bytes::copy_of(bytes_); }

 private:
  std::string bytes_;
};

// Throws a ProtocolError rather than read past the end.
class FrameReader {
 public:
  explicit FrameReader(std::string_view bytes) : rest_(bytes) {}

  template <class Record>
  Record get() {
    Record record;
    std::memcpy(static_cast<void*>(&record), take(sizeof record).data(), sizeof record);
    return record;
  }

  std::string_view get_text() { return take(get<uint32_t>()); }

  FrameHead get_head() {
    if (rest_.size() > kMaxHeaderBytes) throw protocol_error("a message exceeds the limit of 32 MiB");
    const auto head = get<FrameHead>();
    if (head.mark != kDataMark) throw protocol_error("malformed message (it is no data frame)");
    if (head.version != kProtocolVersion)
      throw protocol_error("the peer speaks protocol version " + std::to_string(head.version) + " and this process version " +
                           std::to_string(kProtocolVersion) + ": install one psrt release on every machine");
    return head;
  }

  void expect_end() const {
    if (!rest_.empty()) throw protocol_error("malformed message (it is longer than its fields)");
  }

 private:
  std::string_view take(size_t bytes) {
    if (bytes > rest_.size()) throw protocol_error("malformed message (it ends inside a field)");
    const std::string_view taken = rest_.substr(0, bytes);
    rest_.remove_prefix(bytes);
    return taken;
  }

  std::string_view rest_;
};

inline Error unexpected(FrameKind kind) { return protocol_error("an unexpected message of kind " + std::to_string(int(kind))); }

}  // namespace psrt
