#include "server_core.h"

#include <cmath>
#include <sstream>

namespace psrt {
namespace {

constexpr size_t kRememberedRounds = 1 << 17;  // how far back a repeated push is recognised

std::string text_of(double scale) {
  std::ostringstream text;
  text.precision(15);
  text << scale;
  return text.str();
}

void check_chunks(const TensorSpec& tensor, Range chunks) {
  if (chunks.empty() || chunks.end > tensor.layout->chunks)
    throw protocol_error(in_quotes(tensor.name) + " has no chunks " + std::to_string(chunks.first) + " to " + std::to_string(chunks.end));
}

void check_offer(const TensorSpec& tensor, const Offer& offer) {
  check_chunks(tensor, offer.chunks);
  if (!std::isfinite(offer.scale) || !offer.scale) throw protocol_error(in_quotes(tensor.name) + " has a loss scale of " + text_of(offer.scale));
}

void check_payload(const TensorSpec& tensor, const Direction& way, const Bytes& payload, Range chunks) {
  try {
    require_size(payload.size, way.measure(payload, chunks));
  } catch (const std::invalid_argument& error) {
    throw protocol_error("a payload of " + in_quotes(tensor.name) + " is corrupt: " + error.what());
  }
}

}  // namespace

void ServerCore::begin_epoch(Topology topology, uint32_t epoch, const std::vector<int>& ranks) {
  topology_ = std::move(topology);
  epoch_ = epoch;
  declarations_ = {};
  recovery_ = Recovery(ranks);
  receipts_ = {};
  names_.clear();
  open_.clear();
  closed_.clear();
  loads_.assign(topology_.size(), {});
  granted_bytes_ = queued_chunks_ = about_to_push_ = 0;
  replies_.clear();
  outgoing_.clear();
}

void ServerCore::forget_state_under(const std::string& prefix) {
  states_.forget_all_under(prefix);
  for (auto entry = residuals_.begin(); entry != residuals_.end();) entry = entry->first.rfind(prefix, 0) ? std::next(entry) : residuals_.erase(entry);
}

void ServerCore::forget_residual(const std::string& name) {
  states_.forget(name);
  residuals_.erase(name);
}

void ServerCore::put_residual(const std::string& name, const std::string& identity, ResidualPart part) {
  if (recovery_.complete()) return;  // too late: folds may be running
  residuals_.try_emplace(name, identity);
  states_.put_residual(name, std::move(part));
}

std::optional<PushHead> ServerCore::on_frame(int rank, const Bytes& header, const Bytes& payload) {
  FrameReader reader(header.view());
  const auto [mark, version, kind, epoch] = reader.get_head();
  if (kind != FrameKind::push && kind != FrameKind::held && kind != FrameKind::needs && kind != FrameKind::ping) throw unexpected(kind);
  if (epoch != epoch_) return {};
  if (rank < 0 || rank >= topology_.size()) throw protocol_error("the sender has no rank");
  if (kind == FrameKind::ping) outgoing_.push_back({rank, {FrameWriter(FrameKind::pong, epoch_).put(reader.get<double>()).frame(), {}}});
  else if (kind == FrameKind::push && recovery_.complete()) return on_push(rank, reader, payload);
  else if (kind != FrameKind::push && !recovery_.complete()) recover(rank, kind, reader, payload);
  return {};
}

std::optional<PushHead> ServerCore::on_push(int rank, FrameReader& reader, const Bytes& payload) {
  const auto head = reader.get<PushHead>();
  receipts_.confirm(rank, head.received);
  first_reply_of_push_ = replies_.size();
  size_t offset = 0, result_bytes = 0;
  for (uint64_t index = 0; index < uint64_t(head.pushed) + head.announced; ++index) {
    const auto offer = reader.get<Offer>();
    const bool pushed = index < head.pushed;
    const size_t length = pushed ? std::max(offer.payload_bytes, 0) : 0;
    if (length > payload.size - offset) throw protocol_error("a payload is shorter than its chunks");
    const Bytes values = length ? payload.part(offset, length) : Bytes();
    offset += length;
    const TensorPtr tensor = declarations_.resolve(rank, offer, reader.get_text());
    if (!tensor) continue;
    check_offer(*tensor, offer);
    if (pushed && (result_bytes += tensor->layout->wider().most_bytes(offer.chunks)) > 2 * kMaxPartitionBytes)
      throw protocol_error("a partition of " + in_quotes(tensor->name) + " is too large");
    if (pushed && offer.payload_bytes >= 0) check_payload(*tensor, tensor->layout->uplink, values, offer.chunks);
    OpenRound* round = round_for(rank, offer, tensor);
    if (!round) continue;
    if (pushed) {
      try {
        accept(*round, rank, offer, values);
      } catch (const std::invalid_argument&) {
        throw protocol_error("a payload of " + in_quotes(tensor->name) + " changed after it had arrived");
      }
    } else {
      const ChunkSet unseen = offer.chunks - (round->folded | round->contributor(topology_.machine_of(rank))->pushed);
      set_announced(*round, rank, offer.id, round->announced[rank].chunks | unseen);
    }
    close_if_idle(*round);
  }
  reader.expect_end();
  if (offset != payload.size) throw protocol_error("a payload is longer than its chunks");
  if (loads_[rank].held_bytes > kMaxWindowBytes + 2 * kMaxPartitionBytes + grant_bytes_)
    throw protocol_error("more bytes are in flight than any window allows");
  if (!head.pushed && !head.announced) outgoing_.push_back({rank, {FrameWriter(FrameKind::stable, epoch_).put(receipts_.stable()).frame(), {}}});
  else if (queued_chunks_) grant();
  return head.pushed ? std::optional(head) : std::nullopt;
}

void ServerCore::recover(int rank, FrameKind kind, FrameReader& reader, const Bytes& payload) {
  if (kind == FrameKind::needs) {
    const auto head = reader.get<NeedsHead>();
    std::vector<Recovery::Need> needs;
    for (uint32_t i = 0; i < head.spans; ++i) {
      const auto span = reader.get<Span>();
      needs.push_back({std::string(reader.get_text()), span});
    }
    recovery_.need(rank, head.held, std::move(needs));
  } else {
    const auto head = reader.get<HeldHead>();
    const TensorPtr tensor = declarations_.parsed(reader.get_text());
    check_chunks(*tensor, head.span.chunks);
    if (head.span.paired && !tensor->layout->pairs()) throw protocol_error("a held result of " + in_quotes(tensor->name) + " cannot be a pair's");
    check_payload(*tensor, tensor->layout->way_back(head.span.paired), payload, head.span.chunks);
    recovery_.hold(rank, head, tensor, payload);
  }
  reader.expect_end();
  if (!recovery_.complete()) return;
  const Recovery finished = std::exchange(recovery_, Recovery());
  try {
    for (const auto& [receiver, span, part] : finished.answers()) send_result(receiver, receipts_.stamp({receiver})[0], {span}, part);
  } catch (const std::invalid_argument& error) {
    throw protocol_error(std::string("a held result is corrupt: ") + error.what());
  }
  // Every resumption follows every answer, so that it becomes stable only after them.
  const std::vector<int> ranks = finished.ranks();
  std::vector<ResultHead> heads = receipts_.stamp(ranks);
  for (size_t i = 0; i < ranks.size(); ++i) {
    heads[i].resumes = true;
    send_result(ranks[i], heads[i], {}, {});
  }
}

void ServerCore::send_result(int rank, ResultHead head, const std::vector<Span>& spans, const Bytes& payload) {
  head.spans = uint32_t(spans.size());
  FrameWriter writer(FrameKind::result, epoch_);
  writer.put(head);
  for (const Span& span : spans) writer.put(span);
  outgoing_.push_back({rank, {writer.frame(), payload}});
}

void ServerCore::fold_done(const Reply& reply) {
  if (reply.epoch != epoch_) return;
  const std::vector<ResultHead> heads = receipts_.stamp(reply.receivers);
  std::vector<Span> spans(reply.folds.size());
  for (size_t receiver = 0; receiver < heads.size(); ++receiver) {
    const bool has_payload = reply.receivers[receiver] == reply.giver;
    for (size_t i = 0; i < spans.size(); ++i) {
      (spans[i] = reply.folds[i].span).id = reply.folds[i].ids[receiver];
      if (has_payload) spans[i].payload_bytes = 0;
    }
    send_result(reply.receivers[receiver], heads[receiver], spans, has_payload ? Bytes() : reply.payload);
  }
}

// Null for a repeat from an earlier round.
OpenRound* ServerCore::round_for(int rank, const Offer& offer, const TensorPtr& tensor) {
  OpenRound* round = reopen(rank, offer, tensor);
  if (!round || offer.round < round->number) return nullptr;
  const bool alike = tensor == round->tensor;
  if ((!alike && tensor->identity != round->tensor->identity) || (offer.step != round->step && offer.round == round->number))
    throw mismatch({round->opener, round->tensor->identity, round->step}, {rank, tensor->identity, offer.step});
  if (offer.round > round->number || !round->contributor(topology_.machine_of(rank)))
    throw protocol_error("round " + std::to_string(offer.round) + " of " + in_quotes(tensor->name) + " is out of turn");
  const auto disagree = [&](const std::string& how) {
    return Error("TensorMismatchError", "ranks disagree about " + in_quotes(tensor->name) + ": rank " + std::to_string(round->opener) + how);
  };
  if (!alike && tensor->declaration != round->tensor->declaration)
    throw disagree(" and rank " + std::to_string(rank) + " encode it differently; install one version of its codec on every machine");
  if (round->state && round->scale != offer.scale)
    throw disagree(" has a loss scale of " + text_of(round->scale) + ", but rank " + std::to_string(rank) + " has " + text_of(offer.scale) +
                   "; -1 means not attached");
  return round;
}

OpenRound* ServerCore::reopen(int rank, const Offer& offer, const TensorPtr& tensor) {
  auto known = names_.find(tensor->name);
  if (known != names_.end() && known->second.open) return &**known->second.open;
  if (known != names_.end() && offer.round < known->second.round) return nullptr;
  if (open_.size() >= kMaxOpenRounds) throw protocol_error("more than " + std::to_string(kMaxOpenRounds) + " tensors are in flight");
  try {
    open_.emplace_back(rank, offer, tensor, topology_.machines_of(tensor->ranks));
  } catch (const std::invalid_argument& error) {
    throw protocol_error("cannot aggregate " + in_quotes(tensor->name) + ": " + error.what());
  }
  if (known == names_.end()) known = names_.try_emplace(tensor->name).first;
  else closed_.erase(known->second.closed);
  known->second.open = std::prev(open_.end());
  OpenRound& round = open_.back();
  round.is_paired = tensor->layout->pairs() && round.contributors.size() == 2 && topology_.pair_of(tensor->ranks);
  if (offer.round == known->second.round) round.folded = std::move(known->second.folded);
  try {
    round.state = state_for(round);
  } catch (const std::bad_alloc&) {
    throw Error("PeerLostError", "a server ran out of memory for the residual of " + in_quotes(tensor->name));
  }
  return &round;
}

std::shared_ptr<const StateView> ServerCore::state_for(const OpenRound& round) {
  const TensorSpec& tensor = *round.tensor;
  const Layout& layout = *tensor.layout;
  RoundState state;
  if (layout.move == StateMove::fetch) {
    state = {states_.kept(tensor.owner, round.step, tensor.lineage), std::make_shared<Snapshot>()};
  } else if (layout.move == StateMove::store) {
    state = {states_.settled(tensor.owner, round.step, tensor.lineage), std::make_shared<Snapshot>()};
    if (!state.view(layout.length).residual.data) state.kept->set_on_host(kResidual, Bytes::zeros(4 * layout.length));
    state.kept->set_scale(round.scale);
  } else if (layout.server_feedback && layout.transcodes()) {
    state = states_.begin(tensor.owner, round.step, round.scale, {layout.length}, tensor.lineage);
  } else {
    return nullptr;
  }
  if (layout.move != StateMove::fetch) residuals_[tensor.owner] = tensor.identity;
  return std::make_shared<StateView>(state.view(layout.length));
}

void ServerCore::close_if_idle(OpenRound& round) {
  if (!round.idle()) return;
  auto& [name, history] = *names_.find(round.tensor->name);
  const auto place = *history.open;
  history = {std::nullopt, closed_.insert(closed_.end(), &name), round.number, std::move(round.folded)};
  open_.erase(place);
  if (closed_.size() > kRememberedRounds) {
    names_.erase(names_.find(*closed_.front()));
    closed_.pop_front();
  }
}

void ServerCore::change_load(int rank, int64_t held_bytes, int64_t held_chunks, int64_t queued_chunks) {
  Load& load = loads_[rank];
  about_to_push_ -= load.about_to_push();
  load = {load.held_bytes + size_t(held_bytes), load.held_chunks + held_chunks, load.queued_chunks + queued_chunks};
  about_to_push_ += load.about_to_push();
  queued_chunks_ += queued_chunks;
}

void ServerCore::set_announced(OpenRound& round, int rank, uint32_t id, ChunkSet chunks) {
  change_load(rank, 0, 0, chunks.count() - round.announced[rank].chunks.count());
  if (chunks.empty()) round.announced.erase(rank);
  else round.announced[rank] = {id, std::move(chunks)};
}

void ServerCore::accept(OpenRound& round, int rank, const Offer& offer, const Bytes& payload) {
  const Layout& layout = *round.tensor->layout;
  Contributor& own = *round.contributor(topology_.machine_of(rank));
  const ChunkSet fresh = offer.chunks - (round.folded | own.pushed);
  own.pushed |= fresh;
  if (const auto announced = round.announced.find(rank); announced != round.announced.end())
    set_announced(round, rank, offer.id, announced->second.chunks - fresh);
  for (const Range run : fresh) {
    std::optional<Bytes> values;
    if (offer.payload_bytes >= 0) values = run == offer.chunks ? payload : layout.uplink.cut(payload, offer.chunks.first, run);
    round.holding += own.pieces.empty();
    own.pieces.push_back({rank, offer.id, run, std::move(values), run.count()});
    change_load(rank, layout.wider().most_bytes(run), run.count(), 0);
  }
  ChunkSet complete = round.complete(fresh);
  if (complete.empty()) return;
  granted_bytes_ -= round.payload_bytes(complete & round.granted);
  round.granted -= complete;
  round.folded |= complete;
  for (Contributor& one : round.contributors) one.pushed -= complete;
  while (!complete.empty()) fold_next(round, complete);
}

// Takes the first of the complete chunks that lie within one piece of each machine.
void ServerCore::fold_next(OpenRound& round, ChunkSet& complete) {
  const Layout& layout = *round.tensor->layout;
  Range run = complete.front();
  for (Contributor& one : round.contributors) run.end = std::min(run.end, one.piece_with(run.first)->chunks.end);
  complete -= run;

  const size_t length = layout.wider().most_bytes(run);
  Fold fold{round.tensor, {round.number, run, 0, 0, true, round.is_paired}, round.step, known_or_one(round.scale), round.state, {}, round.ranks, {}};
  std::vector<int> receivers;
  std::optional<int> giver;
  for (Contributor& one : round.contributors) {
    const auto piece = one.piece_with(run.first);
    if (piece->payload) {
      Bytes values = piece->chunks == run ? std::move(*piece->payload) : layout.uplink.cut(*piece->payload, piece->chunks.first, run);
      fold.contributions.push_back({std::move(values), one.machine.ranks, one.machine.index});
      giver = layout.relays && fold.contributions.size() == 1 ? std::optional(piece->rank) : std::nullopt;
    }
    receivers.push_back(piece->rank);
    fold.ids.push_back(piece->id);
    change_load(piece->rank, -int64_t(length), -int64_t(run.count()), 0);
    if (!(piece->unfolded -= run.count())) one.pieces.erase(piece);
    round.holding -= one.pieces.empty();
  }
  // Ranks that are named must all be there. Among everyone, only a broadcast has one that it cannot do without.
  const bool lacks_root = topology_.has_absent() && (layout.copies || layout.relays) && length && fold.contributions.empty();
  fold.span.whole = (round.tensor->may_shrink || size_t(round.ranks) >= round.tensor->ranks.size()) && !lacks_root;

  const auto suits = [&](const ReplyPtr& reply) {
    return reply->receivers == receivers && reply->giver == giver && reply->uses_plugins == layout.uses_plugin();
  };
  auto reply = std::find_if(replies_.begin() + first_reply_of_push_, replies_.end(), suits);
  if (reply == replies_.end())
    reply = replies_.insert(reply, std::make_shared<Reply>(Reply{epoch_, std::move(receivers), giver, layout.uses_plugin(), false, {}, {}}));
  (*reply)->folds.push_back(std::move(fold));
}

// Breaks the deadlock of windows that are full of different chunks.
// A rank with chunks queued and none held here is about to push anyway, and when all ranks push in one order the
// slowest is always such a rank. So grants cost nothing until the orders differ.
void ServerCore::grant() {
  if (granted_bytes_ > grant_bytes_ / 2 || about_to_push_) return;
  size_t most_held = 1;
  for (const Load& load : loads_) most_held = std::max(most_held, load.held_bytes);
  std::map<int, std::vector<Span>> grants;
  // Chunks that fill a window come first. Granting the rest would overtake the workers' priorities.
  for (const bool only_held : {true, false}) {
    const size_t budget = only_held ? grant_bytes_ : std::min(grant_bytes_, most_held);
    for (auto round = open_.begin(); round != open_.end() && granted_bytes_ < budget; ++round) {
      if (round->announced.empty() || (only_held && !round->holding)) continue;
      const ChunkSet promised = round->promised(topology_);
      const ChunkSet chunks = afford(*round, only_held ? promised & round->held() : promised, budget);
      for (const auto& [rank, announced] : round->announced)
        for (const Range run : chunks & announced.chunks) grants[rank].push_back({round->number, run, announced.id, 0, true, false});
    }
    if (granted_bytes_) break;
  }
  for (const auto& [rank, spans] : grants) {
    FrameWriter writer(FrameKind::grant, epoch_);
    writer.put(uint32_t(spans.size()));
    for (const Span& span : spans) writer.put(span);
    outgoing_.push_back({rank, {writer.frame(), {}}});
  }
}

// Takes as many promised chunks as the budget has room for, rounded up.
ChunkSet ServerCore::afford(OpenRound& round, const ChunkSet& promised, size_t budget) {
  const Direction& wider = round.tensor->layout->wider();
  ChunkSet chunks;
  for (Range run : promised) {
    if (granted_bytes_ >= budget) break;
    run.end = uint32_t(std::min<size_t>(run.end, run.first + (budget - granted_bytes_ + wider.chunk_bytes - 1) / wider.chunk_bytes));
    chunks |= run;
    granted_bytes_ += wider.most_bytes(run);
  }
  round.granted |= chunks;
  return chunks;
}

void ServerCore::check() const {
  const auto expect = [](bool holds, const char* what) {
    if (!holds) throw std::logic_error(std::string("the server's books are wrong: ") + what);
  };
  std::vector<Load> loads(loads_.size());
  size_t granted = 0;
  for (const OpenRound& round : open_) {
    expect(!round.idle(), "an idle round is open");
    expect(round.complete(round.held()).empty(), "a complete chunk was not folded");
    expect((round.folded & (round.held() | round.granted)).empty(), "a folded chunk is held or granted");
    granted += round.payload_bytes(round.granted);
    for (const auto& [rank, announced] : round.announced) loads[rank].queued_chunks += announced.chunks.count();
    for (const Contributor& one : round.contributors)
      for (const Piece& piece : one.pieces) {
        expect((one.pushed & piece.chunks).count() == piece.unfolded, "a piece's chunks are miscounted");
        loads[piece.rank].held_chunks += piece.unfolded;
        loads[piece.rank].held_bytes += round.payload_bytes(one.pushed & piece.chunks);
      }
  }
  expect(granted == granted_bytes_, "granted bytes");
  for (size_t rank = 0; rank < loads.size(); ++rank) {
    const Load &counted = loads[rank], &booked = loads_[rank];
    expect(counted.held_bytes == booked.held_bytes && counted.held_chunks == booked.held_chunks, "held chunks");
    expect(counted.queued_chunks == booked.queued_chunks, "announced chunks");
  }
}

}  // namespace psrt
