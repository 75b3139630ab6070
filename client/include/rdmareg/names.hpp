// Named buffers. names.h describes each call.
#ifndef RDMAREG_NAMES_HPP_
#define RDMAREG_NAMES_HPP_

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "rdmareg/client.hpp"
#include "rdmareg/names.h"
#include "rdmareg/transfer.hpp"

namespace rdmareg {
inline namespace api1 {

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
    options.wait_ms = static_cast<uint32_t>(std::clamp<int64_t>(wait.count(), 0, UINT32_MAX));
    options.gpu = detail::OrNull(gpu);
    options.version = version;
    options.part = part;
    return options;
  }
};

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
    options.timeout_ms = static_cast<uint32_t>(std::clamp<int64_t>(timeout.count(), 0, UINT32_MAX));
    return Status::Of(rdmareg_name_commit(get(), &options));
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
