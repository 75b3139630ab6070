// HIP, and the HSA runtime beneath it.
#include <fcntl.h>

#include <cinttypes>
#include <cstdio>

#include "client/gpu/runtime.h"

namespace rdmareg::client::gpu {
namespace {

class Hip final : public Runtime {
 public:
  explicit Hip(const Library& library) : Runtime(Vendor::kHip) {
#define BIND_SHARED(name, cuda, hip, type) library.Bind(calls_.name, #hip);
#define BIND(name, type) library.Bind(hip_.name, #name);
    RDMAREG_SHARED_CALLS(BIND_SHARED)
    RDMAREG_HIP_CALLS(BIND)
#undef BIND_SHARED
#undef BIND
  }

  std::pair<int, int> version() const override {
    int number = 0;
    calls_.Version(&number);
    return {number / 10'000'000, number / 100'000 % 100};
  }

  std::optional<Allocation> Find(Address address) override {
    Allocation found{.context = {.gpu = {this}}, .id = BufferId(address)};
    int type = 0;
    int managed = 0;
    int& gpu = found.context.gpu.ordinal;
    if (found.id == 0 ||
        !Succeeded(calls_.PointerAttribute(&type, api::kPointerMemoryType, address)) ||
        !Succeeded(calls_.PointerAttribute(&managed, api::kPointerIsManaged, address)) ||
        !Succeeded(calls_.PointerAttribute(&gpu, api::kPointerDevice, address)) ||
        !Succeeded(calls_.AddressRange(&found.base, &found.size, address))) {
      return std::nullopt;
    }
    found.kind = managed != 0               ? Allocation::Kind::kManaged
                 : type == api::kMemoryHost ? Allocation::Kind::kPinnedHost
                 : IsChunk(gpu, address)    ? Allocation::Kind::kChunk
                                            : Allocation::Kind::kDevice;
    // One dma-buf cannot span chunks here, so a chunk's neighbours are of no interest.
    found.reserved_base = found.base;
    found.reserved_size = found.size;
    return found;
  }

  std::optional<Blocks> BlocksAround(Address start, uint64_t length) const override {
    return std::nullopt;
  }

  std::optional<Context> CurrentContext() override {
    Context context{.gpu = {this}};
    return Succeeded(hip_.hipGetDevice(&context.gpu.ordinal)) ? std::optional(context)
                                                              : std::nullopt;
  }

  Result<Context> PrimaryContext(int gpu) override { return Context{.gpu = {this, gpu}}; }

  Link LinkBetween(int gpu, int peer) const override {
    uint32_t type = 0;
    uint32_t hops = 0;
    return Succeeded(hip_.hipExtGetLinkTypeAndHopCount(gpu, peer, &type, &hops)) &&
                   type == api::kHsaLinkXgmi
               ? Link::kXgmi
               : Link::kPcie;
  }

  Bar1 Bar1Of(int gpu) const override {
    // AMD's window is the first BAR.
    const std::string path = "/sys/bus/pci/devices/" + PciAddress(gpu) + "/resource";
    const std::unique_ptr<FILE, int (*)(FILE*)> file(std::fopen(path.c_str(), "re"), std::fclose);
    uint64_t first = 0;
    uint64_t last = 0;
    if (!file || std::fscanf(file.get(), "%" SCNx64 " %" SCNx64, &first, &last) != 2) return {};
    return {.size = last > first ? last - first + 1 : 0};
  }

  Status CanExport(int gpu) const override {
    const auto [major, minor] = version();
    bool supported = false;
    if (version() >= std::pair{6, 2} &&
        hip_.hsa_system_get_info(api::kHsaDmabuf, &supported) == api::kSuccess && supported) {
      return {};
    }
    return Fail(Reason::kUnsupported,
                "ROCm %d.%d exports no dma-bufs here; that takes ROCm 6.2, an amdgpu driver of its "
                "age, and a kernel with CONFIG_DMABUF_MOVE_NOTIFY and CONFIG_PCI_P2PDMA",
                major, minor);
  }

  // HIP has no such call.
  bool NeedsFlush(int gpu) const override { return false; }
  api::Code Flush() override { return api::kSuccess; }

  bool MarksRdmaMemory(int gpu) const override { return false; }

  Result<Dmabuf> Export(Address start, uint64_t length) override {
    // ROCr has no region on record for such memory, and its export follows that null pointer.
    api::PointerInfo info{.size = sizeof info};
    if (hip_.hsa_amd_pointer_info(start, AsAddress(&info), 0, nullptr, 0) == api::kSuccess &&
        info.type == api::kHsaPointerIpc) {
      return Fail(Reason::kUnsupported, "ROCm cannot export memory that was opened by IPC handle");
    }
    // This gives the whole block around the range. HIP's own call drops the offset into it.
    int fd = -1;
    uint64_t offset = 0;
    const api::Code code = hip_.hsa_amd_portable_export_dmabuf(start, length, &fd, &offset);
    if (code != api::kSuccess) {
      return Fail(code == api::kHsaOutOfResources ? Reason::kExhausted : Reason::kUnsupported,
                  "ROCm could not export the memory as a dma-buf: HSA status %#x", code);
    }
    fcntl(fd, F_SETFD, FD_CLOEXEC);
    return Dmabuf{PrivateFd(UniqueFd(fd)), offset};
  }

  api::Code QueueCopy(Address to, Address from, uint64_t length, api::Handle stream) override {
    return hip_.hipMemcpyAsync(to, from, length, api::kHipCopyDefault, stream);
  }

  api::Code EnablePeer(const Context& peer) override {
    return hip_.hipDeviceEnablePeerAccess(peer.gpu.ordinal, 0);
  }

  api::Code Import(api::Physical* physical, int shareable_fd) override {
    // ROCm 7.1 changed this argument from the descriptor's address to its value.
    void* const handle = version() >= std::pair{7, 1} ? AsPointer(shareable_fd) : &shareable_fd;
    return calls_.Import(physical, handle, api::kHandleFd);
  }

 private:
  // Any call into HIP would initialise it.
  bool Initialized() const override {
    uint16_t major = 0;
    return hip_.hsa_system_get_info(api::kHsaVersion, &major) == api::kSuccess;
  }

  const char* ErrorName(api::Code code) const override { return hip_.hipGetErrorName(code); }
  void ForgetError() const override { hip_.hipGetLastError(); }

  api::Code Enter(const Context& context, int& previous) override {
    const api::Code code = hip_.hipGetDevice(&previous);
    return code != api::kSuccess ? code : hip_.hipSetDevice(context.gpu.ordinal);
  }

  void Leave(int previous) override { hip_.hipSetDevice(previous); }

  bool IsChunk(int gpu, Address address) const {
    const api::Location location{api::kLocationDevice, gpu};
    uint64_t protection = 0;
    return Succeeded(hip_.hipMemGetAccess(&protection, &location, address));
  }

  api::HipCalls hip_{};
};

}  // namespace

std::unique_ptr<Runtime> MakeHipRuntime(const Library& library) {
  return std::make_unique<Hip>(library);
}

}  // namespace rdmareg::client::gpu
