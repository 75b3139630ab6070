#include "client/peer/session.h"

#include <utility>

#include "base/printable.h"

namespace rdmareg::client::peer {
namespace {

constexpr size_t kMaxPrepared = 1024;

// Its bytes, unless no dialler would send it.
Result<uint64_t> SizeOf(const Extent& extent) {
  uint64_t bytes = 0;
  for (const auto& [offset, length] : extent.ranges) {
    if (length == 0 || length > kMaxSliceBytes - bytes) return Violation("sent a bad slice");
    bytes += length;
  }
  if (bytes == 0 || extent.ranges.size() > kMaxSliceRanges) return Violation("sent a bad slice");
  return bytes;
}

Status PostReceives(Endpoint& endpoint, size_t count) {
  const auto receive = [](size_t, OperationBuilder& builder) {
    return builder.Begin({.opcode = RDMAREG_OP_RECEIVE});
  };
  RDMAREG_ASSIGN(const bool posted, endpoint.Post(count, Endpoint::PostMode::kNeverBlock, receive));
  return posted ? Status() : Fail(Reason::kInternal, "a rail has no room for its receives");
}

}  // namespace

void Session::Start(PrivateFd socket) {
  Result<std::unique_ptr<Stream>> stream =
      Stream::Open(std::move(socket), Role::kListener, server_->options().secret, "",
                   service_.poller(), [this] { Serve(); });
  if (!stream.ok()) return End(stream.status());
  stream_ = std::move(*stream);
  Serve();
}

void Session::Serve() {
  const std::shared_ptr<Session> self = shared_from_this();
  if (const Status status = stream_->Serve(*this); !status.ok()) End(leaving_ ? Status() : status);
}

void Session::Tick(Deadline now) {
  if (const Status status = stream_->Tick(now); !status.ok()) End(status);
}

void Session::End(const Status& why) {
  const std::shared_ptr<Session> self = shared_from_this();
  RDMAREG_LOG("the connection from %s has ended: %s", address_.c_str(), why.message().c_str());
  if (!why.ok() && dialler_ != 0) {
    service_.client().Announce(
        {.kind = RDMAREG_EVENT_PEER_LOST,
         .message = Format("lost the peer %s: %s", address_.c_str(), why.message().c_str())});
  }
  stream_ = nullptr;
  incoming_.reset();
  std::exchange(server_, nullptr)->Forget(*this);
  for (const auto& [id, rail] : rails_) Close(id, Fail(Reason::kPeer, "the peer has gone"));
}

void Session::SendEncoded(std::string_view message, Payload payload) {
  if (stream_ == nullptr) return;
  stream_->Send(message, std::move(payload));
  stream_->Flush();
}

Status Session::OnMessage(std::string_view message) {
  RDMAREG_ASSIGN(const Request request, DecodeRequest(message));
  if (std::holds_alternative<Join>(request) != (dialler_ == 0)) {
    return Violation("did not introduce itself once");
  }
  return std::visit([this](const auto& each) { return On(each); }, request);
}

Status Session::On(const Join& join) {
  if (join.dialler == 0) return Violation("has no id");
  dialler_ = join.dialler;
  RDMAREG_TRY(server_->Admit(*this));
  SendEncoded(server_->host_message());
  return {};
}

Status Session::On(const Leave&) {
  leaving_ = true;
  return Fail(Reason::kPeer, "it has left");
}

// Offers

Status Session::On(const List& list) {
  Send(Names{list.request, server_->Names()});
  return {};
}

Status Session::On(const Lookup& lookup) {
  Offer* const offer = server_->Find(lookup.name);
  OfferState state;
  if (offer == nullptr) {
    state.status = Fail(Reason::kNotFound, "the peer offers no \"%.300s\"; check the name",
                        Printable(lookup.name).c_str());
  } else {
    state = offer->Describe(service_);
    looked_up_.insert(offer->id);
    // This may be neither what others were last told nor what they will be told next.
    offer->published.clear();
  }
  state.request = lookup.request;
  Send(std::move(state));
  return {};
}

Status Session::On(const DescribeName& describe) {
  server_->name_offers().Describe(
      describe, [weak = weak_from_this(), request = describe.request](NameState state) {
        state.request = request;
        if (const std::shared_ptr<Session> self = weak.lock()) self->Send(std::move(state));
      });
  return {};
}

void Session::OnOfferChanged(const Offer& offer) {
  if (looked_up_.contains(offer.id)) SendEncoded(offer.published);
  if (offer.ended.ok() || looked_up_.erase(offer.id) == 0) return;
  stream_->CopyUnsent();
  if (incoming_ && incoming_->offer == offer.id) {
    stream_->SkipRest();
    incoming_->status = offer.ended;
    incoming_->arrival = nullptr;
  }
}

Result<Offer::Part*> Session::PartOf(const Extent& extent) const {
  Offer* const offer = server_->Find(extent.offer);
  if (offer != nullptr) RDMAREG_TRY(offer->ended);
  if (offer == nullptr || !looked_up_.contains(offer->id) || extent.part >= offer->parts.size()) {
    return Fail(Reason::kStale, "the offer has been withdrawn; look it up again");
  }
  return &offer->parts[extent.part];
}

// The checks that a NIC would make.
Result<Offer::Part*> Session::Admit(const Extent& extent, bool write) const {
  RDMAREG_ASSIGN(Offer::Part* const part, PartOf(extent));
  RDMAREG_TRY(part->memory.regions.Check(service_, *part->lease));
  if ((part->access & (write ? kRemoteWrite : kRemoteRead)) == 0) {
    return Fail(Reason::kDenied, "the offer does not allow a %s", write ? "write" : "read");
  }
  for (const auto& [offset, length] : extent.ranges) {
    RDMAREG_TRY(CheckRange("offer", offset, length, part->lease->length()));
  }
  return part;
}

// The TCP rail

Status Session::On(const Move& move) {
  RDMAREG_ASSIGN(const uint64_t bytes, SizeOf(move.extent));
  std::unique_ptr<Arrival> arrival;
  Result<Payload> payload = [&]() -> Result<Payload> {
    if (!server_->options().tcp) return Fail(Reason::kDenied, "the peer forbids TCP");
    RDMAREG_ASSIGN(Offer::Part* const part, Admit(move.extent, move.write));
    if (!move.write) return part->memory.Source(*part->lease, move.extent.ranges);
    arrival = std::make_unique<Arrival>(*part->lease, move.extent.ranges);
    return part->memory.Sink(*arrival);
  }();
  if (move.write) {
    incoming_ = Write{move.request, move.extent.offer, payload.status(), std::move(arrival)};
    payload.ok() ? stream_->Expect(std::move(*payload)) : stream_->Skip(bytes);
  } else if (payload.ok()) {
    Send(Data{move.request}, std::move(*payload));
  } else {
    Send(Done{move.request, payload.status()});
  }
  return {};
}

Status Session::OnPayload() {
  const Write& write = *incoming_;
  Send(Done{write.request, write.status.ok() ? write.arrival->Finish() : write.status});
  incoming_.reset();
  return {};
}

// Staged memory and confirmed writes

Status Session::On(const Prepare& prepare) {
  RDMAREG_TRY(SizeOf(prepare.extent).status());
  const auto run = [&]() -> Status {
    RDMAREG_ASSIGN(const Offer::Part* const part, Admit(prepare.extent, prepare.write));
    if (!prepare.write) return PrepareToSend(*part->lease, prepare.extent.ranges);
    if (prepared_.size() >= kMaxPrepared) {
      return Fail(Reason::kUnavailable, "the peer has too many staged writes under way");
    }
    prepared_[prepare.request] = {
        .offer = prepare.extent.offer,
        .arrival = std::make_unique<Arrival>(*part->lease, prepare.extent.ranges)};
    return {};
  };
  Send(Done{prepare.request, run()});
  return {};
}

Status Session::On(const Confirm& confirm) {
  const auto rail = rails_.find(confirm.rail);
  // The dialler repeats the slices of a rail that has closed.
  if (rail == rails_.end() || !rail->second.failure.ok()) return {};
  if (rail->second.confirms.size() >= kMaxSlicesOnRail || !confirm.extent.ranges.empty()) {
    return Violation("asked for too many confirmations");
  }
  rail->second.confirms.push_back(confirm);
  Match(confirm.rail);
  return {};
}

void Session::OnCompletion(uint64_t id, const rdmareg_completion& completion) {
  if (completion.reason != RDMAREG_OK) {
    return Close(id, {static_cast<Reason>(completion.reason), completion.message});
  }
  rails_.at(id).arrived.push_back(completion.immediate);
  Match(id);
}

void Session::Match(uint64_t id) {
  Rail& rail = rails_.at(id);
  for (; rail.failure.ok() && !rail.arrived.empty() && !rail.confirms.empty();
       rail.arrived.pop_front(), rail.confirms.pop_front()) {
    const Confirm& confirm = rail.confirms.front();
    if (rail.arrived.front() != static_cast<uint32_t>(confirm.request)) {
      return Close(id, Violation("confirmed another write than it made"));
    }
    if (const Status posted = PostReceives(*rail.endpoint, 1); !posted.ok())
      return Close(id, posted);
    Send(Done{confirm.request, Finish(confirm)});
  }
}

Status Session::Finish(const Confirm& confirm) {
  const auto prepared = prepared_.extract(confirm.request);
  RDMAREG_ASSIGN(const Offer::Part* const part, PartOf(confirm.extent));
  if (part->lease->path() != Path::kStaged) return Arrival(*part->lease, {}).Finish();
  if (!prepared || prepared.mapped().offer != confirm.extent.offer) {
    return Violation("confirmed a write that it had not prepared");
  }
  return prepared.mapped().arrival->Finish();
}

// Notices

Status Session::On(const Notify& notify) {
  if (notify.data.size() > RDMAREG_MAX_NOTICE || ++held_notices_ > kMaxNotices) {
    return Violation("sent a notice that is too long, or too many");
  }
  server_->Deliver(*this, notify);
  return {};
}

void Session::OnNoticeTaken(uint64_t request) {
  --held_notices_;
  Send(Done{request});
}

Status Session::On(const Retract& retract) {
  if (prepared_.erase(retract.request) > 0 || held_notices_ == 0 ||
      !server_->Retract(*this, retract.request)) {
    return {};
  }
  --held_notices_;
  Send(Done{retract.request,
            Fail(Reason::kCancelled, "the notice was cancelled before the peer took it")});
  return {};
}

// Rails

Status Session::On(const OpenRail& open) {
  if (rails_.size() >= kMaxRails || rails_.contains(open.rail) || open.device.empty() ||
      open.device.size() > kMaxNameBytes) {
    return Violation("asked for a bad rail, or too many");
  }
  rails_[open.rail].port = {.device = open.device, .number = open.port};
  service_.Run([this, self = shared_from_this(), id = open.rail, peer = open.address] {
    Rail& rail = rails_.at(id);
    if (rail.failure.ok()) rail.failure.Update(Connect(id, peer));
    rail.busy = false;
    const Result<rdmareg_address> ours =
        rail.failure.ok() ? rail.endpoint->Address() : rail.failure;
    ours.ok() ? Send(RailOpened{id, *ours}) : Close(id, ours.status());
  });
  return {};
}

Status Session::Connect(uint64_t id, const rdmareg_address& peer) {
  Rail& rail = rails_.at(id);
  RDMAREG_ASSIGN(rail.endpoint,
                 service_.OpenEndpoint(rail.port, "from " + address_,
                                       [this, id](const auto& done) { OnCompletion(id, done); }));
  RDMAREG_TRY(PostReceives(*rail.endpoint, 2 * kMaxSlicesOnRail));
  RDMAREG_TRY(service_.Unlocked([&] { return rail.endpoint->Connect(peer); }));
  return service_.CheckEndpoint(*rail.endpoint, rail.port);
}

Status Session::On(const CloseRail& close) {
  // Otherwise RailClosed has been sent already.
  if (rails_.contains(close.rail)) Close(close.rail, Fail(Reason::kFlushed, "the rail was closed"));
  return {};
}

void Session::CheckRails() {
  for (const auto& [id, rail] : rails_) {
    if (rail.busy) continue;
    const Status status = service_.CheckEndpoint(*rail.endpoint, rail.port);
    if (!status.ok()) Close(id, status);
  }
}

void Session::Close(uint64_t id, const Status& why) {
  Rail& rail = rails_.at(id);
  rail.failure.Update(why);
  if (std::exchange(rail.busy, true)) return;
  const auto close = [this, self = shared_from_this(), id, &rail] {
    if (rail.endpoint != nullptr) service_.CloseEndpoint(rail.endpoint);
    // If a revocation broke the rail, the dialler must hear of that before it tries another.
    Client& client = service_.client();
    if (client.cache().Behind())
      static_cast<void>(service_.Unlocked([&] { return client.FetchEvents(); }));
    if (server_ != nullptr) server_->EndRevokedOffers();
    Send(RailClosed{id, rail.failure});
    service_.Discard(std::move(rail.endpoint));
    rails_.erase(id);
  };
  service_.Run(close, true);
}

}  // namespace rdmareg::client::peer
