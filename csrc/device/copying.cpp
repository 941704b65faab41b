#include "copying.h"

#include <tuple>

namespace psrt::device {

Copying::Copying(TaskPtr task) : TaskProgram(task), kind_(task->kind) {
  for (const OperationPtr& operation : operations())
    if (!goes_to_device() || operation->transfer.whole) pieces_.push_back(piece_of(*operation));
  const auto place = [](const Piece& piece) { return std::tuple(piece.buffer, piece.dtype, piece.elements.first); };
  std::sort(pieces_.begin(), pieces_.end(), [&](const Piece& one, const Piece& other) { return place(one) < place(other); });

  for (auto piece = pieces_.begin(); piece != pieces_.end();) {
    Strip strip{piece->buffer, piece->dtype, sizes()[goes_to_device() ? kInput : kOutput]};
    std::vector<Bytes> input;
    size_t bytes = 0;
    for (; piece != pieces_.end() && piece->buffer == strip.buffer && piece->dtype == strip.dtype; ++piece) {
      piece->start = strip.start + std::exchange(bytes, bytes + piece->bytes());
      const auto [first, count] = piece->elements;
      if (!count) continue;
      if (!strip.edges.empty() && strip.edges.back() == first) strip.edges.back() += count;
      else strip.edges.insert(strip.edges.end(), {first, first + count});
      if (goes_to_device()) add_input(*piece, input);
    }
    goes_to_device() ? upload(input) : reserve(kOutput, bytes);
    if (bytes) strips_.push_back(std::move(strip));
  }
}

Copying::Piece Copying::piece_of(Operation& operation) const {
  const Resident& resident = *operation.resident;
  const Layout& layout = operation.layout();
  const Direction& way = kind_ == Task::Kind::encode ? layout.uplink : kind_ == Task::Kind::decode ? layout.downlink : layout.plain;
  // Of a whole result only the share goes back, since the ranks gather anyway.
  if (resident.share && (goes_to_device() || operation.is_reduced()))
    return {&operation, Buffer::share, way.format.kind, {resident.share->offset, own_share(operation).count}};
  if (goes_to_device()) return {&operation, Buffer::target, way.format.kind, {resident.target.offset, layout.length}};
  return {&operation, Buffer::source, way.format.kind, {resident.source.offset, layout.length}};
}

void Copying::add_input(const Piece& piece, std::vector<Bytes>& input) const {
  Operation& operation = *piece.operation;
  if (kind_ == Task::Kind::from_host) {
    const size_t first = piece.buffer == Buffer::share && !operation.is_reduced() ? own_share(operation).first : 0;
    return input.push_back(operation.target->part(first * item_bytes(piece.dtype), piece.bytes()));
  }
  size_t bytes = 0;
  for (const Transfer::Result& result : sorted_results(operation)) bytes += input.emplace_back(result.payload).size;
  if (bytes != piece.bytes()) throw corrupt_result(operation, "its length is not that of its chunks");
}

void Copying::finish(const Bytes& output) {
  for (const Piece& piece : pieces_) {
    Operation& operation = *piece.operation;
    Transfer& transfer = operation.transfer;
    if (kind_ == Task::Kind::to_host) {
      operation.source = operation.target = output.part(piece.start, piece.bytes());
    } else if (kind_ == Task::Kind::encode) {
      transfer.payload = output.part(piece.start, piece.bytes());
    } else if (kind_ == Task::Kind::decode && operation.checks_finite) {
      for (const auto& [chunks, payload, second] : transfer.results) transfer.finite &= kernels().all_finite(piece.dtype, payload.data, payload.size / item_bytes(piece.dtype));
    } else if (kind_ == Task::Kind::from_host && operation.outer) {  // thc's sum is in fp32, and may overflow the tensor's dtype
      const Layout& layout = *operation.outer->layout;
      const Bytes narrowed = Bytes::allocate(layout.dense_bytes);
      layout.narrow(*operation.target, narrowed);
      operation.finite &= layout.is_finite(narrowed);
    }
  }
}

}  // namespace psrt::device
