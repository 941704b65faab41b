// Folds that make one result. They are safe on any thread: no two write the same chunks.
#pragma once

#include <functional>

#include "../frames.h"
#include "../tensor_spec.h"

namespace psrt {

struct Fold {
  TensorPtr tensor;
  Span span;
  int64_t step;
  double loss_scale;
  std::shared_ptr<const StateView> state;
  std::vector<Contribution> contributions;  // in rank order
  int ranks;
  std::vector<uint32_t> ids;  // the receivers' for the name

  size_t most_bytes() const { return tensor->layout->way_back(span.paired).most_bytes(span.chunks); }

  // Returns the bytes written.
  size_t run(const Bytes& out, Plugins* plugins) const {
    if (!span.paired) return tensor->layout->fold({tensor->name, step, span.chunks, state.get(), loss_scale, {}}, contributions, ranks, out, plugins);
    std::vector<Bytes> pushes;
    for (const Contribution& one : contributions) pushes.push_back(one.payload);
    xor_of(pushes, out);
    return out.size;
  }
};

struct Reply {
  using PluginFinder = std::function<std::unique_ptr<Plugins>(const Fold&)>;

  uint32_t epoch;
  std::vector<int> receivers;
  std::optional<int> giver;  // of a relay: the receiver that has the payload already
  bool uses_plugins, traced;
  std::vector<Fold> folds;
  Bytes payload;  // everyone gets the same bytes

  // In elements of a plain sum, which takes a quarter of a codec's time.
  size_t work() const {
    size_t sum = 0;
    for (const Fold& fold : folds) {
      const Layout& layout = *fold.tensor->layout;
      sum += layout.elements(fold.span.chunks) * std::max<size_t>(1, fold.contributions.size()) * (layout.transcodes() && !fold.span.paired && !layout.relays ? 4 : 1);
    }
    return sum;
  }

  void run(const PluginFinder& find_plugins = nullptr) {
    size_t room = 0, length = 0;
    for (const Fold& fold : folds) room += fold.most_bytes();
    const Bytes out = Bytes::allocate(room);
    for (Fold& fold : folds) {
      const std::unique_ptr<Plugins> plugins = uses_plugins && find_plugins ? find_plugins(fold) : nullptr;
      try {
        length += fold.span.payload_bytes = uint32_t(fold.run(out.part(length, fold.most_bytes()), plugins.get()));
      } catch (const std::invalid_argument& error) {
        throw protocol_error("a payload of " + in_quotes(fold.tensor->name) + " is corrupt: " + error.what());
      }
      fold.contributions.clear();
    }
    payload = out.part(0, length);
  }
};

using ReplyPtr = std::shared_ptr<Reply>;

}  // namespace psrt
