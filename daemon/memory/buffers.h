// What stands behind a region: its buffer's charge and, for a memfd, a mapping.
#ifndef RDMAREG_DAEMON_MEMORY_BUFFERS_H_
#define RDMAREG_DAEMON_MEMORY_BUFFERS_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "daemon/memory/source.h"
#include "daemon/tenant/quota.h"

namespace rdmareg {

class Buffer;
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

 private:
  friend class Buffer;

  std::shared_ptr<Buffer> buffer_;
  Charge host_bytes_;
  std::shared_ptr<BufferWindow> window_;
  uint64_t offset_ = 0;
  uint64_t length_ = 0;
};

// One tenant's buffers, each charged once however many regions cover it. It holds no descriptors:
// a mapping keeps a memfd alive, and the driver a dma-buf. Thread-safe. Must outlive its Backings.
class Buffers {
 public:
  explicit Buffers(Quota& quota) : quota_(quota) {}

  // The range has been checked against `source`. May block.
  absl::StatusOr<Backing> Back(const Source& source, uint64_t offset, uint64_t length,
                               bool writable) ABSL_LOCKS_EXCLUDED(mu_);

 private:
  friend class Buffer;
  std::shared_ptr<Buffer> FindOrAdd(const Source& source) ABSL_LOCKS_EXCLUDED(mu_);
  void Forget(const BufferId& id) ABSL_LOCKS_EXCLUDED(mu_);

  Quota& quota_;
  absl::Mutex mu_;
  std::map<BufferId, std::weak_ptr<Buffer>> buffers_ ABSL_GUARDED_BY(mu_);
};

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_MEMORY_BUFFERS_H_
