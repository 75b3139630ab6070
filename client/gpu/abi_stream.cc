// The C ABI of rdmareg/gpu.h: contexts, streams and events.
#include "client/abi/guard.h"
#include "client/gpu/stream.h"
#include "client/gpu/topology.h"
#include "rdmareg/gpu.h"

using namespace rdmareg::client;       // NOLINT(google-build-using-namespace)
using namespace rdmareg::client::gpu;  // NOLINT(google-build-using-namespace)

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

}  // namespace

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
