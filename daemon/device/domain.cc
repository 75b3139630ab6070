#include "daemon/device/domain.h"

#include <initializer_list>

#include "base/mapping.h"
#include "daemon/device/device.h"
#include "daemon/support/error.h"
#include "daemon/support/log.h"

namespace rdmareg {
namespace {

absl::Status CheckSize(const Device& device, const char* what, uint32_t value, uint32_t limit) {
  if (value >= 1 && value <= limit) return absl::OkStatus();
  return Error(Reason::kInvalid, "%s is %d; %s allows 1 to %d", what, value, device.name(), limit);
}

}  // namespace

absl::StatusOr<MemoryRegion> Domain::RegisterDmaBuf(int fd, uint64_t offset, uint64_t length,
                                                    uint64_t iova, Access access, bool relaxed) {
  if (!device_->caps().dmabuf) {
    return Error(Reason::kUnsupported,
                 "%s (%s) cannot register a dma-buf; use a memfd or staging, or a NIC that can "
                 "(see `rdmaregctl doctor`)",
                 device_->name(), device_->caps().provider);
  }
  if (fd < 0) return Error(Reason::kDescriptor, "%d is not a descriptor", fd);
  return Register({fd, offset, nullptr, length, iova, access, relaxed});
}

absl::StatusOr<MemoryRegion> Domain::RegisterHost(void* pointer, uint64_t length, uint64_t iova,
                                                  Access access, bool relaxed) {
  return Register({-1, 0, pointer, length, iova, access, relaxed});
}

absl::StatusOr<MemoryRegion> Domain::Register(RegisterArgs request) {
  RETURN_IF_ERROR(device_->CheckAlive());
  if ((request.access & ~kAllAccess) != 0) {
    return Error(Reason::kInvalid, "unknown access bits in %#x", request.access);
  }
  const uint64_t limit = device_->caps().max_region_bytes;
  if (request.length == 0 || request.length > limit) {
    return Error(Reason::kRange, "a region of %d bytes; %s allows 1 to %d", request.length,
                 device_->name(), limit);
  }
  const uint64_t start = request.offset + reinterpret_cast<uintptr_t>(request.pointer);
  if (request.length > ~start || request.length > ~request.iova) {
    return Error(Reason::kRange, "a region of %d bytes wraps around", request.length);
  }
  if ((start ^ request.iova) % PageSize() != 0) {
    return Error(Reason::kInvalid, "a region's iova and its memory differ within a page");
  }
  request.access = WithImplied(request.access);

  const auto call = device_->Watch();
  ASSIGN_OR_RETURN(const Registration registration, DoRegister(request));
  return MemoryRegion(shared_from_this(), registration);
}

absl::StatusOr<std::shared_ptr<CompletionQueue>> Domain::CreateCompletionQueue(uint32_t entries) {
  RETURN_IF_ERROR(device_->CheckAlive());
  RETURN_IF_ERROR(
      CheckSize(*device_, "the completion queue's size", entries, device_->caps().max_completions));
  const auto call = device_->Watch();
  return DoCreateCompletionQueue(entries);
}

absl::StatusOr<std::unique_ptr<QueuePair>> Domain::CreateQueuePair(
    const QueuePairOptions& options) {
  const Device& nic = *device_;
  const DeviceCaps& caps = nic.caps();
  RETURN_IF_ERROR(nic.CheckAlive());
  if (!options.send_completions || !options.receive_completions) {
    return Error(Reason::kInvalid, "a queue pair needs completion queues");
  }
  RETURN_IF_ERROR(CheckSize(nic, "the send depth", options.send_depth, caps.max_queue_depth));
  RETURN_IF_ERROR(CheckSize(nic, "the receive depth", options.receive_depth, caps.max_queue_depth));
  for (const uint32_t sges : {options.send_sges, options.receive_sges}) {
    RETURN_IF_ERROR(CheckSize(nic, "the scatter-gather limit", sges, caps.max_sges));
  }
  RETURN_IF_ERROR(CheckSize(nic, "the port", options.port, nic.ports().size()));

  QueuePairOptions possible = options;
  if (!caps.atomics) possible.remote_access &= ~kRemoteAtomic;
  if (options.transport == Transport::kUc) possible.remote_access &= kRemoteWrite;
  const auto call = device_->Watch();
  return DoCreateQueuePair(possible);
}

MemoryRegion::~MemoryRegion() {
  if (const absl::Status status = Deregister(); !status.ok()) {
    Log(Severity::kError, "the NIC may still reach a region: %s", status.message());
  }
}

absl::Status MemoryRegion::Deregister() {
  if (!domain_) return absl::OkStatus();
  {
    const auto call = domain_->device().Watch();
    RETURN_IF_ERROR(domain_->DoDeregister(registration_));
  }
  registration_ = {};
  domain_.reset();
  return absl::OkStatus();
}

}  // namespace rdmareg
