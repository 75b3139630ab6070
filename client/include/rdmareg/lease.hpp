#ifndef RDMAREG_LEASE_HPP_
#define RDMAREG_LEASE_HPP_

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "rdmareg/core.h"
#include "rdmareg/result.hpp"

namespace rdmareg {
inline namespace api1 {

// Owns a lease, and may outlive its client. The destructor releases it as soon as no operation
// uses it. core.h describes each call.
class Lease {
 public:
  Lease() = default;
  explicit Lease(rdmareg_lease* handle) : handle_(handle) {}

  rdmareg_lease* get() const { return handle_.get(); }
  explicit operator bool() const { return handle_ != nullptr; }

  // Leaves this object empty, unless the result is RDMAREG_BUSY.
  Status Release() {
    rdmareg_lease* const handle = handle_.release();
    const rdmareg_reason reason = rdmareg_release(handle);
    if (reason == RDMAREG_BUSY) handle_.reset(handle);
    return Status::Of(reason);
  }

  Status Check() const { return Status::Of(rdmareg_lease_check(get())); }

  // All zeros for an empty lease.
  rdmareg_lease_info info() const {
    auto info = detail::Sized<rdmareg_lease_info>();
    rdmareg_lease_get_info(get(), &info);
    return info;
  }
  uint64_t length() const { return info().length; }
  std::byte* data() const { return static_cast<std::byte*>(info().pointer); }

  std::vector<std::string> devices() const {
    std::vector<std::string> names;
    for (size_t i = 0, count = info().device_count; i < count; ++i) {
      const char* name = nullptr;
      if (rdmareg_lease_device(get(), i, &name, nullptr) == RDMAREG_OK) names.emplace_back(name);
    }
    return names;
  }

  // The address and keys of a lease that has one segment.
  Result<rdmareg_segment> segment(const std::string& device = {}) const {
    return detail::Obtain<rdmareg_segment>(
        [&](auto* out) { return rdmareg_lease_segment(get(), detail::OrNull(device), out); });
  }

  Result<std::vector<rdmareg_segment>> segments(const std::string& device = {}) const {
    std::vector<rdmareg_segment> list(1);
    for (;;) {
      const size_t capacity = list.size();
      size_t count = 0;
      const rdmareg_reason reason =
          rdmareg_lease_segments(get(), detail::OrNull(device), list.data(), capacity, &count);
      if (reason != RDMAREG_OK) return Status::Of(reason);
      list.resize(count);
      if (count <= capacity) return list;
    }
  }

 private:
  detail::Handle<rdmareg_lease, rdmareg_release_deferred> handle_;
};

}  // namespace api1
}  // namespace rdmareg

#endif  // RDMAREG_LEASE_HPP_
