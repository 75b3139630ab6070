#include "client/nccl/connector.h"

#include <netinet/tcp.h>
#include <pthread.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/random.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <span>
#include <thread>
#include <utility>

#include "client/nccl/errors.h"
#include "client/nccl/receiver.h"
#include "client/nccl/sender.h"

namespace rdmareg::nccl {
namespace {

// Keys in the epoll set. Links have those that follow.
enum : uint64_t { kListenerKey, kWakeupKey, kFirstLinkKey };

// Generous, since each side may have a thousand handshakes queued behind a busy daemon.
constexpr std::chrono::seconds kHandshakeTime{120};
// The end of a socket may overtake the NIC's acknowledgement of our last write.
constexpr std::chrono::milliseconds kClosingTime{500};
// Of sockets that have not presented a token. Beyond that the oldest is closed.
constexpr int kMaxUnknownPeers = 256;

constexpr int kSocketType = SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC;

bool SameToken(const Ticket& a, const Ticket& b) {
  volatile uint8_t difference = 0;
  for (size_t i = 0; i < a.token.size(); ++i) difference = difference | (a.token[i] ^ b.token[i]);
  return difference == 0;
}

Status PeerLeft() {
  return Error(RDMAREG_PEER,
               "the peer has exited, failed or refused the connection; the cause is in that "
               "rank's log");
}

Status Unreachable(int error, const SocketAddress& peer) {
  return {RDMAREG_PEER, SystemError(RDMAREG_PEER, error, "reach " + peer.ToString()).message() +
                            "; check that the rank is alive, and that NCCL_SOCKET_IFNAME names an "
                            "interface on which the ranks reach each other"};
}

// Our few bytes always fit a socket's buffer.
Status Send(const UniqueFd& socket, const void* data, size_t size) {
  const bool sent = send(socket.get(), data, size, MSG_NOSIGNAL) == static_cast<ssize_t>(size);
  return sent ? Status() : PeerLeft();
}

}  // namespace

Connector::Connector(Settings settings, std::shared_ptr<Session> session)
    : settings_(std::move(settings)),
      regions_(std::make_shared<Regions>(std::move(session))),
      next_key_(kFirstLinkKey) {}

Result<Connector*> Connector::Start(const Settings& settings, std::shared_ptr<Session> session) {
  std::unique_ptr<Connector> connector(new Connector(settings, std::move(session)));
  RETURN_IF_FAILED(connector->OpenSockets());
  std::thread(&Connector::Run, connector.get()).detach();
  Inform("handshakes go through %s", connector->address_.ToString().c_str());
  return connector.release();
}

Status Connector::OpenSockets() {
  const Result<SocketAddress> chosen = SocketAddress::Choose(settings_);
  RETURN_IF_FAILED(chosen.status());
  address_ = *chosen;
  socklen_t size = address_.size();
  listener_.Reset(socket(address_.any.sa_family, kSocketType, 0));
  if (!listener_ || bind(listener_.get(), &address_.any, size) != 0 ||
      listen(listener_.get(), INT32_MAX) != 0 ||
      getsockname(listener_.get(), &address_.any, &size) != 0) {
    const int error = errno;
    return SystemError(RDMAREG_EXHAUSTED, error, "listen on " + address_.host());
  }
  // The kernel then keeps silent peers to itself, so that ranks do not wait among the unknown.
  const int seconds = kHandshakeTime.count();
  setsockopt(listener_.get(), IPPROTO_TCP, TCP_DEFER_ACCEPT, &seconds, sizeof seconds);

  epoll_.Reset(epoll_create1(EPOLL_CLOEXEC));
  if (epoll_) wakeup_.Reset(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
  if (!wakeup_) return SystemError(RDMAREG_EXHAUSTED, errno, "wait for sockets");
  RETURN_IF_FAILED(Watch(EPOLL_CTL_ADD, listener_.get(), EPOLLIN, kListenerKey));
  return Watch(EPOLL_CTL_ADD, wakeup_.get(), EPOLLIN, kWakeupKey);
}

Result<Handle> Connector::Listen(const Nic& nic) {
  Handle handle{.address = address_};
  if (getentropy(&handle.ticket, sizeof handle.ticket) != 0) {
    return SystemError(RDMAREG_EXHAUSTED, errno, "make a random token");
  }
  const std::lock_guard lock(mutex_);
  listening_[handle.ticket.id] = {.nic = &nic, .handle = handle};
  return handle;
}

Connector::Outcome Connector::Accept(uint64_t id) {
  const std::lock_guard lock(mutex_);
  const auto found = listening_.find(id);
  if (found == listening_.end()) {
    return Error(RDMAREG_INVALID, "this listener has given its one connection already");
  }
  Outcome outcome = found->second.outcome;
  if (outcome.ok() && *outcome != nullptr) listening_.erase(found);
  return outcome;
}

Connector::Outcome Connector::Connect(const Nic& nic, int traffic_class, const Handle& handle) {
  if (handle.protocol != kProtocol) {
    return Error(RDMAREG_VERSION,
                 "the peer's handle is not from this version of the plugin; give all ranks the "
                 "same plugin, and set NCCL_NET=rdmareg so that none can fall back to another");
  }
  const std::lock_guard lock(mutex_);
  const auto [entry, is_new] =
      connecting_.try_emplace(handle.ticket.id, Attempt{&nic, handle, traffic_class});
  if (is_new) {
    to_dial_.push_back(entry->second);
    eventfd_write(wakeup_.get(), 1);
  }
  Outcome outcome = entry->second.outcome;
  if (!outcome.ok() || *outcome != nullptr) connecting_.erase(entry);
  return outcome;
}

void Connector::StopListening(uint64_t id) {
  decltype(listening_)::node_type removed;  // Destroyed after the lock is released.
  const std::lock_guard lock(mutex_);
  removed = listening_.extract(id);
}

void Connector::Run() {
  pthread_setname_np(pthread_self(), "rdmareg-nccl");
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);

  std::array<epoll_event, 64> events{};
  for (;;) {
    int timeout_ms = -1;
    if (next_deadline_ != Clock::time_point::max()) {
      const auto left = std::chrono::ceil<std::chrono::milliseconds>(next_deadline_ - Clock::now());
      timeout_ms = std::max(static_cast<int>(left.count()), 0);
    }
    const int count = epoll_wait(epoll_.get(), events.data(), events.size(), timeout_ms);
    for (const epoll_event& event : std::span(events).first(std::max(count, 0))) {
      const uint64_t key = event.data.u64;
      if (key == kListenerKey) AcceptSocket();
      if (key == kWakeupKey) DialAll();
      const auto found = links_.find(key);
      if (found == links_.end()) continue;
      if (const Status status = Advance(found->second); !status.ok()) Drop(found->second, status);
    }
    if (Clock::now() >= next_deadline_) DropOverdue();
  }
}

void Connector::AcceptSocket() {
  SocketAddress peer{};
  socklen_t size = sizeof peer;
  UniqueFd socket(accept4(listener_.get(), &peer.any, &size, SOCK_NONBLOCK | SOCK_CLOEXEC));
  if (!socket) {
    if (errno != EMFILE && errno != ENFILE) return;
    Report(SystemError(RDMAREG_EXHAUSTED, errno, "accept a peer until `ulimit -n` is raised"));
    std::this_thread::sleep_for(std::chrono::seconds(1));  // The listener stays readable.
    return;
  }
  Link& link = AddLink(Link::kUnknownPeer, peer);
  link.socket = std::make_shared<UniqueFd>(std::move(socket));
  Status status = Watch(EPOLL_CTL_ADD, link.socket->get(), EPOLLIN, link.key);
  if (status.ok()) status = Advance(link);
  if (!status.ok()) return Drop(link, status);

  const auto unknown = [](const auto& entry) { return entry.second.stage == Link::kUnknownPeer; };
  if (link.stage == Link::kUnknownPeer &&
      std::ranges::count_if(links_, unknown) > kMaxUnknownPeers) {
    Drop(std::ranges::find_if(links_, unknown)->second,
         Error(RDMAREG_DENIED, "too many peers have yet to present a token"));
  }
}

void Connector::DialAll() {
  eventfd_t ignored = 0;
  eventfd_read(wakeup_.get(), &ignored);
  std::vector<Attempt> attempts;
  {
    const std::lock_guard lock(mutex_);
    attempts.swap(to_dial_);
  }
  for (const Attempt& attempt : attempts) {
    Link& link = AddLink(Link::kDialling, attempt.handle.address);
    link.sends = true;
    link.attempt = attempt;
    if (const Status status = Dial(link); !status.ok()) Drop(link, status);
  }
}

Status Connector::Dial(Link& link) {
  // The number of an interface means nothing on another host.
  if (link.peer.is_link_local() && address_.is_link_local()) {
    link.peer.ipv6.sin6_scope_id = address_.ipv6.sin6_scope_id;
  }
  UniqueFd fd(socket(link.peer.any.sa_family, kSocketType, 0));
  if (!fd) return SystemError(RDMAREG_EXHAUSTED, errno, "make a socket");
  if (connect(fd.get(), &link.peer.any, link.peer.size()) != 0 && errno != EINPROGRESS) {
    return Unreachable(errno, link.peer);
  }
  link.socket = std::make_shared<UniqueFd>(std::move(fd));
  return Watch(EPOLL_CTL_ADD, link.socket->get(), EPOLLOUT, link.key);
}

Connector::Link& Connector::AddLink(Link::Stage stage, const SocketAddress& peer) {
  const uint64_t key = next_key_++;
  const Clock::time_point deadline = Clock::now() + kHandshakeTime;
  next_deadline_ = std::min(next_deadline_, deadline);
  return links_[key] = {.key = key, .stage = stage, .peer = peer, .deadline = deadline};
}

Status Connector::Watch(int operation, int fd, uint32_t events, uint64_t key) const {
  epoll_event event{.events = events, .data = {.u64 = key}};
  if (epoll_ctl(epoll_.get(), operation, fd, &event) == 0) return {};
  return SystemError(RDMAREG_EXHAUSTED, errno, "watch a socket");
}

Status Connector::Advance(Link& link) {
  if (link.stage == Link::kDialling) return OnDialled(link);
  if (link.stage == Link::kUp) return OnClosed(link);
  const Result<bool> whole = Read(link, link.stage == Link::kAwaitingReady ? 1 : sizeof(Greeting));
  if (!whole.ok() || !*whole) return whole.status();
  if (link.stage == Link::kUnknownPeer) return OnGreeting(link);
  if (link.stage == Link::kAwaitingReply) RETURN_IF_FAILED(OnReply(link));
  HandOver(link);
  return {};
}

Status Connector::OnDialled(Link& link) {
  int error = 0;
  socklen_t size = sizeof error;
  getsockopt(link.socket->get(), SOL_SOCKET, SO_ERROR, &error, &size);
  if (error != 0) return Unreachable(error, link.peer);
  // The peer hears of a failure too, or its accept would wait for ever.
  const Status opened = OpenConnection(link);
  const Status greeted = Greet(link);
  RETURN_IF_FAILED(opened);
  RETURN_IF_FAILED(greeted);
  link.stage = Link::kAwaitingReply;
  return Watch(EPOLL_CTL_MOD, link.socket->get(), EPOLLIN, link.key);
}

Status Connector::OnGreeting(Link& link) {
  RETURN_IF_FAILED(Admit(link));
  link.stage = Link::kAwaitingReady;
  if (link.incoming.address_bytes == 0) return PeerLeft();
  RETURN_IF_FAILED(OpenConnection(link));
  RETURN_IF_FAILED(ConnectQueuePair(link));
  return Greet(link);
}

Status Connector::OnReply(Link& link) {
  RETURN_IF_FAILED(ConnectQueuePair(link));
  const char ready = 1;
  return Send(*link.socket, &ready, 1);
}

// Nothing follows the handshake, so whatever makes the socket readable is its end.
Status Connector::OnClosed(Link& link) {
  if (link.finished.expired()) return PeerLeft();
  link.stage = Link::kClosed;
  link.deadline = Clock::now() + kClosingTime;
  next_deadline_ = std::min(next_deadline_, link.deadline);
  return Watch(EPOLL_CTL_DEL, link.socket->get(), 0, link.key);
}

Status Connector::Admit(Link& link) {
  const std::lock_guard lock(mutex_);
  const auto found = listening_.find(link.incoming.ticket.id);
  if (link.incoming.protocol != kProtocol || found == listening_.end() ||
      !SameToken(found->second.handle.ticket, link.incoming.ticket) ||
      std::exchange(found->second.started, true)) {
    return Error(RDMAREG_DENIED, "it has no token that is valid");
  }
  link.attempt = found->second;
  link.attempt.traffic_class = link.incoming.traffic_class;
  return {};
}

Status Connector::OpenConnection(Link& link) {
  // Communicators that are made after the daemon's restart work again.
  if (!regions_->session()->CheckAlive().ok()) {
    const Result<std::shared_ptr<Session>> session = Session::Open(settings_);
    RETURN_IF_FAILED(session.status());
    regions_ = std::make_shared<Regions>(*session);
  }
  const Connection::Setup setup{regions_, link.attempt.nic, link.attempt.traffic_class, link.socket,
                                (link.sends ? "send to " : "receive from ") + link.peer.host()};
  if (link.sends) {
    link.unfinished = std::make_shared<Sender>(setup);
  } else {
    link.unfinished = std::make_shared<Receiver>(setup);
  }
  RETURN_IF_FAILED(link.unfinished->Open());
  link.opened = true;
  return {};
}

Status Connector::ConnectQueuePair(Link& link) {
  const Greeting& greeting = link.incoming;
  if (greeting.protocol != kProtocol || greeting.address_bytes > greeting.address.size()) {
    return Error(RDMAREG_PROTOCOL, "the peer's greeting is malformed");
  }
  auto peer = detail::Sized<rdmareg_address>();
  RETURN_IF_FAILED(
      Status::Of(rdmareg_address_parse(greeting.address.data(), greeting.address_bytes, &peer)));
  return link.unfinished->Connect(peer);
}

Status Connector::Greet(const Link& link) {
  Greeting greeting{.traffic_class = link.attempt.traffic_class,
                    .ticket = link.attempt.handle.ticket};
  size_t size = 0;
  if (link.opened) {
    RETURN_IF_FAILED(Status::Of(rdmareg_address_serialize(
        &link.unfinished->address(), greeting.address.data(), greeting.address.size(), &size)));
  }
  greeting.address_bytes = size;
  return Send(*link.socket, &greeting, sizeof greeting);
}

// Says whether `incoming` now holds `size` new bytes.
Result<bool> Connector::Read(Link& link, size_t size) {
  char* const next = reinterpret_cast<char*>(&link.incoming) + link.received;
  const ssize_t count = recv(link.socket->get(), next, size - link.received, 0);
  if (count < 0 && errno == EAGAIN) return false;
  if (count <= 0) return PeerLeft();
  link.received = (link.received + count) % size;
  return link.received == 0;
}

void Connector::HandOver(Link& link) {
  link.stage = Link::kUp;
  link.deadline = Clock::time_point::max();
  link.finished = link.unfinished;
  Publish(link, std::move(link.unfinished));
}

// Whatever connection this leaves without an owner is destroyed after the lock is released.
void Connector::Publish(const Link& link, Outcome outcome) {
  const std::lock_guard lock(mutex_);
  std::map<uint64_t, Attempt>& attempts = link.sends ? connecting_ : listening_;
  const auto found = attempts.find(link.attempt.handle.ticket.id);
  if (found != attempts.end()) std::swap(found->second.outcome, outcome);
}

void Connector::Drop(Link& link, const Status& why) {
  if (link.stage == Link::kUnknownPeer) {
    Inform("refused %s: %s", link.peer.ToString().c_str(), why.message().c_str());
  } else {
    // This also frees a connection that NCCL gave up waiting for.
    const char* const action = link.sends ? "cannot connect to " : "cannot accept ";
    Publish(link, WithContext(why, action + link.peer.host() + " on " + link.attempt.nic->device));
  }
  if (const std::shared_ptr<Connection> connection = link.finished.lock()) connection->End();
  if (link.socket != nullptr) {
    // Closing would do neither of these while a forked child has the socket too.
    epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, link.socket->get(), nullptr);
    shutdown(link.socket->get(), SHUT_RDWR);
  }
  links_.erase(uint64_t{link.key});
}

void Connector::DropOverdue() {
  const Clock::time_point now = Clock::now();
  next_deadline_ = Clock::time_point::max();
  for (auto next = links_.begin(); next != links_.end();) {
    Link& link = (next++)->second;
    if (link.deadline > now) {
      next_deadline_ = std::min(next_deadline_, link.deadline);
    } else {
      Drop(link, link.stage == Link::kClosed ? PeerLeft() : Unreachable(ETIMEDOUT, link.peer));
    }
  }
}

}  // namespace rdmareg::nccl
