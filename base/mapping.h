#ifndef RDMAREG_BASE_MAPPING_H_
#define RDMAREG_BASE_MAPPING_H_

#include <sys/mman.h>
#include <unistd.h>

#include <cstddef>
#include <cstdint>
#include <utility>

namespace rdmareg {

inline uint64_t PageSize() {
  static const auto size = static_cast<uint64_t>(sysconf(_SC_PAGESIZE));
  return size;
}

// `unit` is a power of two. The caller makes sure that rounding up cannot wrap.
constexpr uint64_t RoundDown(uint64_t value, uint64_t unit) { return value & ~(unit - 1); }
constexpr uint64_t RoundUp(uint64_t value, uint64_t unit) {
  return RoundDown(value + unit - 1, unit);
}

// Owns a memory mapping.
class Mapping {
 public:
  Mapping() = default;
  Mapping(Mapping&& other) noexcept
      : data_(std::exchange(other.data_, nullptr)), size_(std::exchange(other.size_, 0)) {}
  Mapping& operator=(Mapping other) noexcept {
    std::swap(data_, other.data_);
    std::swap(size_, other.size_);
    return *this;
  }
  ~Mapping() {
    if (data_ != nullptr) munmap(data_, size_);
  }

  // On failure the result is empty and errno says why.
  static Mapping Map(int fd, uint64_t offset, size_t size, int protection, int flags = MAP_SHARED) {
    void* const data = mmap(nullptr, size, protection, flags, fd, static_cast<off_t>(offset));
    return data == MAP_FAILED ? Mapping() : Mapping(static_cast<std::byte*>(data), size);
  }

  std::byte* data() const { return data_; }
  size_t size() const { return size_; }
  explicit operator bool() const { return data_ != nullptr; }

  template <typename T>
  T* As() const {
    return reinterpret_cast<T*>(data_);
  }

 private:
  Mapping(std::byte* data, size_t size) : data_(data), size_(size) {}

  std::byte* data_ = nullptr;
  size_t size_ = 0;
};

}  // namespace rdmareg

#endif  // RDMAREG_BASE_MAPPING_H_
