// The C ABI: servers, peers and their transfers.
#include "client/abi/peers.h"

#include <deque>
#include <span>
#include <string>
#include <utility>
#include <vector>

namespace rdmareg::client {
namespace {

using peer::Peer;
using peer::Server;
using peer::Transfer;

constexpr uint32_t kMaxQueuePairs = 16;

Result<rdmareg_peer_options> ReadPeerOptions(const rdmareg_peer_options* options) {
  RDMAREG_ASSIGN(const rdmareg_peer_options ours, ReadSized(options));
  if (ours.flags >= RDMAREG_PEER_INSECURE << 1) {
    return Fail(Reason::kVersion, "this library does not know the flags %#x; upgrade it",
                ours.flags);
  }
  if (ours.queue_pairs > kMaxQueuePairs) {
    return Fail(Reason::kInvalid, "queue_pairs is %u; it must be from 1 to %u", ours.queue_pairs,
                kMaxQueuePairs);
  }
  if (ours.secret_length > 0) RDMAREG_TRY(NotNull(ours.secret, "secret"));
  return ours;
}

Result<peer::Secret> SecretOf(const rdmareg_peer_options& options) {
  if (options.secret == nullptr) return peer::Secret::Load(std::nullopt);
  return peer::Secret::Load(
      std::string_view(static_cast<const char*>(options.secret), options.secret_length));
}

Result<std::string> ReadName(const char* name, const char* what) {
  RDMAREG_TRY(NotNull(name, what));
  std::string text = name;
  if (text.size() <= peer::kMaxNameBytes) return text;
  return Fail(Reason::kInvalid, "the %s has %zu bytes; give at most %zu", what, text.size(),
              peer::kMaxNameBytes);
}

Result<std::string> ReadNotice(const void* data, size_t length) {
  if (length > RDMAREG_MAX_NOTICE) {
    return Fail(Reason::kRange, "the notice has %zu bytes; give at most %d, and write the rest",
                length, RDMAREG_MAX_NOTICE);
  }
  if (length == 0) return std::string();
  RDMAREG_TRY(NotNull(data, "notice"));
  return std::string(static_cast<const char*>(data), length);
}

Result<Lease*> LeaseOf(const Client& client, const rdmareg_lease* handle) {
  RDMAREG_ASSIGN(Lease* const lease, Unwrap(handle));
  if (&Client::Of(*lease) == &client) return lease;
  return Fail(Reason::kMismatch, "the lease belongs to another client; register the memory here");
}

Deadline DeadlineIn(const Client& client, uint32_t milliseconds) {
  return milliseconds == 0 ? client.NewDeadline()
                           : Clock::now() + std::chrono::milliseconds(milliseconds);
}

Status AddPages(const Client& client, const rdmareg_pages& pages, Transfer& transfer) {
  if (pages.count == 0) return {};
  RDMAREG_ASSIGN(Lease* const lease, LeaseOf(client, pages.lease));
  RDMAREG_TRY(CheckPages(pages));
  if (pages.remote->offered == nullptr) {
    return Fail(Reason::kMismatch,
                "this remote descriptor is for endpoints; use one from a lookup");
  }
  RDMAREG_TRY(
      transfer.Begin(*lease, *static_cast<const peer::RemotePart*>(pages.remote->offered.get())));
  for (size_t i = 0; i < pages.count; ++i) {
    const Status status =
        transfer.Add(pages.local_offsets[i], pages.remote_offsets[i],
                     pages.lengths != nullptr ? pages.lengths[i] : pages.page_bytes);
    if (status.ok()) continue;
    return pages.count == 1 ? status
                            : Fail(status.reason(), "page %zu: %s", i, status.message().c_str());
  }
  return {};
}

Result<std::shared_ptr<Transfer>> ReadTransfer(const Client& client,
                                               const rdmareg_transfer& asked) {
  if ((asked.opcode != RDMAREG_OP_WRITE && asked.opcode != RDMAREG_OP_READ) || asked.flags != 0) {
    return Fail(Reason::kInvalid, "a peer's transfer is a write or a read, with no flags");
  }
  auto transfer = std::make_shared<Transfer>();
  transfer->write = asked.opcode == RDMAREG_OP_WRITE;
  if (asked.notice != nullptr || asked.notice_length > 0) {
    RDMAREG_ASSIGN(transfer->notice, ReadNotice(asked.notice, asked.notice_length));
  }
  if (asked.list_count > 0) RDMAREG_TRY(NotNull(asked.lists, "lists"));
  for (size_t i = 0; i < asked.list_count; ++i) {
    const Status status = AddPages(client, asked.lists[i], *transfer);
    if (status.ok()) continue;
    return asked.list_count == 1
               ? status
               : Fail(status.reason(), "list %zu: %s", i, status.message().c_str());
  }

  if (const gpu::PendingWork work{asked.stream, asked.event}; !work.empty()) {
    std::vector<Lease*> leases;
    for (const peer::RangeList& list : transfer->lists) leases.push_back(list.lease);
    RDMAREG_TRY(AwaitGpuWork(work, leases, DeadlineIn(client, asked.timeout_ms)));
  }
  return transfer;
}

// Each of these owns all that its C struct points to.

struct NoticeView : rdmareg_notice {
  explicit NoticeView(peer::Notice taken) : notice(std::move(taken)) {
    static_cast<rdmareg_notice&>(*this) = {notice.data.data(), notice.data.size(),
                                           notice.peer.c_str()};
  }

