// The tasks that need no kernel: moves between a device and the host, and codecs that only cast.
#pragma once

#include "task_programs.h"

namespace psrt::device {

// It has no launches. In their place, the caller copies each strip between the program's memory and a buffer.
class Copying : public TaskProgram {
 public:
  enum class Buffer { source, target, share };

  // Runs of one buffer's elements. In the program's memory they lie end to end, in `dtype`.
  struct Strip {
    Buffer buffer;
    Kind dtype;
    size_t start = 0;           // in bytes. The input and the output both start at 0, since only one of them exists
    std::vector<size_t> edges{};  // where each run starts and ends in the buffer
  };

  // Throws a ProtocolError for a corrupt result.
  explicit Copying(TaskPtr task);

  bool goes_to_device() const { return kind_ == Task::Kind::decode || kind_ == Task::Kind::from_host; }
  const std::vector<Strip>& strips() const { return strips_; }
  void finish(const Bytes& output) override;

 private:
  // One operation's run.
  struct Piece {
    Operation* operation;
    Buffer buffer;
    Kind dtype;
    Elements elements;
    size_t start = 0;

    size_t bytes() const { return elements.count * item_bytes(dtype); }
  };

  Piece piece_of(Operation& operation) const;
  void add_input(const Piece& piece, std::vector<Bytes>& input) const;

  const Task::Kind kind_;
  std::vector<Piece> pieces_;
  std::vector<Strip> strips_;
};

}  // namespace psrt::device
