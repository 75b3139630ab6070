// Read locks, write locks and holds on a name. Each is a lock in the name's state file
// (proto/name_state.h), taken through an open file description of its own. So threads exclude each
// other as processes do, and a reader needs the daemon only to get the file for the first time.
#ifndef RDMAREG_CLIENT_NAMES_LOCK_H_
#define RDMAREG_CLIENT_NAMES_LOCK_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "client/gpu/stream.h"
#include "client/names/part.h"

namespace rdmareg::client::names {

// What a state file says.
struct State {
  uint64_t revision = 0;
  uint64_t change = 0;
  std::string metadata;
  bool whole = false;
};

// One open file description of a state file, and the locks that it has.
class StateLocks {
 public:
  static Result<StateLocks> Open(const Lease& lease);
  StateLocks(StateLocks&&) noexcept = default;
  ~StateLocks();

  int fd() const { return fd_.get(); }
  // Without a lock, the result counts only if a later one has the same `change`.
  Result<State> Read(const std::string& name) const;

 private:
  explicit StateLocks(PrivateFd fd) : fd_(std::move(fd)) {}

  PrivateFd fd_;
};

// Keeps the name's time limit from running for as long as the result lasts.
Result<StateLocks> Hold(const Lease& lease);

// A lock on all parts of a name. It may outlive its lease and its client. Thread-safe.
class Lock {
 public:
  enum class Mode : uint8_t { kRead, kWrite, kRewrite };

  // A `timeout_ms` of 0 means the client's.
  static Result<std::unique_ptr<Lock>> Acquire(const Lease& lease, Mode mode, uint32_t timeout_ms);
  Lock(const Lease& lease, StateLocks locks);
  // Abandons it.
  ~Lock();

  // What the memory held when the lock was taken.
  const std::string& metadata() const { return metadata_; }
  // The same, until an update has finished.
  uint64_t revision() const { return revision_; }

  // Waits for the GPU, reports the end of a writer's update, and lets go. On failure the lock is
  // still held, unless the outcome is kAbandoned.
  Status Unlock(const UpdateEnd& end, gpu::PendingWork work, uint32_t timeout_ms);

 private:
  const NameInfo& name() const { return Named::Of(*buffer_)->view->info(); }
  Status Take(Mode mode, Deadline deadline);
  Status Report(const UpdateEnd& end);

  const std::shared_ptr<Client> client_;
  const std::shared_ptr<Buffer> buffer_;
  std::string metadata_;
  std::atomic<uint64_t> revision_ = 0;
  uint64_t update_ = 0;  // A writer's.

  TimedMutex unlocking_;
  std::optional<StateLocks> locks_;  // Guarded by `unlocking_`.
};

}  // namespace rdmareg::client::names

#endif  // RDMAREG_CLIENT_NAMES_LOCK_H_
