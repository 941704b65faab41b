#include "sockets.h"

#include <random>

#include "libzmq_socket.h"
#include "stream.h"

namespace psrt {
namespace {

// Where the payload is, if the first frame says so.
std::optional<SharedSlots::Location> location_in(const Bytes& frame) {
  const std::string head = FrameWriter(FrameKind::shared, 0).bytes();
  if (frame.size != head.size() + sizeof(SharedSlots::Location) || frame.view().substr(0, head.size()) != head) return {};
  return FrameReader(frame.view().substr(head.size())).get<SharedSlots::Location>();
}

bool is_bare(const Bytes& frame, FrameKind kind) {
  const FrameHead head{kDataMark, kProtocolVersion, kind, 0};
  return frame.size == sizeof head && !std::memcmp(frame.data, &head, sizeof head);
}

}  // namespace

Sockets::Sockets(Handler& handler, EventQueue& events, SocketSettings settings) : settings(settings), handler_(handler), events_(events) {
  const auto on_turn = [this](double woke) { return events_.failed() ? 1 : handler_.on_turn(woke); };
  while (loops_.size() < std::max<size_t>(1, settings.threads)) loops_.push_back(std::make_unique<Loop>(on_turn, [this] { events_.fail(); }));
}

void Sockets::start(const char* thread_name) {
  for (const auto& loop : loops_) loop->start(thread_name);
}

void Sockets::stop() {
  for (const auto& loop : loops_) loop->stop();
  for (const auto& loop : loops_) {
    for (const auto& source : loop->sources())
      if (const auto carrier = std::dynamic_pointer_cast<Carrier>(source)) carrier->close();
    loop->clear();
  }
  const std::lock_guard lock(mutex_);
  for (const auto& [peer, entry] : std::exchange(links_, {})) entry.link->use(nullptr, Link::State::down);
  router_ = nullptr;
}

Loop& Sockets::least_busy_loop() {
  // From the last, since the first also listens.
  return **std::min_element(loops_.rbegin(), loops_.rend(), [](const auto& a, const auto& b) { return a->size() < b->size(); });
}

void Sockets::listen(Descriptor listener) { loops_[0]->add(std::make_shared<Listener>(*this, *loops_[0], std::move(listener)), EPOLLIN); }

void Sockets::connect(const LinkPtr& link, Descriptor socket, const std::string& identity) {
  Stream::open(*this, std::move(socket), link, identity);
}

void Sockets::adopt(const std::string& library, void* socket, const LinkPtr& dealer) {
  const auto carrier = std::make_shared<LibzmqSocket>(*this, *loops_[0], library, socket, dealer);
  if (dealer) {
    dealer->use(carrier, Link::State::up);
  } else {
    const std::lock_guard lock(mutex_);
    router_ = carrier;
  }
  loops_[0]->add(carrier, EPOLLIN | EPOLLET);
  loops_[0]->look_soon();
}

// A job with a token has a libzmq router only if it encrypts, and then libzmq has checked the peer.
LinkPtr Sockets::new_link(const std::string& peer, bool dials) {
  const auto link = std::make_shared<Link>(peer, dials, dials || router_ || settings.trusts_strangers, settings.logs_messages);
  if (router_) link->use(router_, Link::State::up);
  return link;
}

LinkPtr Sockets::keep(const std::string& peer, bool dials) {
  const std::lock_guard lock(mutex_);
  Entry& entry = links_[peer];
  if (!entry.link) entry.link = new_link(peer, dials);
  entry.kept = true;
  return entry.link;
}

void Sockets::forget(const std::string& peer) {
  const std::lock_guard lock(mutex_);
  const auto found = links_.find(peer);
  if (found == links_.end()) return;
  found->second.link->number = -1;
  if (const auto carrier = found->second.link->use(nullptr, Link::State::down); carrier && carrier != router_) carrier->close();
  links_.erase(found);
}

LinkPtr Sockets::routed(const std::string& peer) {
  const std::lock_guard lock(mutex_);
  if (const auto found = links_.find(peer); found != links_.end()) return found->second.link;
  return new_link(peer, false);
}

bool Sockets::send(const std::string& peer, Message message) {
  const LinkPtr link = routed(peer);
  link->send(std::move(message));
  return link->last_send_left;
}

LinkPtr Sockets::on_connected(const std::string& peer, const std::shared_ptr<Carrier>& carrier) {
  std::string name = peer;
  // As libzmq names a peer that has no identity. No other may guess it, since Python trusts names.
  if (name.empty()) {
    std::random_device entropy;
    for (name.assign(1, 0); name.size() < 17;) name += char(entropy());
  }
  const std::lock_guard lock(mutex_);
  Entry& entry = links_[name];
  if (!entry.link) entry.link = new_link(name, false);
  // It may have dialled again before this side noticed the loss.
  if (const auto old = entry.link->use(carrier, Link::State::up)) old->close();
  return entry.link;
}

void Sockets::on_ended(const LinkPtr& link, const Carrier* carrier) {
  const std::lock_guard lock(mutex_);
  link->lose(carrier);
  const auto found = links_.find(link->name);
  if (found != links_.end() && !found->second.kept && found->second.link->state() == Link::State::down) links_.erase(found);
}

bool Sockets::deliver(const LinkPtr& link, std::vector<Bytes> frames) {
  if (events_.failed()) return true;
  try {
    const bool is_member = link->number >= 0;
    if (frames.size() > 2) frames = {Bytes()};  // which Python refuses, as it does any malformed message
    frames.resize(2);
    if (const auto location = is_member ? location_in(frames[0]) : std::nullopt) {
      std::optional<Bytes> payload = link->shared.take(*location);
      if (!payload) return true;
      frames = {frames[1], std::move(*payload)};
    }
    if (is_bare(frames[0], FrameKind::echoed)) ++link->echoes;
    else if (is_bare(frames[0], FrameKind::echo) && link->trusted) link->send({FrameWriter(FrameKind::echoed, 0).frame(), frames[1]});
    else if (is_member && is_data_frame(frames[0])) handler_.on_data(link, frames[0], frames[1]);
    else return events_.add({link->name, std::move(frames[0]), std::move(frames[1])});
  } catch (...) {
    events_.fail();
  }
  return true;
}

std::vector<Received> Sockets::take_messages() {
  events_.throw_failure();
  auto [messages, was_full] = events_.take_messages();
  for (size_t i = 0; was_full && i < loops_.size(); ++i) loops_[i]->look_soon();
  return std::move(messages);
}

}  // namespace psrt
