// What stands behind a region: its buffer's charge and, for a memfd, a mapping.
#ifndef RDMAREG_DAEMON_MEMORY_BUFFERS_H_
#define RDMAREG_DAEMON_MEMORY_BUFFERS_H_

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "daemon/memory/source.h"
#include "daemon/tenant/quota.h"

namespace rdmareg {

class Buffer;
class SharedPages;
struct BufferWindow;

// Keeps a range of a buffer charged and, if it is host memory, mapped. Destruction may block: it
// can free the memory.
class Backing {
 public:
  Backing() = default;
  Backing(Backing&&) noexcept = default;
  Backing& operator=(Backing other) noexcept;
  ~Backing();

  // The range's first byte in the daemon. For a memfd only.
  std::byte* data() const;

  // Call it once the NIC has been asked to pin the range. It settles the charge, and fails if the
  // pages turn out to be new ones for which the quota has no room.
  absl::Status ConfirmPinned();

 private:
  friend class Buffer;

  std::shared_ptr<Buffer> buffer_;
  // Host memory is paid for by the first of these until it has joined the second.
  Charge host_bytes_;
  std::shared_ptr<SharedPages> pages_;
  bool joined_ = false;
  std::unique_lock<std::mutex> on_credit_;  // Until ConfirmPinned.
  std::shared_ptr<BufferWindow> window_;
  uint64_t offset_ = 0;
  uint64_t length_ = 0;
};

// One tenant's buffers, each charged once however many regions cover it. It holds no descriptors:
// a mapping keeps a memfd alive, and the driver a dma-buf. Thread-safe. Must outlive its Backings.
class Buffers {
 public:
  explicit Buffers(Quota& quota) : quota_(quota) {}

  // From now on, regions that pin the same pages of host memory share their charge. That takes one
  // more mapping and its page tables, which a host with one NIC is spared.
  void ShareCharges() { share_charges_ = true; }

  // The range has been checked against `source`. May block.
  absl::StatusOr<Backing> Back(const Source& source, uint64_t offset, uint64_t length,
                               bool writable) ABSL_LOCKS_EXCLUDED(mu_);

 private:
  friend class Buffer;
  std::shared_ptr<Buffer> FindOrAdd(const Source& source) ABSL_LOCKS_EXCLUDED(mu_);
  void Forget(const BufferId& id) ABSL_LOCKS_EXCLUDED(mu_);

  Quota& quota_;
  std::atomic<bool> share_charges_ = false;
  // Held across a registration that the quota covers only if it pins pages that are paid for. One
  // at a time bounds what a tenant can pin for a moment by punching holes during such calls.
  std::mutex credit_;
  absl::Mutex mu_;
  std::map<BufferId, std::weak_ptr<Buffer>> buffers_ ABSL_GUARDED_BY(mu_);
};

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_MEMORY_BUFFERS_H_
