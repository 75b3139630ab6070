// CUDA, through the driver API alone. A CUdevice is its ordinal.
#include <fcntl.h>

#include <array>
#include <atomic>

#include "base/mapping.h"
#include "client/gpu/nvml.h"
#include "client/gpu/runtime.h"

namespace rdmareg::client::gpu {
namespace {

constexpr std::pair kFirstWithDmabuf = {11, 7};

class Cuda final : public Runtime {
 public:
  explicit Cuda(const Library& library) : Runtime(Vendor::kCuda) {
#define BIND_SHARED(name, cuda, hip, type) library.Bind(calls_.name, #cuda);
#define BIND(name, type) library.Bind(cuda_.name, #name);
    RDMAREG_SHARED_CALLS(BIND_SHARED)
    RDMAREG_CUDA_CALLS(BIND)
    RDMAREG_CUDA_13_CALLS(BIND)
#undef BIND_SHARED
#undef BIND
  }

  std::pair<int, int> version() const override {
    int number = 0;
    calls_.Version(&number);
    return {number / 1000, number % 1000 / 10};
  }

  std::optional<Allocation> Find(Address address) override {
    Allocation found{.context = {.gpu = {this}}};
    int type = 0;
    int managed = 0;
    std::array attributes = {api::kPointerMemoryType,  api::kPointerIsManaged,
                             api::kPointerBufferId,    api::kPointerDevice,
                             api::kCudaPointerContext, api::kPointerRangeStart,
                             api::kPointerRangeSize};
    std::array<void*, attributes.size()> values = {&type,
                                                   &managed,
                                                   &found.id,
                                                   &found.context.gpu.ordinal,
                                                   &found.context.handle,
                                                   &found.reserved_base,
                                                   &found.reserved_size};
    if (!Succeeded(cuda_.cuPointerGetAttributes(attributes.size(), attributes.data(), values.data(),
                                                address)) ||
        type == 0 || found.id == 0) {
      return std::nullopt;
    }
    // VMM and stream-ordered allocations belong to no context.
    if (found.context.handle == nullptr) {
      const Result<Context> context = ContextOn(found.context.gpu.ordinal);
      if (!context.ok()) return std::nullopt;
      found.context = *context;
    }
    const Result<Scope> scope = Scope::Enter(found.context);
    if (!scope.ok() || !Succeeded(calls_.AddressRange(&found.base, &found.size, address))) {
      return std::nullopt;
    }
    found.kind = managed != 0               ? Allocation::Kind::kManaged
                 : type == api::kMemoryHost ? Allocation::Kind::kPinnedHost
                 : IsChunk(address)         ? Allocation::Kind::kChunk
                                            : Allocation::Kind::kDevice;
    return found;
  }

  // The driver refuses most exports of pool memory that start inside a block.
  std::optional<Blocks> BlocksAround(Address start, uint64_t length) const override {
    if (PointerAttribute(start, api::kCudaPointerPool) == 0) return std::nullopt;
    Blocks blocks{.base = PointerAttribute(start, api::kCudaPointerBlockStart)};
    for (Address at = start; at < start + length; at = blocks.base + blocks.size) {
      const uint64_t size = PointerAttribute(at, api::kCudaPointerBlockSize);
      const uint64_t id = PointerAttribute(at, api::kCudaPointerBlockId);
      if (blocks.base == 0 || size == 0 || id == 0) return std::nullopt;
      blocks.size += size;
      blocks.ids.push_back(id);
    }
    return blocks;
  }

  std::optional<Context> CurrentContext() override {
    Context context{.gpu = {this}};
    if (!Succeeded(cuda_.cuCtxGetCurrent(&context.handle)) || context.handle == nullptr ||
        !Succeeded(cuda_.cuCtxGetDevice(&context.gpu.ordinal))) {
      return std::nullopt;
    }
    return context;
  }

  Result<Context> PrimaryContext(int gpu) override {
    // Retained for good, since the last release would destroy all that was allocated in it.
    const bool cached = gpu >= 0 && gpu < std::ssize(primaries_);
    Context context{{this, gpu}, cached ? primaries_[gpu].load() : nullptr};
    if (context.handle != nullptr) return context;
    RDMAREG_TRY(Check(cuda_.cuDevicePrimaryCtxRetain(&context.handle, gpu), "make a context"));
    if (cached) primaries_[gpu] = context.handle;
    return context;
  }

  Link LinkBetween(int gpu, int peer) const override {
    return NvidiaLink(PciAddress(gpu), PciAddress(peer));
  }

  Bar1 Bar1Of(int gpu) const override { return NvidiaBar1(PciAddress(gpu)); }

