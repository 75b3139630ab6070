#include "client/session/client.h"

#include <algorithm>
#include <iterator>
#include <unordered_map>
#include <utility>

namespace rdmareg::client {
namespace {

// For a program that never asks. Revocations go beyond it, being bounded by its leases.
constexpr size_t kMaxUnseenEvents = 4096;
// How many descriptors a reconnect duplicates at a time.
constexpr size_t kMaxDuplicates = 32;
// Other processes see a name, so even a garbage collector waits this long for one to be let go.
constexpr std::chrono::milliseconds kPatienceForNames{100};

Status ClosedByProgram() { return Fail(Reason::kUnavailable, "this client has been closed"); }

// The options that renew a lease of several NICs on those of its own that the host still has.
RegisterOptions WithoutLostDevices(RegisterOptions options, const Keys& keys,
                                   const rdmareg_description& host) {
  std::vector<std::string> left;
  for (const Placement& placement : keys.placements) {
    for (const rdmareg_device* device : std::span(host.devices, host.device_count)) {
      if (std::string_view(device->name) == placement.device &&
          std::string_view(device->health) != "failed") {
        left.emplace_back(placement.device);
      }
    }
  }
  if (!left.empty()) options.devices = std::move(left);
  return options;
}

template <typename T>
void Append(std::vector<T>& to, std::vector<T> more) {
  std::move(more.begin(), more.end(), std::back_inserter(to));
}

}  // namespace

Client::Client(const Settings& settings)
    : cache_(*this, settings.keep_count, settings.keep_bytes), settings_(settings.connection) {}

Status Client::Connect() {
  RDMAREG_ASSIGN(auto connection, Connection::Open(settings_, notifier_));
  cache_.Attach(std::move(connection));
  return {};
}

Result<std::shared_ptr<Connection>> Client::connection() {
  std::shared_ptr<Connection> connection = cache_.connection();
  if (connection == nullptr) return ClosedByProgram();
  RDMAREG_TRY(connection->Check());
  return connection;
}

Status Client::Disconnect() {
  if (disconnected_.exchange(true)) return {};
  Status released;
  if (const std::shared_ptr<Connection> connection = cache_.connection()) {
    // Closing would release as much, but could return while the NIC still reaches the memory.
    for (const Status& result : ReleaseLeases(*connection, cache_.LiveIds(), true))
      released.Update(result);
    if (!GaveUp(released)) released.Update(connection->ConfirmReleases());
    RunReleaseCallbacks();
    {
      // The daemon has not answered for these, so the program must never free their memory.
      std::deque<PendingRelease> unanswered;
      const MutexLock lock(mutex_);
      unanswered.swap(pending_releases_);
    }
    connection->Close(ClosedByProgram());
  }
  cache_.Attach(nullptr);
  resolver_.verbs().CloseAll();
  descriptors_->CloseAll();
  return released;
}

Status Client::Reconnect() {
  const TimedLock lock(reconnecting_, NewDeadline(),
                       "another thread is still reconnecting this client");
  RDMAREG_TRY(lock.status());
  std::shared_ptr<Connection> connection = cache_.connection();
  if (connection == nullptr) return ClosedByProgram();
  connection->Poll();
  if (!connection->alive()) {
    AnnounceEnd(*connection);
    RDMAREG_ASSIGN(connection, Connection::Open(settings_, notifier_));
    cache_.Attach(connection);
    if (disconnected_) {
      cache_.Attach(nullptr);
      return ClosedByProgram();
    }
    Announce({.kind = RDMAREG_EVENT_RECONNECTED,
              .id = connection->epoch(),
              .message = "connected to the daemon again; peers need the new keys"});
  }
  Status renewed = RenewStale(*connection);
  renewed.Update(RenewRequests(*connection));
  return renewed;
}

Status Client::RenewStale(Connection& connection) {
  const Registrations stale = cache_.Stale();
  size_t failures = 0;
  Status first_failure;
  std::vector<uint64_t> unwanted;
  const auto record = [&](Registration& registration, Result<Keys> keys) {
    if (keys.ok() && keys->length != registration.length) {
      unwanted.push_back(keys->id);
      keys = Fail(Reason::kMismatch, "its buffer has changed size");
    }
    if (!keys.ok()) {
      ++failures;
      first_failure.Update(keys.status());
      return;
    }
    const uint64_t id = keys->id;
    if (!cache_.Renew(registration, std::make_shared<const Keys>(std::move(*keys))) && id != 0)
      unwanted.push_back(id);
  };

  // The daemon is sent duplicates, since another thread could close and reuse any other number.
  std::unordered_map<const Buffer*, PrivateFd> duplicates;
  std::vector<RegisterItem> items;
  std::vector<Registration*> owners;
  const auto submit = [&] {
    RegisterItems(connection, items);
    for (size_t i = 0; i < items.size(); ++i) record(*owners[i], std::move(items[i].keys));
    items.clear();
    owners.clear();
    duplicates.clear();
  };
  const auto duplicate = [&](const Buffer& buffer) -> Result<int> {
    if (const auto known = duplicates.find(&buffer); known != duplicates.end())
      return known->second.get();
    if (duplicates.size() == kMaxDuplicates) submit();
    Result<PrivateFd> fd = buffer.Duplicate();
    if (!fd.ok() && !duplicates.empty()) {
      submit();
      fd = buffer.Duplicate();
    }
    RDMAREG_TRY(fd.status());
    return (duplicates[&buffer] = std::move(*fd)).get();
  };

  std::unique_ptr<Description> host;
  std::deque<RegisterOptions> narrowed;
  const auto options_of = [&](const Registration& registration) -> const RegisterOptions& {
    if (registration.options.devices.size() < 2) return registration.options;
    if (host == nullptr) {
      Result<std::unique_ptr<Description>> described = Describe(connection, nullptr);
      if (!described.ok()) return registration.options;
      host = std::move(*described);
    }
    return narrowed.emplace_back(
        WithoutLostDevices(registration.options, *registration.keys, *host));
  };

  for (const std::shared_ptr<Registration>& next : stale) {
    Buffer& buffer = *next->buffer;
    if (next->named && next->renew == nullptr) continue;
    if (GaveUp(first_failure)) {
      record(*next, first_failure);
    } else if (next->named) {
      record(*next, next->renew(connection, buffer));
    } else if (buffer.path == Path::kInPlace) {
      record(*next, buffer.RegisterInPlace(connection, next->offset, next->length, next->options));
    } else if (const Result<int> fd = duplicate(buffer); fd.ok()) {
      items.push_back(buffer.ItemFor(*fd, next->offset, next->length, options_of(*next)));
      owners.push_back(next.get());
    } else {
      record(*next, fd.status());
    }
  }
  submit();

  ReleaseLeases(connection, unwanted, true);
  if (failures == 0) return {};
  return Fail(first_failure.reason(), "%zu of %zu registrations are still stale; the first: %s",
              failures, stale.size(), first_failure.message().c_str());
}

Lease* Client::FinishHit(Lease* lease, bool mapped) {
  if (mapped) {
    static_cast<void>(End(cache_.Keep(*lease)));
    return lease;
  }
  cache_.Discount(*lease);
  static_cast<void>(End(Forget(lease->buffer())));
  ReleaseDeferred(*lease);
  return nullptr;
}

Registrations Client::Forget(const std::shared_ptr<Buffer>& buffer) {
  resolver_.Erase(buffer);
  return cache_.Forget(*buffer);
}

Status Client::End(const Registrations& ended) {
  const std::shared_ptr<Connection> current = ended.empty() ? nullptr : cache_.connection();
  if (current == nullptr) return {};
  std::vector<uint64_t> ids;
  for (const std::shared_ptr<Registration>& registration : ended) {
    if (registration->keys->HeldThrough(current->serial())) ids.push_back(registration->keys->id);
  }
  Status outcome;
  for (const Status& result : ReleaseLeases(*current, ids, true)) outcome.Update(result);
  return outcome;
}

Status Client::Flush() {
  Status outcome = End(cache_.Flush());
  if (const auto current = cache_.connection(); current != nullptr && outcome.ok()) {
    outcome = current->ConfirmReleases();
  }
  RunReleaseCallbacks();
  return outcome;
}

Status Client::Release(std::span<Lease*> leases) {
  const std::shared_ptr<Client> self = shared_from_this();  // The last lease may be its last owner.
  Status outcome;
  std::vector<std::pair<Lease**, std::shared_ptr<const Keys>>> last_leases;
  for (Lease*& lease : leases) {
    if (lease == nullptr) continue;
    if (lease->pinned()) {
      outcome.Update(
          Fail(Reason::kBusy,
               "the lease has operations in flight, or is offered; wait for them, cancel them or "
               "withdraw it, then release it"));
      continue;
    }
    if (lease->owns_buffer()) outcome.Update(End(Forget(lease->buffer())));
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
      ids.empty() ? std::vector<Status>() : ReleaseLeases(*current, ids, false);

  auto next = results.begin();
  for (const auto& [lease, keys] : last_leases) {
    const Status result = keys->HeldThrough(serial) ? *next++ : Status();
    outcome.Update(result);
    if (result.reason() == Reason::kBusy) {
      cache_.Restore(**lease);
    } else {
      (*lease)->buffer()->Invalidate();
      cache_.Retire(*std::exchange(*lease, nullptr));
    }
  }
  RunReleaseCallbacks();
  return outcome;
}

void Client::ReleaseWhenIdle(Lease& lease, Wait wait, ReleaseCallback done) {
  // A staged lease is its buffer's only one, and the program may free the memory on our return.
  lease.buffer()->Invalidate();
  if (!lease.ReleaseWhenUnpinned(done)) Drop(lease, wait, done);
}

void Client::Drop(Lease& lease, Wait wait, ReleaseCallback done) {
  const std::shared_ptr<Client> self = shared_from_this();
  const std::shared_ptr<Connection> current = cache_.connection();
  const std::shared_ptr<Buffer> buffer = lease.buffer();
  const bool named = lease.named();
  const bool owned = lease.owns_buffer();
  std::vector<uint64_t> ids;
  // Whether a peer can reach the memory until the daemon acts. Its writes to a staging copy do no
  // harm, but it would read zeros from one that has been freed.
  bool reachable = false;
  const bool staged = buffer->path == Path::kStaged;
  const auto add = [&](const Keys& keys) {
    if (current == nullptr || !keys.HeldThrough(current->serial())) return;
    ids.push_back(keys.id);
    reachable |= (keys.access & ~(staged ? kLocalWrite | kRemoteWrite : kLocalWrite)) != 0;
  };
  if (owned) {
    for (const auto& kept : Forget(buffer)) add(*kept->keys);
  }
  const std::shared_ptr<const Keys> last = cache_.TryDrop(lease) ? nullptr : cache_.Drop(lease);
  if (last != nullptr) add(*last);

  // Memory of ours that only the registration and this call refer to ends here, so that nobody can
  // reuse it.
  const bool ends = owned && last != nullptr && buffer.use_count() == 2;
  uint64_t ticket = 0;
  if (!ids.empty()) {
    if (!current->has_release_frames() ||
        (wait == Wait::kIfPeersReach && (named || (reachable && !ends)))) {
      ReleaseLeases(*current, ids, true);
    } else {
      ticket = current->SendRelease(ids);
    }
  }
  if (last != nullptr) cache_.Retire(lease);

  if (ticket != 0 && named && wait != Wait::kNever)
    current->AwaitReleasesBriefly(kPatienceForNames);
  // While a release is unsent, the callback is held back too, which keeps its caller asking.
  const bool sent = ticket == 0 || current->FlushReleases(wait != Wait::kNever);
  if (ticket != 0 && (reachable || !sent) && (staged || done.function != nullptr)) {
    const MutexLock lock(mutex_);
    pending_releases_.push_back(
        {current, ticket, std::exchange(done, {}), staged ? buffer : nullptr});
  }
  done();
  RunReleaseCallbacks();
}

void Client::RunReleaseCallbacks() {
  if (const std::shared_ptr<Connection> current = cache_.connection())
    current->FlushReleases(false);
  std::vector<PendingRelease> finished;
  {
    const MutexLock lock(mutex_);
    for (; !pending_releases_.empty(); pending_releases_.pop_front()) {
      PendingRelease& next = pending_releases_.front();
      if (!next.connection->Released(next.ticket)) break;
      finished.push_back(std::move(next));
    }
  }
  for (const PendingRelease& release : finished) release.done();
}

Status Client::FetchRevocations() {
  const Deadline deadline = NewDeadline();
  do {
    // If the connection ends meanwhile, the cache knows what that means for each lease.
    const Status fetched = FetchEvents();
    if (!connection().ok()) return {};
    RDMAREG_TRY(fetched);
    if (!cache_.Behind()) return {};
  } while (Clock::now() < deadline);
  return Fail(Reason::kTimeout, "the daemon has revoked leases and does not say which");
}

Status Client::FetchEvents() {
  RDMAREG_ASSIGN(const std::shared_ptr<Connection> current, connection());
  std::vector<Event> events;
  Status status = AskForEvents(*current, events);
  if (!status.ok()) events_owed_ = true;
  for (const Event& event : events) Announce(event);
  return status;
}

// One thread asks at a time, and only after any late reply. Otherwise an empty answer could vouch
// for a generation whose revocations were still on their way to the cache.
Status Client::AskForEvents(Connection& connection, std::vector<Event>& events) {
  const Deadline deadline = NewDeadline();
  constexpr char kLate[] = "the daemon's events did not arrive in time";
  const auto save = [weak = weak_from_this(),
                     serial = connection.serial()](std::vector<Event> late) {
    const std::shared_ptr<Client> self = weak.lock();
    if (self == nullptr) return;
    Client& client = *self;
    const MutexLock lock(client.mutex_);
    if (client.announced_end_ < serial) Append(client.late_events_, std::move(late));
    client.notifier_->Signal();
  };
  Registrations ended;  // They are destroyed outside the lock.
  const TimedLock fetching(fetching_, deadline, kLate);
  RDMAREG_TRY(fetching.status());
  while (Clock::now() < deadline) {
    RDMAREG_ASSIGN(EventBatch batch, client::TakeEvents(connection, save));
    const size_t first = events.size();
    {
      const MutexLock lock(mutex_);
      Append(events, std::exchange(late_events_, {}));
    }
    Append(events, std::move(batch.events));
    Append(ended, cache_.Revoke(connection, std::span(events).subspan(first)));
    if (!batch.more) {
      cache_.CatchUp(connection, batch.generation);
      return {};
    }
  }
  return {Reason::kTimeout, kLate};
}

Status Client::TakeEvents(std::vector<Event>& events) {
  RunReleaseCallbacks();
  Status status;
  if (const std::shared_ptr<Connection> current = cache_.connection()) {
    current->Poll();
    const bool notified = current->TakeNotice();
    if (current->alive() && (events_owed_.exchange(false) || notified || cache_.Behind())) {
      status = FetchEvents();
    }
    if (!current->alive()) {
      status = {};
      AnnounceEnd(*current);
    }
  }
  {
    const MutexLock lock(mutex_);
    events = std::exchange(unseen_events_, {});
    notifier_->Clear();
  }
  // Other threads signal too. If they did since we looked, their reason is still there.
  if (const std::shared_ptr<Connection> current = cache_.connection()) {
    if (current->alive() ? current->notified() || (status.ok() && events_owed_)
                         : announced_end_ < current->serial()) {
      notifier_->Signal();
    }
  }
  return status;
}

void Client::AnnounceEnd(Connection& connection) {
  const Status why = connection.Check();
  std::vector<Event> late;
  {
    const MutexLock lock(mutex_);
    if (announced_end_ >= connection.serial()) return;
    announced_end_ = connection.serial();
    late.swap(late_events_);
  }
  cache_.Revoke(connection, late);
  Announce({.kind = RDMAREG_EVENT_DISCONNECTED, .message = why.message()});
}

void Client::Announce(const Event& event) {
  RDMAREG_LOG("event %u: %s", event.kind, event.message.c_str());
  const MutexLock lock(mutex_);
  if (unseen_events_.size() < kMaxUnseenEvents || event.ends_keys() ||
      event.kind == RDMAREG_EVENT_DISCONNECTED || event.kind == RDMAREG_EVENT_RECONNECTED) {
    unseen_events_.push_back(event);
  } else if (unseen_events_.back().kind != RDMAREG_EVENT_EVENTS_LOST) {
    unseen_events_.push_back({.kind = RDMAREG_EVENT_EVENTS_LOST,
                              .message = "events were dropped; process them more often"});
  }
  notifier_->Signal();
  if (observer_ && event.kind <= RDMAREG_EVENT_RECONNECTED) observer_();
}

void Client::Observe(std::function<void()> observer) {
  const MutexLock lock(mutex_);
  observer_ = std::move(observer);
}

}  // namespace rdmareg::client
