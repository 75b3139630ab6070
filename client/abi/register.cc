// The C ABI: obtaining and releasing leases.
#include <cstddef>
#include <deque>
#include <string>
#include <vector>

#include "client/abi/guard.h"
#include "client/client.h"
#include "client/registration.h"

namespace rdmareg::client {
namespace {

// The whole of a cache hit. Whatever is odd about the arguments is left to the slow path to judge.
Lease* Hit(rdmareg_client* handle, const void* pointer, size_t length,
           const rdmareg_register_options* options) {
  auto* const client = reinterpret_cast<Client*>(handle);
  if (client == nullptr || client->stamp().forked() || length == 0) return nullptr;
  Query query{reinterpret_cast<uintptr_t>(pointer), length, 0, RDMAREG_LOCAL_WRITE_IF_POSSIBLE};
  if (options != nullptr) {
    constexpr uint32_t kContradiction = RDMAREG_EXACT | RDMAREG_INEXACT;
    if (options->size != sizeof *options ||
        (options->flags & (~kKnownFlags | kUncachedFlags)) != 0 ||
        (options->flags & kContradiction) == kContradiction ||
        (options->device_count > 0 && options->devices == nullptr)) {
      return nullptr;
    }
    query.access = options->access;
    query.flags = options->flags;
    query.devices = {options->devices, options->device_count};
  }
  try {
    return client->Find(query);
  } catch (const std::exception&) {
    return nullptr;
  }
}

// Runs `make`, which gives a lease for a client and a request.
template <typename Make>
[[gnu::noinline]] rdmareg_reason MakeLease(rdmareg_client* handle,
                                           const rdmareg_register_options* options,
                                           rdmareg_lease** out, Make make) {
  return Guard([&]() -> Status {
    RDMAREG_TRY(NotNull(out, "lease"));
    *out = nullptr;
    RDMAREG_ASSIGN(Client* const client, Unwrap(handle));
    RDMAREG_ASSIGN(const Request request, Request::Read(options));
    RDMAREG_ASSIGN(Lease* const lease, make(*client, request));
    *out = Wrap(lease);
    return {};
  });
}

template <Result<Lease*> (Client::*kMiss)(const void*, uint64_t, const Request&)>
rdmareg_reason HitOrElse(rdmareg_client* client, const void* pointer, size_t length,
                         const rdmareg_register_options* options, rdmareg_lease** lease) {
  if (lease != nullptr) {
    *lease = Wrap(Hit(client, pointer, length, options));
    if (*lease != nullptr) return RDMAREG_OK;
  }
  return MakeLease(client, options, lease, [=](Client& self, const Request& request) {
    return (self.*kMiss)(pointer, length, request);
  });
}

[[gnu::always_inline]] inline bool TryRelease(rdmareg_lease* handle) {
  auto* const lease = reinterpret_cast<Lease*>(handle);
  return lease == nullptr ||
         (!lease->released() && !lease->client().stamp().forked() && Client::TryRelease(*lease));
}

[[gnu::noinline]] rdmareg_reason ReleaseSlowly(rdmareg_lease* handle, bool defer) {
  return Guard([&]() -> Status {
    RDMAREG_ASSIGN(Lease* const lease, Unwrap(handle));
    return Client::Release(lease, defer);
  });
}

// A caller's array of items, whose stride is that of the header it was compiled with.
class Batch {
 public:
  Batch(rdmareg_item* first, size_t count) : first_(first), results_(count, Status()) {}

  void Run(rdmareg_client* handle) {
    const Result<Client*> client = Unwrap(handle);
    std::vector<Item> items;
    std::vector<size_t> positions;
    items.reserve(results_.size());
    positions.reserve(results_.size());
    for (size_t i = 0; i < results_.size(); ++i) {
      Result<Item> item = client.ok() ? Read(at(i)) : client.status();
      if (item.ok()) {
        items.push_back(std::move(*item));
        positions.push_back(i);
      } else {
        results_[i] = item.status();
      }
    }
    if (!items.empty()) Registration::Run(**client, items);
    for (size_t i = 0; i < items.size(); ++i) results_[positions[i]] = std::move(items[i].result);
  }

