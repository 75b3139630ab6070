#include "client/names/part.h"

#include <sys/stat.h>

#include <cerrno>
#include <cinttypes>
#include <cstring>
#include <utility>

#include "client/gpu/sharing.h"
#include "client/gpu/stream.h"
#include "client/gpu/topology.h"
#include "client/memory/device_buffer.h"
#include "client/names/room.h"

namespace rdmareg::client::names {
namespace {

class HostPart final : public HostBuffer, public Named {
 public:
  explicit HostPart(SharedMemory memory) : HostBuffer(std::move(memory)) {
    why = "a named buffer in host memory";
  }
};

// GPU memory that the library has mapped. `Mapping` is a VmmMapping or an IpcMapping.
template <typename Mapping>
class GpuPart final : public DeviceBuffer, public Named {
 public:
  GpuPart(std::unique_ptr<Mapping> mapping, gpu::Dmabuf dmabuf, uint64_t skipped, uint64_t length)
      : DeviceBuffer(mapping->context()), mapping_(std::move(mapping)), fd_(std::move(dmabuf.fd)) {
    address = mapping_->address() + skipped;
    size = length;
    fd_offset = dmabuf.offset;
    lookup = Lookup::kTrusted;
    why = "a named buffer in GPU memory";
  }
  // Unlike freeing, unmapping does not wait for the kernels that use the memory.
  ~GpuPart() override { gpu::AwaitAllWork(*context); }

  int fd() const override { return fd_.get(); }

 private:
  const std::unique_ptr<Mapping> mapping_;
  const PrivateFd fd_;
};

// A range of the program's own allocation.
class SharedRange final : public DeviceBuffer, public Named {
 public:
  SharedRange(const gpu::Context& on, std::shared_ptr<Buffer> whole, gpu::Address start,
              uint64_t length)
      : DeviceBuffer(on), whole_(std::move(whole)) {
    address = start;
    size = length;
    fd_offset = whole_->fd_offset + (start - whole_->address);
    why = whole_->why;
  }

  int fd() const override { return whole_->fd(); }

