#include "tests/gpu/standin/machine.h"

#include <fcntl.h>
#include <linux/udmabuf.h>
#include <sys/ioctl.h>
#include <sys/stat.h>

#include <algorithm>
#include <cstring>

namespace rdmareg::standin {
namespace {

ino_t Inode(int fd) {
  struct stat status {};
  return fstat(fd, &status) == 0 ? status.st_ino : 0;
}

}  // namespace

Machine& TheMachine() {
  static auto& machine = *new Machine;
  return machine;
}

std::shared_ptr<Pages> Pages::Create(uint64_t size) {
  UniqueFd fd(memfd_create("standin-gpu", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (ftruncate(fd.get(), static_cast<off_t>(RoundUp(size, PageSize()))) != 0 ||
      fcntl(fd.get(), F_ADD_SEALS, F_SEAL_SHRINK) != 0) {
    std::abort();
  }
  return Adopt(std::move(fd));
}

std::shared_ptr<Pages> Pages::Adopt(UniqueFd fd) {
  struct stat status {};
  if (fstat(fd.get(), &status) != 0) return nullptr;
  Mapping bytes = Mapping::Map(fd.get(), 0, status.st_size, PROT_READ | PROT_WRITE);
  if (!bytes) return nullptr;
  return std::make_shared<Pages>(Pages{std::move(fd), std::move(bytes)});
}

bool Stream::RunUntil(uint64_t count) {
  for (; finished < count; ++finished) {
    int& allowance = TheMachine().allowance;
    if (allowance == 0 || !work.front()()) return false;
    if (allowance > 0) --allowance;
    work.pop_front();
  }
  return true;
}

Address Machine::Reserve(uint64_t size) {
  static const auto arena =
      RoundUp(reinterpret_cast<Address>(mmap(nullptr, 16 * kGpuMemory, PROT_NONE,
                                             MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)),
              kGranule);
  size = RoundUp(size, PageSize());
  const uint64_t alignment = size >= kGranule ? kGranule : PageSize();
  Address address = arena;
  for (const auto& [start, length] : reservations) {
    if (address + size <= start) break;
    address = RoundUp(start + length, alignment);
  }
  reservations[address] = size;
  return address;
}

Allocation& Machine::Add(Allocation allocation) {
  allocation.id = ++last_id_;
  const Address base = allocation.base;
  return allocations[base] = std::move(allocation);
}

Allocation* Machine::Find(Address address) {
  const auto after = allocations.upper_bound(address);
  if (after == allocations.begin()) return nullptr;
  Allocation& allocation = std::prev(after)->second;
  return address - allocation.base < allocation.size ? &allocation : nullptr;
}

Code Machine::Remove(Address base) {
  const auto found = allocations.find(base);
  if (found == allocations.end()) return kInvalidValue;
  reservations.erase(found->second.reservation);
  allocations.erase(found);
  return kSuccess;
}

Stream& Machine::StreamOf(Handle handle) {
  return reinterpret_cast<uintptr_t>(handle) <= 2 ? streams[CurrentGpu()]
                                                  : *static_cast<Stream*>(handle);
}

std::byte* Machine::Reach(Address address, uint64_t& size) {
  const Allocation* const allocation = Find(address);
  if (allocation == nullptr || !allocation->pages) return reinterpret_cast<std::byte*>(address);
  const uint64_t skipped = address - allocation->base;
  size = std::min(size, allocation->size - skipped);
  return allocation->pages->bytes.data() + allocation->offset + skipped;
}

void Machine::Move(Address to, Address from, uint64_t size) {
  for (uint64_t done = 0, step = 0; done < size; done += step) {
    step = size - done;
    std::byte* const target = Reach(to + done, step);
    const std::byte* const source = Reach(from + done, step);
    std::memmove(target, source, step);
  }
}

Code Machine::QueueCopy(Address to, Address from, uint64_t size, Handle stream) {
  if (CurrentGpu() < 0) return kInvalidContext;
  for (const auto& [address, needed] : {std::pair{to, kProtectReadWrite}, {from, kProtectRead}}) {
    Allocation* const allocation = Find(address);
    if (allocation == nullptr) {
      const auto after = reservations.upper_bound(address);
      if (after != reservations.begin() &&
          address - std::prev(after)->first < std::prev(after)->second) {
        return kInvalidValue;
      }
    } else if (allocation->kind == Allocation::kChunk) {
      if ((allocation->protection[CurrentGpu()] & needed) != needed) return kInvalidValue;
    } else if (size > allocation->base + allocation->size - address) {
      return kInvalidValue;
    }
  }
  counts["bytes copied"] += size;
  StreamOf(stream).work.emplace_back([=, this] {
    Move(to, from, size);
    return true;
  });
  return kSuccess;
}

Code Machine::NewDmabuf(const std::vector<Run>& runs, int* fd) {
  const UniqueFd device(open("/dev/udmabuf", O_RDWR | O_CLOEXEC));
  // Pages imported as a dma-buf need no other, and have no seals to read.
  if (!device || fcntl(runs[0].pages->fd.get(), F_GET_SEALS) < 0) {
    if (runs.size() > 1 || runs[0].offset != 0) return kNotSupported;
    *fd = fcntl(runs[0].pages->fd.get(), F_DUPFD_CLOEXEC, 0);
    return kSuccess;
  }
  std::vector<uint64_t> storage(1 + runs.size() * sizeof(udmabuf_create_item) / sizeof(uint64_t));
  auto* const request = reinterpret_cast<udmabuf_create_list*>(storage.data());
  request->flags = UDMABUF_FLAGS_CLOEXEC;
  for (const Run& run : runs) {
    request->list[request->count++] = {.memfd = static_cast<uint32_t>(run.pages->fd.get()),
                                       .offset = run.offset,
                                       .size = run.size};
  }
  *fd = ioctl(device.get(), UDMABUF_CREATE_LIST, request);
  return *fd < 0 ? kOutOfMemory : kSuccess;
}

Code Machine::ChargeWindow(int fd, uint64_t size) {
  window_.erase(fd);
  if (const int64_t limit = Setting("STANDIN_BAR1", -1); limit >= 0) {
    std::erase_if(window_, [](const auto& held) { return Inode(held.first) != held.second.inode; });
    uint64_t used = size;
    for (const auto& [other, charge] : window_) used += charge.size;
    if (used > static_cast<uint64_t>(limit)) {
      close(fd);
      return kOutOfMemory;
    }
  }
  window_[fd] = {Inode(fd), size};
  ++counts["exports"];
  return kSuccess;
}

// What tests need and neither vendor has.

// How often a call was made, by our name for it; also "exports", "bytes copied" and the
// bytes of the "widest export".
STANDIN_EXPORT uint64_t standin_count(const char* call) {
  const std::lock_guard lock(TheMachine().mutex);
  return TheMachine().counts[call];
}

// Makes every use of a call return `code`, until the code is 0.
STANDIN_EXPORT void standin_fail(const char* call, Code code) {
  const std::lock_guard lock(TheMachine().mutex);
  TheMachine().faults[call] = code;
  if (code == kSuccess) TheMachine().faults.erase(call);
}

// Stalls all streams once `allowance` more pieces of work have run; never, if it is negative.
STANDIN_EXPORT void standin_stall(int allowance) {
  const std::lock_guard lock(TheMachine().mutex);
  TheMachine().allowance = allowance;
}

// From now on, calls that would break the capture of a graph are counted as "captures broken".
STANDIN_EXPORT void standin_capture() {
  const std::lock_guard lock(TheMachine().mutex);
  TheMachine().capturing = true;
}

// Queues a kernel that fills memory with one byte.
STANDIN_EXPORT void standin_launch_fill(Address address, uint64_t size, int value, Handle stream) {
  const std::lock_guard lock(TheMachine().mutex);
  TheMachine().StreamOf(stream).work.emplace_back([=] {
    for (uint64_t done = 0, step = 0; done < size; done += step) {
      step = size - done;
      std::byte* const target = TheMachine().Reach(address + done, step);
      std::memset(target, value, step);
    }
    return true;
  });
}

// Reads or writes memory as it is now, with no regard for streams.
STANDIN_EXPORT void standin_move(Address to, Address from, uint64_t size) {
  const std::lock_guard lock(TheMachine().mutex);
  TheMachine().Move(to, from, size);
}

STANDIN_EXPORT Address standin_allocate_managed(uint64_t size) {
  const std::lock_guard lock(TheMachine().mutex);
  const auto base = reinterpret_cast<Address>(
      mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  return TheMachine().Add({Allocation::kManaged, base, size, CurrentGpu()}).base;
}

// A stream-ordered allocation, packed into the pool's block right after the last.
STANDIN_EXPORT Address standin_allocate_pooled(uint64_t size) {
  Machine& machine = TheMachine();
  const std::lock_guard lock(machine.mutex);
  if (!machine.pool) {
    machine.pool = {Allocation::kPooled, machine.Reserve(kGranule), kGranule, 0,
                    Pages::Create(kGranule)};
  }
  Allocation part = *machine.pool;
  part.base += part.offset;
  part.size = size;
  machine.pool->offset += RoundUp(size, 512);
  return machine.Add(part).base;
}

STANDIN_EXPORT int standin_current_gpu() { return CurrentGpu(); }

}  // namespace rdmareg::standin
