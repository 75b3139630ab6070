// Compiles only if client/gpu/vendor_api.h agrees with a vendor's real headers. Define one of
// CHECK_CUDA, CHECK_ROCM and CHECK_NVML; test_headers.py does so for each that is installed.
#if defined(CHECK_CUDA)
#include <cuda.h>
#elif defined(CHECK_ROCM)
#define __HIP_DISABLE_CPP_FUNCTIONS__  // Leaves out overloads of the C calls.
#include <hip/hip_runtime_api.h>
#include <hsa/hsa_ext_amd.h>
#elif defined(CHECK_NVML)
#include <nvml.h>
#endif

#include <cstddef>
#include <type_traits>

#include "client/gpu/vendor_api.h"

namespace rdmareg::client::gpu::api {
namespace {

// Whether the ABI treats our type and theirs alike, and so does what they point to.
template <typename Ours, typename Theirs>
constexpr bool Alike() {
  using O = std::remove_cv_t<Ours>;
  using T = std::remove_cv_t<Theirs>;
  if constexpr (std::is_void_v<O> || std::is_void_v<T>) {
    return std::is_same_v<O, T>;
  } else if constexpr (std::is_same_v<O, Handle>) {
    // A handle points to a struct that they never define, and a void* to anything.
    return std::is_same_v<T, void*> || (std::is_pointer_v<T> && !requires(T p) { sizeof(*p); });
  } else if constexpr (std::is_pointer_v<O>) {
    return std::is_pointer_v<T> && Alike<std::remove_pointer_t<O>, std::remove_pointer_t<T>>();
  } else if constexpr (std::is_class_v<O>) {
    return std::is_class_v<T> && sizeof(O) == sizeof(T) && alignof(O) == alignof(T);
  } else {
    return (std::is_integral_v<T> || std::is_enum_v<T> || std::is_pointer_v<T>)&&sizeof(O) ==
           sizeof(T);
  }
}

template <typename Ours>
struct Call;
template <typename R, typename... Ours>
struct Call<R(Ours...)> {
  template <typename S, typename... Theirs>
  static constexpr bool Matches(S (*)(Theirs...)) {
    if constexpr (sizeof...(Ours) != sizeof...(Theirs)) {
      return false;
    } else {
      return Alike<R, S>() && (Alike<Ours, Theirs>() && ...);
    }
  }
};

#define SAME_CALL(symbol, type) static_assert(Call<type>::Matches(&::symbol), #symbol);
#define SAME_VALUE(name, theirs, value) static_assert(name == static_cast<int>(theirs), #theirs);
#define SAME_FIELD(Ours, ours, Theirs, theirs)                      \
  static_assert(offsetof(Ours, ours) == offsetof(Theirs, theirs) && \
                    sizeof(Ours{}.ours) == sizeof(Theirs{}.theirs), \
                #Theirs "." #theirs);
#define SAME_STRUCTS(TheirUuid, TheirIpc, TheirLocation, Properties, Rule, handle_field)      \
  SAME_FIELD(Uuid, bytes, TheirUuid, bytes)                                                   \
  SAME_FIELD(IpcHandle, bytes, TheirIpc, reserved)                                            \
  SAME_FIELD(Location, type, TheirLocation, type)                                             \
  SAME_FIELD(Location, id, TheirLocation, id)                                                 \
  SAME_FIELD(AllocationProperties, type, Properties, type)                                    \
  SAME_FIELD(AllocationProperties, handle_types, Properties, handle_field)                    \
  SAME_FIELD(AllocationProperties, location, Properties, location)                            \
  SAME_FIELD(AllocationProperties, windows_only, Properties, win32HandleMetaData)             \
  SAME_FIELD(AllocationProperties, compression, Properties, allocFlags.compressionType)       \
  SAME_FIELD(AllocationProperties, rdma_capable, Properties, allocFlags.gpuDirectRDMACapable) \
  SAME_FIELD(AllocationProperties, usage, Properties, allocFlags.usage)                       \
  SAME_FIELD(AccessRule, location, Rule, location)                                            \
  SAME_FIELD(AccessRule, protection, Rule, flags)

#if defined(CHECK_CUDA)
#define CUDA_CALL(name, cuda, hip, type) SAME_CALL(cuda, type)
#define CUDA_VALUE(name, cuda, hip, value) SAME_VALUE(name, cuda, value)
RDMAREG_SHARED_CALLS(CUDA_CALL)
RDMAREG_SHARED_CONSTANTS(CUDA_VALUE)
RDMAREG_CUDA_CALLS(SAME_CALL)
RDMAREG_CUDA_CONSTANTS(SAME_VALUE)
SAME_STRUCTS(CUuuid, CUipcMemHandle, CUmemLocation, CUmemAllocationProp, CUmemAccessDesc,
             requestedHandleTypes)
#if CUDA_VERSION >= 13000
RDMAREG_CUDA_13_CALLS(SAME_CALL)
RDMAREG_CUDA_13_CONSTANTS(SAME_VALUE)
SAME_FIELD(CopyAttributes, source_order, CUmemcpyAttributes, srcAccessOrder)
#endif
#elif defined(CHECK_ROCM)
#define HIP_CALL(name, cuda, hip, type) SAME_CALL(hip, type)
#define HIP_VALUE(name, cuda, hip, value) SAME_VALUE(name, hip, value)
RDMAREG_SHARED_CALLS(HIP_CALL)
RDMAREG_SHARED_CONSTANTS(HIP_VALUE)
RDMAREG_HIP_CALLS(SAME_CALL)
RDMAREG_HIP_CONSTANTS(SAME_VALUE)
SAME_STRUCTS(hipUUID, hipIpcMemHandle_t, hipMemLocation, hipMemAllocationProp, hipMemAccessDesc,
             requestedHandleType)
SAME_FIELD(PointerInfo, size, hsa_amd_pointer_info_t, size)
SAME_FIELD(PointerInfo, type, hsa_amd_pointer_info_t, type)
#elif defined(CHECK_NVML)
RDMAREG_NVML_CALLS(SAME_CALL)
RDMAREG_NVML_CONSTANTS(SAME_VALUE)
SAME_FIELD(Bar1Memory, total, nvmlBAR1Memory_t, bar1Total)
SAME_FIELD(Bar1Memory, free, nvmlBAR1Memory_t, bar1Free)
SAME_FIELD(Bar1Memory, used, nvmlBAR1Memory_t, bar1Used)
#endif

}  // namespace
}  // namespace rdmareg::client::gpu::api
