// The C ABI: obtaining and releasing leases.
#include <algorithm>
#include <cstddef>
#include <deque>
#include <functional>
#include <string>
#include <vector>

#include "base/printable.h"
#include "client/abi/handles.h"
#include "client/session/registrar.h"

namespace rdmareg::client {
namespace {

constexpr uint32_t kKnownFlags = 2 * RDMAREG_ALLOW_STAGING - 1;

struct Conflict {
  uint32_t flags;
  const char* message;
};
constexpr Conflict kConflicts[] = {
    {RDMAREG_EXACT | RDMAREG_INEXACT, "a lease cannot be both exact and inexact"},
    {RDMAREG_REQUIRE_DIRECT | RDMAREG_FORCE_STAGING,
     "a lease cannot both require the direct path and force staging"},
};

// The whole of a cache hit. Whatever is odd about the arguments is left to the slow path to judge.
Lease* Hit(rdmareg_client* client, const void* pointer, size_t length,
           const rdmareg_register_options* options) {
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

template <auto kMiss>
rdmareg_reason HitOrElse(rdmareg_client* client, const void* pointer, size_t length,
                         const rdmareg_register_options* options, rdmareg_lease** lease) {
  if (lease != nullptr) {
    *lease = Wrap(Hit(client, pointer, length, options));
    if (*lease != nullptr) return RDMAREG_OK;
  }
  return GiveLease(client, lease, [=](Client& self) -> Result<Lease*> {
    RDMAREG_ASSIGN(const RegisterOptions ours, ReadOptions(options));
    if (pointer == nullptr) return Fail(Reason::kInvalid, "the pointer is NULL");
    return kMiss(
        self,
        {.address = reinterpret_cast<uintptr_t>(pointer), .length = length, .options = &ours});
  });
}

[[gnu::always_inline]] inline bool TryRelease(rdmareg_lease* handle) {
  Lease* const lease = Usable(handle);
  return lease != nullptr ? Client::Of(*lease).TryRelease(*lease) : handle == nullptr;
}

// A lease's operations may have ended without anybody having polled for them.
Client& CollectFor(const Lease& lease) {
  auto& client = static_cast<rdmareg_client&>(lease.owner());
  if (lease.pinned()) client.transfers.Collect();
  return client;
}

// A caller's array of items, whose stride is that of the header it was compiled with.
class Batch {
 public:
  Batch(rdmareg_item* first, size_t count) : first_(first), results_(count, Status()) {}

  void Run(rdmareg_client* handle) {
    const Result<rdmareg_client*> client = Unwrap(handle);
    std::vector<BatchItem> items;
    std::vector<size_t> positions;
    items.reserve(results_.size());
    positions.reserve(results_.size());
    for (size_t i = 0; i < results_.size(); ++i) {
      Result<BatchItem> item = client.ok() ? Read(at(i)) : client.status();
      if (item.ok()) {
        items.push_back(std::move(*item));
        positions.push_back(i);
      } else {
        results_[i] = item.status();
      }
    }
    if (!items.empty()) RegisterBatch(**client, items);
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

  Result<BatchItem> Read(const rdmareg_item& theirs) {
    RDMAREG_ASSIGN(const rdmareg_item given, ReadSized(&theirs));
    if (options_.empty() || given.options != last_options_) {
      RDMAREG_ASSIGN(RegisterOptions options, ReadOptions(given.options));
      options_.push_back(std::move(options));
      last_options_ = given.options;
    }
    return BatchItem{.address = reinterpret_cast<uintptr_t>(given.pointer),
                     .fd = given.fd,
                     .offset = given.offset,
                     .length = given.length,
                     .options = &options_.back()};
  }

  rdmareg_item* const first_;
  std::vector<Result<Lease*>> results_;
  std::deque<RegisterOptions> options_;
  const rdmareg_register_options* last_options_ = nullptr;
};

}  // namespace

Result<RegisterOptions> ReadOptions(const rdmareg_register_options* options) {
  if (options == nullptr) return RegisterOptions();
  RDMAREG_ASSIGN(const rdmareg_register_options given, ReadSized(options));
  if ((given.access & ~kAllAccess) != 0 || (given.flags & ~kKnownFlags) != 0) {
    return Fail(Reason::kInvalid,
                "access %#x or flags %#x has bits that this library does not know", given.access,
                given.flags);
  }
  for (const Conflict& conflict : kConflicts) {
    if ((given.flags & conflict.flags) == conflict.flags) {
      return Status(Reason::kInvalid, conflict.message);
    }
  }

  RegisterOptions ours{.access = given.access, .flags = given.flags};
  if (given.device_count > 0) RDMAREG_TRY(NotNull(given.devices, "devices"));
  for (size_t i = 0; i < given.device_count; ++i) {
    RDMAREG_TRY(NotNull(given.devices[i], "devices[i]"));
    // Protobuf's strings must be UTF-8, or the daemon would reject the whole batch.
    ours.devices.push_back(Printable(given.devices[i]));
  }
  if (given.label != nullptr) ours.label = Printable(given.label);
  if (ours.label.size() > proto::kMaxLabelBytes) {
    return Fail(Reason::kInvalid, "the label has %zu bytes; shorten it to %zu", ours.label.size(),
                proto::kMaxLabelBytes);
  }
  return ours;
}

extern "C" {

rdmareg_reason rdmareg_register(rdmareg_client* client, const void* pointer, size_t length,
                                const rdmareg_register_options* options, rdmareg_lease** lease) {
  return HitOrElse<Register>(client, pointer, length, options, lease);
}

rdmareg_reason rdmareg_lookup(rdmareg_client* client, const void* pointer, size_t length,
                              const rdmareg_register_options* options, rdmareg_lease** lease) {
  return HitOrElse<Lookup>(client, pointer, length, options, lease);
}

rdmareg_reason rdmareg_register_fd(rdmareg_client* client, int fd, uint64_t offset, uint64_t length,
                                   const rdmareg_register_options* options, rdmareg_lease** lease) {
  return GiveLease(client, lease, [=](Client& self) -> Result<Lease*> {
    RDMAREG_ASSIGN(const RegisterOptions ours, ReadOptions(options));
    return Register(self, {.fd = fd, .offset = offset, .length = length, .options = &ours});
  });
}

rdmareg_reason rdmareg_allocate(rdmareg_client* client, size_t length,
                                const rdmareg_register_options* options, rdmareg_lease** lease) {
  return GiveLease(client, lease, [=](Client& self) -> Result<Lease*> {
    RDMAREG_ASSIGN(const RegisterOptions ours, ReadOptions(options));
    return Allocate(self, length, ours);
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
  return TryRelease(lease) ? RDMAREG_OK : rdmareg_release_batch(&lease, 1);
}

void rdmareg_release_deferred(rdmareg_lease* lease) {
  if (TryRelease(lease)) return;
  With(lease, [](Lease& self) { return CollectFor(self).ReleaseDeferred(self), Status(); });
}

void rdmareg_release_async(rdmareg_lease* lease, void (*done)(void*), void* context) {
  const ReleaseCallback callback{done, context};
  // No peer reaches the memory of a forked child through its parent's lease.
  if (TryRelease(lease) || !Unwrap(lease).ok()) return callback();
  With(lease, [&](Lease& self) { return CollectFor(self).ReleaseAsync(self, callback), Status(); });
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
      if (!lease.ok()) continue;
      CollectFor(**lease);
      usable[i] = *lease;
    }
    // Each run of leases that belong to one client goes to the daemon together.
    auto next = std::find_if(usable.begin(), usable.end(), std::identity());
    while (next != usable.end()) {
      Client& client = Client::Of(**next);
      const auto first =
          std::exchange(next, std::find_if(next, usable.end(), [&](const Lease* lease) {
                          return lease != nullptr && &Client::Of(*lease) != &client;
                        }));
      outcome.Update(client.Release({first, next}));
    }
    std::transform(usable.begin(), usable.end(), leases, Wrap);
    return outcome;
  });
}

}  // extern "C"

}  // namespace rdmareg::client
