// The C ABI: new versions of names, locks and holds.
#include "rdmareg/update.h"

#include <memory>
#include <utility>

#include "client/abi/handles.h"
#include "client/abi/names.h"
#include "client/names/lock.h"

struct rdmareg_lock {
  std::unique_ptr<rdmareg::client::names::Lock> object;
  rdmareg::client::ForkStamp stamp;
};

struct rdmareg_hold {
  rdmareg::client::names::StateLocks locks;
  rdmareg::client::ForkStamp stamp;
};

namespace rdmareg::client::names {
namespace {

Result<Lock*> LockOf(const rdmareg_lock* handle) {
  RDMAREG_TRY(NotNull(handle, "lock"));
  RDMAREG_TRY(handle->stamp.Check());
  return handle->object.get();
}

Result<UpdateEnd> EndOf(const rdmareg_unlock_options& given) {
  using Outcome = UpdateEnd::Outcome;
  if (given.outcome > RDMAREG_UNLOCK_ABANDONED) {
    return Fail(Reason::kInvalid, "the outcome is %u; give an RDMAREG_UNLOCK_*", given.outcome);
  }
  constexpr Outcome kOutcomes[] = {Outcome::kFinished, Outcome::kUnchanged, Outcome::kAbandoned};
  UpdateEnd end{.outcome = kOutcomes[given.outcome]};
  if (given.metadata != nullptr || given.metadata_length > 0) {
    RDMAREG_ASSIGN(end.metadata, ReadMetadata(given.metadata, given.metadata_length));
  }
  return end;
}

}  // namespace

extern "C" {

rdmareg_reason rdmareg_name_wait(rdmareg_client* client, const char* name, uint64_t seen,
                                 uint32_t timeout_ms, const rdmareg_name_listing** listing) {
  return WithConnection(client, [&](Connection& connection) -> Status {
    RDMAREG_TRY(NotNull(listing, "listing"));
    RDMAREG_TRY(CheckSpelling(name));
    RDMAREG_ASSIGN(NameInfo found,
                   AwaitName(connection, name, seen, client->DeadlineIn(timeout_ms)));
    *listing = NewListing({std::move(found)});
    return {};
  });
}

rdmareg_reason rdmareg_name_watch(rdmareg_client* client, const char* name) {
  return WithConnection(client, [&](Connection& connection) {
    RDMAREG_TRY(CheckSpelling(name));
    return client->watches.Add(connection, name);
  });
}

rdmareg_reason rdmareg_name_unwatch(rdmareg_client* client, const char* name) {
  return WithConnection(client, [&](Connection& connection) {
    RDMAREG_TRY(CheckSpelling(name));
    return client->watches.Remove(connection, name);
  });
}

rdmareg_reason rdmareg_name_lock(const rdmareg_lease* lease, uint32_t mode, uint32_t timeout_ms,
                                 rdmareg_lock** lock) {
  static_assert(static_cast<int>(Lock::Mode::kRewrite) == RDMAREG_LOCK_REWRITE);
  return With(lease, [&](const Lease& self) -> Status {
    RDMAREG_TRY(NotNull(lock, "lock"));
    if (mode > RDMAREG_LOCK_REWRITE) {
      return Fail(Reason::kInvalid, "the mode is %u; give an RDMAREG_LOCK_*", mode);
    }
    RDMAREG_ASSIGN(auto object, Lock::Acquire(self, static_cast<Lock::Mode>(mode), timeout_ms));
    *lock = new rdmareg_lock{std::move(object)};
    return {};
  });
}

rdmareg_reason rdmareg_lock_get_info(const rdmareg_lock* lock, rdmareg_lock_info* info) {
  return Guard([&]() -> Status {
    RDMAREG_ASSIGN(const Lock* const self, LockOf(lock));
    return WriteSized(rdmareg_lock_info{.size = sizeof *info,
                                        .version = self->revision(),
                                        .metadata = self->metadata().data(),
                                        .metadata_length = self->metadata().size()},
                      info);
  });
}

rdmareg_reason rdmareg_unlock(rdmareg_lock* lock, const rdmareg_unlock_options* options) {
  return Guard([&]() -> Status {
    RDMAREG_ASSIGN(Lock* const self, LockOf(lock));
    RDMAREG_ASSIGN(const rdmareg_unlock_options given, ReadSized(options));
    RDMAREG_ASSIGN(const UpdateEnd end, EndOf(given));
    return self->Unlock(end, {given.stream, given.event}, given.timeout_ms);
  });
}

void rdmareg_lock_free(rdmareg_lock* lock) {
  if (lock != nullptr && !lock->stamp.forked()) delete lock;
}

rdmareg_reason rdmareg_name_hold(const rdmareg_lease* lease, rdmareg_hold** hold) {
  return With(lease, [&](const Lease& self) -> Status {
    RDMAREG_TRY(NotNull(hold, "hold"));
    RDMAREG_ASSIGN(StateLocks locks, Hold(self));
    *hold = new rdmareg_hold{std::move(locks)};
    return {};
  });
}

void rdmareg_hold_free(rdmareg_hold* hold) {
  if (hold != nullptr && !hold->stamp.forked()) delete hold;
}

}  // extern "C"

}  // namespace rdmareg::client::names
