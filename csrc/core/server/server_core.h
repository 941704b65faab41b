// The server as a state machine: frames in; folds and frames out. It has no sockets, threads or clocks.
#pragma once

#include <list>
#include <utility>

#include "declarations.h"
#include "open_round.h"
#include "receipts.h"
#include "recovery.h"
#include "reply.h"

namespace psrt {

constexpr size_t kGrantBytes = 4 << 20, kMaxOpenRounds = 1 << 18;

class ServerCore {
 public:
  struct Outgoing {
    int rank;
    Message message;
  };

  explicit ServerCore(size_t grant_bytes = kGrantBytes) : grant_bytes_(grant_bytes) { begin_epoch(Topology(), 0, {}); }

  // Forgets every round: `ranks` will say what they hold and lack. No earlier fold may still be running.
  void begin_epoch(Topology topology, uint32_t epoch, const std::vector<int>& ranks);
  // Throws a TensorMismatchError or a ProtocolError, after which the job cannot go on. Returns the head of a partition.
  std::optional<PushHead> on_frame(int rank, const Bytes& header, const Bytes& payload);
  // Run each, and pass it to `fold_done`, in any order.
  std::vector<ReplyPtr> take_folds() { return std::exchange(replies_, {}); }
  void fold_done(const Reply& reply);
  void forget_state_under(const std::string& prefix);
  std::vector<Outgoing> drain() { return std::exchange(outgoing_, {}); }

  // When chunks move, so do their residuals, before the workers recover. This has each tensor's identity by its name.
  const std::unordered_map<std::string, std::string>& residuals() const { return residuals_; }
  void forget_residual(const std::string& name);
  std::optional<ResidualPart> take_residual(const std::string& name, size_t length, size_t first, size_t end) {
    return states_.take_residual(name, length, first, end);
  }
  void put_residual(const std::string& name, const std::string& identity, ResidualPart part);

  uint32_t epoch() const { return epoch_; }
  bool idle() const { return open_.empty() && !granted_bytes_; }
  size_t held_bytes(int rank) const { return loads_.at(rank).held_bytes; }
  // Throws std::logic_error if the books disagree with the rounds.
  void check() const;

 private:
  struct Load {
    size_t held_bytes = 0;  // pushed, and waiting for other machines
    int64_t held_chunks = 0;
    int64_t queued_chunks = 0;  // announced, and not yet pushed

    bool about_to_push() const { return queued_chunks && !held_chunks; }
  };

  // A name's open round, or what is needed to recognise a repeated push of its last.
  struct History {
    std::optional<std::list<OpenRound>::iterator> open;
    std::list<const std::string*>::iterator closed;
    uint64_t round = 0;
    ChunkSet folded;
  };

  std::optional<PushHead> on_push(int rank, FrameReader& reader, const Bytes& payload);
  void recover(int rank, FrameKind kind, FrameReader& reader, const Bytes& payload);
  void send_result(int rank, ResultHead head, const std::vector<Span>& spans, const Bytes& payload);

  OpenRound* round_for(int rank, const Offer& offer, const TensorPtr& tensor);
  OpenRound* reopen(int rank, const Offer& offer, const TensorPtr& tensor);
  std::shared_ptr<const StateView> state_for(const OpenRound& round);
  void close_if_idle(OpenRound& round);

  void change_load(int rank, int64_t held_bytes, int64_t held_chunks, int64_t queued_chunks);
  void set_announced(OpenRound& round, int rank, uint32_t id, ChunkSet chunks);
  void accept(OpenRound& round, int rank, const Offer& offer, const Bytes& payload);
  void fold_next(OpenRound& round, ChunkSet& complete);
  void grant();
  ChunkSet afford(OpenRound& round, const ChunkSet& promised, size_t budget);

  const size_t grant_bytes_;
  Topology topology_;
  uint32_t epoch_ = 0;
  StateStore states_;
  std::unordered_map<std::string, std::string> residuals_;
  Declarations declarations_;
  Recovery recovery_;
  Receipts receipts_;

  std::unordered_map<std::string, History> names_;
  std::list<OpenRound> open_;             // oldest first
  std::list<const std::string*> closed_;  // the same
  std::vector<Load> loads_;               // by rank
  int64_t queued_chunks_ = 0, about_to_push_ = 0;
  size_t granted_bytes_ = 0;

  std::vector<ReplyPtr> replies_;
  size_t first_reply_of_push_ = 0;
  std::vector<Outgoing> outgoing_;
};

}  // namespace psrt
