#ifndef RDMAREG_DAEMON_NAMES_NAME_PART_H_
#define RDMAREG_DAEMON_NAMES_NAME_PART_H_

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "daemon/memory/region_cache.h"
#include "daemon/memory/source.h"
#include "daemon/tenant/tenant.h"

namespace rdmareg {

// The fields of NamePart in names.proto.
struct PartTerms {
  bool host() const { return gpu.empty(); }
  bool ipc() const { return !ipc_handle.empty(); }
  bool vmm() const { return !host() && !ipc(); }
  // Only NVIDIA's UUIDs have the usual 36 characters.
  bool amd() const { return !host() && gpu.size() != std::string_view("GPU-").size() + 36; }
  // Ordering matters only to a peer's writes, and nothing could flush relaxed ones to an AMD GPU.
  bool Relaxed(Access access, bool asked) const {
    return !amd() && (asked || (access & ~kLocalWrite) == kRemoteRead);
  }

  uint64_t length = 0;
  std::string gpu;
  std::string pci_address;
  uint64_t allocation_bytes = 0;
  uint64_t offset = 0;
  std::string ipc_handle;
  uint64_t ipc_offset = 0;
};

// One buffer of a name: the descriptors that keep it allocated, and the lease that keeps its keys.
// Immutable once registered. All but the accessors may block, and so may destruction.
class NamePart {
 public:
  // Checks what the tenant sent, on its workers. Only a VMM allocation has a `shareable`, and it
  // may be empty if that is the buffer itself.
  static absl::StatusOr<std::unique_ptr<NamePart>> Accept(std::shared_ptr<Tenant> tenant,
                                                          PartTerms terms, TenantFd buffer,
                                                          TenantFd shareable);
  NamePart(const NamePart&) = delete;
  NamePart& operator=(const NamePart&) = delete;
  ~NamePart();

  absl::Status Register(RegionCache& regions, Access access, bool relaxed,
                        std::span<const std::shared_ptr<Domain>> domains, LeaseOwner owner);

  const PartTerms& terms() const { return terms_; }
  const Source& source() const { return source_; }
  const Lease& lease() const { return *lease_; }
  // A VMM allocation's shareable descriptor, which may be source().fd.
  int shareable() const { return shareable_.fd ? shareable_.fd.get() : source_.fd; }

  // For host memory: a descriptor from which no writable mapping can be made.
  absl::StatusOr<UniqueFd> ReopenReadOnly() const;

 private:
  NamePart(std::shared_ptr<Tenant> tenant, PartTerms terms, TenantFd buffer, TenantFd shareable);

  absl::Status AcceptBuffer();
  absl::Status AcceptShareable();

  const std::shared_ptr<Tenant> tenant_;
  const PartTerms terms_;
  TenantFd buffer_;
  TenantFd shareable_;
  Source source_;
  std::vector<Charge> unpinned_charges_;  // For the pages of a memfd that the lease does not pin.
  std::shared_ptr<Lease> lease_;
};

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_NAMES_NAME_PART_H_