  // Returns the first failure.
  Status WriteResults() {
    thread_local std::deque<std::string> messages;
    messages.clear();
    Status first_failure;
    for (size_t i = 0; i < results_.size(); ++i) {
      const Status& status = results_[i].status();
      at(i).reason = static_cast<rdmareg_reason>(status.reason());
      at(i).lease = status.ok() ? Wrap(*results_[i]) : nullptr;
      at(i).message = status.ok() ? "" : messages.emplace_back(status.message()).c_str();
      first_failure.Update(status);
    }
    return first_failure;
  }

 private:
  rdmareg_item& at(size_t index) {
    return *reinterpret_cast<rdmareg_item*>(reinterpret_cast<char*>(first_) + index * first_->size);
  }

  Result<Item> Read(const rdmareg_item& theirs) {
    RDMAREG_ASSIGN(const rdmareg_item given, ReadSized(&theirs));
    if (requests_.empty() || given.options != last_options_) {
      RDMAREG_ASSIGN(Request request, Request::Read(given.options));
      requests_.push_back(std::move(request));
      last_options_ = given.options;
    }
    return Item{.address = reinterpret_cast<uintptr_t>(given.pointer),
                .fd = given.fd,
                .offset = given.offset,
                .length = given.length,
                .request = &requests_.back()};
  }

  rdmareg_item* const first_;
  std::vector<Result<Lease*>> results_;
  std::deque<Request> requests_;
  const rdmareg_register_options* last_options_ = nullptr;
};

}  // namespace

extern "C" {

rdmareg_reason rdmareg_register(rdmareg_client* client, const void* pointer, size_t length,
                                const rdmareg_register_options* options, rdmareg_lease** lease) {
  return HitOrElse<&Client::Register>(client, pointer, length, options, lease);
}

rdmareg_reason rdmareg_lookup(rdmareg_client* client, const void* pointer, size_t length,
                              const rdmareg_register_options* options, rdmareg_lease** lease) {
  return HitOrElse<&Client::Lookup>(client, pointer, length, options, lease);
}

rdmareg_reason rdmareg_register_fd(rdmareg_client* client, int fd, uint64_t offset, uint64_t length,
                                   const rdmareg_register_options* options, rdmareg_lease** lease) {
  return MakeLease(client, options, lease, [=](Client& self, const Request& request) {
    return Registration::RunOne(
        self, {.fd = fd, .offset = offset, .length = length, .request = &request});
  });
}

rdmareg_reason rdmareg_allocate(rdmareg_client* client, size_t length,
                                const rdmareg_register_options* options, rdmareg_lease** lease) {
  return MakeLease(client, options, lease, [=](Client& self, const Request& request) {
    return self.Allocate(length, request);
  });
}

rdmareg_reason rdmareg_register_batch(rdmareg_client* client, rdmareg_item* items, size_t count) {
  return Guard([&]() -> Status {
    if (count == 0) return Unwrap(client).status();
    RDMAREG_TRY(NotNull(items, "items"));
    if (items->size < offsetof(rdmareg_item, message) + sizeof items->message ||
        ReadSized(items).status().reason() == Reason::kInvalid) {
      return Fail(Reason::kInvalid, "an item's `size` is %zu; set it to sizeof(rdmareg_item)",
                  items->size);
    }
    Batch batch(items, count);
    batch.Run(client);
    return batch.WriteResults();
  });
}

rdmareg_reason rdmareg_release(rdmareg_lease* lease) {
  return TryRelease(lease) ? RDMAREG_OK : ReleaseSlowly(lease, false);
}

void rdmareg_release_deferred(rdmareg_lease* lease) {
  if (!TryRelease(lease)) ReleaseSlowly(lease, true);
}

void rdmareg_release_async(rdmareg_lease* lease, void (*done)(void*), void* context) {
  rdmareg_release_deferred(lease);
  if (done != nullptr) done(context);
}

rdmareg_reason rdmareg_release_batch(rdmareg_lease** leases, size_t count) {
  return Guard([&]() -> Status {
    if (count > 0) RDMAREG_TRY(NotNull(leases, "leases"));
    Status outcome;
    std::vector<Lease*> usable(count);
    for (size_t i = 0; i < count; ++i) {
      if (leases[i] == nullptr) continue;
      const Result<Lease*> lease = Unwrap(leases[i]);
      outcome.Update(lease.status());
      if (lease.ok()) usable[i] = *lease;
    }
    outcome.Update(Client::ReleaseAll(usable, false));
    std::transform(usable.begin(), usable.end(), leases, Wrap);
    return outcome;
  });
}

}  // extern "C"
}  // namespace rdmareg::client
