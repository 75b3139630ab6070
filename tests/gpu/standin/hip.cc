// The stand-in libamdhip64.so.6, with HSA inside: any call starts the runtime, a failure stays
// behind as the thread's last error, and an export is a whole block with an offset.
#include <fcntl.h>

#include <utility>

#include "tests/gpu/standin/machine.h"

namespace rdmareg::standin {

#define DECLARE(name, type) STANDIN_EXPORT std::type_identity_t<type> name;
RDMAREG_HIP_CALLS(DECLARE)

namespace {

constexpr Code kHsaError = 0x1000;
constexpr Code kHsaNotInitialized = 0x100b;
constexpr uint32_t kHsaLinkPcie = 2;

thread_local int current_gpu = 0;
thread_local Code last_error = kSuccess;

}  // namespace

const bool kIsHip = true;
const int kDefaultVersion = 60443483;

int CurrentGpu() { return current_gpu; }

Code Admit(std::string_view call) {
  Machine& machine = TheMachine();
  machine.initialized = machine.gpus > 0;
  return machine.initialized ? kSuccess : kNoDevice;
}

Code Report(Code code) {
  if (code != kSuccess) last_error = code;
  return code;
}

Allocation PlaceAllocation(uint64_t size) {
  // No allocation starts its block, and small ones share it.
  static std::weak_ptr<Pages> block;
  static uint64_t used = 0;
  const uint64_t rounded = RoundUp(size, PageSize());
  std::shared_ptr<Pages> pages = block.lock();
  if (!pages || used + rounded > pages->bytes.size()) {
    used = 3 * PageSize();
    block = pages = Pages::Create(std::max(used + rounded, kGranule / 8));
  }
  const Address start = TheMachine().Reserve(size);
  return {Allocation::kPlain,
          start,
          size,
          current_gpu,
          pages,
          std::exchange(used, used + rounded),
          start};
}

Code ShareableFd(Pages& pages, int* fd) {
  if (!pages.dmabuf) {
    const Code code = Machine::NewDmabuf({{&pages, 0, pages.bytes.size()}}, fd);
    if (code != kSuccess) return code;
    pages.dmabuf.Reset(*fd);
  }
  *fd = fcntl(pages.dmabuf.get(), F_DUPFD_CLOEXEC, 0);
  return kSuccess;
}

int ImportedFd(void* os_handle) {
  return Setting("STANDIN_VERSION", kDefaultVersion) >= 70100000
             ? static_cast<int>(reinterpret_cast<intptr_t>(os_handle))
             : *static_cast<int*>(os_handle);
}

const char* hipGetErrorName(Code code) {
#define NAME(ours, cuda, hip, value) \
  if (code == (value) && std::string_view(#cuda).starts_with("CUDA_")) return #hip;
  RDMAREG_SHARED_CONSTANTS(NAME)
  return "hipErrorUnknown";
}

Code hipGetLastError() { return std::exchange(last_error, kSuccess); }

Code hipGetDevice(int* gpu) {
  return Enter(__func__, [&](Machine&) {
    *gpu = current_gpu;
    return kSuccess;
  });
}

Code hipSetDevice(int gpu) {
  return Enter(__func__, [&](Machine& m) {
    if (gpu < 0 || gpu >= m.gpus) return kInvalidValue;
    current_gpu = gpu;
    return kSuccess;
  });
}

Code hipDeviceEnablePeerAccess(int peer, unsigned flags) {
  return Enter(__func__, [&](Machine& m) {
    return m.peers.emplace(current_gpu, peer).second ? kSuccess : kPeerEnabled;
  });
}

Code hipExtGetLinkTypeAndHopCount(int gpu, int peer, uint32_t* type, uint32_t* hops) {
  return Enter(__func__, [&](Machine&) {
    *type = LinkIs("xgmi") ? kHsaLinkXgmi : kHsaLinkPcie;
    *hops = 1;
    return kSuccess;
  });
}

Code hipMemGetAccess(uint64_t* protection, const Location* location, Address address) {
  return Enter(__func__, [&](Machine& m) {
    Allocation* const found = m.Find(address);
    if (found == nullptr || found->kind != Allocation::kChunk) return kInvalidValue;
    *protection = found->protection[location->id];
    return kSuccess;
  });
}

Code hipMemcpyAsync(Address to, Address from, size_t size, int kind, Handle stream) {
  return Enter("Copy", [&](Machine& m) { return m.QueueCopy(to, from, size, stream); });
}

Code hsa_system_get_info(int attribute, void* value) {
  const std::lock_guard lock(TheMachine().mutex);
  if (!TheMachine().initialized) return kHsaNotInitialized;
  if (attribute == kHsaDmabuf) {
    *static_cast<bool*>(value) = Setting("STANDIN_DMABUF", 1) != 0;
  } else {
    *static_cast<uint16_t*>(value) = 1;
  }
  return kSuccess;
}

Code hsa_amd_pointer_info(Address address, Address info, Address allocate, uint32_t* count,
                          Address agents) {
  const std::lock_guard lock(TheMachine().mutex);
  const Allocation* const found = TheMachine().Find(address);
  reinterpret_cast<PointerInfo*>(info)->type = found == nullptr ? 0
                                               : found->ipc     ? kHsaPointerIpc
                                                                : 1;
  return kSuccess;
}

Code hsa_amd_portable_export_dmabuf(Address address, size_t size, int* fd, uint64_t* offset) {
  const Code before = last_error;
  const Code code = Enter("Export", [&](Machine& m) {
    const Allocation* const found = m.Find(address);
    if (found != nullptr && found->ipc) std::abort();  // ROCr crashes.
    // ROCm 6 exports no VMM memory this way.
    if (found == nullptr || found->kind != Allocation::kPlain ||
        size > found->base + found->size - address || Setting("STANDIN_DMABUF", 1) == 0) {
      return kHsaError;
    }
    *offset = found->offset + address - found->base;
    return ShareableFd(*found->pages, fd) == kSuccess && m.ChargeWindow(*fd, size) == kSuccess
               ? kSuccess
               : kHsaOutOfResources;
  });
  last_error = before;
  return code;
}

}  // namespace rdmareg::standin
