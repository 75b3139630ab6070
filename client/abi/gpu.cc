// The C ABI: GPU runtimes, topology, memory, streams and events.
#include "rdmareg/gpu.h"

#include <cstdio>
#include <cstring>
#include <string>
#include <utility>

#include "client/abi/handles.h"
#include "client/gpu/sharing.h"
#include "client/gpu/span.h"
#include "client/gpu/stream.h"
#include "client/gpu/topology.h"
#include "client/memory/host_range.h"
#include "client/session/registrar.h"

namespace rdmareg::client::gpu {
namespace {

using Calls = api::SharedCalls;

// Runs `body` with the GPU's context, given that the `required` argument is there.
template <typename Body>
rdmareg_reason OnGpu(int32_t gpu, const void* required, const char* name, Body body) {
  return Guard([&]() -> Status {
    RDMAREG_TRY(NotNull(required, name));
    RDMAREG_ASSIGN(const Context context, ContextAt(gpu));
    return body(context);
  });
}

template <typename Owner>
Status HandOut(Result<Owner> made, void** handle) {
  if (made.ok()) *handle = made->Release();
  return made.status();
}

template <size_t kSize>
void SetText(char (&field)[kSize], const std::string& text) {
  std::snprintf(field, kSize, "%s", text.c_str());
}

// The largest page in which either vendor shares memory with other devices.
constexpr uint64_t kGpuPage = 64 << 10;

class PinnedBuffer final : public HostBuffer {
 public:
  PinnedBuffer(SharedMemory memory, PinnedMemory pin, const Gpu& gpu)
      : HostBuffer(std::move(memory)), pin_(std::move(pin)) {
    near = gpu.runtime->PciAddress(gpu.ordinal);
  }

