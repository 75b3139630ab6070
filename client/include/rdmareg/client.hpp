#ifndef RDMAREG_CLIENT_HPP_
#define RDMAREG_CLIENT_HPP_

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "rdmareg/core.h"
#include "rdmareg/lease.hpp"
#include "rdmareg/result.hpp"

namespace rdmareg {
inline namespace api1 {

// Empty and zero mean the defaults of rdmareg_connect_options.
struct ConnectOptions {
  std::string directory{};
  std::chrono::milliseconds timeout{};
  bool direct = false;
  uint64_t keep_count = 0;
  uint64_t keep_bytes = 0;

  // The result points into this object.
  rdmareg_connect_options ToC() const {
    auto options = detail::Sized<rdmareg_connect_options>();
    options.directory = detail::OrNull(directory);
    options.flags = direct ? RDMAREG_CONNECT_DIRECT : 0;
    options.timeout_ms = static_cast<uint32_t>(std::clamp<int64_t>(timeout.count(), 0, UINT32_MAX));
    options.keep_count = keep_count;
    options.keep_bytes = keep_bytes;
    return options;
  }
};

struct RegisterOptions {
  uint32_t access = 0;  // RDMAREG_ACCESS_*
  uint32_t flags = 0;   // RDMAREG_EXACT, RDMAREG_KEEP and so on.
  std::vector<const char*> devices{};
  std::string label{};
  bool local_write_if_possible = true;

  // The result points into this object.
  rdmareg_register_options ToC() const {
    auto options = detail::Sized<rdmareg_register_options>();
    options.access = access;
    options.flags = flags | (local_write_if_possible ? RDMAREG_LOCAL_WRITE_IF_POSSIBLE : 0);
    options.devices = devices.data();
    options.device_count = devices.size();
    options.label = detail::OrNull(label);
    return options;
  }
};

// One range of a batch.
struct BatchItem {
  BatchItem(const void* start, size_t size) : pointer(start), length(size) {}
  BatchItem(int descriptor, uint64_t start, uint64_t size)
      : fd(descriptor), offset(start), length(size) {}

  const void* pointer = nullptr;
  int fd = -1;
  uint64_t offset = 0;
  uint64_t length = 0;
};

struct Event {
  uint32_t kind = 0;  // RDMAREG_EVENT_*
  uint32_t port = 0;
  uint64_t id = 0;
  std::string device;
  std::string message;
};

using Description = detail::Handle<const rdmareg_description, rdmareg_description_free>;
using Host = detail::Handle<const rdmareg_host, rdmareg_host_free>;

inline Result<Host> Probe(const ConnectOptions& options = {}) {
  const auto raw = options.ToC();
  return detail::Obtain<Host, const rdmareg_host*>(
      [&](auto* out) { return rdmareg_probe(&raw, out); });
}

// Owns a connection to the daemon. Thread-safe. The C headers describe each call.
class Client {
 public:
  Client() = default;
  explicit Client(rdmareg_client* handle) : handle_(handle) {}

  static Result<Client> Connect(const ConnectOptions& options = {}) {
    const auto raw = options.ToC();
    return detail::Obtain<Client, rdmareg_client*>(
        [&](auto* out) { return rdmareg_connect(&raw, out); });
  }

  rdmareg_client* get() const { return handle_.get(); }
  explicit operator bool() const { return handle_ != nullptr; }

  Status Reconnect() { return Status::Of(rdmareg_reconnect(get())); }
  void Disconnect() { rdmareg_disconnect(get()); }
  Status ShutDown() { return Status::Of(rdmareg_shut_down(get())); }

  Result<Lease> Register(const void* pointer, size_t length, const RegisterOptions& options = {}) {
    return LeaseFrom(rdmareg_register, options, pointer, length);
  }
  Result<Lease> Lookup(const void* pointer, size_t length, const RegisterOptions& options = {}) {
    return LeaseFrom(rdmareg_lookup, options, pointer, length);
  }
  Result<Lease> RegisterFd(int fd, uint64_t offset, uint64_t length,
                           const RegisterOptions& options = {}) {
    return LeaseFrom(rdmareg_register_fd, options, fd, offset, length);
  }
  Result<Lease> Allocate(size_t length, const RegisterOptions& options = {}) {
    return LeaseFrom(rdmareg_allocate, options, length);
  }

  // One result for each item, in order.
  std::vector<Result<Lease>> RegisterBatch(const std::vector<BatchItem>& items,
                                           const RegisterOptions& options = {}) {
    const auto raw_options = options.ToC();
    std::vector<rdmareg_item> raw(items.size(), detail::Sized<rdmareg_item>());
    for (size_t i = 0; i < items.size(); ++i) {
      raw[i].pointer = items[i].pointer;
      raw[i].fd = items[i].fd;
      raw[i].offset = items[i].offset;
      raw[i].length = items[i].length;
      raw[i].options = &raw_options;
    }
    std::vector<Result<Lease>> results;
    results.reserve(raw.size());
    rdmareg_register_batch(get(), raw.data(), raw.size());
    for (const rdmareg_item& item : raw) {
      if (item.reason == RDMAREG_OK) {
        results.emplace_back(Lease(item.lease));
      } else {
        results.emplace_back(Status(item.reason, item.message));
      }
    }
    return results;
  }

  Status Flush() { return Status::Of(rdmareg_flush(get())); }

  Result<rdmareg_statistics> statistics() const {
    return detail::Obtain<rdmareg_statistics>(
        [&](auto* out) { return rdmareg_get_statistics(get(), out); },
        detail::Sized<rdmareg_statistics>());
  }
  Result<uint64_t> epoch() const {
    return detail::Obtain<uint64_t>([&](auto* out) { return rdmareg_client_epoch(get(), out); });
  }
  Result<Description> Describe(const std::string& near = {}) {
    return detail::Obtain<Description, const rdmareg_description*>(
        [&](auto* out) { return rdmareg_describe(get(), detail::OrNull(near), out); });
  }

  Result<int> event_fd() {
    return detail::Obtain<int>([&](auto* out) { return rdmareg_event_fd(get(), out); });
  }
  Result<std::vector<Event>> ProcessEvents() {
    std::vector<Event> events;
    const auto collect = [](const rdmareg_event* event, void* list) {
      static_cast<std::vector<Event>*>(list)->push_back(
          {event->kind, event->port, event->id, event->device, event->message});
    };
    const rdmareg_reason reason = rdmareg_process_events(get(), collect, &events);
    if (reason != RDMAREG_OK && events.empty()) return Status::Of(reason);
    return events;
  }

 private:
  template <typename Function, typename... Arguments>
  Result<Lease> LeaseFrom(Function function, const RegisterOptions& options,
                          Arguments... arguments) {
    const auto raw = options.ToC();
    return detail::Obtain<Lease, rdmareg_lease*>(
        [&](auto* out) { return function(get(), arguments..., &raw, out); });
  }

  detail::Handle<rdmareg_client, rdmareg_close> handle_;
};

}  // namespace api1
}  // namespace rdmareg

#endif  // RDMAREG_CLIENT_HPP_
