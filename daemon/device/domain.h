// A protection domain and its memory regions. Thread-safe. Every call that is not an accessor,
// destruction included, enters the driver and may block without limit: hold no lock.
#ifndef RDMAREG_DAEMON_DEVICE_DOMAIN_H_
#define RDMAREG_DAEMON_DEVICE_DOMAIN_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "daemon/device/queue.h"
#include "proto/access.h"

namespace rdmareg {

class Device;
class MemoryRegion;

// What another process needs to import a domain.
struct DomainExport {
  int context_fd = -1;  // The domain owns it: send it, or a duplicate.
  uint32_t pd_handle = 0;
};

// Its regions and queue pairs keep it alive, and it keeps its device alive.
class Domain : public std::enable_shared_from_this<Domain> {
 public:
  virtual ~Domain() = default;

  Device& device() const { return *device_; }

  // Set for a domain from Device::CreateExportedDomain().
  virtual std::optional<DomainExport> exported() const { return std::nullopt; }

  // The NIC knows the first byte as `iova`, which must be at the same offset in its page. Remote
  // write and atomic access imply local write. `length` is at most `max_region_bytes`.
  //
  // The region holds its own reference to the dma-buf, so the caller may close `fd`.
  absl::StatusOr<MemoryRegion> RegisterDmaBuf(int fd, uint64_t offset, uint64_t length,
                                              uint64_t iova, Access access, bool relaxed);
  // The memory must stay mapped until the region is deregistered.
  absl::StatusOr<MemoryRegion> RegisterHost(void* pointer, uint64_t length, uint64_t iova,
                                            Access access, bool relaxed);

  absl::StatusOr<std::shared_ptr<CompletionQueue>> CreateCompletionQueue(uint32_t entries);
  absl::StatusOr<std::unique_ptr<QueuePair>> CreateQueuePair(const QueuePairOptions& options);

 protected:
  struct RegisterArgs {
    int fd = -1;  // Of a dma-buf, or else `pointer` is set.
    uint64_t offset = 0;
    void* pointer = nullptr;
    uint64_t length = 0;
    uint64_t iova = 0;
    Access access = 0;
    bool relaxed = false;
  };
  struct Registration {
    void* handle = nullptr;
    uint32_t lkey = 0;
    uint32_t rkey = 0;
  };

  explicit Domain(std::shared_ptr<Device> device) : device_(std::move(device)) {}

 private:
  friend class MemoryRegion;

  absl::StatusOr<MemoryRegion> Register(RegisterArgs request);

  // Arguments have been checked against the device's limits, and the call is being watched.
  virtual absl::StatusOr<Registration> DoRegister(const RegisterArgs& request) = 0;
  virtual absl::Status DoDeregister(const Registration& registration) = 0;
  virtual absl::StatusOr<std::shared_ptr<CompletionQueue>> DoCreateCompletionQueue(
      uint32_t entries) = 0;
  virtual absl::StatusOr<std::unique_ptr<QueuePair>> DoCreateQueuePair(
      const QueuePairOptions& options) = 0;

  const std::shared_ptr<Device> device_;
};

// Owns one registration. The destructor is the backstop, and can only log a failure.
class MemoryRegion {
 public:
  MemoryRegion() = default;
  MemoryRegion(MemoryRegion&&) noexcept = default;
  MemoryRegion& operator=(MemoryRegion other) noexcept {
    std::swap(domain_, other.domain_);
    std::swap(registration_, other.registration_);
    return *this;
  }
  ~MemoryRegion();

  explicit operator bool() const { return domain_ != nullptr; }
  uint32_t lkey() const { return registration_.lkey; }
  uint32_t rkey() const { return registration_.rkey; }

  // After success this is empty, and the NIC cannot reach the memory. After failure the keys may
  // still work, and the call can be repeated.
  absl::Status Deregister();

 private:
  friend class Domain;
  MemoryRegion(std::shared_ptr<Domain> domain, Domain::Registration registration)
      : domain_(std::move(domain)), registration_(registration) {}

  std::shared_ptr<Domain> domain_;
  Domain::Registration registration_;
};

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_DEVICE_DOMAIN_H_
