// A tenant's names: which version each stands for, who holds it, and when it ends.
#ifndef RDMAREG_DAEMON_NAMES_NAME_TABLE_H_
#define RDMAREG_DAEMON_NAMES_NAME_TABLE_H_

#include <chrono>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "daemon/io/event_loop.h"
#include "daemon/names/name_store.h"
#include "daemon/names/name_version.h"
#include "daemon/names/name_watchers.h"
#include "daemon/transfer/transfers.h"

namespace rdmareg {

class NameTable;

using NameClock = std::chrono::steady_clock;

// Keeps a version alive, and its time limit from running. It belongs to a client's lease.
// Destruction may block.
class NameHold : public LeaseAttachment {
 public:
  NameHold(std::shared_ptr<NameTable> table, std::shared_ptr<NameVersion> version, bool creator)
      : table_(std::move(table)), version_(std::move(version)), creator_(creator) {}
  NameHold(const NameHold&) = delete;
  NameHold& operator=(const NameHold&) = delete;
  ~NameHold() override;

  NameVersion& version() const { return *version_; }

 private:
  const std::shared_ptr<NameTable> table_;
  const std::shared_ptr<NameVersion> version_;
  const bool creator_;
};

// A version is a draft, then the one that its name stands for, then retired. A retired one lasts
// until its last hold has gone.
//
// Thread-safe. A method that can end a version blocks in the driver, with no lock held; the const
// ones never block. Create it with make_shared.
class NameTable : public std::enable_shared_from_this<NameTable> {
 public:
  using Hold = std::shared_ptr<NameHold>;

  NameTable(std::shared_ptr<RegionCache> regions, EventLoop& loop, NameStore& store)
      : regions_(std::move(regions)), loop_(loop), store_(store) {}

  Tenant& tenant() const { return regions_->tenant(); }

  // Whether Begin would find the name free.
  absl::Status CheckFree(const std::string& name, bool replace) const ABSL_LOCKS_EXCLUDED(mu_);
  // Starts a draft that only the client `writer` sees. It is discarded with its last hold.
  absl::StatusOr<Hold> Begin(NameTerms terms, NameVersion::Domains domains, uint64_t writer,
                             bool replace) ABSL_LOCKS_EXCLUDED(mu_);
  absl::Status Commit(const std::string& name, VersionId version, uint64_t writer)
      ABSL_LOCKS_EXCLUDED(mu_);

  // These do for a held version what its methods of the same names do.
  absl::StatusOr<const StateFile*> MakeStateFile(const Hold& hold) ABSL_LOCKS_EXCLUDED(mu_);
  absl::StatusOr<uint64_t> BeginUpdate(const Hold& hold, uint64_t client, bool rewrite)
      ABSL_LOCKS_EXCLUDED(mu_);
  absl::StatusOr<uint64_t> EndUpdate(const Hold& hold, const UpdateEnd& end)
      ABSL_LOCKS_EXCLUDED(mu_);

  // With version 0, the one that the name stands for.
  absl::StatusOr<Hold> Find(const std::string& name, VersionId version, uint64_t client)
      ABSL_LOCKS_EXCLUDED(mu_);
  // The name's version with this id, else its newest with this revision, else the number itself.
  VersionId Resolve(const std::string& name, uint64_t number) const ABSL_LOCKS_EXCLUDED(mu_);
  // Like Find, with no hold, so that the time limit runs on. Letting go of the result may block.
  absl::StatusOr<std::shared_ptr<NameVersion>> Peek(const std::string& name) const
      ABSL_LOCKS_EXCLUDED(mu_);

  // Has a worker run `resume` once the name is committed, at the deadline, or at EndWaits. With
  // `seen`, the name must also be whole and have another revision than that.
  void Await(const std::string& name, std::optional<uint64_t> seen, uint64_t client,
             NameClock::time_point deadline, absl::AnyInvocable<void()> resume)
      ABSL_LOCKS_EXCLUDED(mu_);
  void EndWaits(uint64_t client) ABSL_LOCKS_EXCLUDED(mu_);
  NameWatchers& watchers() { return watchers_; }
  // For a client whose operations have ended: ends its watches and its updates.
  void Forget(uint64_t client) ABSL_LOCKS_EXCLUDED(mu_);

  // A client that later asks for the name is told `why`, unless that is OK. Holders keep their
  // leases. RemoveIf ends drafts too, and calls `doomed` with no lock held.
  absl::Status Remove(const std::string& name, const absl::Status& why) ABSL_LOCKS_EXCLUDED(mu_);
  size_t RemoveIf(absl::FunctionRef<bool(const NameInfo&)> doomed, const absl::Status& why)
      ABSL_LOCKS_EXCLUDED(mu_);
  // Only records the `why`, for a name that the last daemon had and this one has not.
  void NoteLost(const std::string& name, const absl::Status& why) ABSL_LOCKS_EXCLUDED(mu_);

