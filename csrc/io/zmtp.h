// ZeroMQ's wire protocol, ZMTP 3.0 with the NULL mechanism, as bytes in and messages out.
#pragma once

#include <strings.h>
#include <sys/uio.h>

#include <array>
#include <deque>
#include <optional>
#include <utility>

#include "../core/frames.h"

namespace psrt::zmtp {

constexpr uint8_t kMore = 1, kLong = 2, kCommand = 4;
constexpr size_t kGreetingBytes = 64, kLongPrefixBytes = 9, kMaxFrames = 8, kMaxFrameBytes = 2 * kMaxPartitionBytes;
constexpr size_t kMaxStrangerBytes = 4096, kReadAheadBytes = 4096;
constexpr std::string_view kReady = "\5READY";

inline std::string prefix(uint8_t flags, size_t length) {
  if (length <= 255) return {char(flags), char(length)};
  std::string bytes(1, char(flags | kLong));
  for (int shift = 56; shift >= 0; shift -= 8) bytes += char(length >> shift);
  return bytes;
}

inline std::string greeting(std::string_view socket_type, std::string_view identity) {
  std::string bytes(kGreetingBytes, 0), ready(kReady);
  bytes[0] = '\xff', bytes[9] = '\x7f', bytes[10] = 3;
  bytes.replace(12, 4, "NULL");
  for (const auto& [name, value] : {std::pair<std::string_view, std::string_view>{"Socket-Type", socket_type}, {"Identity", identity}})
    ready.append(1, char(name.size())).append(name).append(3, 0).append(1, char(value.size())).append(value);
  return bytes + prefix(kCommand, ready.size()) + ready;
}

class Decoder {
 public:
  Decoder() { begin_frame(kCommand, kGreetingBytes); }

  std::deque<std::vector<Bytes>> messages;
  std::optional<std::string> peer;  // its identity, which may be empty, once the handshake is over
  bool broken = false, peer_encrypts = false;
  bool trusts_peer = true;  // otherwise the prefix of a long frame breaks the connection

  // Where the next bytes go: into the open frame, and a little beyond for the next one's prefix.
  std::array<iovec, 2> room() { return {{{frame_.data + filled_, lacking()}, {ahead_ + ahead_bytes_, kReadAheadBytes - ahead_bytes_}}}; }
  size_t lacking() const { return frame_.size - filled_; }

  // Leaves less than a prefix in `ahead_`, and nothing while a frame is open.
  void received(size_t bytes) {
    const size_t of_frame = std::min(bytes, lacking());
    filled_ += of_frame;
    const uint8_t *next = ahead_, *end = ahead_ + ahead_bytes_ + (bytes - of_frame);
    while (!broken) {
      if (frame_.data) {
        const size_t taken = std::min<size_t>(end - next, lacking());
        std::memcpy(frame_.data + filled_, next, taken);
        next += taken;
        if ((filled_ += taken) < frame_.size) break;
        end_frame();
      }
      const size_t prefix_bytes = next < end && *next & kLong ? kLongPrefixBytes : 2;
      if (broken || size_t(end - next) < prefix_bytes) break;
      uint64_t length = 0;
      for (size_t i = 1; i < prefix_bytes; ++i) length = length << 8 | next[i];
      broken = length > (peer && trusts_peer ? kMaxFrameBytes : kMaxStrangerBytes) || frames_.size() >= kMaxFrames;
      if (!broken) begin_frame(*next, length);
      next += prefix_bytes;
    }
    std::memmove(ahead_, next, ahead_bytes_ = end - next);
  }

 private:
  void begin_frame(uint8_t flags, size_t length) {
    flags_ = flags;
    frame_ = Bytes::allocate(length);
  }

  void end_frame() {
    const Bytes frame = std::exchange(frame_, {});
    filled_ = 0;
    if (!peer) return shake_hands(flags_ & kCommand ? frame.view() : std::string_view());
    if (flags_ & kCommand) return;
    frames_.push_back(frame);
    if (!(flags_ & kMore)) messages.push_back(std::exchange(frames_, {}));
  }

  void shake_hands(std::string_view bytes) {
    if (!std::exchange(greeted_, true)) {
      peer_encrypts = bytes.substr(12, 5) == "CURVE";
      broken = bytes[0] != '\xff' || uint8_t(bytes[10]) < 3 || bytes.substr(12, 20) != greeting("", "").substr(12, 20);
      return;
    }
    if ((broken = bytes.substr(0, kReady.size()) != kReady)) return;
    peer.emplace();
    for (bytes.remove_prefix(kReady.size()); !bytes.empty() && bytes.size() >= 5u + uint8_t(bytes[0]);) {
      const std::string_view name = bytes.substr(1, uint8_t(bytes[0]));
      size_t length = 0;
      for (const char byte : bytes.substr(1 + name.size(), 4)) length = length << 8 | uint8_t(byte);
      const std::string_view value = bytes.substr(5 + name.size(), length);
      if (name.size() == 8 && !strncasecmp(name.data(), "identity", 8)) peer = value.substr(0, 255);
      bytes.remove_prefix(5 + name.size() + value.size());
    }
  }

  std::vector<Bytes> frames_;
  Bytes frame_;
  size_t filled_ = 0, ahead_bytes_ = 0;
  uint8_t flags_ = 0, ahead_[kReadAheadBytes];
  bool greeted_ = false;
};

}  // namespace psrt::zmtp
