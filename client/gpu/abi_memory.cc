// The C ABI of rdmareg/gpu.h: sync, memory and copies.
#include <cinttypes>
#include <cstring>
#include <utility>

#include "client/abi/guard.h"
#include "client/client.h"
#include "client/gpu/host_range.h"
#include "client/gpu/pinned.h"
#include "client/gpu/span.h"
#include "client/gpu/sync.h"
#include "client/gpu/topology.h"
#include "rdmareg/gpu.h"

using namespace rdmareg::client;       // NOLINT(google-build-using-namespace)
using namespace rdmareg::client::gpu;  // NOLINT(google-build-using-namespace)
using rdmareg::Reason;

namespace {

// The largest page in which either vendor shares memory with other devices.
constexpr uint64_t kGpuPage = 64 << 10;

class PinnedBuffer final : public HostBuffer {
 public:
  PinnedBuffer(SharedMemory memory, Pin pin, const Gpu& gpu)
      : HostBuffer(std::move(memory)), pin_(std::move(pin)) {
    near = gpu.runtime->PciAddress(gpu.ordinal);
  }

 private:
  Pin pin_;
};

Status CheckLength(size_t length) {
  if (length > 0 && length <= INT64_MAX) return {};
  return Fail(Reason::kRange, "cannot allocate %zu bytes", length);
}

// The context of one end of a copy, which is nullopt for ordinary host memory.
Result<std::optional<Context>> CheckCopyEnd(const void* pointer, size_t length) {
  if (const std::optional<Allocation> found = FindAllocation(AsAddress(pointer))) {
    RDMAREG_TRY(Span::Cover(*found, AsAddress(pointer), length).status());
    return std::optional(found->context);
  }
  // The runtime would take a freed device pointer for host memory, and crash on it.
  RDMAREG_TRY(ProtectionOf(AsAddress(pointer), length).status());
  return std::optional<Context>();
}

}  // namespace

rdmareg_reason rdmareg_sync(const rdmareg_lease* lease, uint32_t direction,
                            const rdmareg_sync_options* options) {
  return Guard([&]() -> Status {
    RDMAREG_ASSIGN(Lease* const ours, Unwrap(lease));
    RDMAREG_ASSIGN(const rdmareg_sync_options how, ReadSized(options));
    if (direction != RDMAREG_SYNC_TO_PEER && direction != RDMAREG_SYNC_FROM_PEER) {
      return Fail(Reason::kInvalid, "%u is no direction to sync in", direction);
    }
    if (how.offset >= ours->length() || how.length > ours->length() - how.offset) {
      return Fail(Reason::kRange,
                  "%" PRIu64 " bytes at offset %" PRIu64 " are not within a lease of %" PRIu64,
                  how.length, how.offset, ours->length());
    }
    // What a peer wrote before the keys died is still worth having.
    if (direction == RDMAREG_SYNC_TO_PEER) RDMAREG_TRY(ours->Check());
    const auto sync = direction == RDMAREG_SYNC_TO_PEER ? SyncToPeer : SyncFromPeer;
    return sync(*ours, how.offset, how.length != 0 ? how.length : ours->length() - how.offset,
                {how.stream, how.event}, DeadlineIn(how.timeout_ms));
  });
}

rdmareg_reason rdmareg_sync_ranges(const rdmareg_lease* lease, uint32_t direction,
                                   const rdmareg_range* ranges, size_t count,
                                   const rdmareg_sync_options* options) {
  return Guard([&]() -> Status {
    RDMAREG_ASSIGN(rdmareg_sync_options how, ReadSized(options));
    how.size = sizeof how;
    for (const rdmareg_range& range : std::span(ranges, count)) {
      how.offset = range.offset;
      how.length = range.length;
      if (range.length == 0) continue;
      if (const rdmareg_reason reason = rdmareg_sync(lease, direction, &how)) {
        return {static_cast<Reason>(reason), rdmareg_last_error()};
      }
    }
    return {};
  });
}

