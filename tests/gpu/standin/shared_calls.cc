// The calls that CUDA and HIP have in common, under the names of the library being built.
#include <fcntl.h>

#include <cstdio>
#include <cstring>

#include "tests/gpu/standin/machine.h"

namespace rdmareg::standin {

// The label gives each function its vendor's symbol, and the declaration our type for it.
#ifdef STANDIN_HIP
#define DECLARE(name, cuda, hip, type) STANDIN_EXPORT std::type_identity_t<type> name asm(#hip);
#else
#define DECLARE(name, cuda, hip, type) STANDIN_EXPORT std::type_identity_t<type> name asm(#cuda);
#endif
RDMAREG_SHARED_CALLS(DECLARE)

namespace {

struct IpcContents {
  pid_t pid;
  int fd;
  uint64_t offset;
  uint64_t size;
};

template <typename T>
Code Give(void* out, T value) {
  std::memcpy(out, &value, sizeof value);
  return kSuccess;
}

template <typename Body>
Code OnGpu(std::string_view call, int gpu, Body body) {
  return Enter(call,
               [&](Machine& m) { return gpu >= 0 && gpu < m.gpus ? body(m) : kInvalidValue; });
}

template <typename Body>
Code InContext(std::string_view call, Body body) {
  return Enter(call, [&](Machine& m) { return CurrentGpu() < 0 ? kInvalidContext : body(m); });
}

thread_local int capture_mode = 0;

void BreakCaptureUnlessRelaxed(Machine& machine) {
  if (machine.capturing && capture_mode != kCaptureRelaxed) ++machine.counts["captures broken"];
}

uint64_t FreeMemory(const Machine& machine) {
  uint64_t left = kGpuMemory;
  for (const auto& [base, allocation] : machine.allocations) {
    if (allocation.pages && allocation.gpu == CurrentGpu()) left -= allocation.size;
  }
  return left;
}

}  // namespace

Code Init(unsigned flags) {
  return Enter(__func__, [](Machine& m) {
    m.initialized = m.gpus > 0;
    return m.initialized ? kSuccess : kNoDevice;
  });
}

Code Version(int* version) {
  return Give(version, static_cast<int>(Setting("STANDIN_VERSION", kDefaultVersion)));
}

Code DeviceCount(int* count) {
  return Enter(__func__, [&](Machine& m) { return Give(count, m.gpus); });
}

Code DeviceName(char* name, int size, int gpu) {
  return OnGpu(__func__, gpu, [&](Machine&) {
    std::snprintf(name, size, "Stand-in %s GPU", kIsHip ? "HIP" : "CUDA");
    return kSuccess;
  });
}

Code DevicePciAddress(char* address, int size, int gpu) {
  return OnGpu(__func__, gpu, [&](Machine&) {
    std::snprintf(address, size, kIsHip ? "0000:%02x:00.0" : "0000:%02X:00.0", 0x1a + 0x10 * gpu);
    return kSuccess;
  });
}

Code DeviceUuid(Uuid* uuid, int gpu) {
  return OnGpu(__func__, gpu, [&](Machine&) {
    std::memset(uuid, (kIsHip ? 'a' : 0xc0) + gpu, sizeof *uuid);
    if (kIsHip && Setting("STANDIN_ANONYMOUS", 0) != 0) *uuid = {{'X', 'X'}};
    return kSuccess;
  });
}

Code DeviceMemory(size_t* size, int gpu) {
  return OnGpu(__func__, gpu, [&](Machine&) { return Give(size, kGpuMemory); });
}

Code CanAccessPeer(int* can, int gpu, int peer) {
  return OnGpu(__func__, gpu,
               [&](Machine&) { return Give<int>(can, gpu != peer && !LinkIs("none") ? 1 : 0); });
}

Code PointerAttribute(void* out, int attribute, Address address) {
  return Enter(__func__, [&](Machine& m) {
    const Allocation* const found = m.Find(address);
    if (found == nullptr) return kInvalidValue;
    // For a chunk, CUDA reports the reservation around it.
    auto range = std::pair{found->base, found->size};
    if (found->kind == Allocation::kChunk && !kIsHip) {
      range = *std::prev(m.reservations.upper_bound(address));
    }
    switch (attribute) {
      case kPointerMemoryType:
        return Give(out, found->kind == Allocation::kPinned ? kMemoryHost : kMemoryDevice);
      case kPointerBufferId:
        return kIsHip ? Give(out, static_cast<uint32_t>(found->id)) : Give(out, found->id);
      case kPointerIsManaged:
        return Give(out, found->kind == Allocation::kManaged);
      case kPointerDevice:
        return Give(out, found->gpu);
      case kPointerRangeStart:
        return Give(out, range.first);
      case kPointerRangeSize:
        return Give(out, range.second);
      case kCudaPointerPool:
      case kCudaPointerBlockId:
        return Give(out, found->kind == Allocation::kPooled ? found->pages.get() : nullptr);
      case kCudaPointerBlockStart:
        return Give(out, found->base - found->offset);
      case kCudaPointerBlockSize:
        return Give(out, kGranule);
      default:
        return kInvalidValue;
    }
  });
}

Code SetPointerAttribute(const void* value, int attribute, Address address) {
  return Enter(__func__, [&](Machine& m) {
    const Allocation* const found = m.Find(address);
    if (found == nullptr) return kInvalidValue;
    return found->kind == Allocation::kChunk ? kNotSupported : kSuccess;
  });
}

Code AddressRange(Address* base, size_t* size, Address address) {
  return InContext(__func__, [&](Machine& m) {
    const Allocation* const found = m.Find(address);
    if (found == nullptr) return kInvalidValue;
    *base = found->base;
    return Give(size, found->size);
  });
}

Code Allocate(Address* address, size_t size) {
  return InContext(__func__, [&](Machine& m) {
    BreakCaptureUnlessRelaxed(m);
    if (size == 0) return kInvalidValue;
    if (size > FreeMemory(m)) return kOutOfMemory;
    return Give(address, m.Add(PlaceAllocation(size)).base);
  });
}

Code Free(Address address) {
  return InContext(__func__, [&](Machine& m) {
    BreakCaptureUnlessRelaxed(m);
    for (Stream& stream : m.streams) stream.RunUntil(stream.queued());
    return m.Remove(address);
  });
}

Code MemoryInfo(size_t* free, size_t* total) {
  return InContext(__func__, [&](Machine& m) {
    *free = FreeMemory(m);
    return Give(total, kGpuMemory);
  });
}

Code HostRegister(void* data, size_t size, unsigned flags) {
  return InContext(__func__, [&](Machine& m) {
    m.Add({Allocation::kPinned, reinterpret_cast<Address>(data), size, CurrentGpu()});
    return kSuccess;
  });
}

Code HostUnregister(void* data) {
  return InContext(__func__, [&](Machine& m) { return m.Remove(reinterpret_cast<Address>(data)); });
}

Code HostDevicePointer(Address* address, void* data, unsigned flags) {
  return InContext(__func__, [&](Machine& m) {
    return m.Find(reinterpret_cast<Address>(data)) == nullptr ? kInvalidValue : Give(address, data);
  });
}

Code StreamCreate(Handle* stream, unsigned flags) {
  return InContext(__func__, [&](Machine& m) { return Give(stream, &m.streams.emplace_back()); });
}

Code StreamDestroy(Handle stream) {
  return Enter(__func__, [](Machine&) { return kSuccess; });
}

Code SwapCaptureMode(int* mode) {
  std::swap(*mode, capture_mode);
  return kSuccess;
}

Code Synchronize() {
  return InContext(__func__, [&](Machine& m) {
    if (m.capturing) ++m.counts["captures broken"];
    Stream& stream = m.StreamOf(nullptr);
    return stream.RunUntil(stream.queued()) ? kSuccess : kNotReady;
  });
}

Code StreamQuery(Handle handle) {
  return InContext(__func__, [&](Machine& m) {
    BreakCaptureUnlessRelaxed(m);
    Stream& stream = m.StreamOf(handle);
    if (stream.work.empty()) return kSuccess;
    stream.RunUntil(stream.finished + 1);
    return kNotReady;
  });
}

Code StreamWaitEvent(Handle stream, Handle event, unsigned flags) {
  return InContext(__func__, [&](Machine& m) {
    m.StreamOf(stream).work.emplace_back([then = *static_cast<Event*>(event)] {
      return then.stream == nullptr || then.stream->RunUntil(then.count);
    });
    return kSuccess;
  });
}

Code EventCreate(Handle* event, unsigned flags) {
  return InContext(__func__, [&](Machine&) { return Give(event, new Event); });
}

Code EventDestroy(Handle event) {
  return Enter(__func__, [&](Machine&) {
    delete static_cast<Event*>(event);
    return kSuccess;
  });
}

Code EventRecord(Handle event, Handle handle) {
  return InContext(__func__, [&](Machine& m) {
    Stream& stream = m.StreamOf(handle);
    return Give(event, Event{&stream, stream.queued()});
  });
}

Code EventQuery(Handle handle) {
  return Enter(__func__, [&](Machine& m) {
    BreakCaptureUnlessRelaxed(m);
    const Event& event = *static_cast<Event*>(handle);
    if (event.stream == nullptr || event.stream->finished >= event.count) return kSuccess;
    event.stream->RunUntil(event.stream->finished + 1);
    return kNotReady;
  });
}

Code Granularity(size_t* size, const AllocationProperties* properties, int option) {
  return Enter(__func__, [&](Machine&) { return Give(size, kGranule); });
}

Code Create(Physical* physical, size_t size, const AllocationProperties* properties,
            uint64_t flags) {
  return OnGpu(__func__, properties->location.id, [&](Machine&) {
    if (size == 0 || size % kGranule != 0) return kInvalidValue;
    if (size > kGpuMemory) return kOutOfMemory;
    return Give(physical, new Unmapped{Pages::Create(size), properties->location.id});
  });
}

Code Release(Physical physical) {
  return Enter(__func__, [&](Machine&) {
    delete reinterpret_cast<Unmapped*>(physical);
    return kSuccess;
  });
}

Code Reserve(Address* address, size_t size, size_t alignment, Address hint, uint64_t flags) {
  return Enter(__func__, [&](Machine& m) { return Give(address, m.Reserve(size)); });
}

Code Unreserve(Address address, size_t size) {
  return Enter(__func__, [&](Machine& m) {
    return m.reservations.erase(address) == 1 ? kSuccess : kInvalidValue;
  });
}

Code Map(Address address, size_t size, size_t offset, Physical physical, uint64_t flags) {
  return Enter(__func__, [&](Machine& m) {
    const auto& [pages, gpu] = *reinterpret_cast<Unmapped*>(physical);
    if (size != pages->bytes.size() || m.Find(address) != nullptr) return kInvalidValue;
    m.Add({Allocation::kChunk, address, size, gpu, pages});
    return kSuccess;
  });
}

Code Unmap(Address address, size_t size) {
  return Enter(__func__, [&](Machine& m) { return m.Remove(address); });
}

Code SetAccess(Address address, size_t size, const AccessRule* rules, size_t count) {
  return Enter(__func__, [&](Machine& m) {
    for (const Address end = address + size; address < end;) {
      Allocation* const chunk = m.Find(address);
      if (chunk == nullptr) return kInvalidValue;
      for (size_t i = 0; i < count; ++i) {
        if (rules[i].location.id != chunk->gpu && LinkIs("none")) return kInvalidValue;
        chunk->protection[rules[i].location.id] = rules[i].protection;
      }
      address += chunk->size;
    }
    return kSuccess;
  });
}

Code Share(void* fd, Physical physical, int type, uint64_t flags) {
  return Enter(__func__, [&](Machine&) {
    const auto& [pages, gpu] = *reinterpret_cast<Unmapped*>(physical);
    const Code code = ShareableFd(*pages, static_cast<int*>(fd));
    // The file's position travels with it, and tells the importer which GPU it is on.
    if (code == kSuccess) lseek(*static_cast<int*>(fd), gpu, SEEK_SET);
    return code;
  });
}

Code Import(Physical* physical, void* os_handle, int type) {
  return Enter(__func__, [&](Machine&) {
    UniqueFd fd(fcntl(ImportedFd(os_handle), F_DUPFD_CLOEXEC, 0));
    const int gpu = std::max(static_cast<int>(lseek(fd.get(), 0, SEEK_CUR)), 0);
    std::shared_ptr<Pages> pages = Pages::Adopt(std::move(fd));
    return pages ? Give(physical, new Unmapped{std::move(pages), gpu}) : kInvalidValue;
  });
}

Code IpcGet(IpcHandle* handle, Address address) {
  return InContext(__func__, [&](Machine& m) {
    const Allocation* const found = m.Find(address);
    if (found == nullptr || found->kind != Allocation::kPlain) return kInvalidValue;
    return Give(handle, IpcContents{getpid(), found->pages->fd.get(), found->offset, found->size});
  });
}

Code IpcOpen(Address* address, IpcHandle handle, unsigned flags) {
  return InContext(__func__, [&](Machine& m) {
    IpcContents theirs{};
    std::memcpy(&theirs, &handle, sizeof theirs);
    if (theirs.pid == getpid()) return kInvalidContext;
    const std::string path =
        "/proc/" + std::to_string(theirs.pid) + "/fd/" + std::to_string(theirs.fd);
    auto pages = Pages::Adopt(UniqueFd(open(path.c_str(), O_RDWR | O_CLOEXEC)));
    if (!pages) return kInvalidValue;
    const uint64_t skew = theirs.offset % PageSize();
    const Address start = m.Reserve(skew + theirs.size);
    Allocation& opened = m.Add({Allocation::kPlain, start + skew, theirs.size, CurrentGpu(),
                                std::move(pages), theirs.offset, start});
    opened.ipc = true;
    return Give(address, opened.base);
  });
}

Code IpcClose(Address address) {
  return InContext(__func__, [&](Machine& m) { return m.Remove(address); });
}

}  // namespace rdmareg::standin
