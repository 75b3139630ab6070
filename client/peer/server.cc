#include "client/peer/server.h"

#include <algorithm>
#include <cerrno>
#include <utility>

#include "base/printable.h"
#include "client/peer/session.h"

namespace rdmareg::client::peer {
namespace {

constexpr size_t kMaxStrangers = 64;
constexpr size_t kMaxSessions = 4096;
constexpr size_t kMaxOffers = 65'536;
constexpr size_t kMaxQueuedNotices = 1024;
// How long a stranger that has sent its hello keeps its place while others wait.
constexpr std::chrono::milliseconds kGrace{500};
constexpr std::chrono::seconds kReviewAgainAfter{5};

}  // namespace

Result<std::shared_ptr<Server>> Server::Listen(Service& service, std::string_view address,
                                               const Options& options) {
  RDMAREG_ASSIGN(const HostPort where, HostPort::Parse(address));
  RDMAREG_ASSIGN(const std::vector<SocketAddress> candidates, where.Resolve());
  Result<Listener> listener = Status();
  for (const SocketAddress& candidate : candidates) {
    if (!options.secret.present && !options.insecure && !candidate.is_loopback()) {
      return Fail(Reason::kDenied,
                  "anyone who can reach %s could use the offered memory; give a `secret` or set "
                  "RDMAREG_SECRET_FILE, or pass `insecure` on a network that you trust",
                  candidate.ToString().c_str());
    }
    listener = Listener::Open(candidate);
    // With its port in use on one address, a name would lead diallers to two programs.
    if (listener.ok() || listener.status().reason() == Reason::kExists) break;
  }
  RDMAREG_TRY(listener.status());

  const auto server = std::make_shared<Server>(service, std::move(*listener), options);
  const Service::Lock lock(service);
  RDMAREG_TRY(service.Start());
  RDMAREG_ASSIGN(server->watch_, service.poller().Add(server->listener_.socket.get(), EPOLLIN,
                                                      [self = server.get()] { self->Accept(); }));
  server->UpdateHost();
  service.Add(server);
  return server;
}

Server::Server(Service& service, Listener listener, const Options& options)
    : service_(service),
      options_(options),
      listener_(std::move(listener)),
      address_(listener_.address.ToString()) {}

Status Server::Close() {
  const Service::Lock lock(service_);
  return Stop(Fail(Reason::kStale, "this server has been closed"), true);
}

void Server::End(const Status& why) { static_cast<void>(Stop(why, false)); }

Status Server::Stop(const Status& why, bool wait) {
  if (!ended_.ok()) return {};
  ended_ = why;
  watch_ = nullptr;
  listener_.socket = {};
  while (!strangers_.empty()) strangers_.front()->End({});
  while (!sessions_.empty()) sessions_.begin()->second->End({});
  has_notice_.notify_all();
  readable_.Raise();
  service_.Remove(*this);
  std::vector<std::shared_ptr<Offer>> offers;
  for (auto& [name, offer] : std::exchange(offers_, {})) offers.push_back(std::move(offer));
  name_offers_.Close();
  return Dispose(std::move(offers), why, wait);
}

void Server::Tick(Deadline now) {
  watch_->SetEvents(EPOLLIN);
  std::vector<std::shared_ptr<Session>> all(strangers_.begin(), strangers_.end());
  for (const auto& [dialler, session] : sessions_) all.push_back(session);
  for (const auto& session : all) session->Tick(now);
  if (now >= next_review_) RequestReview();
  name_offers_.Tick();
}

void Server::OnSurvey() {
  EndRevokedOffers();
  UpdateHost();
  for (const auto& [dialler, session] : sessions_) session->CheckRails();
  RequestReview();
}

void Server::UpdateHost() {
  Host host = service_.host();
  host.tcp = options_.tcp;
  std::string message = Encode(Reply(std::move(host)));
  if (message == host_message_) return;
  host_message_ = std::move(message);
  for (const auto& [dialler, session] : sessions_) session->SendEncoded(host_message_);
}

// Connections

void Server::Accept() {
  if (strangers_.size() >= kMaxStrangers) {
    const auto victim = std::ranges::find_if(strangers_, [](const auto& stranger) {
      return !stranger->greeted() || Clock::now() - stranger->accepted_at() >= kGrace;
    });
    if (victim == strangers_.end()) return watch_->SetEvents(0);
    (*victim)->End({});
  }
  SocketAddress from{};
  PrivateFd socket = listener_.Accept(from);
  if (!socket) {
    // Without descriptors the listener stays readable, so it rests until the next tick.
    if (errno != EAGAIN && errno != ECONNABORTED) watch_->SetEvents(0);
    return;
  }
  const auto session = std::make_shared<Session>(service_, *this, from.ToString());
  strangers_.push_back(session);
  session->Start(std::move(socket));
}

Status Server::Admit(Session& session) {
  // Whatever the earlier connection still has in its buffers must not land after this one's bytes.
  if (const auto earlier = sessions_.find(session.dialler()); earlier != sessions_.end()) {
    earlier->second->End({});
  }
  if (sessions_.size() >= kMaxSessions) return Fail(Reason::kExhausted, "there are too many peers");
  Forget(session);
  sessions_[session.dialler()] = session.shared_from_this();
  return {};
}

void Server::Forget(const Session& session) {
  const auto is_it = [&](const auto& known) { return known.get() == &session; };
  if (strangers_.remove_if(is_it) > 0 && watch_ != nullptr) watch_->SetEvents(EPOLLIN);
  const auto found = sessions_.find(session.dialler());
  if (found != sessions_.end() && is_it(found->second)) sessions_.erase(found);
  std::erase_if(held_, [&](const HeldNotice& held) { return held.session == &session; });
}

// Offers

Status Server::AddOffer(const std::string& name, std::shared_ptr<Offer> offer) {
  const auto vacant = [&]() -> Status {
    RDMAREG_TRY(ended_);
    if (offers_.contains(name)) {
      return Fail(Reason::kExists, "\"%s\" is offered already; withdraw it first",
                  Printable(name).c_str());
    }
    if (offers_.size() < kMaxOffers) return {};
    return Fail(Reason::kExhausted, "a server has at most %zu offers; withdraw some", kMaxOffers);
  };
  const Service::Lock lock(service_);
  RDMAREG_TRY(vacant());
  offer->id = RandomId();
  offer->Pin();
  std::vector<Regions::Of> all;
  offer->AddRegionsTo(all);
  Regions::Register(service_, all);

  Status status = vacant();
  status.Update(CheckRegistered(*offer));
  if (!status.ok()) {
    static_cast<void>(Dispose({std::move(offer)}, status, !GaveUp(status)));
    return status;
  }
  if (offer->Incomplete(service_)) RequestReview();
  offers_by_id_[offer->id] = offer.get();
  offers_[name] = std::move(offer);
  return {};
}

// An offer can do without some of the NICs, and even without all if TCP may stand in for them.
Status Server::CheckRegistered(const Offer& offer) {
  for (const Offer::Part& part : offer.parts) {
    const Regions& regions = part.memory.regions;
    if (Status usable = regions.Check(service_, *part.lease); IsRefusal(usable)) return usable;
    Status failure;
    bool has_keys = false;
    for (const char* device : service_.devices()) {
      const Result<Lease*> own = part.On(device);
      if (GaveUp(own.status())) return own.status();
      has_keys |= own.ok();
      if (IsRefusal(own.status()) || !options_.tcp) failure.Update(own.status());
    }
    if (!has_keys) RDMAREG_TRY(failure);
  }
  if (Encode(Reply(offer.Describe(service_))).size() <= kMaxReplyBytes / 2) return {};
  return Fail(Reason::kRange, "the offer has too many leases; split it into several");
}

Status Server::OfferNames(std::string pattern) {
  const Service::Lock lock(service_);
  RDMAREG_TRY(ended_);
  name_offers_.Add(std::move(pattern));
  return {};
}

Status Server::Withdraw(const std::string& name) {
  const Service::Lock lock(service_);
  RDMAREG_TRY(ended_);
  auto entry = offers_.extract(name);
  if (!entry) return Fail(Reason::kNotFound, "\"%s\" is not offered", Printable(name).c_str());
  return Dispose({std::move(entry.mapped())},
                 Fail(Reason::kStale, "the offer \"%s\" has been withdrawn; look it up again",
                      Printable(name).c_str()),
                 true);
}

// Peers hear of it before the keys die, so that few of their rails fail for it.
std::vector<Regions::OwnLease> Server::EndOffer(Offer& offer, const Status& why) {
  std::vector<Regions::OwnLease> leases;
  if (!offer.ended.ok()) return leases;
  offer.ended = why;
  Publish(offer);
  for (Offer::Part& part : offer.parts) {
    for (Regions::OwnLease& own : part.memory.regions.Close()) leases.push_back(std::move(own));
  }
  return leases;
}

// Ends offers that are no longer in `offers_`, and gives the program its leases back.
Status Server::Dispose(std::vector<std::shared_ptr<Offer>> offers, const Status& why, bool wait) {
  std::vector<Lease*> leases;
  for (const auto& offer : offers) {
    offers_by_id_.erase(offer->id);
    for (Regions::OwnLease& own : EndOffer(*offer, why)) {
      wait ? leases.push_back(own.release()) : service_.Discard(std::move(own));
    }
  }
  Status released;
  if (!leases.empty())
    released = service_.Unlocked([&] { return service_.client().Release(leases); });
  for (auto& offer : offers) {
    offer->Unpin(service_);
    service_.Discard(std::move(offer));
  }
  return released;
}

std::vector<std::string> Server::Names() const {
  std::vector<std::string> names;
  for (const auto& [name, offer] : offers_) {
    if (!NameOffers::IsKey(name)) names.push_back(name);
  }
  return names;
}

Offer* Server::Find(const std::string& name) const {
  const auto found = offers_.find(name);
  return found == offers_.end() ? nullptr : found->second.get();
}

Offer* Server::Find(uint64_t id) const {
  const auto found = offers_by_id_.find(id);
  return found == offers_by_id_.end() ? nullptr : found->second;
}

void Server::EndRevokedOffers() {
  const std::shared_ptr<Connection> connection = service_.client().cache().connection();
  if (connection == nullptr) return;
  const std::pair now(connection->serial(), connection->generation());
  if (now == checked_ && connection->alive()) return;
  if (!service_.client().cache().Behind()) checked_ = now;
  for (const auto& [name, offer] : offers_) {
    for (const Offer::Part& part : offer->parts) {
      if (!offer->ended.ok()) break;
      if (part.memory.regions.Check(service_, *part.lease).reason() != Reason::kRevoked) continue;
      const Status why = Fail(Reason::kRevoked, "the offer \"%s\" has been revoked on its host",
                              Printable(name).c_str());
      for (Regions::OwnLease& own : EndOffer(*offer, why)) service_.Discard(std::move(own));
    }
  }
}

void Server::RequestReview() {
  next_review_ = Deadline::max();
  review_wanted_ = true;
  if (!std::exchange(reviewing_, true))
    service_.Run([self = shared_from_this()] { self->Review(); });
}

// Registers the offers on NICs that are new or have come back, and tells peers of changed keys.
void Server::Review() {
  while (std::exchange(review_wanted_, false)) {
    std::vector<std::shared_ptr<Offer>> offers;
    std::vector<Regions::Of> all;
    for (const auto& [name, offer] : offers_) {
      offers.push_back(offer);
      if (offer->ended.ok()) offer->AddRegionsTo(all);
    }
    for (const Regions::Of& each : all) each.regions->ExpireFailures(Deadline::max());
    Regions::Register(service_, all);
    for (auto& offer : offers) {
      if (offer->ended.ok()) {
        Publish(*offer);
        if (offer->Incomplete(service_)) next_review_ = Clock::now() + kReviewAgainAfter;
      }
      service_.Discard(std::move(offer));
    }
  }
  reviewing_ = false;
}

void Server::Publish(Offer& offer) {
  std::string message = Encode(Reply(offer.Describe(service_)));
  if (message == offer.published) return;
  offer.published = std::move(message);
  for (const auto& [dialler, session] : sessions_) session->OnOfferChanged(offer);
}

// Notices

void Server::Deliver(Session& session, Notify notify) {
  held_.push_back({&session, std::move(notify)});
  AcceptNotices();
}

void Server::AcceptNotices() {
  for (; !held_.empty() && notices_.size() < kMaxQueuedNotices; held_.pop_front()) {
    auto& [session, notify] = held_.front();
    if (notices_.empty()) readable_.Raise();
    notices_.push_back({std::move(notify.data), session->address()});
    session->OnNoticeTaken(notify.request);
    has_notice_.notify_one();
  }
}

bool Server::Retract(const Session& session, uint64_t request) {
  return std::erase_if(held_, [&](const HeldNotice& held) {
           return held.session == &session && held.notify.request == request;
         }) > 0;
}

Result<Notice> Server::NextNotice(Deadline deadline) {
  const Service::Lock lock(service_);
  const Status waited =
      service_.WaitUntil(has_notice_, deadline, [&] { return !notices_.empty() || !ended_.ok(); });
  if (waited.reason() == Reason::kTimeout) return Fail(Reason::kTimeout, "no notice came in time");
  RDMAREG_TRY(waited);
  if (notices_.empty()) return ended_;
  Notice notice = std::move(notices_.front());
  notices_.pop_front();
  if (notices_.empty() && ended_.ok()) readable_.Clear();
  AcceptNotices();
  return notice;
}

Result<int> Server::fd() {
  const Service::Lock lock(service_);
  RDMAREG_ASSIGN(const int fd, readable_.fd());
  if (!notices_.empty() || !ended_.ok()) readable_.Raise();
  return fd;
}

}  // namespace rdmareg::client::peer