  // An endpoint passes from version to version, and goes with the name.
  absl::Status KeepEndpoint(const std::string& name, uint64_t id, EndpointHold endpoint)
      ABSL_LOCKS_EXCLUDED(mu_);
  absl::StatusOr<EndpointHold> FindEndpoint(const std::string& name, uint64_t id, bool drop)
      ABSL_LOCKS_EXCLUDED(mu_);

  // Drafts included, in the order of the names, each before its draft.
  std::vector<NameInfo> List() const ABSL_LOCKS_EXCLUDED(mu_);
  NameInfo Describe(const NameVersion& version) const ABSL_LOCKS_EXCLUDED(mu_);
  size_t size() const ABSL_LOCKS_EXCLUDED(mu_);

  // For shutdown: lets go of everything, and leaves the store as it is.
  void Close() ABSL_LOCKS_EXCLUDED(mu_);

 private:
  friend class NameHold;
  class RunAfterUnlock;

  struct Entry {
    std::shared_ptr<NameVersion> version;
    uint64_t writer = 0;
    uint64_t holds = 0;
    bool committing = false;
    bool committed = false;
    bool stored = false;
    NameClock::time_point expiry{};  // Once it has no holds.
    // A process that is no client may hold it too, by a lock in its state file. The end of a lock
    // is not announced, so we look from time to time.
    bool held_by_lock = false;
    NameClock::time_point next_look{};
  };
  struct Name {
    Charge charge;
    VersionId current = 0;
    VersionId draft = 0;
    std::map<uint64_t, EndpointHold> endpoints;
  };
  struct Waiter {
    std::string name;
    std::optional<uint64_t> seen;
    uint64_t client;
    NameClock::time_point deadline;
    absl::AnyInvocable<void()> resume;
  };

  void ReleaseHold(VersionId version, bool creator) ABSL_LOCKS_EXCLUDED(mu_);
  // Ends the names and the waits whose time has come.
  void Tick() ABSL_LOCKS_EXCLUDED(mu_);
  void LookForLocks(NameClock::time_point now) ABSL_LOCKS_EXCLUDED(mu_);
  void OnRevoked(VersionId version, const std::string& why) ABSL_LOCKS_EXCLUDED(mu_);

  absl::Status CheckFreeLocked(const std::string& name, bool replace) const
      ABSL_SHARED_LOCKS_REQUIRED(mu_);
  absl::StatusOr<VersionId> Current(const std::string& name) const ABSL_SHARED_LOCKS_REQUIRED(mu_);
  // The revision that the name stands for, or 0 if it has none or is not whole.
  uint64_t WholeRevision(const std::string& name) const ABSL_SHARED_LOCKS_REQUIRED(mu_);
  bool Satisfied(const Waiter& waiter) const ABSL_SHARED_LOCKS_REQUIRED(mu_);
  NameClock::time_point ExpiryFrom(NameClock::time_point now, const Entry& entry) const;
  absl::StatusOr<Entry*> Draft(const std::string& name, VersionId version, uint64_t writer)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  NameInfo Snapshot(const NameVersion& version, const Entry& entry) const
      ABSL_SHARED_LOCKS_REQUIRED(mu_);
  bool Retired(const Entry& entry) const ABSL_SHARED_LOCKS_REQUIRED(mu_);

  // Harmless for a version that is retired already, or gone.
  void Retire(VersionId version, const absl::Status& why, RunAfterUnlock& after_unlock)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void Unpublish(VersionId version, RunAfterUnlock& after_unlock)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // Tells those who wait for the name, and those who watch it.
  void Announce(const std::string& name, RunAfterUnlock& after_unlock)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void RecordEnd(const std::string& name, const absl::Status& why)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void Resume(absl::FunctionRef<bool(const Waiter&)> due, RunAfterUnlock& after_unlock)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // Has a worker call Tick no later than `when`.
  void WakeBy(NameClock::time_point when, RunAfterUnlock& after_unlock);
  void SetTimer(NameClock::time_point when);

  const std::shared_ptr<RegionCache> regions_;
  EventLoop& loop_;
  NameStore& store_;
  // There is one timer however often names are opened. Only the loop's thread uses it.
  std::optional<EventLoop::TimerId> timer_;
  // Its lock comes before ours.
  NameWatchers watchers_{[this](const std::string& name) {
    absl::MutexLock lock(&mu_);
    return WholeRevision(name);
  }};

  mutable absl::Mutex mu_;
  std::map<VersionId, Entry> versions_ ABSL_GUARDED_BY(mu_);
  std::map<std::string, Name> names_ ABSL_GUARDED_BY(mu_);
  std::vector<Waiter> waiters_ ABSL_GUARDED_BY(mu_);  // Each holds a call, which is counted.
  // Why the latest few names have ended, oldest first.
  std::deque<std::pair<std::string, absl::Status>> end_reasons_ ABSL_GUARDED_BY(mu_);
  bool closed_ ABSL_GUARDED_BY(mu_) = false;
};

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_NAMES_NAME_TABLE_H_
