#include "daemon/names/name_part.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>

#include <cerrno>
#include <utility>

#include "base/mapping.h"
#include "daemon/support/error.h"

namespace rdmareg {
namespace {

constexpr unsigned kNvidiaMajor = 195;

// A descriptor opened with O_PATH could be a FUSE server's invention.
bool IsNvidiaDevice(int fd) {
  struct stat file {};
  return (fcntl(fd, F_GETFL) & O_PATH) == 0 && fstat(fd, &file) == 0 && S_ISCHR(file.st_mode) &&
         major(file.st_rdev) == kNvidiaMajor;
}

// A name keeps all of a memfd alive, so its size must be final before it is charged.
absl::StatusOr<Source> ExamineFixed(int fd) {
  ASSIGN_OR_RETURN(const Source source, Examine(fd));
  if (source.kind != BufferKind::kMemfd || (fcntl(fd, F_GET_SEALS) & F_SEAL_GROW) != 0) {
    return Examine(fd);
  }
  if (fcntl(fd, F_ADD_SEALS, F_SEAL_GROW) == 0) return Examine(fd);
  return Error(Reason::kDescriptor, "the memfd can grow; seal it with F_SEAL_GROW");
}

}  // namespace

NamePart::NamePart(std::shared_ptr<Tenant> tenant, PartTerms terms, TenantFd buffer,
                   TenantFd shareable)
    : tenant_(std::move(tenant)),
      terms_(std::move(terms)),
      buffer_(std::move(buffer)),
      shareable_(std::move(shareable)) {}

NamePart::~NamePart() {
  // A listing may still refer to the lease.
  if (lease_) lease_->Drop().IgnoreError();
  // Closing here when we can means that the memory is free by the time a removal returns.
  if (tenant_->workers().AreCalling()) return;
  tenant_->workers().Post([buffer = std::move(buffer_), shareable = std::move(shareable_)] {});
}

absl::StatusOr<std::unique_ptr<NamePart>> NamePart::Accept(std::shared_ptr<Tenant> tenant,
                                                           PartTerms terms, TenantFd buffer,
                                                           TenantFd shareable) {
  std::unique_ptr<NamePart> part(
      new NamePart(std::move(tenant), std::move(terms), std::move(buffer), std::move(shareable)));
  RETURN_IF_ERROR(part->AcceptBuffer());
  RETURN_IF_ERROR(part->AcceptShareable());
  return part;
}

absl::Status NamePart::AcceptBuffer() {
  ASSIGN_OR_RETURN(source_, ExamineFixed(buffer_.fd.get()));
  RETURN_IF_ERROR(CheckRange(source_, terms_.offset, terms_.length));
  if (terms_.host()) {
    if (source_.kind != BufferKind::kMemfd || terms_.offset != 0) {
      return Error(Reason::kDescriptor, "host memory must be a memfd, from its start");
    }
    RETURN_IF_ERROR(ReopenReadOnly().status());
  }
  if (source_.kind != BufferKind::kMemfd) return absl::OkStatus();

  const uint64_t page = source_.page_size;
  const uint64_t pinned =
      RoundUp(terms_.offset + terms_.length, page) - RoundDown(terms_.offset, page);
  for (const Resource resource : {Resource::kBytes, Resource::kHostBytes}) {
    ASSIGN_OR_RETURN(unpinned_charges_.emplace_back(),
                     tenant_->quota().Reserve(resource, RoundUp(source_.size, page) - pinned));
  }
  return absl::OkStatus();
}

// Nothing can show that it stands for the buffer's memory. But it goes to the service manager,
// which a descriptor of any other kind could stall.
absl::Status NamePart::AcceptShareable() {
  if (!shareable_.fd || IsNvidiaDevice(shareable_.fd.get())) return absl::OkStatus();
  const absl::StatusOr<Source> other = ExamineFixed(shareable_.fd.get());
  if (!other.ok() || other->size != source_.size) {
    return Error(Reason::kDescriptor,
                 "the shareable descriptor is neither NVIDIA's nor a buffer of the part's size; "
                 "send the one that the GPU runtime exports");
  }
  // HIP's is the dma-buf, and the service manager would keep only one of the two.
  if (other->id == source_.id) shareable_ = {};
  return absl::OkStatus();
}

absl::Status NamePart::Register(RegionCache& regions, Access access, bool relaxed,
                                std::span<const std::shared_ptr<Domain>> domains,
                                LeaseOwner owner) {
  ASSIGN_OR_RETURN(lease_, regions.Acquire(source_,
                                           {.offset = terms_.offset,
                                            .length = terms_.length,
                                            .access = access,
                                            .sharing = Sharing::kExclusive,
                                            .relaxed = terms_.Relaxed(access, relaxed)},
                                           domains, std::move(owner)));
  return absl::OkStatus();
}

absl::StatusOr<UniqueFd> NamePart::ReopenReadOnly() const {
  // Without O_NONBLOCK this would wait for the holder of a file lease.
  UniqueFd fd(open(absl::StrFormat("/proc/self/fd/%d", source_.fd).c_str(),
                   O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  if (fd) return fd;
  const int error = errno;
  return SystemError(Reason::kDescriptor, error,
                     "the daemon, which needs the memfd's mode to let any user read, cannot open "
                     "it read-only");
}

}  // namespace rdmareg
