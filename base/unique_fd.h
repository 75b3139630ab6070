#ifndef RDMAREG_BASE_UNIQUE_FD_H_
#define RDMAREG_BASE_UNIQUE_FD_H_

#include <unistd.h>

#include <utility>

namespace rdmareg {

// Owns a file descriptor. Destruction blocks for as long as close() does, which for a descriptor
// of unknown origin is without limit.
class UniqueFd {
 public:
  UniqueFd() = default;
  explicit UniqueFd(int fd) : fd_(fd) {}
  UniqueFd(UniqueFd&& other) noexcept : fd_(other.Release()) {}
  UniqueFd& operator=(UniqueFd&& other) noexcept {
    Reset(other.Release());
    return *this;
  }
  ~UniqueFd() { Reset(); }

  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }

  [[nodiscard]] int Release() { return std::exchange(fd_, -1); }
  void Reset(int fd = -1) {
    if (const int old = std::exchange(fd_, fd); old >= 0) close(old);
  }

 private:
  int fd_ = -1;
};

}  // namespace rdmareg

#endif  // RDMAREG_BASE_UNIQUE_FD_H_
