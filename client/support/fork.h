// What keeps a forked child from using, disturbing or prolonging its parent's registrations.
//
// Another thread may have held any lock at the fork, so the child never enters an inherited object:
// it checks a ForkStamp first, and leaks what is not its own.
#ifndef RDMAREG_CLIENT_SUPPORT_FORK_H_
#define RDMAREG_CLIENT_SUPPORT_FORK_H_

#include <cstdint>
#include <functional>
#include <utility>

#include "base/mapping.h"
#include "base/unique_fd.h"
#include "client/support/status.h"

namespace rdmareg::client {

// Remembers the process that made it.
class ForkStamp {
 public:
  bool forked() const { return born_ != forks_; }
  Status Check() const { return forked() ? Refusal() : Status(); }
  static Status Refusal();

 private:
  friend class ForkHandlers;

  static inline uint32_t forks_ = 0;  // Changes only in a child, while it has one thread.
  uint32_t born_ = forks_;
};

// Owns a descriptor, which is closed in the child of a fork. It must be close-on-exec too.
class PrivateFd {
 public:
  PrivateFd() = default;
  explicit PrivateFd(UniqueFd fd);
  PrivateFd(PrivateFd&& other) noexcept : fd_(std::exchange(other.fd_, -1)), stamp_(other.stamp_) {}
  PrivateFd& operator=(PrivateFd other) noexcept {
    std::swap(fd_, other.fd_);
    std::swap(stamp_, other.stamp_);
    return *this;
  }
  ~PrivateFd();

  // Calls `open`, which must not block, so that no fork can come between it and the ownership.
  // If it returns -1, the result is empty and errno says why.
  static PrivateFd Open(const std::function<int()>& open);
  static Result<PrivateFd> Duplicate(int fd);

  int get() const { return stamp_.forked() ? -1 : fd_; }
  explicit operator bool() const { return get() >= 0; }

 private:
  int fd_ = -1;
  ForkStamp stamp_;
};

// Owns a descriptor and a shared mapping of it. In the child of a fork the mapping turns private:
// pointers into it stay good, but the child's writes do not reach the parent's registered memory.
class SharedMemory {
 public:
  SharedMemory() = default;
  SharedMemory(SharedMemory&&) noexcept = default;
  SharedMemory& operator=(SharedMemory other) noexcept {
    std::swap(fd_, other.fd_);
    std::swap(mapping_, other.mapping_);
    std::swap(writable_, other.writable_);
    return *this;
  }
  ~SharedMemory();

  // Maps the first `size` bytes of `fd`.
  static Result<SharedMemory> Map(PrivateFd fd, size_t size, bool writable);
  // Makes a zeroed memfd of whole pages, sealed against shrinking, and maps it. The pages are
  // allocated here, so that they count against this process's cgroup and not the daemon's.
  static Result<SharedMemory> Allocate(size_t size);
  // The same, but the pages are left for AllocatePages.
  static Result<SharedMemory> Reserve(size_t size);

  int fd() const { return fd_.get(); }
  std::byte* data() const { return mapping_.data(); }
  size_t size() const { return mapping_.size(); }
  bool writable() const { return writable_; }

 private:
  PrivateFd fd_;
  Mapping mapping_;
  bool writable_ = false;
};

// Makes ForkStamp work. Connecting does this, as does the first PrivateFd.
void WatchForks();

uint64_t HostMemoryBytes();

// Allocates a memfd's pages in a range, through signals. Returns 0 or an errno value, which is
// ECANCELED if the program interrupts it.
int AllocatePages(int fd, uint64_t offset, uint64_t length);

}  // namespace rdmareg::client

#endif  // RDMAREG_CLIENT_SUPPORT_FORK_H_