 private:
  const std::shared_ptr<Buffer> whole_;
};

Result<gpu::Context> ContextOn(const char* uuid) {
  RDMAREG_ASSIGN(const gpu::Gpu found, gpu::FindGpu(uuid));
  return found.runtime->ContextOn(found.ordinal);
}

Result<NewPart> AllocateOnHost(uint64_t length) {
  RDMAREG_TRY(CheckHostRoom(length));
  RDMAREG_ASSIGN(SharedMemory memory, SharedMemory::Allocate(length));
  // Opening a memfd again through /proc goes by this mode. It lets a daemon of any uid make
  // read-only descriptors, and keeps their holders from making writable ones.
  if (fchmod(memory.fd(), S_IRUSR | S_IRGRP | S_IROTH) != 0) {
    return FailErrno(errno, "cannot set the mode of a memfd");
  }
  return NewPart{.buffer = std::make_shared<HostPart>(std::move(memory)),
                 .description = {.length = length}};
}

Result<NewPart> AllocateOnGpu(uint64_t length, const char* uuid) {
  RDMAREG_ASSIGN(const gpu::Context context, ContextOn(uuid));
  RDMAREG_TRY(context.runtime().CanExport(context.gpu.ordinal));
  auto created = gpu::VmmMapping::Create(context, length);
  if (!created.ok()) return ExplainGpuShortage(context, length, created.status());
  std::unique_ptr<gpu::VmmMapping> mapping = std::move(*created);
  RDMAREG_ASSIGN(PrivateFd shareable, mapping->Share());
  Result<gpu::Dmabuf> dmabuf = mapping->Export();
  if (!dmabuf.ok()) return BlameBar1(context.gpu, dmabuf.status());
  const uint64_t size = mapping->size();
  auto buffer =
      std::make_shared<GpuPart<gpu::VmmMapping>>(std::move(mapping), std::move(*dmabuf), 0, size);
  return NewPart{buffer,
                 {.length = length,
                  .gpu = uuid,
                  .pci_address = buffer->near,
                  .allocation_bytes = size,
                  .offset = buffer->fd_offset},
                 std::move(shareable)};
}

Result<std::shared_ptr<Buffer>> MapOnGpu(const NamePart& part, gpu::Dmabuf dmabuf,
                                         const PrivateFd& shareable, bool writable,
                                         const char* user) {
  RDMAREG_ASSIGN(const gpu::Gpu home, gpu::FindGpu(part.gpu));
  RDMAREG_ASSIGN(const gpu::Context context, ContextOn(user != nullptr ? user : part.gpu.c_str()));
  if (part.kind() == RDMAREG_PART_GPU) {
    RDMAREG_ASSIGN(auto mapping, gpu::VmmMapping::Import(context, home, shareable.get(),
                                                         part.allocation_bytes, writable));
    // Copies to and from it are made on the GPU that holds it.
    if (context.gpu != home) RDMAREG_TRY(mapping->Grant(home, writable));
    return std::make_shared<GpuPart<gpu::VmmMapping>>(std::move(mapping), std::move(dmabuf), 0,
                                                      part.allocation_bytes);
  }
  gpu::api::IpcHandle handle{};
  if (part.ipc_handle.size() != sizeof handle) {
    return Fail(Reason::kInvalid, "the name's IPC handle has %zu bytes, not %zu; share it again",
                part.ipc_handle.size(), sizeof handle);
  }
  std::memcpy(&handle, part.ipc_handle.data(), sizeof handle);
  RDMAREG_TRY(gpu::CanReach(context.gpu, home));
  RDMAREG_ASSIGN(auto mapping, gpu::IpcMapping::Open(context, handle));
  return std::make_shared<GpuPart<gpu::IpcMapping>>(std::move(mapping), std::move(dmabuf),
                                                    part.ipc_offset, part.length);
}

}  // namespace

NameView::NameView(NameInfo given) : rdmareg_name_info{}, info_(std::move(given)) {
  for (const NamePart& part : info_.parts)
    parts_.push_back({part.length, part.gpu.c_str(), part.kind()});
  for (const rdmareg_name_part& part : parts_) part_pointers_.push_back(&part);
  for (const std::string& device : info_.devices) devices_.push_back(device.c_str());
  static_cast<rdmareg_name_info&>(*this) = {.name = info_.name.c_str(),
                                            .version = info_.revision,
                                            .metadata = info_.metadata.data(),
                                            .metadata_length = info_.metadata.size(),
                                            .ttl_ms = info_.ttl_ms,
                                            .age_ms = info_.age_ms,
                                            .expires_in_ms = info_.expires_in_ms,
                                            .leases = info_.leases,
                                            .access = info_.access,
                                            .stored = info_.stored,
                                            .parts = part_pointers_.data(),
                                            .part_count = parts_.size(),
                                            .devices = devices_.data(),
                                            .device_count = devices_.size(),
                                            .endpoints = info_.endpoints.data(),
                                            .endpoint_count = info_.endpoints.size(),
                                            .instance = info_.version,
                                            .state = info_.state,
                                            .held = info_.held};
}

Result<NewPart> NewPart::Allocate(uint64_t length, const char* gpu) {
  return gpu == nullptr ? AllocateOnHost(length) : AllocateOnGpu(length, gpu);
}

Result<NewPart> NewPart::ShareByIpc(Client& client, const void* pointer, uint64_t length) {
  const gpu::Address start = gpu::AsAddress(pointer);
  RDMAREG_ASSIGN(const gpu::IpcRange range, gpu::IpcRange::Of(start, length));
  const std::optional<gpu::Allocation> allocation = gpu::FindAllocation(start);
  if (!allocation) return Fail(Reason::kNotFound, "%#" PRIx64 " has just been freed", start);
  RDMAREG_ASSIGN(const gpu::Span span, gpu::Span::Cover(*allocation, start, length));
  RDMAREG_ASSIGN(std::shared_ptr<Buffer> whole, client.WithRoom([&] {
    return client.resolver().exporter().Export(span, start, length);
  }));
  RDMAREG_ASSIGN(std::string uuid, gpu::Uuid(range.gpu));
  auto buffer = std::make_shared<SharedRange>(span.context(), std::move(whole), start, length);
  return NewPart{buffer,
                 {.length = length,
                  .gpu = std::move(uuid),
                  .pci_address = buffer->near,
                  .offset = buffer->fd_offset,
                  .ipc_handle = {reinterpret_cast<const char*>(&range.handle), sizeof range.handle},
                  .ipc_offset = range.offset}};
}

std::vector<int> NewPart::fds() const {
  if (shareable) return {buffer->fd(), shareable.get()};
  return {buffer->fd()};
}

Result<std::shared_ptr<Buffer>> MapPart(NameLease& lease, bool writable, const char* user) {
  const NamePart& part = lease.part();
  if (part.kind() == RDMAREG_PART_HOST) {
    if (user != nullptr) {
      return Fail(Reason::kMismatch, "this part is in host memory; open it without a GPU");
    }
    RDMAREG_ASSIGN(SharedMemory memory,
                   SharedMemory::Map(std::move(lease.buffer), part.length, writable));
    return std::make_shared<HostPart>(std::move(memory));
  }
  RDMAREG_ASSIGN(
      std::shared_ptr<Buffer> mapped,
      MapOnGpu(part, {std::move(lease.buffer), part.offset}, lease.shareable, writable, user));
  mapped->read_only = !writable;
  mapped->near = part.pci_address;
  return mapped;
}

}  // namespace rdmareg::client::names
