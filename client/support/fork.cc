#include "client/support/fork.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <unordered_map>
#include <vector>

#include "client/support/interrupt.h"
#include "client/support/mutex.h"

namespace rdmareg::client {

// The process's list of what a child must give up. Its lock is held across every fork.
class ForkHandlers {
 public:
  static ForkHandlers& Get() {
    // Never destroyed: handles may be freed after static destructors have run.
    static ForkHandlers* const handlers = new ForkHandlers;
    return *handlers;
  }

  int AddDescriptor(const std::function<int()>& open) {
    const MutexLock lock(mutex_);
    UniqueFd fd(open());
    if (!fd) return -1;
    const auto number = static_cast<size_t>(fd.get());
    if (number >= descriptors_.size()) descriptors_.resize(2 * number + 1);
    descriptors_[number] = true;
    return fd.Release();
  }
  void RemoveDescriptor(int fd) {
    const MutexLock lock(mutex_);
    descriptors_[fd] = false;
  }

  void AddMapping(void* data, size_t size, int fd) {
    const MutexLock lock(mutex_);
    mappings_[data] = {size, fd};
  }
  void RemoveMapping(void* data) {
    const MutexLock lock(mutex_);
    mappings_.erase(data);
  }

 private:
  struct Writable {
    size_t size;
    int fd;
  };

  ForkHandlers() {
    pthread_atfork([]() RDMAREG_UNCHECKED { Get().mutex_.Lock(); },
                   []() RDMAREG_UNCHECKED { Get().mutex_.Unlock(); }, [] { Get().InChild(); });
  }

  void InChild() RDMAREG_UNCHECKED {
    ++ForkStamp::forks_;
    for (const auto& [data, mapping] : mappings_) {
      if (mmap(data, mapping.size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE,
               mapping.fd, 0) == MAP_FAILED) {
        mprotect(data, mapping.size, PROT_READ);
      }
    }
    mappings_.clear();
    for (size_t fd = 0; fd < descriptors_.size(); ++fd) {
      if (descriptors_[fd]) close(static_cast<int>(fd));
    }
    descriptors_.clear();
    mutex_.Unlock();
  }

  Mutex mutex_;
  std::vector<bool> descriptors_ RDMAREG_GUARDED_BY(mutex_);
  std::unordered_map<void*, Writable> mappings_ RDMAREG_GUARDED_BY(mutex_);
};

void WatchForks() { ForkHandlers::Get(); }

Status ForkStamp::Refusal() {
  return Fail(Reason::kForked,
              "this handle belongs to the parent process; connect and register in the child");
}

PrivateFd::PrivateFd(UniqueFd fd)
    : fd_(ForkHandlers::Get().AddDescriptor([&] { return fd.Release(); })) {}

PrivateFd::~PrivateFd() {
  if (get() < 0) return;
  ForkHandlers::Get().RemoveDescriptor(fd_);
  close(fd_);
}

PrivateFd PrivateFd::Open(const std::function<int()>& open) {
  PrivateFd fd;
  fd.fd_ = ForkHandlers::Get().AddDescriptor(open);
  return fd;
}

Result<PrivateFd> PrivateFd::Duplicate(int fd) {
  PrivateFd copy = Open([fd] { return fcntl(fd, F_DUPFD_CLOEXEC, STDERR_FILENO + 1); });
  if (!copy) return FailErrno(errno, "cannot duplicate a file descriptor");
  return copy;
}

SharedMemory::~SharedMemory() {
  if (mapping_ && writable_) ForkHandlers::Get().RemoveMapping(data());
}

Result<SharedMemory> SharedMemory::Map(PrivateFd fd, size_t size, bool writable) {
  SharedMemory memory;
  memory.mapping_ = Mapping::Map(fd.get(), 0, size, PROT_READ | (writable ? PROT_WRITE : 0));
  if (!memory.mapping_) return FailErrno(errno, "cannot map %zu bytes of shared memory", size);
  memory.fd_ = std::move(fd);
  memory.writable_ = writable;
  if (writable) ForkHandlers::Get().AddMapping(memory.data(), size, memory.fd());
  return memory;
}

Result<SharedMemory> SharedMemory::Allocate(size_t size) {
  if (size == 0) return Fail(Reason::kRange, "cannot allocate a length of 0");
  if (size > HostMemoryBytes()) {
    return Fail(Reason::kExhausted, "%zu bytes are more memory than this host has", size);
  }
  RDMAREG_ASSIGN(SharedMemory memory, Reserve(size));
  if (const int error = AllocatePages(memory.fd(), 0, memory.size()); error != 0) {
    return FailErrno(error, "cannot allocate %zu bytes of host memory", memory.size());
  }
  return memory;
}

Result<SharedMemory> SharedMemory::Reserve(size_t size) {
  size = RoundUp(size, PageSize());
  PrivateFd fd =
      PrivateFd::Open([] { return memfd_create("rdmareg", MFD_CLOEXEC | MFD_ALLOW_SEALING); });
  if (!fd || ftruncate(fd.get(), static_cast<off_t>(size)) != 0 ||
      fcntl(fd.get(), F_ADD_SEALS, F_SEAL_SHRINK) != 0) {
    return FailErrno(errno, "cannot make a memfd of %zu bytes", size);
  }
  return Map(std::move(fd), size, true);
}

uint64_t HostMemoryBytes() {
  static const uint64_t bytes = static_cast<uint64_t>(sysconf(_SC_PHYS_PAGES)) * PageSize();
  return bytes;
}

int AllocatePages(int fd, uint64_t offset, uint64_t length) {
  // A signal undoes the whole of a call, so a long one might never finish under a profiler.
  constexpr uint64_t kStep = 2 << 20;
  for (InterruptPoll interrupt; length > 0;) {
    if (!interrupt.Check().ok()) return ECANCELED;
    const uint64_t step = std::min(length, kStep);
    if (fallocate(fd, FALLOC_FL_KEEP_SIZE, static_cast<off_t>(offset), static_cast<off_t>(step)) ==
        0) {
      offset += step;
      length -= step;
    } else if (errno != EINTR) {
      return errno;
    }
  }
  return 0;
}

}  // namespace rdmareg::client