rdmareg_reason rdmareg_gpu_memory_info(int32_t gpu, uint64_t* free_bytes, uint64_t* total_bytes) {
  return Guard([&]() -> Status {
    RDMAREG_TRY(NotNull(free_bytes, "free_bytes"));
    RDMAREG_TRY(NotNull(total_bytes, "total_bytes"));
    RDMAREG_ASSIGN(const Context context, ContextAt(gpu));
    return Call(context, "count free memory", &api::SharedCalls::MemoryInfo, free_bytes,
                total_bytes);
  });
}

rdmareg_reason rdmareg_gpu_allocate(int32_t gpu, size_t length, void** pointer) {
  return Guard([&]() -> Status {
    RDMAREG_TRY(NotNull(pointer, "pointer"));
    RDMAREG_TRY(CheckLength(length));
    RDMAREG_ASSIGN(const Context context, ContextAt(gpu));
    Address address = 0;
    RDMAREG_TRY(Call(context, "allocate memory", &api::SharedCalls::Allocate, &address,
                     rdmareg::RoundUp(length, kGpuPage)));
    *pointer = AsPointer(address);
    return {};
  });
}

rdmareg_reason rdmareg_gpu_free(void* pointer) {
  return Guard([&]() -> Status {
    if (pointer == nullptr) return {};
    const std::optional<Allocation> found = FindAllocation(AsAddress(pointer));
    if (!found || found->base != AsAddress(pointer) || found->kind != Allocation::Kind::kDevice) {
      return Fail(Reason::kInvalid, "%p does not start a GPU allocation; was it freed already?",
                  pointer);
    }
    return Call(found->context, "free memory", &api::SharedCalls::Free, found->base);
  });
}

rdmareg_reason rdmareg_gpu_allocate_pinned(rdmareg_client* client, int32_t gpu, size_t length,
                                           const rdmareg_register_options* options,
                                           rdmareg_lease** lease, void** device_pointer) {
  return Guard([&]() -> Status {
    RDMAREG_ASSIGN(Client* const ours, Unwrap(client));
    RDMAREG_TRY(NotNull(lease, "lease"));
    RDMAREG_TRY(CheckLength(length));
    RDMAREG_ASSIGN(const Request request, Request::Read(options));
    RDMAREG_ASSIGN(const Context context, ContextAt(gpu));
    RDMAREG_ASSIGN(SharedMemory memory, SharedMemory::Allocate(length));
    RDMAREG_ASSIGN(Pin pin, Pin::Make(context, memory));
    RDMAREG_ASSIGN(const Address address, pin.DeviceAddress());
    auto buffer = std::make_shared<PinnedBuffer>(std::move(memory), std::move(pin), context.gpu);
    RDMAREG_ASSIGN(Lease* const made, ours->RegisterBuffer(std::move(buffer), length, request));
    *lease = Wrap(made);
    if (device_pointer != nullptr) *device_pointer = AsPointer(address);
    return {};
  });
}

rdmareg_reason rdmareg_gpu_copy(void* to, const void* from, size_t length, void* stream) {
  return Guard([&]() -> Status {
    if (length == 0) return {};
    RDMAREG_ASSIGN(const std::optional<Context> target, CheckCopyEnd(to, length));
    RDMAREG_ASSIGN(const std::optional<Context> source, CheckCopyEnd(from, length));
    if (!target && !source) {
      RDMAREG_TRY(Order{stream}.Await(std::nullopt, DeadlineIn(0)));
      std::memmove(to, from, length);
      return {};
    }
    if (target && source && target->gpu.runtime != source->gpu.runtime) {
      return Fail(Reason::kUnsupported, "copy between vendors' GPUs by way of host memory");
    }
    const Context& context = source ? *source : *target;
    // A default stream follows no other GPU's.
    if (stream == nullptr && target && target->gpu != context.gpu) {
      RDMAREG_TRY(AwaitStream(*target, nullptr, Deadline::max()));
    }
    RDMAREG_ASSIGN(const Scope scope, Scope::Enter(context));
    Runtime& runtime = context.runtime();
    RDMAREG_TRY(runtime.Check(
        runtime.QueueCopy(AsAddress(to), AsAddress(from), length, NativeStream(stream)), "copy"));
    // No deadline: the caller would be left with a copy that may yet touch its memory.
    return stream == nullptr ? AwaitStream(context, nullptr, Deadline::max()) : Status();
  });
}