 private:
  PinnedMemory pin_;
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

extern "C" {

rdmareg_reason rdmareg_gpu_get_runtime(uint32_t vendor, rdmareg_gpu_runtime* runtime) {
  return Guard([&]() -> Status {
    if (vendor != RDMAREG_GPU_CUDA && vendor != RDMAREG_GPU_HIP) {
      return Fail(Reason::kInvalid, "%u is no GPU vendor", vendor);
    }
    RDMAREG_ASSIGN(const Runtime* const started, Runtime::Start(static_cast<Vendor>(vendor)));
    const auto [major, minor] = started->version();
    return WriteSized<rdmareg_gpu_runtime>({.major = static_cast<uint32_t>(major),
                                            .minor = static_cast<uint32_t>(minor),
                                            .gpu_count = started->gpu_count()},
                                           runtime);
  });
}

int32_t rdmareg_gpu_count(void) {
  int32_t count = 0;
  Guard([&] {
    count = GpuCount();
    return Status();
  });
  return count;
}

rdmareg_reason rdmareg_gpu_get_info(int32_t gpu, rdmareg_gpu_info* info) {
  return Guard([&]() -> Status {
    RDMAREG_ASSIGN(const Gpu found, GpuAt(gpu));
    const auto& [runtime, ordinal] = found;
    const Status can_export = runtime->CanExport(ordinal);
    rdmareg_gpu_info ours{.vendor = static_cast<uint32_t>(runtime->vendor()),
                          .ordinal = ordinal,
                          .bar1_bytes = runtime->Bar1Of(ordinal).size,
                          .dmabuf = can_export.ok()};
    RDMAREG_TRY(runtime->Check(runtime->calls().DeviceMemory(&ours.memory_bytes, ordinal),
                               "read the GPU's size"));
    RDMAREG_TRY(
        runtime->Check(runtime->calls().DeviceName(ours.name, sizeof ours.name - 1, ordinal),
                       "read the GPU's name"));
    // A driver too old to tell the UUID is worth describing all the more.
    if (const Result<std::string> uuid = Uuid(found); uuid.ok()) SetText(ours.uuid, *uuid);
    SetText(ours.pci_address, runtime->PciAddress(ordinal));
    SetText(ours.why_not, can_export.message());
    return WriteSized(ours, info);
  });
}

rdmareg_reason rdmareg_gpu_find(const char* uuid, int32_t* gpu) {
  return Guard([&]() -> Status {
    RDMAREG_TRY(NotNull(uuid, "uuid"));
    RDMAREG_TRY(NotNull(gpu, "gpu"));
    RDMAREG_ASSIGN(const Gpu found, FindGpu(uuid));
    *gpu = IndexOf(found);
    return {};
  });
}

int32_t rdmareg_gpu_of(const void* pointer) {
  int32_t gpu = -1;
  Guard([&] {
    if (const auto found = FindAllocation(AsAddress(pointer))) gpu = IndexOf(found->context.gpu);
    return Status();
  });
  return gpu;
}

rdmareg_reason rdmareg_gpu_get_link(int32_t gpu, int32_t peer, rdmareg_gpu_link* link) {
  return Guard([&]() -> Status {
    RDMAREG_ASSIGN(const Gpu ours, GpuAt(gpu));
    RDMAREG_ASSIGN(const Gpu theirs, GpuAt(peer));
    return WriteSized<rdmareg_gpu_link>({.type = static_cast<uint32_t>(LinkBetween(ours, theirs)),
                                         .peer_access = CanReach(ours, theirs).ok()},
                                        link);
  });
}

const char* rdmareg_gpu_link_name(uint32_t type) {
  constexpr const char* kNames[] = {"unknown", "self", "pcie", "nvlink", "nvswitch", "xgmi"};
  return kNames[type < std::size(kNames) ? type : 0];
}

rdmareg_reason rdmareg_gpu_enable_peer(int32_t gpu, int32_t peer) {
  return Guard([&]() -> Status {
    RDMAREG_ASSIGN(const Gpu ours, GpuAt(gpu));
    RDMAREG_ASSIGN(const Gpu theirs, GpuAt(peer));
    return EnablePeerAccess(ours, theirs);
  });
}

rdmareg_reason rdmareg_gpu_memory_info(int32_t gpu, uint64_t* free_bytes, uint64_t* total_bytes) {
  return Guard([&]() -> Status {
    RDMAREG_TRY(NotNull(free_bytes, "free_bytes"));
    RDMAREG_TRY(NotNull(total_bytes, "total_bytes"));
    RDMAREG_ASSIGN(const Context context, ContextAt(gpu));
    return Call(context, "count free memory", &Calls::MemoryInfo, free_bytes, total_bytes);
  });
}

rdmareg_reason rdmareg_gpu_allocate(int32_t gpu, size_t length, void** pointer) {
  return Guard([&]() -> Status {
    RDMAREG_TRY(NotNull(pointer, "pointer"));
    RDMAREG_TRY(CheckLength(length));
    RDMAREG_ASSIGN(const Context context, ContextAt(gpu));
    Address address = 0;
    RDMAREG_TRY(
        Call(context, "allocate memory", &Calls::Allocate, &address, RoundUp(length, kGpuPage)));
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
    return Call(found->context, "free memory", &Calls::Free, found->base);
  });
}

rdmareg_reason rdmareg_gpu_allocate_pinned(rdmareg_client* client, int32_t gpu, size_t length,
                                           const rdmareg_register_options* options,
                                           rdmareg_lease** lease, void** device_pointer) {
  return GiveLease(client, lease, [&](Client& self) -> Result<Lease*> {
    RDMAREG_TRY(CheckLength(length));
    RDMAREG_ASSIGN(const RegisterOptions ours, ReadOptions(options));
    RDMAREG_ASSIGN(const Context context, ContextAt(gpu));
    RDMAREG_ASSIGN(SharedMemory memory, SharedMemory::Allocate(length));
    RDMAREG_ASSIGN(PinnedMemory pin, PinnedMemory::Make(context, memory));
    RDMAREG_ASSIGN(const Address address, pin.DeviceAddress());
    auto buffer = std::make_shared<PinnedBuffer>(std::move(memory), std::move(pin), context.gpu);
    if (device_pointer != nullptr) *device_pointer = AsPointer(address);
    return RegisterBuffer(self, std::move(buffer), length, ours);
  });
}

rdmareg_reason rdmareg_gpu_copy(void* to, const void* from, size_t length, void* stream) {
  return Guard([&]() -> Status {
    if (length == 0) return {};
    RDMAREG_ASSIGN(const std::optional<Context> target, CheckCopyEnd(to, length));
    RDMAREG_ASSIGN(const std::optional<Context> source, CheckCopyEnd(from, length));
    if (!target && !source) {
      RDMAREG_TRY(PendingWork{stream}.Await(std::nullopt, DeadlineIn(0)));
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

rdmareg_reason rdmareg_gpu_primary_context(int32_t gpu, void** context) {
  return OnGpu(gpu, context, "context", [&](const Context& any) {
    const Result<Context> primary = any.runtime().PrimaryContext(any.gpu.ordinal);
    if (primary.ok()) *context = primary->handle;
    return primary.status();
  });
}

rdmareg_reason rdmareg_gpu_stream_create(int32_t gpu, void** stream) {
  return OnGpu(gpu, stream, "stream",
               [&](const Context& context) { return HandOut(MakeStream(context), stream); });
}

rdmareg_reason rdmareg_gpu_stream_destroy(int32_t gpu, void* stream) {
  return OnGpu(gpu, NativeStream(stream), "stream", [&](const Context& context) {
    return Call(context, "destroy a stream", &Calls::StreamDestroy, stream);
  });
}

rdmareg_reason rdmareg_gpu_stream_wait(int32_t gpu, void* stream, uint32_t timeout_ms) {
  return OnGpu(gpu, stream, "stream", [&](const Context& context) {
    return AwaitStream(context, NativeStream(stream), DeadlineIn(timeout_ms));
  });
}

rdmareg_reason rdmareg_gpu_stream_follow(int32_t gpu, void* stream, void* event) {
  return OnGpu(gpu, event, "event", [&](const Context& context) {
    RDMAREG_TRY(NotNull(stream, "stream"));
    return Call(context, "order a stream", &Calls::StreamWaitEvent, NativeStream(stream), event, 0);
  });
}

rdmareg_reason rdmareg_gpu_event_create(int32_t gpu, void** event) {
  return OnGpu(gpu, event, "event",
               [&](const Context& context) { return HandOut(MakeEvent(context), event); });
}

rdmareg_reason rdmareg_gpu_event_destroy(int32_t gpu, void* event) {
  return OnGpu(gpu, event, "event", [&](const Context& context) {
    return Call(context, "destroy an event", &Calls::EventDestroy, event);
  });
}

rdmareg_reason rdmareg_gpu_event_record(int32_t gpu, void* event, void* stream) {
  return OnGpu(gpu, event, "event", [&](const Context& context) {
    RDMAREG_TRY(NotNull(stream, "stream"));
    return Call(context, "record an event", &Calls::EventRecord, event, NativeStream(stream));
  });
}

rdmareg_reason rdmareg_gpu_event_wait(int32_t gpu, void* event, uint32_t timeout_ms) {
  return OnGpu(gpu, event, "event", [&](const Context& context) {
    return AwaitEvent(context, event, DeadlineIn(timeout_ms));
  });
}

}  // extern "C"

}  // namespace rdmareg::client::gpu
