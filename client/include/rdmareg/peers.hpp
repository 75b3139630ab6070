// Servers and peers. peers.h describes each call.
#ifndef RDMAREG_PEERS_HPP_
#define RDMAREG_PEERS_HPP_

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "rdmareg/peers.h"
#include "rdmareg/transfer.hpp"

namespace rdmareg {
inline namespace api1 {

struct PeerOptions {
  std::optional<std::string> secret{};  // Default: the file that $RDMAREG_SECRET_FILE names.
  bool tcp = true;
  bool insecure = false;
  uint32_t queue_pairs = 0;
  Timeout retry{};

  // The result points into this object.
  rdmareg_peer_options ToC() const {
    auto raw = detail::Sized<rdmareg_peer_options>();
    raw.secret = secret ? secret->c_str() : nullptr;
    raw.secret_length = secret ? secret->size() : 0;
    if (!tcp) raw.flags |= RDMAREG_PEER_NO_TCP;
    if (insecure) raw.flags |= RDMAREG_PEER_INSECURE;
    raw.queue_pairs = queue_pairs;
    raw.retry_ms = detail::ToC(retry);
    return raw;
  }
};

struct Notice {
  std::string data;
  std::string peer;
};

// Thread-safe. The destructor closes it.
class Server {
 public:
  Server() = default;
  explicit Server(rdmareg_server* handle) : handle_(handle) {}

  static Result<Server> Listen(Client& client, const std::string& address,
                               const PeerOptions& options = {}) {
    const auto raw = options.ToC();
    return detail::Obtain<Server, rdmareg_server*>(
        [&](auto* out) { return rdmareg_listen(client.get(), address.c_str(), &raw, out); });
  }

  rdmareg_server* get() const { return handle_.get(); }
  Result<std::string> address() const {
    return detail::Obtain<std::string, const char*>(
        [&](auto* out) { return rdmareg_server_address(get(), out); });
  }
  Result<int> fd() {
    return detail::Obtain<int>([&](auto* out) { return rdmareg_server_fd(get(), out); });
  }

  // An `access` of 0 means that of each lease.
  Status Offer(const std::string& name, const Lease& lease, uint32_t access = 0) {
    return OfferAll(name, {lease.get()}, {}, RDMAREG_OFFER_ONE, access);
  }
  Status Offer(const std::string& name, const std::vector<Lease>& leases, uint32_t access = 0) {
    std::vector<rdmareg_lease*> handles;
    for (const Lease& lease : leases) handles.push_back(lease.get());
    return OfferAll(name, handles, {}, RDMAREG_OFFER_LIST, access);
  }
  Status Offer(const std::string& name, const std::map<std::string, Lease>& leases,
               uint32_t access = 0) {
    std::vector<rdmareg_lease*> handles;
    std::vector<const char*> keys;
    for (const auto& [key, lease] : leases) {
      keys.push_back(key.c_str());
      handles.push_back(lease.get());
    }
    return OfferAll(name, handles, keys, RDMAREG_OFFER_MAP, access);
  }
  Status Withdraw(const std::string& name) {
    return Status::Of(rdmareg_server_withdraw(get(), name.c_str()));
  }

  Result<Notice> NextNotice(Timeout timeout = {}) {
    const rdmareg_notice* raw = nullptr;
    const rdmareg_reason reason = rdmareg_server_next_notice(get(), detail::ToC(timeout), &raw);
    if (reason != RDMAREG_OK) return Status::Of(reason);
    return *Adopt(raw);
  }
  Result<std::optional<Notice>> PollNotice() {
    const rdmareg_notice* raw = nullptr;
    const rdmareg_reason reason = rdmareg_server_poll_notice(get(), &raw);
    return Result<std::optional<Notice>>::Of(reason, Adopt(raw));
  }

  Status ShutDown() { return Status::Of(rdmareg_server_shut_down(get())); }

 private:
  static std::optional<Notice> Adopt(const rdmareg_notice* raw) {
    const detail::Handle<const rdmareg_notice, rdmareg_notice_free> owner(raw);
    if (raw == nullptr) return std::nullopt;
    return Notice{{static_cast<const char*>(raw->data), raw->length}, raw->peer};
  }

  Status OfferAll(const std::string& name, const std::vector<rdmareg_lease*>& leases,
                  const std::vector<const char*>& keys, uint32_t shape, uint32_t access) {
    const rdmareg_offer_options options{sizeof(rdmareg_offer_options),
                                        keys.empty() ? nullptr : keys.data(), shape, access};
    return Status::Of(
        rdmareg_server_offer(get(), name.c_str(), leases.data(), leases.size(), &options));
  }

  detail::Handle<rdmareg_server, rdmareg_server_close> handle_;
};

// Thread-safe. Destroying it does not stop the transfer.
class PeerTransfer {
 public:
  PeerTransfer() = default;
  explicit PeerTransfer(rdmareg_peer_transfer* handle) : handle_(handle) {}

  rdmareg_peer_transfer* get() const { return handle_.get(); }

  // Gives the bytes moved. It fails if the wait does, and also if the transfer has.
  Result<uint64_t> Wait(Timeout timeout = {}) {
    auto result = detail::Sized<rdmareg_transfer_result>();
    const rdmareg_reason reason = rdmareg_peer_transfer_wait(get(), &result, detail::ToC(timeout));
    if (reason == RDMAREG_OK && result.reason != RDMAREG_OK) {
      return Status(result.reason, result.message);
    }
    return Result<uint64_t>::Of(reason, result.bytes);
  }
  bool ended() const {
    auto result = detail::Sized<rdmareg_transfer_result>();
    return rdmareg_peer_transfer_test(get(), &result) != RDMAREG_OK || result.ended != 0;
  }
  Status Cancel() { return Status::Of(rdmareg_peer_transfer_cancel(get())); }

 private:
  detail::Handle<rdmareg_peer_transfer, rdmareg_peer_transfer_free> handle_;
};

struct OfferPart {
  std::string key;
  Remote remote;
};

struct Rail {
  uint32_t kind;
  uint32_t state;
  std::string device;
  std::string peer_device;
  uint64_t bytes;
  std::string message;
};

// Thread-safe. The destructor closes it.
class Peer {
 public:
  Peer() = default;
  explicit Peer(rdmareg_peer* handle) : handle_(handle) {}

  static Result<Peer> Dial(Client& client, const std::string& address,
                           const PeerOptions& options = {}) {
    const auto raw = options.ToC();
    return detail::Obtain<Peer, rdmareg_peer*>(
        [&](auto* out) { return rdmareg_dial(client.get(), address.c_str(), &raw, out); });
  }

  rdmareg_peer* get() const { return handle_.get(); }
  Result<int> fd() {
    return detail::Obtain<int>([&](auto* out) { return rdmareg_peer_fd(get(), out); });
  }

  Result<std::vector<OfferPart>> LookupAll(const std::string& name) {
    const rdmareg_offer* offer = nullptr;
    rdmareg_reason reason = rdmareg_peer_lookup(get(), name.c_str(), &offer);
    const detail::Handle<const rdmareg_offer, rdmareg_offer_free> owner(offer);
    std::vector<OfferPart> parts;
    for (size_t i = 0; reason == RDMAREG_OK && i < offer->count; ++i) {
      rdmareg_remote* remote = nullptr;
      reason = rdmareg_offer_remote(offer, i, &remote);
      parts.push_back({offer->keys[i], Remote(remote)});
    }
    return Result<std::vector<OfferPart>>::Of(reason, std::move(parts));
  }
  // For an offer of one lease.
  Result<Remote> Lookup(const std::string& name) {
    Result<std::vector<OfferPart>> parts = LookupAll(name);
    if (!parts.ok()) return parts.status();
    if (parts->size() != 1) return Status(RDMAREG_MISMATCH, "it has several parts; use LookupAll");
    return std::move(parts->front().remote);
  }
  Result<std::vector<std::string>> Offers() {
    const rdmareg_offer_list* list = nullptr;
    const rdmareg_reason reason = rdmareg_peer_offers(get(), &list);
    if (reason != RDMAREG_OK) return Status::Of(reason);
    const detail::Handle<const rdmareg_offer_list, rdmareg_offer_list_free> owner(list);
    return std::vector<std::string>(list->names, list->names + list->count);
  }

  // Of the options, these take the notice, the stream, the event and the time to wait for those
  // two.
  Result<PeerTransfer> Write(const Local& local, const Remote& remote, uint64_t offset = 0,
                             const PostOptions& options = {}) {
    return Post(RDMAREG_OP_WRITE, local, remote, offset, options);
  }
  Result<PeerTransfer> Read(const Local& local, const Remote& remote, uint64_t offset = 0,
                            const PostOptions& options = {}) {
    return Post(RDMAREG_OP_READ, local, remote, offset, options);
  }
  Result<PeerTransfer> WritePages(const std::vector<Pages>& lists,
                                  const PostOptions& options = {}) {
    return Post(RDMAREG_OP_WRITE, lists, options);
  }
  Result<PeerTransfer> ReadPages(const std::vector<Pages>& lists, const PostOptions& options = {}) {
    return Post(RDMAREG_OP_READ, lists, options);
  }
  Status Notify(std::string_view data, Timeout timeout = {}) {
    return Status::Of(rdmareg_peer_notify(get(), data.data(), data.size(), detail::ToC(timeout)));
  }

  // As events know it. It is 0 if that cannot be had.
  uint64_t id() const {
    const auto info = Describe();
    return info != nullptr ? info->id : 0;
  }
  std::vector<Rail> rails() const {
    std::vector<Rail> all;
    const auto info = Describe();
    for (size_t i = 0; info != nullptr && i < info->rail_count; ++i) {
      const rdmareg_rail& rail = *info->rails[i];
      all.push_back(
          {rail.kind, rail.state, rail.device, rail.peer_device, rail.bytes, rail.message});
    }
    return all;
  }

  Status ShutDown() { return Status::Of(rdmareg_peer_shut_down(get())); }

 private:
  using Info = detail::Handle<const rdmareg_peer_info, rdmareg_peer_info_free>;

  Info Describe() const {
    const rdmareg_peer_info* info = nullptr;
    rdmareg_peer_describe(get(), &info);
    return Info(info);
  }

  Result<PeerTransfer> Post(uint32_t opcode, const Local& local, const Remote& remote,
                            uint64_t offset, const PostOptions& options) {
    std::vector<uint64_t> places(local.size());
    std::vector<rdmareg_pages> lists;
    for (size_t i = 0; i < local.size(); ++i) {
      const rdmareg_slice& slice = local.data()[i];
      places[i] = i == 0 ? offset : places[i - 1] + local.data()[i - 1].length;
      lists.push_back({slice.lease, remote.get(), &slice.offset, &places[i], &slice.length, 0, 1});
    }
    return Post(opcode, lists, options);
  }
  Result<PeerTransfer> Post(uint32_t opcode, const std::vector<Pages>& lists,
                            const PostOptions& options) {
    std::vector<rdmareg_pages> raw_lists;
    if (Status status = detail::ToC(lists, raw_lists); !status.ok()) return status;
    return Post(opcode, raw_lists, options);
  }
  Result<PeerTransfer> Post(uint32_t opcode, const std::vector<rdmareg_pages>& lists,
                            const PostOptions& options) {
    if (options.immediate) return Status(RDMAREG_INVALID, "peers have notices, not immediates");
    const rdmareg_transfer raw = detail::TransferOf(opcode, lists, options);
    return detail::Obtain<PeerTransfer, rdmareg_peer_transfer*>(
        [&](auto* out) { return rdmareg_peer_post(get(), &raw, out); });
  }

  detail::Handle<rdmareg_peer, rdmareg_peer_close> handle_;
};

}  // namespace api1
}  // namespace rdmareg

#endif  // RDMAREG_PEERS_HPP_
