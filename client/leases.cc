// The ways in which a client comes by a lease, and lets go of one.
#include <algorithm>
#include <cinttypes>

#include "client/cache/claim.h"
#include "client/client.h"
#include "client/registration.h"

namespace rdmareg::client {
namespace {

Result<Item> ItemAt(const void* pointer, uint64_t length, const Request& request) {
  if (pointer == nullptr) return Fail(Reason::kInvalid, "the pointer is NULL");
  return Item{
      .address = reinterpret_cast<uintptr_t>(pointer), .length = length, .request = &request};
}

}  // namespace

Result<Lease*> Client::Register(const void* pointer, uint64_t length, const Request& request) {
  RDMAREG_ASSIGN(Item item, ItemAt(pointer, length, request));
  return Registration::RunOne(*this, std::move(item));
}

Result<Lease*> Client::Lookup(const void* pointer, uint64_t length, const Request& request) {
  RDMAREG_TRY(connection().status());
  RDMAREG_ASSIGN(const Item item, ItemAt(pointer, length, request));
  RDMAREG_ASSIGN(Lease* const lease, Registration::FindCurrent(*this, item));
  if (lease != nullptr) return lease;
  return Fail(Reason::kNotFound,
              "no registration with these options covers the %" PRIu64 " bytes at %p", length,
              pointer);
}

Status Client::CheckQuota(uint64_t length) {
  RDMAREG_ASSIGN(const std::shared_ptr<Connection> current, connection());
  if (length <= kBytesWithoutAsking) return {};
  RDMAREG_ASSIGN(uint64_t left, BytesLeft(*current));
  if (length > left && statistics().kept_count > 0) {
    RDMAREG_TRY(Flush());
    RDMAREG_ASSIGN(left, BytesLeft(*current));
  }
  if (length <= left) return {};
  return Fail(Reason::kQuota,
              "asked for %" PRIu64 " bytes with %" PRIu64
              " left of the tenant's `bytes` and `host_bytes` limits; release memory, or ask "
              "the operator to raise them",
              length, left);
}

Result<Lease*> Client::Allocate(uint64_t length, const Request& request) {
  RDMAREG_TRY(CheckQuota(length));
  RDMAREG_ASSIGN(SharedMemory memory, SharedMemory::Allocate(length));
  auto buffer = std::make_shared<HostBuffer>(std::move(memory));
  buffer->size = length;
  return RegisterBuffer(std::move(buffer), length, request);
}

Result<Lease*> Client::RegisterBuffer(std::shared_ptr<Buffer> buffer, uint64_t length,
                                      const Request& request) {
  RDMAREG_ASSIGN(Lease* const lease,
                 Registration::RunOne(
                     *this, {.buffer = std::move(buffer), .length = length, .request = &request}));
  Registration::Own(*lease);
  return lease;
}

Lease* Client::Adopt(const Connection& connection, Keys keys, std::shared_ptr<Buffer> buffer,
                     uint32_t flags, Renewal renew) {
  const uint64_t length = keys.length;
  const Request request{.access = keys.access, .flags = flags};
  auto grant = Registration::MakeGrant(*this, std::move(buffer), 0,
                                       Stamp(std::move(keys), connection), request);
  grant->adopted = true;
  grant->renew = std::move(renew);
  Lease* const lease = cache_.Add(std::move(grant), 0, length);
  Registration::Own(*lease);
  return lease;
}

Lease* Client::FinishHit(Lease* lease, bool mapped) {
  if (!mapped) {
    cache_.Discount(*lease);
    Forget(lease->buffer());
    static_cast<void>(Release(lease, true));
    return nullptr;
  }
  static_cast<void>(End(cache_.Keep(*lease)));
  return lease;
}

void Client::Forget(const std::shared_ptr<Buffer>& buffer) {
  buffers_.Erase(buffer);
  static_cast<void>(End(cache_.Forget(*buffer)));
}

Status Client::End(const Grants& grants) {
  if (grants.empty()) return {};
  const std::shared_ptr<Connection> current = cache_.connection();
  if (current == nullptr) return {};
  std::vector<uint64_t> ids;
  for (const std::shared_ptr<Grant>& grant : grants) {
    if (grant->keys->HeldThrough(current->serial())) ids.push_back(grant->keys->id);
  }
  Status outcome;
  for (const Status& result : Surrender(*current, ids, true)) outcome.Update(result);
  return outcome;
}

Status Client::ReleaseAll(std::span<Lease*> leases, bool defer) {
  Status outcome;
  for (auto first = leases.begin(); first != leases.end();) {
    if (*first == nullptr) {
      ++first;
      continue;
    }
    // The last lease may be all that keeps its client alive.
    const std::shared_ptr<Client> client = (*first)->client().shared_from_this();
    const auto last = std::find_if(first, leases.end(), [&](const Lease* lease) {
      return lease != nullptr && &lease->client() != client.get();
    });
    outcome.Update(client->ReleaseOwn({first, last}, defer));
    first = last;
  }
  return outcome;
}

bool Client::WaitsForOperations(Lease& lease, bool defer) {
  if (lease.pins_ == 0) return false;
  for (Extension* const extension : extensions()) extension->OnBusy();
  if (!defer) return lease.pins_ != 0;
  if (lease.pins_.fetch_or(Lease::kReleaseWanted) != 0) return true;
  lease.pins_ = 0;
  return false;
}

Status Client::ReleaseOwn(std::span<Lease*> leases, bool defer) {
  Status outcome;
  std::vector<std::pair<Lease**, std::shared_ptr<const Keys>>> last_leases;
  for (Lease*& lease : leases) {
    if (lease == nullptr) continue;
    if (WaitsForOperations(*lease, defer)) {
      if (defer) {
        lease = nullptr;
      } else {
        outcome.Update(Fail(Reason::kBusy,
                            "the lease has operations in flight; wait for them or "
                            "cancel them, then release it"));
      }
      continue;
    }
    if (lease->owns_buffer_) Forget(lease->buffer());
    if (auto keys = cache_.TryDrop(*lease) ? nullptr : cache_.Drop(*lease)) {
      last_leases.emplace_back(&lease, std::move(keys));
    } else {
      lease = nullptr;
    }
  }

  const std::shared_ptr<Connection> current = cache_.connection();
  const uint64_t serial = current == nullptr ? 0 : current->serial();
  std::vector<uint64_t> ids;
  for (const auto& [lease, keys] : last_leases) {
    if (keys->HeldThrough(serial)) ids.push_back(keys->id);
  }
  const std::vector<Status> results =
      ids.empty() ? std::vector<Status>() : Surrender(*current, ids, defer);

  auto next = results.begin();
  for (const auto& [lease, keys] : last_leases) {
    const Status result = keys->HeldThrough(serial) ? *next++ : Status();
    outcome.Update(result);
    if (result.reason() == Reason::kBusy && !defer) {
      cache_.Restore(**lease);
    } else {
      (*lease)->buffer()->OnRelease();
      cache_.Retire(*std::exchange(*lease, nullptr));
    }
  }
  return outcome;
}

}  // namespace rdmareg::client
