// The stand-in libcuda.so.1: contexts, and a new dma-buf for every export.
#include <fcntl.h>

#include <algorithm>
#include <array>

#include "tests/gpu/standin/machine.h"

namespace rdmareg::standin {

#define DECLARE(name, type) STANDIN_EXPORT std::type_identity_t<type> name;
RDMAREG_CUDA_CALLS(DECLARE)
RDMAREG_CUDA_13_CALLS(DECLARE)
STANDIN_EXPORT Code PointerAttribute(void*, int, Address) asm("cuPointerGetAttribute");

namespace {

constexpr int kFirstWithDmabuf = 11070;

// A context is the address of its GPU's entry here.
std::array<char, 16> primary_contexts;
thread_local std::vector<Handle> context_stack;

int GpuOf(Handle context) {
  return static_cast<int>(static_cast<char*>(context) - primary_contexts.data());
}

bool KnowsDmabuf() { return Setting("STANDIN_VERSION", kDefaultVersion) >= kFirstWithDmabuf; }

}  // namespace

const bool kIsHip = false;
const int kDefaultVersion = 13000;

int CurrentGpu() { return context_stack.empty() ? -1 : GpuOf(context_stack.back()); }

Code Admit(std::string_view call) {
  return TheMachine().initialized || call == "Init" ? kSuccess : kNotInitialized;
}

Code Report(Code code) { return code; }

Allocation PlaceAllocation(uint64_t size) {
  // The driver aligns small allocations to 512 bytes only.
  const uint64_t skew = size < PageSize() ? 512 : 0;
  const Address start = TheMachine().Reserve(skew + size);
  return {Allocation::kPlain,         start + skew, size, CurrentGpu(),
          Pages::Create(skew + size), skew,         start};
}

Code ShareableFd(Pages& pages, int* fd) {
  *fd = fcntl(pages.fd.get(), F_DUPFD_CLOEXEC, 0);
  return kSuccess;
}

int ImportedFd(void* os_handle) { return static_cast<int>(reinterpret_cast<intptr_t>(os_handle)); }

Code cuGetErrorName(Code code, const char** name) {
#define NAME(ours, cuda, hip, value)                                     \
  if (code == (value) && std::string_view(#cuda).starts_with("CUDA_")) { \
    *name = #cuda;                                                       \
    return kSuccess;                                                     \
  }
  RDMAREG_SHARED_CONSTANTS(NAME)
  return kInvalidValue;
}

Code cuDeviceGetAttribute(int* value, int attribute, int gpu) {
  return Enter(__func__, [&](Machine&) {
    if (attribute == kCudaDmabuf && !KnowsDmabuf()) return kInvalidValue;
    *value = attribute == kCudaDmabuf          ? static_cast<int>(Setting("STANDIN_DMABUF", 1))
             : attribute == kCudaWriteOrdering ? static_cast<int>(Setting("STANDIN_ORDERING", 0))
             : attribute == kCudaFlushOptions  ? static_cast<int>(Setting("STANDIN_HOST_FLUSH", 1))
                                               : 1;
    return kSuccess;
  });
}

Code cuDevicePrimaryCtxRetain(Handle* context, int gpu) {
  return Enter(__func__, [&](Machine& m) {
    if (gpu < 0 || gpu >= m.gpus) return kInvalidValue;
    *context = &primary_contexts.at(gpu);
    return kSuccess;
  });
}

Code cuCtxGetCurrent(Handle* context) {
  return Enter(__func__, [&](Machine&) {
    *context = context_stack.empty() ? nullptr : context_stack.back();
    return kSuccess;
  });
}

Code cuCtxGetDevice(int* gpu) {
  return Enter(__func__, [&](Machine&) {
    *gpu = CurrentGpu();
    return *gpu < 0 ? kInvalidContext : kSuccess;
  });
}

Code cuCtxPushCurrent_v2(Handle context) {
  return Enter(__func__, [&](Machine&) {
    if (context == nullptr) return kInvalidContext;
    context_stack.push_back(context);
    return kSuccess;
  });
}

Code cuCtxPopCurrent_v2(Handle* context) {
  return Enter(__func__, [&](Machine&) {
    if (context_stack.empty()) return kInvalidContext;
    if (context != nullptr) *context = context_stack.back();
    context_stack.pop_back();
    return kSuccess;
  });
}

Code cuCtxEnablePeerAccess(Handle peer, unsigned flags) {
  return Enter(__func__, [&](Machine& m) {
    if (CurrentGpu() < 0) return kInvalidContext;
    return m.peers.emplace(CurrentGpu(), GpuOf(peer)).second ? kSuccess : kPeerEnabled;
  });
}

// Unlike the call for one attribute, this succeeds for any address.
Code cuPointerGetAttributes(unsigned count, int* attributes, void** values, Address address) {
  return Enter(__func__, [&](Machine& m) {
    const Allocation* const found = m.Find(address);
    for (unsigned i = 0; found != nullptr && i < count; ++i) {
      if (attributes[i] != kCudaPointerContext) {
        PointerAttribute(values[i], attributes[i], address);
      } else if (found->kind != Allocation::kChunk && found->kind != Allocation::kPooled) {
        *static_cast<Handle*>(values[i]) = &primary_contexts.at(found->gpu);
      }
    }
    return kSuccess;
  });
}

Code cuMemRetainAllocationHandle(Physical* physical, void* address) {
  return Enter(__func__, [&](Machine& m) {
    const Allocation* const found = m.Find(reinterpret_cast<Address>(address));
    if (found == nullptr || found->kind != Allocation::kChunk) return kInvalidValue;
    *physical = reinterpret_cast<Physical>(new Unmapped{found->pages, found->gpu});
    return kSuccess;
  });
}

Code cuMemcpyAsync(Address to, Address from, size_t size, Handle stream) {
  return Enter("Copy", [&](Machine& m) { return m.QueueCopy(to, from, size, stream); });
}

// A batch has no order, so this runs it backwards.
Code cuMemcpyBatchAsync_v2(Address* targets, Address* sources, size_t* sizes, size_t count,
                           CopyAttributes* attributes, size_t* firsts, size_t kinds,
                           Handle stream) {
  return Enter("CopyBatch", [&](Machine& m) {
    if (stream == nullptr || kinds == 0 || firsts[0] != 0 || attributes->source_order == 0) {
      return kInvalidValue;
    }
    Code code = kSuccess;
    while (code == kSuccess && count-- > 0) {
      code = sizes[count] == 0 ? kInvalidValue
                               : m.QueueCopy(targets[count], sources[count], sizes[count], stream);
    }
    return code;
  });
}

Code cuMemGetHandleForAddressRange(void* out, Address start, size_t size, int type,
                                   uint64_t flags) {
  return Enter("Export", [&](Machine& m) {
    if (CurrentGpu() < 0) return kInvalidContext;
    if (!KnowsDmabuf() || Setting("STANDIN_DMABUF", 1) == 0) return kNotSupported;
    if (start % PageSize() != 0 || size % PageSize() != 0 || size == 0) return kInvalidValue;
    m.counts["widest export"] = std::max<uint64_t>(m.counts["widest export"], size);
    std::vector<Machine::Run> runs;
    if (m.pool && start - m.pool->base < m.pool->size) {
      if (start != m.pool->base) return kInvalidValue;
      runs.push_back({m.pool->pages.get(), 0, size});
    }
    for (Address at = start + (runs.empty() ? 0 : size); at < start + size;
         at += runs.back().size) {
      const auto after = m.allocations.lower_bound(at + PageSize());
      if (after == m.allocations.begin()) return kInvalidValue;
      const Allocation& found = std::prev(after)->second;
      const Address end = RoundUp(found.base + found.size, PageSize());
      if (!found.pages || at >= end) return kInvalidValue;
      runs.push_back(
          {found.pages.get(), found.offset + at - found.base, std::min(end, start + size) - at});
    }
    int* const fd = static_cast<int*>(out);
    UniqueFd& first = runs[0].pages->dmabuf;
    const bool repeats = Setting("STANDIN_REEXPORT", 0) != 0;
    if (repeats && first) {
      *fd = fcntl(first.get(), F_DUPFD_CLOEXEC, 0);
    } else if (const Code code = Machine::NewDmabuf(runs, fd); code != kSuccess) {
      return code;
    } else if (repeats) {
      first.Reset(fcntl(*fd, F_DUPFD_CLOEXEC, 0));
    }
    return m.ChargeWindow(*fd, size);
  });
}

Code cuFlushGPUDirectRDMAWrites(int target, int scope) {
  return Enter("Flush", [](Machine&) { return CurrentGpu() < 0 ? kInvalidContext : kSuccess; });
}

}  // namespace rdmareg::standin
