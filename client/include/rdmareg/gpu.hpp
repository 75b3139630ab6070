// GPUs, stream ordering and staged memory. gpu.h describes each call.
#ifndef RDMAREG_GPU_HPP_
#define RDMAREG_GPU_HPP_

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "rdmareg/client.hpp"
#include "rdmareg/gpu.h"
#include "rdmareg/lease.hpp"
#include "rdmareg/result.hpp"

namespace rdmareg {
inline namespace api1 {
namespace detail {

inline uint32_t GpuTimeout(std::chrono::milliseconds timeout) {
  return static_cast<uint32_t>(std::clamp<int64_t>(timeout.count(), 0, UINT32_MAX));
}

// Owns a stream or an event.
template <typename Derived, auto Make, auto Destroy, auto Await>
class GpuObject {
 public:
  static Result<Derived> Create(int gpu = 0) {
    void* handle = nullptr;
    const rdmareg_reason reason = Make(gpu, &handle);
    Derived made;
    made.handle_ = {handle, Destroyer{gpu}};
    return Result<Derived>::Of(reason, std::move(made));
  }

  void* get() const { return handle_.get(); }
  int gpu() const { return handle_.get_deleter().gpu; }

  Status Wait(std::chrono::milliseconds timeout = {}) const {
    return Status::Of(Await(gpu(), get(), GpuTimeout(timeout)));
  }

 private:
  struct Destroyer {
    void operator()(void* handle) const { Destroy(gpu, handle); }
    int gpu;
  };

  std::unique_ptr<void, Destroyer> handle_{nullptr, Destroyer{0}};
};

}  // namespace detail

// Zero means the defaults of rdmareg_sync_options.
struct SyncOptions {
  uint64_t offset = 0;
  uint64_t length = 0;
  void* stream = nullptr;
  void* event = nullptr;
  std::chrono::milliseconds timeout{};

  rdmareg_sync_options ToC() const {
    return {sizeof(rdmareg_sync_options), offset, length, stream, event,
            detail::GpuTimeout(timeout),  0};
  }
};

inline Status SyncToPeer(const Lease& lease, const SyncOptions& options = {}) {
  const auto raw = options.ToC();
  return Status::Of(rdmareg_sync(lease.get(), RDMAREG_SYNC_TO_PEER, &raw));
}

inline Status SyncFromPeer(const Lease& lease, const SyncOptions& options = {}) {
  const auto raw = options.ToC();
  return Status::Of(rdmareg_sync(lease.get(), RDMAREG_SYNC_FROM_PEER, &raw));
}

// The same for these ranges alone. The options' offset and length must be 0.
inline Status SyncRangesToPeer(const Lease& lease, const std::vector<rdmareg_range>& ranges,
                               const SyncOptions& options = {}) {
  const auto raw = options.ToC();
  return Status::Of(
      rdmareg_sync_ranges(lease.get(), RDMAREG_SYNC_TO_PEER, ranges.data(), ranges.size(), &raw));
}

inline Status SyncRangesFromPeer(const Lease& lease, const std::vector<rdmareg_range>& ranges,
                                 const SyncOptions& options = {}) {
  const auto raw = options.ToC();
  return Status::Of(
      rdmareg_sync_ranges(lease.get(), RDMAREG_SYNC_FROM_PEER, ranges.data(), ranges.size(), &raw));
}

namespace gpu {

inline int Count() { return rdmareg_gpu_count(); }

inline Result<rdmareg_gpu_runtime> Runtime(uint32_t vendor) {
  return detail::Obtain<rdmareg_gpu_runtime>(
      [&](auto* out) { return rdmareg_gpu_get_runtime(vendor, out); },
      detail::Sized<rdmareg_gpu_runtime>());
}

inline Result<rdmareg_gpu_info> Info(int gpu = 0) {
  return detail::Obtain<rdmareg_gpu_info>([&](auto* out) { return rdmareg_gpu_get_info(gpu, out); },
                                          detail::Sized<rdmareg_gpu_info>());
}

inline Result<int> Find(const std::string& uuid) {
  return detail::Obtain<int>([&](auto* out) { return rdmareg_gpu_find(uuid.c_str(), out); });
}

inline Result<rdmareg_gpu_link> Link(int gpu, int peer) {
  return detail::Obtain<rdmareg_gpu_link>(
      [&](auto* out) { return rdmareg_gpu_get_link(gpu, peer, out); },
      detail::Sized<rdmareg_gpu_link>());
}

inline Status EnablePeer(int gpu, int peer) {
  return Status::Of(rdmareg_gpu_enable_peer(gpu, peer));
}

inline Result<void*> PrimaryContext(int gpu = 0) {
  return detail::Obtain<void*>([&](auto* out) { return rdmareg_gpu_primary_context(gpu, out); });
}

struct MemoryInfo {
  static Result<MemoryInfo> Of(int gpu = 0) {
    return detail::Obtain<MemoryInfo>([&](auto* out) {
      return rdmareg_gpu_memory_info(gpu, &out->free_bytes, &out->total_bytes);
    });
  }

  uint64_t free_bytes = 0;
  uint64_t total_bytes = 0;
};

// Owns device memory.
using Memory = detail::Handle<void, rdmareg_gpu_free>;

inline Result<Memory> Allocate(size_t length, int gpu = 0) {
  return detail::Obtain<Memory, void*>(
      [&](auto* out) { return rdmareg_gpu_allocate(gpu, length, out); });
}

struct Pinned {
  Lease lease;
  void* device_pointer = nullptr;
};

inline Result<Pinned> AllocatePinned(Client& client, size_t length,
                                     const RegisterOptions& options = {}, int gpu = 0) {
  const auto raw = options.ToC();
  rdmareg_lease* lease = nullptr;
  void* device_pointer = nullptr;
  const rdmareg_reason reason =
      rdmareg_gpu_allocate_pinned(client.get(), gpu, length, &raw, &lease, &device_pointer);
  return Result<Pinned>::Of(reason, {Lease(lease), device_pointer});
}

inline Status Copy(void* to, const void* from, size_t length, void* stream = nullptr) {
  return Status::Of(rdmareg_gpu_copy(to, from, length, stream));
}

class Event : public detail::GpuObject<Event, rdmareg_gpu_event_create, rdmareg_gpu_event_destroy,
                                       rdmareg_gpu_event_wait> {
 public:
  Status Record(void* stream = RDMAREG_DEFAULT_STREAM) {
    return Status::Of(rdmareg_gpu_event_record(gpu(), get(), stream));
  }
};

class Stream : public detail::GpuObject<Stream, rdmareg_gpu_stream_create,
                                        rdmareg_gpu_stream_destroy, rdmareg_gpu_stream_wait> {
 public:
  Status Follow(void* event) { return Status::Of(rdmareg_gpu_stream_follow(gpu(), get(), event)); }
};

}  // namespace gpu
}  // namespace api1
}  // namespace rdmareg

#endif  // RDMAREG_GPU_HPP_
