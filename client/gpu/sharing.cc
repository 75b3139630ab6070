#include "client/gpu/sharing.h"

#include <fcntl.h>

#include <cinttypes>

#include "base/mapping.h"
#include "client/gpu/span.h"
#include "client/gpu/topology.h"

namespace rdmareg::client::gpu {

using Calls = api::SharedCalls;

Result<std::unique_ptr<VmmMapping>> VmmMapping::Create(const Context& context, uint64_t length) {
  const int gpu = context.gpu.ordinal;
  const api::AllocationProperties properties{
      .type = api::kAllocationPinned,
      .handle_types = api::kHandleFd,
      .location = {api::kLocationDevice, gpu},
      .rdma_capable = static_cast<uint8_t>(context.runtime().MarksRdmaMemory(gpu))};
  size_t granule = 0;
  RDMAREG_TRY(Call(context, "allocate shareable memory", &Calls::Granularity, &granule, &properties,
                   api::kGranularityRecommended));
  if (length == 0 || length > UINT64_MAX - granule) {
    return Fail(Reason::kRange, "cannot allocate %" PRIu64 " bytes of GPU memory", length);
  }
  const uint64_t size = RoundUp(length, granule);
  api::Physical physical = 0;
  RDMAREG_TRY(
      Call(context, "allocate shareable memory", &Calls::Create, &physical, size, &properties, 0));
  return Map(context, context.gpu, size, physical, true);
}

Result<std::unique_ptr<VmmMapping>> VmmMapping::Import(const Context& context, const Gpu& home,
                                                       int shareable_fd, uint64_t size,
                                                       bool writable) {
  RDMAREG_TRY(CanReach(context.gpu, home));
  RDMAREG_ASSIGN(const Scope scope, Scope::Enter(context));
  Runtime& runtime = context.runtime();
  api::Physical physical = 0;
  RDMAREG_TRY(runtime.Check(runtime.Import(&physical, shareable_fd), "import shared memory"));
  return Map(context, home, size, physical, writable);
}

Result<std::unique_ptr<VmmMapping>> VmmMapping::Map(const Context& context, const Gpu& home,
                                                    uint64_t size, api::Physical physical,
                                                    bool writable) {
  std::unique_ptr<VmmMapping> made(new VmmMapping(context, home, size, physical));
  RDMAREG_TRY(Call(context, "reserve addresses", &Calls::Reserve, &made->address_, size, 0, 0, 0));
  RDMAREG_TRY(
      Call(context, "map shared memory", &Calls::Map, made->address_, size, 0, physical, 0));
  made->mapped_ = true;
  RDMAREG_TRY(made->Grant(context.gpu, writable));
  return made;
}

VmmMapping::~VmmMapping() {
  // These fail only once the runtime has shut down, which frees everything.
  if (mapped_) (void)Call(context_, "unmap", &Calls::Unmap, address_, size_);
  if (address_ != 0) (void)Call(context_, "unreserve", &Calls::Unreserve, address_, size_);
  (void)Call(context_, "release", &Calls::Release, physical_);
}

Result<PrivateFd> VmmMapping::Share() const {
  int fd = -1;
  RDMAREG_TRY(Call(context_, "share memory", &Calls::Share, &fd, physical_, api::kHandleFd, 0));
  fcntl(fd, F_SETFD, FD_CLOEXEC);
  return PrivateFd(UniqueFd(fd));
}

Result<Dmabuf> VmmMapping::Export() const {
  Runtime& runtime = context_.runtime();
  RDMAREG_TRY(runtime.CanExport(home_.ordinal));
  if (runtime.vendor() == Vendor::kHip) {
    // AMD's shareable descriptor is the dma-buf.
    RDMAREG_ASSIGN(PrivateFd fd, Share());
    return Dmabuf{std::move(fd)};
  }
  RDMAREG_ASSIGN(const Scope scope, Scope::Enter(context_));
  return runtime.Export(address_, size_);
}

Status VmmMapping::Grant(const Gpu& gpu, bool writable) {
  RDMAREG_TRY(CanReach(gpu, home_));
  const api::AccessRule rule{{api::kLocationDevice, gpu.ordinal},
                             writable ? api::kProtectReadWrite : api::kProtectRead};
  return Call(context_, "grant access to memory", &Calls::SetAccess, address_, size_, &rule, 1);
}

Result<IpcRange> IpcRange::Of(Address start, uint64_t length) {
  const std::optional<Allocation> found = FindAllocation(start);
  if (!found || found->kind != Allocation::Kind::kDevice) {
    return Fail(Reason::kUnsupported,
                "only plain device memory has an IPC handle, and %#" PRIx64
                " is host, managed, VMM or freed memory; copy it into a named buffer",
                start);
  }
  RDMAREG_TRY(Span::Cover(*found, start, length).status());
  if (found->context.runtime().BlocksAround(start, length)) {
    return Fail(Reason::kUnsupported,
                "memory from a stream-ordered pool, such as PyTorch's cudaMallocAsync backend, has "
                "no IPC handle; copy it into a named buffer, or use the default allocator");
  }
  IpcRange range{.gpu = found->context.gpu, .offset = start - found->base};
  RDMAREG_TRY(
      Call(found->context, "make an IPC handle", &Calls::IpcGet, &range.handle, found->base));
  return range;
}

Result<std::unique_ptr<IpcMapping>> IpcMapping::Open(const Context& context,
                                                     const api::IpcHandle& handle) {
  Address address = 0;
  RDMAREG_TRY(Call(context, "open the IPC handle, whose owner must be another, live process",
                   &Calls::IpcOpen, &address, handle, api::kIpcEnablePeer));
  return std::unique_ptr<IpcMapping>(new IpcMapping(context, address));
}

IpcMapping::~IpcMapping() { (void)Call(context_, "close", &Calls::IpcClose, address_); }

}  // namespace rdmareg::client::gpu
