// Named buffers. names.h and update.h describe each call.
#ifndef RDMAREG_NAMES_HPP_
#define RDMAREG_NAMES_HPP_

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "rdmareg/client.hpp"
#include "rdmareg/names.h"
#include "rdmareg/transfer.hpp"
#include "rdmareg/update.h"

namespace rdmareg {
inline namespace api1 {

namespace detail {

inline uint32_t ClampedMs(std::chrono::milliseconds time) {
  return static_cast<uint32_t>(std::clamp<int64_t>(time.count(), 0, UINT32_MAX));
}

}  // namespace detail

// Empty and zero mean the defaults of the C structs. What ToC returns points into the object.

struct NameOptions {
  uint32_t access = 0;  // RDMAREG_ACCESS_*
  uint32_t flags = 0;   // RDMAREG_NAME_*
  std::string gpu{};
  std::string metadata{};
  std::chrono::milliseconds ttl{};
  std::vector<const char*> devices{};

  rdmareg_name_options ToC() const {
    auto options = detail::Sized<rdmareg_name_options>();
    options.access = access;
    options.flags = flags;
    options.gpu = detail::OrNull(gpu);
    options.metadata = metadata.data();
    options.metadata_length = metadata.size();
    options.ttl_ms = static_cast<uint64_t>(std::max<int64_t>(ttl.count(), 0));
    options.devices = devices.data();
    options.device_count = devices.size();
    return options;
  }
};

struct OpenOptions {
  bool writable = false;
  std::chrono::milliseconds wait{};
  std::string gpu{};
  uint64_t version = 0;
  uint32_t part = 0;

  rdmareg_open_options ToC() const {
    auto options = detail::Sized<rdmareg_open_options>();
    options.flags = writable ? RDMAREG_OPEN_WRITABLE : 0;
    options.wait_ms = detail::ClampedMs(wait);
    options.gpu = detail::OrNull(gpu);
    options.version = version;
    options.part = part;
    return options;
  }
};

struct UnlockOptions {
  std::optional<std::string> metadata{};
  void* stream = nullptr;
  void* event = nullptr;
  uint32_t outcome = RDMAREG_UNLOCK_FINISHED;
  std::chrono::milliseconds timeout{};

  rdmareg_unlock_options ToC() const {
    auto options = detail::Sized<rdmareg_unlock_options>();
    options.stream = stream;
    options.event = event;
    options.metadata = metadata ? metadata->data() : nullptr;
    options.metadata_length = metadata ? metadata->size() : 0;
    options.outcome = outcome;
    options.timeout_ms = detail::ClampedMs(timeout);
    return options;
  }
};

// A read or write lock. Destroying a write lock without Unlock leaves the name incomplete.
class NameLock {
 public:
  NameLock() = default;
  explicit NameLock(rdmareg_lock* handle) : handle_(handle) {}

  rdmareg_lock* get() const { return handle_.get(); }

  Status Unlock(const UnlockOptions& options = {}) const {
    const auto raw = options.ToC();
    return Status::Of(rdmareg_unlock(get(), &raw));
  }

  uint64_t version() const { return info().version; }
  std::string_view metadata() const {
    const rdmareg_lock_info about = info();
    return {static_cast<const char*>(about.metadata), about.metadata_length};
  }

 private:
  rdmareg_lock_info info() const {
    auto about = detail::Sized<rdmareg_lock_info>();
    rdmareg_lock_get_info(get(), &about);
    return about;
  }

  detail::Handle<rdmareg_lock, rdmareg_lock_free> handle_;
};

using NameHold = detail::Handle<rdmareg_hold, rdmareg_hold_free>;

// A lease on one part of a name.
class NamedLease : public Lease {
 public:
  using Lease::Lease;

  Result<NamedLease> AddPart(size_t length, const std::string& gpu = {}) const {
    return detail::Obtain<NamedLease, rdmareg_lease*>(
        [&](auto* out) { return rdmareg_name_add_part(get(), length, detail::OrNull(gpu), out); });
  }

  Status Commit(void* stream = nullptr, void* event = nullptr,
                std::chrono::milliseconds timeout = {}) const {
    auto options = detail::Sized<rdmareg_commit_options>();
    options.stream = stream;
    options.event = event;
    options.timeout_ms = detail::ClampedMs(timeout);
    return Status::Of(rdmareg_name_commit(get(), &options));
  }

  Result<NameLock> Lock(uint32_t mode = RDMAREG_LOCK_READ,
                        std::chrono::milliseconds timeout = {}) const {
    return detail::Obtain<NameLock, rdmareg_lock*>(
        [&](auto* out) { return rdmareg_name_lock(get(), mode, detail::ClampedMs(timeout), out); });
  }
  Result<NameHold> Hold() const {
    return detail::Obtain<NameHold, rdmareg_hold*>(
        [&](auto* out) { return rdmareg_name_hold(get(), out); });
  }

  // All zeros for an empty lease. Its pointers last as long as the lease.
  rdmareg_name_info name_info() const {
    const rdmareg_name_info* found = nullptr;
    return rdmareg_name_of(get(), &found, nullptr) == RDMAREG_OK ? *found : rdmareg_name_info{};
  }
  uint64_t version() const { return name_info().version; }
  std::string_view metadata() const {
    const rdmareg_name_info about = name_info();
    return {static_cast<const char*>(about.metadata), about.metadata_length};
  }
};

using NameListing = detail::Handle<const rdmareg_name_listing, rdmareg_name_listing_free>;
using NameKeys = detail::Handle<const rdmareg_name_keys, rdmareg_name_keys_free>;

// The names of a client's tenant. The client must outlive it.
class Names {
 public:
  explicit Names(Client& client) : client_(client.get()) {}

  Result<NamedLease> Create(const std::string& name, size_t length,
                            const NameOptions& options = {}) const {
    return LeaseFrom(rdmareg_name_create, options, name.c_str(), length);
  }
  Result<NamedLease> Share(const std::string& name, const void* pointer, size_t length,
                           const NameOptions& options = {}) const {
    return LeaseFrom(rdmareg_name_share, options, name.c_str(), pointer, length);
  }
  Result<NamedLease> Open(const std::string& name, const OpenOptions& options = {}) const {
    return LeaseFrom(rdmareg_name_open, options, name.c_str());
  }
  Status Remove(const std::string& name) const {
    return Status::Of(rdmareg_name_remove(client_, name.c_str()));
  }
  Result<NameListing> List(const std::string& prefix = {}) const {
    return detail::Obtain<NameListing, const rdmareg_name_listing*>(
        [&](auto* out) { return rdmareg_name_list(client_, prefix.c_str(), out); });
  }
  Result<NameListing> Wait(const std::string& name, uint64_t seen,
                           std::chrono::milliseconds timeout = {}) const {
    return detail::Obtain<NameListing, const rdmareg_name_listing*>([&](auto* out) {
      return rdmareg_name_wait(client_, name.c_str(), seen, detail::ClampedMs(timeout), out);
    });
  }
  Status Watch(const std::string& name) const {
    return Status::Of(rdmareg_name_watch(client_, name.c_str()));
  }
  Status Unwatch(const std::string& name) const {
    return Status::Of(rdmareg_name_unwatch(client_, name.c_str()));
  }
  Result<NameKeys> Export(const std::string& name, const std::string& device = {}) const {
    return detail::Obtain<NameKeys, const rdmareg_name_keys*>([&](auto* out) {
      return rdmareg_name_export(client_, name.c_str(), detail::OrNull(device), out);
    });
  }

  static Status KeepEndpoint(const std::string& name, const Endpoint& endpoint) {
    return Status::Of(rdmareg_name_keep_endpoint(endpoint.get(), name.c_str()));
  }
  Status DropEndpoint(const std::string& name, uint64_t id) const {
    return Status::Of(rdmareg_name_drop_endpoint(client_, name.c_str(), id));
  }
  Result<Endpoint> ResumeEndpoint(const std::string& name, uint64_t id) const {
    return detail::Obtain<Endpoint, rdmareg_endpoint*>(
        [&](auto* out) { return rdmareg_name_resume_endpoint(client_, name.c_str(), id, out); });
  }

 private:
  template <typename Function, typename Options, typename... Arguments>
  Result<NamedLease> LeaseFrom(Function function, const Options& options,
                               Arguments... arguments) const {
    const auto raw = options.ToC();
    return detail::Obtain<NamedLease, rdmareg_lease*>(
        [&](auto* out) { return function(client_, arguments..., &raw, out); });
  }

  rdmareg_client* client_;
};

}  // namespace api1
}  // namespace rdmareg

#endif  // RDMAREG_NAMES_HPP_
