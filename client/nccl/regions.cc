#include "client/nccl/regions.h"

#include <fcntl.h>

#include <algorithm>
#include <cerrno>
#include <string>
#include <utility>

#include "client/nccl/errors.h"
#include "rdmareg/gpu.h"

namespace rdmareg::nccl {
namespace {

bool OnAmdGpu(const void* pointer) {
  const int gpu = rdmareg_gpu_of(pointer);
  rdmareg_gpu_info info = {.size = sizeof info};
  return gpu >= 0 && rdmareg_gpu_get_info(gpu, &info) == RDMAREG_OK &&
         info.vendor == RDMAREG_GPU_HIP;
}

}  // namespace

Result<std::shared_ptr<const Region>> Regions::Register(const Nic& nic, Buffer buffer) {
  const std::lock_guard lock(mutex_);
  const auto region = std::make_shared<Region>(Region{session_, &nic, buffer.bytes});
  const std::vector<std::shared_ptr<const Region>> others = Live();
  for (const std::shared_ptr<const Region>& other : others) {
    if ((other->staging != nullptr) != buffer.needs_staging()) continue;
    if (other->nic == &nic) region->flusher = other->flusher;
    if (!other->Contains(buffer.bytes.data(), buffer.bytes.size())) continue;
    if (other->nic == &nic && rdmareg_lease_check(other->lease.get()) == RDMAREG_OK) return other;
    // A tenant is charged for each dma-buf, so a second NIC gets the first one's.
    if (other->dma_buf) {
      buffer.dma_buf = other->dma_buf.get();
      buffer.dma_buf_offset = other->dma_buf_offset + other->OffsetOf(buffer.bytes.data());
    }
  }

  Status status = buffer.needs_staging() ? Stage(*region) : RegisterInPlace(buffer, *region);
  if (status.ok()) {
    status = Status::Of(rdmareg_lease_segment(region->lease.get(), nullptr, &region->keys));
  }
  if (status.reason() == RDMAREG_MISMATCH) {
    status = Error(RDMAREG_UNSUPPORTED, "the NIC has no regions that large; use smaller buffers");
  }
  if (!status.ok()) {
    return WithContext(status, "cannot register " + std::to_string(buffer.bytes.size()) +
                                   " bytes with " + nic.device);
  }
  regions_.push_back(region);
  return std::shared_ptr<const Region>(region);
}

Status Regions::CheckNoneRevoked(const Nic& nic) {
  const std::lock_guard lock(mutex_);
  for (const std::shared_ptr<const Region>& region : Live()) {
    if (region->nic == &nic) RETURN_IF_FAILED(Status::Of(rdmareg_lease_check(region->lease.get())));
  }
  return {};
}

std::vector<std::shared_ptr<const Region>> Regions::Live() {
  std::vector<std::shared_ptr<const Region>> live;
  std::erase_if(regions_, [&live](const std::weak_ptr<const Region>& entry) {
    std::shared_ptr<const Region> region = entry.lock();
    if (region == nullptr) return true;
    live.push_back(std::move(region));
    return false;
  });
  return live;
}

// The library could stage the buffer for us, but not in the order that CopyFlagsLast keeps.
Status Regions::Stage(Region& region) const {
  const char* const device = region.nic->device.c_str();
  Result<HostBuffer> staging = session_->Allocate(
      std::max<size_t>(region.bytes.size(), 1), session_->MessageOptions(&device, "NCCL staging"));
  RETURN_IF_FAILED(staging.status());
  region.lease = std::move(staging->lease);
  region.staging = staging->data;
  return {};
}

Status Regions::RegisterInPlace(const Buffer& buffer, Region& region) const {
  const char* const device = region.nic->device.c_str();
  rdmareg_register_options options = session_->MessageOptions(&device, "NCCL GPU buffer");
  options.access |= RDMAREG_ACCESS_REMOTE_READ;  // For the flusher.
  options.flags |= RDMAREG_REQUIRE_DIRECT;
  rdmareg_lease* lease = nullptr;
  if (buffer.dma_buf < 0) {
    RETURN_IF_FAILED(Status::Of(rdmareg_register(session_->client(), buffer.bytes.data(),
                                                 buffer.bytes.size(), &options, &lease)));
  } else {
    region.dma_buf.Reset(fcntl(buffer.dma_buf, F_DUPFD_CLOEXEC, 0));
    if (!region.dma_buf) return SystemError(RDMAREG_DESCRIPTOR, errno, "keep the dma-buf");
    region.dma_buf_offset = buffer.dma_buf_offset;
    // The library does this for a pointer, but cannot tell whose memory a dma-buf is.
    if (OnAmdGpu(buffer.bytes.data())) options.flags &= ~uint32_t{RDMAREG_RELAXED_ORDERING};
    RETURN_IF_FAILED(
        Status::Of(rdmareg_register_fd(session_->client(), buffer.dma_buf, buffer.dma_buf_offset,
                                       buffer.bytes.size(), &options, &lease)));
  }
  region.lease.reset(lease);
  if (region.flusher == nullptr) region.flusher = std::make_shared<Flusher>(session_, *region.nic);
  return {};
}

}  // namespace rdmareg::nccl