  const peer::Notice notice;
};

struct OfferView : rdmareg_offer {
  explicit OfferView(std::shared_ptr<peer::RemoteOffer> found) : offer(std::move(found)) {
    for (const peer::PartState& part : offer->parts) pointers.push_back(part.key.c_str());
    static_cast<rdmareg_offer&>(*this) = {pointers.data(), pointers.size(), offer->shape};
  }

  const std::shared_ptr<peer::RemoteOffer> offer;
  std::vector<const char*> pointers;
};

struct OfferListView : rdmareg_offer_list {
  explicit OfferListView(std::vector<std::string> given) : owned(std::move(given)) {
    for (const std::string& name : owned) pointers.push_back(name.c_str());
    static_cast<rdmareg_offer_list&>(*this) = {pointers.data(), pointers.size()};
  }

  const std::vector<std::string> owned;
  std::vector<const char*> pointers;
};

struct PeerView : rdmareg_peer_info {
  explicit PeerView(Peer& peer) : owned(peer.Describe()) {
    for (const Peer::RailInfo& rail : owned) {
      pointers.push_back(&views.emplace_back(
          rdmareg_rail{rail.kind, rail.state, rail.device.c_str(), rail.peer_device.c_str(),
                       rail.bytes, rail.message.c_str()}));
    }
    static_cast<rdmareg_peer_info&>(*this) = {peer.id(), pointers.data(), pointers.size()};
  }

