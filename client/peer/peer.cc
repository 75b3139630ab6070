#include "client/peer/peer.h"

#include <algorithm>
#include <utility>

#include "base/printable.h"
#include "base/spin.h"

namespace rdmareg::client::peer {
namespace {

constexpr std::chrono::seconds kRedialAfter{1};
constexpr std::chrono::milliseconds kFirstRedialAfter{100};
// How long a dial that has one rail waits for the others.
constexpr std::chrono::seconds kPatienceForRails{1};

}  // namespace

Peer::Peer(Service& service, std::string_view address, HostPort where, const Options& options)
    : service_(service),
      address_(Printable(address)),
      where_(std::move(where)),
      options_(options),
      rails_(service, *this, options.queue_pairs),
      scheduler_(service, *this, rails_) {}

// The connection

Result<std::shared_ptr<Peer>> Peer::Dial(Service& service, std::string_view address,
                                         const Options& options) {
  RDMAREG_ASSIGN(HostPort where, HostPort::Parse(address));
  if (where.host.empty() || where.port == 0) {
    return Fail(Reason::kInvalid, "\"%s\" lacks a host or a port; dial the server's `address`",
                Printable(address).c_str());
  }
  const auto peer = std::make_shared<Peer>(service, address, std::move(where), options);
  const Service::Lock lock(service);
  RDMAREG_TRY(service.Start());
  service.Add(peer);

  const Deadline give_up_at = Clock::now() + options.keep_trying;
  Status status = peer->AwaitConnection();
  while ((status.reason() == Reason::kPeer || status.reason() == Reason::kNotFound) &&
         Clock::now() < give_up_at) {
    status =
        service.WaitUntil(peer->changed_, Clock::now() + kFirstRedialAfter, [] { return false; });
    if (status.reason() == Reason::kTimeout) status = peer->AwaitConnection();
  }
  if (status.ok()) status = peer->AwaitFirstPath();
  if (status.ok()) return peer;
  peer->End(status);
  return status;
}

Status Peer::Await(Deadline deadline, const char* what, const std::function<bool()>& done) {
  const Status waited = service_.WaitUntil(changed_, deadline, done);
  if (waited.reason() != Reason::kTimeout) return waited;
  return Fail(Reason::kTimeout, "the time ran out while waiting for %s (%s)", what,
              address_.c_str());
}

Status Peer::AwaitConnection() {
  RDMAREG_TRY(ended_);
  if (connected_) return {};
  if (!connecting_) Connect();
  RDMAREG_TRY(Await(service_.client().NewDeadline(), "a connection", [&] { return !connecting_; }));
  return connected_ ? Status() : failure_;
}

Status Peer::AwaitFirstPath() {
  const auto has_rail = [&] { return rails_.Count(Rail::State::kUp) > 0; };
  const auto settled = [&] { return !connected_ || !rails_.Promising(); };
  RDMAREG_TRY(
      Await(service_.client().NewDeadline(), "a rail", [&] { return settled() || has_rail(); }));
  const Status rest = Await(Clock::now() + kPatienceForRails, "the other rails", settled);
  if (rest.reason() == Reason::kCancelled) return rest;
  if (!connected_) return failure_;
  if (has_rail()) return {};
  RDMAREG_TRY(rails_.CheckFallback());
  OnFallback();
  return {};
}

// The name is resolved each time, since a peer that restarts may do so on another host.
void Peer::Connect() {
  connecting_ = true;
  service_.Run([this, self = shared_from_this()] {
    const auto addresses = service_.Unlocked([&] { return where_.Resolve(); });
    if (!ended_.ok()) return;
    if (addresses.ok()) untried_.assign(addresses->rbegin(), addresses->rend());
    TryNextAddress(addresses.status());
  });
}

void Peer::TryNextAddress(Status failure) {
  const auto open = [&](const SocketAddress& address) -> Status {
    RDMAREG_ASSIGN(PrivateFd socket, StartConnecting(address));
    RDMAREG_ASSIGN(
        stream_, Stream::Open(std::move(socket), Role::kDialler, options_.secret,
                              Encode(Request(Join{id_})), service_.poller(), [this] { Serve(); }));
    return {};
  };
  stream_ = nullptr;
  if (failure.reason() == Reason::kDenied) untried_.clear();
  while (!untried_.empty()) {
    failure = open(untried_.back());
    untried_.pop_back();
    if (failure.ok()) return;
  }
  failure_ = Fail(failure.reason(), "cannot connect to %s: %s%s", address_.c_str(),
                  failure.message().c_str(),
                  failure.reason() == Reason::kPeer ? "; check that a server listens there" : "");
  connecting_ = false;
  redial_at_ = Clock::now() + kRedialAfter;
  changed_.notify_all();
}

void Peer::Serve() {
  if (const Status status = stream_->Serve(*this); !status.ok()) Lose(status);
  Advance();
}

void Peer::Lose(const Status& why) {
  if (!connected_) return TryNextAddress(why);
  Disconnect(Fail(why.reason(), "lost the peer %s: %s", address_.c_str(), why.message().c_str()));
  redial_at_ = {};
  Announce({.kind = RDMAREG_EVENT_PEER_LOST, .message = failure_.message()});
}

void Peer::Disconnect(const Status& why) {
  failure_ = why;
  stream_ = nullptr;
  connecting_ = connected_ = on_tcp_ = false;
  for (const auto& [id, call] : std::exchange(calls_, {})) {
    call->answered = true;
    call->status = why;
  }
  scheduler_.Disconnect(why);
  rails_.Disconnect(why);
  changed_.notify_all();
}

void Peer::Tick(Deadline now) {
  if (stream_ != nullptr) {
    if (const Status status = stream_->Tick(now); !status.ok()) Lose(status);
  } else if (!connecting_ && connections_ > 0 && now >= redial_at_) {
    Connect();
  }
  OnSurvey();
}

void Peer::OnSurvey() {
  rails_.Update();
  scheduler_.Retry();
  Advance();
}

// What has been sent over TCP would otherwise land after its transfer had ended.
void Peer::Drain(const Status& why, Deadline deadline) {
  closing_.Update(why);
  scheduler_.CancelAll(why);
  Advance();
  static_cast<void>(service_.WaitUntil(changed_, deadline, [&] { return scheduler_.idle(); }));
}

void Peer::End(const Status& why) {
  if (!ended_.ok()) return;
  ended_ = why;
  Send(Leave{});
  if (stream_ != nullptr) stream_->Flush();
  Disconnect(why);
  service_.Remove(*this);
}

Status Peer::Close() {
  const Service::Lock lock(service_);
  const Status why =
      Fail(Reason::kFlushed, "the connection to %s has been closed", address_.c_str());
  Drain(why, Clock::now() + kPatienceForSlices);
  End(why);
  return Await(service_.client().NewDeadline(), "the daemon to close the rails",
               [&] { return rails_.Count(Rail::State::kClosing) == 0; });
}

void Peer::Send(const Request& request, Payload payload) {
  if (connected_) stream_->Send(Encode(request), std::move(payload));
}

void Peer::Advance() {
  if (!connected_) return;
  scheduler_.Advance();
  stream_->Flush();
}

void Peer::Announce(Event event) {
  event.id = id_;
  service_.client().Announce(event);
}

Status Peer::OnMessage(std::string_view message) {
  RDMAREG_ASSIGN(Reply reply, DecodeReply(message));
  if (!connected_ && !std::holds_alternative<Host>(reply)) return Violation("did not greet us");
  return std::visit([this](auto& each) { return On(each); }, reply);
}

Status Peer::OnPayload() {
  scheduler_.OnPayload();
  return {};
}

Status Peer::On(Host& host) {
  if (host.ports.size() > kMaxPorts) return Violation("has too many ports");
  host_ = std::move(host);
  if (!std::exchange(connected_, true)) {
    connecting_ = false;
    untried_.clear();
    if (connections_++ > 0) {
      Announce({.kind = RDMAREG_EVENT_PEER_CONNECTED,
                .message = Format("connected to the peer %s again", address_.c_str())});
    }
  }
  rails_.Update();
  OnRailsChanged();
  return {};
}

// Rails

void Peer::OnRailsChanged() {
  if (rails_.Count(Rail::State::kUp) > 0) on_tcp_ = false;
  scheduler_.Retry();
  changed_.notify_all();
}

void Peer::OnFallback() {
  if (std::exchange(on_tcp_, true)) return;
  Announce({.kind = RDMAREG_EVENT_TCP_FALLBACK,
            .message = Format("there is no RDMA path to %s (%s), so the bytes go over TCP",
                              address_.c_str(), rails_.Explain().c_str())});
}

std::vector<Peer::RailInfo> Peer::Describe() {
  const Service::Lock lock(service_);
  std::vector<RailInfo> described;
  for (const Rail& rail : rails_.all()) {
    if (!rail.has_worked) continue;
    described.push_back(
        {RDMAREG_RAIL_RDMA, rail.state == Rail::State::kUp ? RDMAREG_RAIL_UP : RDMAREG_RAIL_DOWN,
         rail.local.device, Printable(rail.remote.device), rail.bytes, rail.failure.message()});
  }
  const bool has_rail = rails_.Count(Rail::State::kUp) > 0;
  const bool in_use = connected_ && (has_rail ? on_tcp_ : rails_.CheckFallback().ok());
  if (in_use || described.empty() || scheduler_.tcp_bytes() > 0) {
    const uint32_t unused = connected_ && has_rail ? RDMAREG_RAIL_IDLE : RDMAREG_RAIL_DOWN;
    described.push_back({RDMAREG_RAIL_TCP, in_use ? RDMAREG_RAIL_UP : unused, "", "",
                         scheduler_.tcp_bytes(),
                         in_use       ? rails_.Explain()
                         : connected_ ? ""
                                      : failure_.message()});
  }
  return described;
}

// Lookups

Status Peer::Ask(uint64_t id, const Request& request, Call& call) {
  RDMAREG_TRY(AwaitConnection());
  calls_[id] = &call;
  Send(request);
  Advance();
  const Status waited =
      Await(service_.client().NewDeadline(), "the peer's answer", [&] { return call.answered; });
  calls_.erase(id);
  return waited.ok() ? call.status : waited;
}

// NULL if its caller has given up.
Peer::Call* Peer::Answer(uint64_t request) {
  const auto entry = calls_.extract(request);
  if (!entry) return nullptr;
  entry.mapped()->answered = true;
  changed_.notify_all();
  return entry.mapped();
}

Result<std::vector<std::string>> Peer::Offers() {
  const Service::Lock lock(service_);
  Call call;
  const uint64_t id = NewId();
  RDMAREG_TRY(Ask(id, List{id}, call));
  return std::move(call.names);
}

Status Peer::On(Names& names) {
  if (Call* const call = Answer(names.request)) call->names = std::move(names.names);
  return {};
}

Result<NameState> Peer::AskAboutName(const std::string& name, const std::string& offer) {
  const Service::Lock lock(service_);
  Call call;
  const uint64_t id = NewId();
  RDMAREG_TRY(Ask(id, DescribeName{id, name, offer}, call));
  return std::move(call.name_state);
}

Status Peer::On(NameState& state) {
  if (Call* const call = Answer(state.request)) {
    call->status = state.status;
    call->name_state = std::move(state);
  }
  return {};
}

Result<std::shared_ptr<RemoteOffer>> Peer::LookUp(const std::string& name) {
  const Service::Lock lock(service_);
  return Fetch(name);
}

Result<std::shared_ptr<RemoteOffer>> Peer::Fetch(const std::string& name) {
  Call call{.name = name};
  const uint64_t id = NewId();
  RDMAREG_TRY(Ask(id, Lookup{id, name}, call));
  if (call.offer == nullptr || call.offer->parts.empty())
    return Violation("did not describe the offer");
  return call.offer;
}

Status Peer::On(const OfferState& state) {
  const auto known = offers_.find(state.offer);
  std::shared_ptr<RemoteOffer> offer = known != offers_.end() ? known->second.lock() : nullptr;
  if (Call* const call = Answer(state.request)) {
    call->status = state.status;
    if (offer == nullptr && state.status.ok()) {
      offers_[state.offer] = offer = std::make_shared<RemoteOffer>(id_, call->name, state);
    }
    call->offer = offer;
  }
  if (!state.status.ok()) offers_.erase(state.offer);
  if (offer == nullptr) return {};
  offer->connection = connections_;
  scheduler_.Retry();
  return offer->Update(state);
}

// An offer outlives a connection, but not the process that made it.
Status Peer::Refresh(RemoteOffer& offer) {
  if (offer.peer != id_) {
    return Fail(Reason::kMismatch,
                "the remote is from another peer's lookup; look it up on this one");
  }
  if (offer.ended.ok() && offer.connection != connections_) {
    const Result<std::shared_ptr<RemoteOffer>> now = Fetch(offer.name);
    if (!now.ok() && now.status().reason() != Reason::kNotFound) return now.status();
    if (!now.ok() || now->get() != &offer) {
      offers_.erase(offer.id);
      offer.ended =
          Fail(Reason::kStale, "the peer has restarted, or withdrawn \"%s\"; look it up again",
               Printable(offer.name).c_str());
    }
  }
  return offer.ended;
}

// Transfers

Status Peer::Post(const std::shared_ptr<Transfer>& transfer) {
  const Service::Lock lock(service_);
  RDMAREG_TRY(AwaitConnection());
  const uint64_t connection = connections_;
  for (const RangeList& list : transfer->lists) RDMAREG_TRY(Refresh(*list.part.offer));
  if (!connected_ || connection != connections_) return failure_;
  RDMAREG_TRY(closing_);
  scheduler_.Add(transfer);
  Advance();
  return {};
}

// The caller drives its own transfer for a while, which spares a short one two thread switches.
Status Peer::Wait(const Transfer& transfer, Deadline deadline) {
  const Service::Lock lock(service_);
  for (Spinner spinner; !transfer.ended && !spinner.exhausted() && Clock::now() < deadline;) {
    service_.Poll();
    if (connected_ && scheduler_.awaits_peer()) Serve();
    if (!transfer.ended) service_.Unlocked([&] { spinner.Step(); });
  }
  return Await(deadline, "a transfer, which is still under way",
               [&] { return transfer.ended.load(); });
}

void Peer::Cancel(Transfer& transfer) {
  const Service::Lock lock(service_);
  scheduler_.Cancel(
      transfer,
      Fail(Reason::kCancelled, "the transfer was cancelled; part of it may have been carried out"));
  Advance();
}

Status Peer::Notify(std::string data, Deadline deadline) {
  const auto transfer = std::make_shared<Transfer>();
  transfer->notice = std::move(data);
  RDMAREG_TRY(Post(transfer));
  const Status waited = Wait(*transfer, deadline);
  if (waited.ok()) return transfer->status;
  // The caller must know whether to send it again. The answer comes, or the peer is found dead.
  Cancel(*transfer);
  RDMAREG_TRY(Wait(*transfer, Deadline::max()));
  if (transfer->status.reason() != Reason::kCancelled || waited.reason() == Reason::kCancelled) {
    return transfer->status;
  }
  return Fail(Reason::kTimeout,
              "the notice was not delivered, because %s is not taking its notices or earlier "
              "transfers are still under way",
              address_.c_str());
}

void Peer::OnTransferEnded() {
  changed_.notify_all();
  transfers_ended_.Raise();
}

Result<int> Peer::fd() {
  const Service::Lock lock(service_);
  return transfers_ended_.fd();
}

}  // namespace rdmareg::client::peer
