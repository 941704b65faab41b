// libzmq buffers any frame up to its socket's limit, even before a handshake. So the limit is low, and long messages are cut.
#pragma once

#include "../core/frames.h"

namespace psrt {

constexpr size_t kPieceBytes = 256 << 10;

inline std::vector<Bytes> frames_of(const Bytes& header, const Bytes& payload, bool in_pieces) {
  if (!in_pieces || std::max(header.size, payload.size) <= kPieceBytes) return payload.size ? std::vector{header, payload} : std::vector{header};
  std::vector<Bytes> frames{FrameWriter(FrameKind::pieces, 0).put(uint64_t(header.size)).frame()};
  for (const Bytes& whole : {header, payload})
    for (size_t start = 0; start < whole.size; start += kPieceBytes) frames.push_back(whole.part(start, std::min(kPieceBytes, whole.size - start)));
  return frames;
}

// Frames that are no pieces come back as they are.
inline std::vector<Bytes> joined(std::vector<Bytes> frames) {
  const std::string head = FrameWriter(FrameKind::pieces, 0).bytes();
  if (frames[0].size != head.size() + sizeof(uint64_t) || frames[0].view().substr(0, head.size()) != head) return frames;
  const auto header_bytes = FrameReader(frames[0].view().substr(head.size())).get<uint64_t>();
  Payload header, payload;
  for (size_t i = 1; i < frames.size(); ++i) (header.size < header_bytes ? header : payload).append(std::move(frames[i]));
  return {header.joined(), payload.joined()};
}

}  // namespace psrt
