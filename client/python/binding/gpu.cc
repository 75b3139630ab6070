// GPUs: their topology, memory, streams and events.
#include "client/python/binding/lease.h"

namespace rdmareg::python {
namespace {

// Device memory, a stream or an event.
struct GpuObject {
  static constexpr char kName[] = "rdmareg._native.GpuObject";
  using Destroy = rdmareg_reason (*)(int32_t gpu, void* object);

  ~GpuObject() {
    // At exit the runtime frees everything, and may have done so already.
    if (raw == nullptr || birth.inherited() || Client::exiting) return;
    const WithoutGil scope;
    destroy(gpu, raw);
  }

  static Ref Acquire(int32_t gpu, Destroy destroy, auto function, auto... arguments) {
    auto object = Handle<GpuObject>::New();
    if (!object) return Raised();
    object->gpu = gpu;
    object->destroy = destroy;
    return Call(function, gpu, arguments..., &object->raw) ? Ref(object) : Raised();
  }

  void* raw = nullptr;
  int32_t gpu = 0;
  Destroy destroy = nullptr;
  Birth birth;
};

template <auto kCreate, auto kDestroy>
Ref Create(Gpu& gpu) {
  return GpuObject::Acquire(*gpu, kDestroy, kCreate);
}

Ref Allocate(Gpu& gpu, Length& length) {
  const auto free = [](int32_t, void* pointer) { return rdmareg_gpu_free(pointer); };
  return GpuObject::Acquire(*gpu, free, rdmareg_gpu_allocate, *length);
}

Ref AllocatePinned(Handle<Client>& client, Gpu& gpu, Length& length,
                   Handle<RegisterOptions>& options) {
  void* on_gpu = nullptr;
  const Ref lease = Lease::Acquire(client, None(), [&](rdmareg_lease** made) {
    return rdmareg_gpu_allocate_pinned(*client, *gpu, *length, &options->raw, made, &on_gpu);
  });
  return Tuple({lease, on_gpu});
}

Ref Runtime(Ref& vendor) {
  const auto is = [&](const char* name) {
    return PyUnicode_Check(vendor.get()) && !PyUnicode_CompareWithASCIIString(vendor.get(), name);
  };
  if (!is("cuda") && !is("hip")) {
    return Fail(RDMAREG_INVALID, "the vendor is %R; use 'cuda' or 'hip'", vendor.get());
  }
  auto runtime = Sized<rdmareg_gpu_runtime>();
  if (!Call(rdmareg_gpu_get_runtime, is("cuda") ? RDMAREG_GPU_CUDA : RDMAREG_GPU_HIP, &runtime)) {
    return Raised();
  }
  return Make("gpu.Runtime", {{"version", Tuple({runtime.major, runtime.minor})},
                              {"gpu_count", runtime.gpu_count}});
}

// For a function that cannot fail, but may have to start or ask a runtime.
template <auto kFunction, typename... Arguments>
Ref Ask(Arguments&... arguments) {
  const int32_t answer = Try(kFunction, *arguments...);
  return PyErr_Occurred() ? Raised() : Ref(Value(answer));
}

Ref Info(Gpu& gpu) {
  auto info = Sized<rdmareg_gpu_info>();
  if (!Call(rdmareg_gpu_get_info, *gpu, &info)) return Raised();
  return Make(
      "gpu.Info",
      {{"vendor", NameOf(info.vendor, {{RDMAREG_GPU_CUDA, "cuda"}, {RDMAREG_GPU_HIP, "hip"}})},
       {"ordinal", info.ordinal},
       {"name", info.name},
       {"uuid", info.uuid},
       {"pci_address", info.pci_address},
       {"memory_bytes", info.memory_bytes},
       {"bar1_bytes", ValueIf(info.bar1_bytes != 0, info.bar1_bytes)},
       {"dmabuf", info.dmabuf != 0},
       {"why_not", info.why_not}});
}

Ref Find(Text<"the UUID">& uuid) {
  int32_t gpu = 0;
  if (!Call(rdmareg_gpu_find, *uuid, &gpu)) return Raised();
  return Value(gpu);
}

Ref Link(Gpu& gpu, Gpu& peer) {
  auto link = Sized<rdmareg_gpu_link>();
  if (!Call(rdmareg_gpu_get_link, *gpu, *peer, &link)) return Raised();
  return Make("gpu.Link",
              {{"type", rdmareg_gpu_link_name(link.type)}, {"peer_access", link.peer_access != 0}});
}

Ref PrimaryContext(Gpu& gpu) {
  void* context = nullptr;
  if (!Call(rdmareg_gpu_primary_context, *gpu, &context)) return Raised();
  return ValueIf(context != nullptr, context);
}

Ref MemoryInfo(Gpu& gpu) {
  uint64_t free = 0;
  uint64_t total = 0;
  if (!Call(rdmareg_gpu_memory_info, *gpu, &free, &total)) return Raised();
  return Tuple({free, total});
}

}  // namespace

bool AddGpus(PyObject* module) {
  static PyGetSetDef attributes[] = {Handle<GpuObject>::Attribute<&GpuObject::raw>("address"), {}};
  static PyMethodDef functions[] = {
      Bind<Runtime>("gpu_runtime"),
      Bind<Ask<rdmareg_gpu_count>>("gpu_count"),
      Bind<Ask<rdmareg_gpu_of, Pointer<>>>("gpu_of"),
      Bind<Info>("gpu_info"),
      Bind<Find>("gpu_find"),
      Bind<Link>("gpu_link"),
      Bind<Forward<rdmareg_gpu_enable_peer, Gpu, Gpu>>("gpu_enable_peer"),
      Bind<PrimaryContext>("gpu_primary_context"),
      Bind<MemoryInfo>("gpu_memory_info"),
      Bind<Allocate>("gpu_allocate"),
      Bind<AllocatePinned>("gpu_allocate_pinned"),
      Bind<Forward<rdmareg_gpu_copy, Pointer<>, Pointer<>, Length, Stream>>("gpu_copy"),
      Bind<Create<rdmareg_gpu_stream_create, rdmareg_gpu_stream_destroy>>("gpu_stream_create"),
      Bind<Forward<rdmareg_gpu_stream_wait, Gpu, Stream, Timeout>>("gpu_stream_wait"),
      Bind<Forward<rdmareg_gpu_stream_follow, Gpu, Stream, Event>>("gpu_stream_follow"),
      Bind<Create<rdmareg_gpu_event_create, rdmareg_gpu_event_destroy>>("gpu_event_create"),
      Bind<Forward<rdmareg_gpu_event_record, Gpu, Event, Stream>>("gpu_event_record"),
      Bind<Forward<rdmareg_gpu_event_wait, Gpu, Event, Timeout>>("gpu_event_wait"),
      {}};
  return Handle<GpuObject>::Define(attributes) && PyModule_AddFunctions(module, functions) == 0;
}

}  // namespace rdmareg::python