  Status CanExport(int gpu) const override {
    if (Attribute(gpu, api::kCudaDmabuf) != 0) {
      if (!NeedsFlush(gpu) ||
          (Attribute(gpu, api::kCudaFlushOptions) & api::kCudaFlushFromHost) != 0)
        return {};
      return Fail(Reason::kUnsupported,
                  "this GPU sees a NIC's writes only after a flush, which its driver does not "
                  "offer to the host");
    }
    if (const auto have = version(); have < kFirstWithDmabuf) {
      return Fail(Reason::kUnsupported,
                  "the NVIDIA driver (CUDA %d.%d) is too old to export dma-bufs; install 515 "
                  "(CUDA 11.7) or later",
                  have.first, have.second);
    }
    return Fail(Reason::kUnsupported,
                "the NVIDIA driver exports no dma-bufs for this GPU; that takes a data-centre or "
                "workstation GPU, the open kernel modules and Linux 5.12 or later");
  }

  bool NeedsFlush(int gpu) const override {
    return Attribute(gpu, api::kCudaWriteOrdering) < api::kCudaOrderedForOwner;
  }

  bool MarksRdmaMemory(int gpu) const override { return Attribute(gpu, api::kCudaVmmRdma) != 0; }

  Result<Dmabuf> Export(Address start, uint64_t length) override {
    const Address first = RoundDown(start, PageSize());
    int fd = -1;
    const api::Code code = cuda_.cuMemGetHandleForAddressRange(
        &fd, first, RoundUp(start + length, PageSize()) - first, api::kCudaRangeDmabuf, 0);
    // The driver calls any memory that it cannot export an invalid value.
    const Status status = Check(code, "export the memory as a dma-buf");
    if (code == api::kInvalidValue) return Status(Reason::kUnsupported, status.message());
    RDMAREG_TRY(status);
    fcntl(fd, F_SETFD, FD_CLOEXEC);
    return Dmabuf{PrivateFd(UniqueFd(fd)), start - first};
  }

  api::Code Flush() override {
    return cuda_.cuFlushGPUDirectRDMAWrites(api::kCudaFlushCurrentContext, api::kCudaFlushToOwner);
  }

  api::Code QueueCopy(Address to, Address from, uint64_t length, api::Handle stream) override {
    return cuda_.cuMemcpyAsync(to, from, length, stream);
  }

  api::Code QueueCopies(Address to, Address from, std::span<const rdmareg_range> ranges,
                        api::Handle stream) override {
    if (ranges.size() < 2 || version().first < 13)
      return Runtime::QueueCopies(to, from, ranges, stream);
    std::vector<Address> targets;
    std::vector<Address> sources;
    std::vector<size_t> lengths;
    for (const auto& [offset, length] : ranges) {
      targets.push_back(to + offset);
      sources.push_back(from + offset);
      lengths.push_back(length);
    }
    api::CopyAttributes attributes{.source_order = api::kCudaCopyInStreamOrder};
    size_t from_first = 0;
    const api::Code code =
        cuda_.cuMemcpyBatchAsync_v2(targets.data(), sources.data(), lengths.data(), ranges.size(),
                                    &attributes, &from_first, 1, stream);
    // The driver does not batch every kind of memory, and copying a range twice does no harm.
    return code == api::kSuccess ? code : Runtime::QueueCopies(to, from, ranges, stream);
  }

  api::Code EnablePeer(const Context& peer) override {
    return cuda_.cuCtxEnablePeerAccess(peer.handle, 0);
  }

  api::Code Import(api::Physical* physical, int shareable_fd) override {
    return calls_.Import(physical, AsPointer(shareable_fd), api::kHandleFd);
  }

 private:
  bool Initialized() const override { return gpu_count() > 0; }

  const char* ErrorName(api::Code code) const override {
    const char* name = nullptr;
    cuda_.cuGetErrorName(code, &name);
    return name;
  }

  api::Code Enter(const Context& context, int& previous) override {
    return cuda_.cuCtxPushCurrent_v2(context.handle);
  }

  void Leave(int previous) override {
    api::Handle ours = nullptr;
    cuda_.cuCtxPopCurrent_v2(&ours);
  }

  // 0 for an attribute that is newer than the driver.
  int Attribute(int gpu, int attribute) const {
    int value = 0;
    return Succeeded(cuda_.cuDeviceGetAttribute(&value, attribute, gpu)) ? value : 0;
  }

  uint64_t PointerAttribute(Address address, int attribute) const {
    uint64_t value = 0;
    return Succeeded(calls_.PointerAttribute(&value, attribute, address)) ? value : 0;
  }

  bool IsChunk(Address address) const {
    api::Physical physical = 0;
    if (!Succeeded(cuda_.cuMemRetainAllocationHandle(&physical, AsPointer(address)))) return false;
    calls_.Release(physical);
    return true;
  }

  api::CudaCalls cuda_{};
  std::array<std::atomic<api::Handle>, 64> primaries_{};
};

}  // namespace

std::unique_ptr<Runtime> MakeCudaRuntime(const Library& library) {
  return std::make_unique<Cuda>(library);
}

}  // namespace rdmareg::client::gpu
