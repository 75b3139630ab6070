// A program's session with the daemon: its connection, its cache and its events. It lasts across
// reconnects, and until the program has closed it and released its last lease.
//
// Thread-safe. It must be owned by a shared_ptr. registrar.h has the ways to obtain leases.
#ifndef RDMAREG_CLIENT_SESSION_CLIENT_H_
#define RDMAREG_CLIENT_SESSION_CLIENT_H_

#include <atomic>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "client/cache/cache.h"
#include "client/memory/descriptor_table.h"
#include "client/memory/resolver.h"
#include "client/support/mutex.h"
#include "client/wire/connection.h"
#include "client/wire/event_notifier.h"
#include "client/wire/registry.h"

namespace rdmareg::client {

inline bool LacksRoom(const Status& failure) {
  return failure.reason() == Reason::kExhausted || failure.reason() == Reason::kQuota;
}

class Client : public LeaseOwner, public std::enable_shared_from_this<Client> {
 public:
  struct Settings {
    Connection::Settings connection;
    uint64_t keep_count = 0;
    uint64_t keep_bytes = 0;
  };

  static Client& Of(const Lease& lease) { return static_cast<Client&>(lease.owner()); }

  explicit Client(const Settings& settings);
  virtual ~Client() = default;

  Status Connect();
  Status Reconnect();
  // Releases all that the client holds, waits until the NIC has let go, and ends it for good.
  // Fails if the daemon has not confirmed that.
  Status Disconnect();

  // 0 means the client's timeout.
  Deadline DeadlineIn(uint32_t timeout_ms) const {
    return timeout_ms == 0 ? NewDeadline() : Clock::now() + std::chrono::milliseconds(timeout_ms);
  }

  // The current connection, or why there is none.
  Result<std::shared_ptr<Connection>> connection();

  // Returns NULL unless the cache can answer without the daemon.
  [[gnu::always_inline]] Lease* Find(const Query& query) {
    const Cache::Hit hit = cache_.Find(query);
    const bool mapped =
        !hit.must_check || hit.lease->buffer()->StillMapped(query.start, query.length);
    return mapped && !hit.must_keep ? hit.lease : FinishHit(hit.lease, mapped);
  }

  // Frees `lease` if that takes no more than a count.
  [[gnu::always_inline]] bool TryRelease(Lease& lease) {
    return !lease.pinned() && !lease.owns_buffer() && cache_.TryDrop(lease);
  }
  // What the C functions of these names do. Those leases that Release frees become NULL.
  Status Release(std::span<Lease*> leases);
  void ReleaseDeferred(Lease& lease) { ReleaseWhenIdle(lease, Wait::kIfPeersReach, {}); }
  void ReleaseAsync(Lease& lease, ReleaseCallback done) {
    ReleaseWhenIdle(lease, Wait::kForRoom, done);
  }
  // Calls back for the releases that the daemon has finished. Hold no lock.
  void RunReleaseCallbacks();

  // Tells the daemon of registrations that the cache has ended, and waits for it.
  Status End(const Registrations& ended);
  // The buffer can no longer be found by its address. Returns what was kept of it.
  Registrations Forget(const std::shared_ptr<Buffer>& buffer);
  Status Flush();

  // Drops the kept registrations, and returns whether there were any.
  bool MakeRoom() { return cache_.statistics().kept_count > 0 && Flush().ok(); }
  // Runs `attempt`, and once more if it may have failed for want of what kept registrations hold.
  template <typename Attempt>
  auto WithRoom(Attempt attempt) {
    auto result = attempt();
    if (LacksRoom(StatusIn(result)) && MakeRoom()) return attempt();
    return result;
  }

  // Brings the cache up to date with the daemon, and queues the events for the program.
  Status FetchEvents();
  // The events that the program has not seen, also on failure.
  Status TakeEvents(std::vector<Event>& events);
  Result<int> event_fd() { return notifier_->fd(); }

  // Queues an event for the program.
  void Announce(const Event& event);
  // `observer` is told, under a lock, whenever the daemon has had news or been connected to again.
  void Observe(std::function<void()> observer);

  Deadline NewDeadline() const { return Clock::now() + settings_.timeout; }
  Cache& cache() { return cache_; }
  Resolver& resolver() { return resolver_; }
  DescriptorTable& descriptors() { return *descriptors_; }

 private:
  // What a release that returns no result may wait for.
  enum class Wait { kNever, kForRoom, kIfPeersReach };

  struct PendingRelease {
    std::shared_ptr<Connection> connection;
    uint64_t ticket;
    ReleaseCallback done;
    std::shared_ptr<Buffer> staging;
  };

  static const Status& StatusIn(const Status& status) { return status; }
  template <typename T>
  static const Status& StatusIn(const Result<T>& result) {
    return result.status();
  }

  // Ends each Reconnect: higher layers ask again for what they had asked of the last connection.
  virtual Status RenewRequests(Connection& connection) { return {}; }

  Status FetchRevocations() override;
  void ReleaseUnpinned(Lease& lease) override {
    Drop(lease, Wait::kNever, lease.release_callback());
  }

  Lease* FinishHit(Lease* lease, bool mapped);
  void ReleaseWhenIdle(Lease& lease, Wait wait, ReleaseCallback done);
  void Drop(Lease& lease, Wait wait, ReleaseCallback done);
  Status RenewStale(Connection& connection);

  Status AskForEvents(Connection& connection, std::vector<Event>& events);
  void AnnounceEnd(Connection& connection);

  Cache cache_;
  const Connection::Settings settings_;
  const std::shared_ptr<EventNotifier> notifier_ = std::make_shared<EventNotifier>();
  const std::shared_ptr<DescriptorTable> descriptors_ = std::make_shared<DescriptorTable>();
  Resolver resolver_;
  std::atomic<bool> disconnected_ = false;
  std::atomic<bool> events_owed_ = false;    // The daemon has more, and will not say so again.
  std::atomic<uint64_t> announced_end_ = 0;  // The serial of the last connection known to be over.
  TimedMutex reconnecting_;
  TimedMutex fetching_;

  Mutex mutex_;
  std::function<void()> observer_ RDMAREG_GUARDED_BY(mutex_);
  std::vector<Event> unseen_events_ RDMAREG_GUARDED_BY(mutex_);
  // From a fetch that timed out; not yet acted on.
  std::vector<Event> late_events_ RDMAREG_GUARDED_BY(mutex_);
  std::deque<PendingRelease> pending_releases_ RDMAREG_GUARDED_BY(mutex_);
};

}  // namespace rdmareg::client

#endif  // RDMAREG_CLIENT_SESSION_CLIENT_H_