  const std::vector<Peer::RailInfo> owned;
  std::deque<rdmareg_rail> views;
  std::vector<const rdmareg_rail*> pointers;
};

// Guards `body`, which takes the handle and gives what the program is to get in `out`.
template <typename Handle, typename Out, typename Body>
rdmareg_reason Give(Handle* handle, Out* out, Body body) {
  if (out != nullptr) *out = {};
  return With(handle, [&](Handle& self) -> Status {
    if (out == nullptr) return Fail(Reason::kInvalid, "the pointer for the result is NULL");
    Result<Out> result = body(self);
    if (result.ok()) *out = *result;
    return result.status();
  });
}

rdmareg_reason TakeNotice(rdmareg_server* server, const rdmareg_notice** notice,
                          std::optional<uint32_t> timeout_ms) {
  return Give(server, notice, [&](rdmareg_server& self) -> Result<const rdmareg_notice*> {
    Result<peer::Notice> taken =
        self.object->NextNotice(timeout_ms ? DeadlineIn(*self.client, *timeout_ms) : Deadline());
    if (taken.ok()) return new NoticeView(std::move(*taken));
    if (!timeout_ms && taken.status().reason() == Reason::kTimeout) return nullptr;
    return taken.status();
  });
}

rdmareg_reason AwaitTransfer(rdmareg_peer_transfer* transfer, rdmareg_transfer_result* result,
                             std::optional<uint32_t> timeout_ms) {
  return With(transfer, [&](rdmareg_peer_transfer& self) -> Status {
    RDMAREG_TRY(NotNull(result, "result"));
    const Transfer& moving = *self.transfer;
    rdmareg_transfer_result ours{.size = sizeof ours, .message = ""};
    if (timeout_ms) RDMAREG_TRY(self.object->Wait(moving, DeadlineIn(*self.client, *timeout_ms)));
    if (moving.ended) {
      ours = {sizeof ours, moving.moved, moving.status.message().c_str(),
              static_cast<rdmareg_reason>(moving.status.reason()), 1};
    }
    return WriteSized(ours, result);
  });
}

}  // namespace

extern "C" {

// Servers

rdmareg_reason rdmareg_listen(rdmareg_client* client, const char* address,
                              const rdmareg_peer_options* options, rdmareg_server** server) {
  return Give(client, server, [&](rdmareg_client& self) -> Result<rdmareg_server*> {
    RDMAREG_TRY(NotNull(address, "address"));
    RDMAREG_ASSIGN(const rdmareg_peer_options ours, ReadPeerOptions(options));
    RDMAREG_ASSIGN(const peer::Secret secret, SecretOf(ours));
    RDMAREG_ASSIGN(auto object,
                   Server::Listen(self.peers, address,
                                  {.secret = secret,
                                   .insecure = (ours.flags & RDMAREG_PEER_INSECURE) != 0,
                                   .tcp = (ours.flags & RDMAREG_PEER_NO_TCP) == 0}));
    return new rdmareg_server{{self.shared_from_this(), std::move(object)}};
  });
}

rdmareg_reason rdmareg_server_shut_down(rdmareg_server* server) {
  return With(server, [](rdmareg_server& self) { return self.object->Close(); });
}

void rdmareg_server_close(rdmareg_server* server) {
  if (server != nullptr && rdmareg_server_shut_down(server) != RDMAREG_FORKED) delete server;
}

rdmareg_reason rdmareg_server_address(rdmareg_server* server, const char** address) {
  return Give(server, address, [](rdmareg_server& self) { return self.object->address().c_str(); });
}

rdmareg_reason rdmareg_server_offer(rdmareg_server* server, const char* name,
                                    rdmareg_lease* const* leases, size_t count,
                                    const rdmareg_offer_options* options) {
  return With(server, [&](rdmareg_server& self) -> Status {
    RDMAREG_ASSIGN(const std::string checked, ReadName(name, "name"));
    RDMAREG_ASSIGN(const rdmareg_offer_options ours, ReadSized(options));
    if (count == 0) return Fail(Reason::kInvalid, "an offer needs at least one lease");
    RDMAREG_TRY(NotNull(leases, "leases"));
    if (ours.shape >= RDMAREG_OFFER_MAP) RDMAREG_TRY(NotNull(ours.keys, "keys"));

    auto offer = std::make_shared<peer::Offer>();
    offer->shape = ours.keys != nullptr ? RDMAREG_OFFER_MAP
                   : count > 1          ? RDMAREG_OFFER_LIST
                                        : ours.shape;
    offer->parts.reserve(count);
    for (size_t i = 0; i < count; ++i) {
      RDMAREG_ASSIGN(Lease* const lease, LeaseOf(*self.client, leases[i]));
      RDMAREG_ASSIGN(std::string key, ReadName(ours.keys != nullptr ? ours.keys[i] : "", "key"));
      RDMAREG_ASSIGN(auto part, peer::Offer::Part::Of(*lease, std::move(key), ours.access));
      offer->parts.push_back(std::move(part));
    }
    return self.object->AddOffer(checked, std::move(offer));
  });
}

rdmareg_reason rdmareg_server_withdraw(rdmareg_server* server, const char* name) {
  return With(server, [&](rdmareg_server& self) -> Status {
    RDMAREG_TRY(NotNull(name, "name"));
    return self.object->Withdraw(name);
  });
}

rdmareg_reason rdmareg_server_next_notice(rdmareg_server* server, uint32_t timeout_ms,
                                          const rdmareg_notice** notice) {
  return TakeNotice(server, notice, timeout_ms);
}

rdmareg_reason rdmareg_server_poll_notice(rdmareg_server* server, const rdmareg_notice** notice) {
  return TakeNotice(server, notice, std::nullopt);
}

void rdmareg_notice_free(const rdmareg_notice* notice) {
  delete static_cast<const NoticeView*>(notice);
}

rdmareg_reason rdmareg_server_fd(rdmareg_server* server, int* fd) {
  return Give(server, fd, [](rdmareg_server& self) { return self.object->fd(); });
}

// Peers

rdmareg_reason rdmareg_dial(rdmareg_client* client, const char* address,
                            const rdmareg_peer_options* options, rdmareg_peer** peer) {
  return Give(client, peer, [&](rdmareg_client& self) -> Result<rdmareg_peer*> {
    RDMAREG_TRY(NotNull(address, "address"));
    RDMAREG_ASSIGN(const rdmareg_peer_options ours, ReadPeerOptions(options));
    RDMAREG_ASSIGN(const peer::Secret secret, SecretOf(ours));
    RDMAREG_ASSIGN(auto object,
                   Peer::Dial(self.peers, address,
                              {.secret = secret,
                               .tcp = (ours.flags & RDMAREG_PEER_NO_TCP) == 0,
                               .queue_pairs = std::max(ours.queue_pairs, 1U),
                               .keep_trying = std::chrono::milliseconds(ours.retry_ms)}));
    return new rdmareg_peer{{self.shared_from_this(), std::move(object)}};
  });
}

rdmareg_reason rdmareg_peer_shut_down(rdmareg_peer* peer) {
  return With(peer, [](rdmareg_peer& self) { return self.object->Close(); });
}

void rdmareg_peer_close(rdmareg_peer* peer) {
  if (peer != nullptr && rdmareg_peer_shut_down(peer) != RDMAREG_FORKED) delete peer;
}

rdmareg_reason rdmareg_peer_lookup(rdmareg_peer* peer, const char* name,
                                   const rdmareg_offer** offer) {
  return Give(peer, offer, [&](rdmareg_peer& self) -> Result<const rdmareg_offer*> {
    RDMAREG_ASSIGN(const std::string checked, ReadName(name, "name"));
    RDMAREG_ASSIGN(const auto found, self.object->LookUp(checked));
    return new OfferView(found);
  });
}

rdmareg_reason rdmareg_offer_remote(const rdmareg_offer* offer, size_t index,
                                    rdmareg_remote** remote) {
  return Guard([&]() -> Status {
    RDMAREG_TRY(NotNull(offer, "offer"));
    RDMAREG_TRY(NotNull(remote, "remote"));
    if (index >= offer->count) {
      return Fail(Reason::kRange, "there is no part %zu; the offer has %zu", index, offer->count);
    }
    const auto part = std::make_shared<peer::RemotePart>(peer::RemotePart{
        static_cast<const OfferView*>(offer)->offer, static_cast<uint32_t>(index)});
    *remote = new rdmareg_remote(proto::RemoteMemory{
        .access = part->state().access, .segments = {{.length = part->state().length}}});
    (*remote)->offered = part;
    return {};
  });
}

void rdmareg_offer_free(const rdmareg_offer* offer) { delete static_cast<const OfferView*>(offer); }

rdmareg_reason rdmareg_peer_offers(rdmareg_peer* peer, const rdmareg_offer_list** list) {
  return Give(peer, list, [](rdmareg_peer& self) -> Result<const rdmareg_offer_list*> {
    RDMAREG_ASSIGN(auto names, self.object->Offers());
    return new OfferListView(std::move(names));
  });
}

void rdmareg_offer_list_free(const rdmareg_offer_list* list) {
  delete static_cast<const OfferListView*>(list);
}

rdmareg_reason rdmareg_peer_notify(rdmareg_peer* peer, const void* data, size_t length,
                                   uint32_t timeout_ms) {
  return With(peer, [&](rdmareg_peer& self) -> Status {
    RDMAREG_ASSIGN(std::string notice, ReadNotice(data, length));
    return self.object->Notify(std::move(notice), DeadlineIn(*self.client, timeout_ms));
  });
}

rdmareg_reason rdmareg_peer_fd(rdmareg_peer* peer, int* fd) {
  return Give(peer, fd, [](rdmareg_peer& self) { return self.object->fd(); });
}

rdmareg_reason rdmareg_peer_describe(rdmareg_peer* peer, const rdmareg_peer_info** info) {
  return Give(peer, info, [](rdmareg_peer& self) { return new PeerView(*self.object); });
}

void rdmareg_peer_info_free(const rdmareg_peer_info* info) {
  delete static_cast<const PeerView*>(info);
}

// Transfers

rdmareg_reason rdmareg_peer_post(rdmareg_peer* peer, const rdmareg_transfer* transfer,
                                 rdmareg_peer_transfer** started) {
  return Give(peer, started, [&](rdmareg_peer& self) -> Result<rdmareg_peer_transfer*> {
    RDMAREG_TRY(NotNull(transfer, "transfer"));
    RDMAREG_ASSIGN(const rdmareg_transfer asked, ReadSized(transfer));
    RDMAREG_ASSIGN(auto made, ReadTransfer(*self.client, asked));
    RDMAREG_TRY(self.object->Post(made));
    return new rdmareg_peer_transfer{self, std::move(made)};
  });
}

rdmareg_reason rdmareg_peer_transfer_wait(rdmareg_peer_transfer* transfer,
                                          rdmareg_transfer_result* result, uint32_t timeout_ms) {
  return AwaitTransfer(transfer, result, timeout_ms);
}

rdmareg_reason rdmareg_peer_transfer_test(rdmareg_peer_transfer* transfer,
                                          rdmareg_transfer_result* result) {
  return AwaitTransfer(transfer, result, std::nullopt);
}

rdmareg_reason rdmareg_peer_transfer_cancel(rdmareg_peer_transfer* transfer) {
  return With(transfer, [](rdmareg_peer_transfer& self) {
    self.object->Cancel(*self.transfer);
    return Status();
  });
}

void rdmareg_peer_transfer_free(rdmareg_peer_transfer* transfer) {
  if (transfer != nullptr && !transfer->client->stamp().forked()) delete transfer;
}

}  // extern "C"
}  // namespace rdmareg::client
