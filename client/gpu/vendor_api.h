// Our own declarations of what we use of CUDA's driver API, HIP, HSA and NVML, so that the build
// needs none of them. tests/gpu/header_check.cc compares each with the vendors' headers.
//
// HIP copies most of CUDA call for call, and one table serves for both. A handle is a void*, an
// enumeration an int and a device address a 64-bit integer: that is how the ABI passes them.
#ifndef RDMAREG_CLIENT_GPU_VENDOR_API_H_
#define RDMAREG_CLIENT_GPU_VENDOR_API_H_

#include <cstddef>
#include <cstdint>
#include <type_traits>

namespace rdmareg::client::gpu::api {

using Code = int;
using Address = uint64_t;
using Handle = void*;
using Physical = uint64_t;  // A VMM allocation, before it has an address.

struct Uuid {
  uint8_t bytes[16];
};

struct IpcHandle {
  uint8_t bytes[64];
};

struct Location {
  int type;
  int id;
};

struct AllocationProperties {
  int type;
  int handle_types;
  Location location;
  void* windows_only;
  uint8_t compression;
  uint8_t rdma_capable;
  uint16_t usage;
  uint8_t reserved[4];
};

struct AccessRule {
  Location location;
  int protection;
};

struct CopyAttributes {
  int source_order;
  Location source_hint;
  Location target_hint;
  unsigned flags;
};

// The start of HSA's, which fills in no more than `size` bytes.
struct PointerInfo {
  uint32_t size;
  int type;
};

struct Bar1Memory {
  uint64_t total;
  uint64_t free;
  uint64_t used;
};

// clang-format off

// X(our name, CUDA's, HIP's, value)
#define RDMAREG_SHARED_CONSTANTS(X) \
  X(kSuccess, CUDA_SUCCESS, hipSuccess, 0) \
  X(kInvalidValue, CUDA_ERROR_INVALID_VALUE, hipErrorInvalidValue, 1) \
  X(kOutOfMemory, CUDA_ERROR_OUT_OF_MEMORY, hipErrorOutOfMemory, 2) \
  X(kNotInitialized, CUDA_ERROR_NOT_INITIALIZED, hipErrorNotInitialized, 3) \
  X(kNoDevice, CUDA_ERROR_NO_DEVICE, hipErrorNoDevice, 100) \
  X(kInvalidContext, CUDA_ERROR_INVALID_CONTEXT, hipErrorInvalidContext, 201) \
  X(kNotReady, CUDA_ERROR_NOT_READY, hipErrorNotReady, 600) \
  X(kPeerEnabled, CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED, hipErrorPeerAccessAlreadyEnabled, 704) \
  X(kNotSupported, CUDA_ERROR_NOT_SUPPORTED, hipErrorNotSupported, 801) \
  X(kPointerMemoryType, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, HIP_POINTER_ATTRIBUTE_MEMORY_TYPE, 2) \
  X(kPointerSyncMemops, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, HIP_POINTER_ATTRIBUTE_SYNC_MEMOPS, 6) \
  X(kPointerBufferId, CU_POINTER_ATTRIBUTE_BUFFER_ID, HIP_POINTER_ATTRIBUTE_BUFFER_ID, 7) \
  X(kPointerIsManaged, CU_POINTER_ATTRIBUTE_IS_MANAGED, HIP_POINTER_ATTRIBUTE_IS_MANAGED, 8) \
  X(kPointerDevice, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, HIP_POINTER_ATTRIBUTE_DEVICE_ORDINAL, 9) \
  X(kPointerRangeStart, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, \
    HIP_POINTER_ATTRIBUTE_RANGE_START_ADDR, 11) \
  X(kPointerRangeSize, CU_POINTER_ATTRIBUTE_RANGE_SIZE, HIP_POINTER_ATTRIBUTE_RANGE_SIZE, 12) \
  X(kMemoryDevice, CU_MEMORYTYPE_DEVICE, hipMemoryTypeDevice, 2) \
  X(kMemoryHost, CU_MEMORYTYPE_HOST, hipMemoryTypeHost, 1) \
  X(kRegisterPortable, CU_MEMHOSTREGISTER_PORTABLE, hipHostRegisterPortable, 1) \
  X(kRegisterMapped, CU_MEMHOSTREGISTER_DEVICEMAP, hipHostRegisterMapped, 2) \
  X(kStreamNonBlocking, CU_STREAM_NON_BLOCKING, hipStreamNonBlocking, 1) \
  X(kCaptureRelaxed, CU_STREAM_CAPTURE_MODE_RELAXED, hipStreamCaptureModeRelaxed, 2) \
  X(kEventNoTiming, CU_EVENT_DISABLE_TIMING, hipEventDisableTiming, 2) \
  X(kAllocationPinned, CU_MEM_ALLOCATION_TYPE_PINNED, hipMemAllocationTypePinned, 1) \
  X(kHandleFd, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, hipMemHandleTypePosixFileDescriptor, 1) \
  X(kLocationDevice, CU_MEM_LOCATION_TYPE_DEVICE, hipMemLocationTypeDevice, 1) \
  X(kGranularityRecommended, CU_MEM_ALLOC_GRANULARITY_RECOMMENDED, \
    hipMemAllocationGranularityRecommended, 1) \
  X(kProtectRead, CU_MEM_ACCESS_FLAGS_PROT_READ, hipMemAccessFlagsProtRead, 1) \
  X(kProtectReadWrite, CU_MEM_ACCESS_FLAGS_PROT_READWRITE, hipMemAccessFlagsProtReadWrite, 3) \
  X(kIpcEnablePeer, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS, hipIpcMemLazyEnablePeerAccess, 1)

// X(our name, the vendor's, value)
#define RDMAREG_CUDA_CONSTANTS(X) \
  X(kCudaPointerContext, CU_POINTER_ATTRIBUTE_CONTEXT, 1) \
  X(kCudaPointerPool, CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE, 17) \
  X(kCudaPointerBlockSize, CU_POINTER_ATTRIBUTE_MAPPING_SIZE, 18) \
  X(kCudaPointerBlockStart, CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR, 19) \
  X(kCudaPointerBlockId, CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID, 20) \
  X(kCudaVmmRdma, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED, 110) \
  X(kCudaFlushOptions, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS, 117) \
  X(kCudaWriteOrdering, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING, 118) \
  X(kCudaDmabuf, CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED, 124) \
  X(kCudaFlushFromHost, CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST, 1) \
  X(kCudaOrderedForOwner, CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER, 100) \
  X(kCudaFlushCurrentContext, CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX, 0) \
  X(kCudaFlushToOwner, CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER, 100) \
  X(kCudaRangeDmabuf, CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 1)

#define RDMAREG_CUDA_13_CONSTANTS(X) \
  X(kCudaCopyInStreamOrder, CU_MEMCPY_SRC_ACCESS_ORDER_STREAM, 1)

#define RDMAREG_HIP_CONSTANTS(X) \
  X(kHipCopyDefault, hipMemcpyDefault, 4) \
  X(kHsaVersion, HSA_SYSTEM_INFO_VERSION_MAJOR, 0) \
  X(kHsaDmabuf, HSA_AMD_SYSTEM_INFO_DMABUF_SUPPORTED, 0x204) \
  X(kHsaPointerIpc, HSA_EXT_POINTER_TYPE_IPC, 4) \
  X(kHsaLinkXgmi, HSA_AMD_LINK_INFO_TYPE_XGMI, 4) \
  X(kHsaOutOfResources, HSA_STATUS_ERROR_OUT_OF_RESOURCES, 0x1008)

#define RDMAREG_NVML_CONSTANTS(X) \
  X(kNvmlMaxLinks, NVML_NVLINK_MAX_LINKS, 18) \
  X(kNvmlCapabilityNvlink, NVML_P2P_CAPS_INDEX_NVLINK, 2) \
  X(kNvmlPeerOk, NVML_P2P_STATUS_OK, 0) \
  X(kNvmlRemoteSwitch, NVML_NVLINK_DEVICE_TYPE_SWITCH, 2)

// X(our name, CUDA's symbol, HIP's symbol, type)
#define RDMAREG_SHARED_CALLS(X) \
  X(Init, cuInit, hipInit, Code(unsigned)) \
  X(Version, cuDriverGetVersion, hipRuntimeGetVersion, Code(int*)) \
  X(DeviceCount, cuDeviceGetCount, hipGetDeviceCount, Code(int*)) \
  X(DeviceName, cuDeviceGetName, hipDeviceGetName, Code(char*, int, int)) \
  X(DevicePciAddress, cuDeviceGetPCIBusId, hipDeviceGetPCIBusId, Code(char*, int, int)) \
  X(DeviceUuid, cuDeviceGetUuid_v2, hipDeviceGetUuid, Code(Uuid*, int)) \
  X(DeviceMemory, cuDeviceTotalMem_v2, hipDeviceTotalMem, Code(size_t*, int)) \
  X(CanAccessPeer, cuDeviceCanAccessPeer, hipDeviceCanAccessPeer, Code(int*, int, int)) \
  X(PointerAttribute, cuPointerGetAttribute, hipPointerGetAttribute, Code(void*, int, Address)) \
  X(SetPointerAttribute, cuPointerSetAttribute, hipPointerSetAttribute, \
    Code(const void*, int, Address)) \
  X(AddressRange, cuMemGetAddressRange_v2, hipMemGetAddressRange, \
    Code(Address*, size_t*, Address)) \
  X(Allocate, cuMemAlloc_v2, hipMalloc, Code(Address*, size_t)) \
  X(Free, cuMemFree_v2, hipFree, Code(Address)) \
  X(MemoryInfo, cuMemGetInfo_v2, hipMemGetInfo, Code(size_t*, size_t*)) \
  X(HostRegister, cuMemHostRegister_v2, hipHostRegister, Code(void*, size_t, unsigned)) \
  X(HostUnregister, cuMemHostUnregister, hipHostUnregister, Code(void*)) \
  X(HostDevicePointer, cuMemHostGetDevicePointer_v2, hipHostGetDevicePointer, \
    Code(Address*, void*, unsigned)) \
  X(Synchronize, cuCtxSynchronize, hipDeviceSynchronize, Code()) \
  X(SwapCaptureMode, cuThreadExchangeStreamCaptureMode, hipThreadExchangeStreamCaptureMode, \
    Code(int*)) \
  X(StreamCreate, cuStreamCreate, hipStreamCreateWithFlags, Code(Handle*, unsigned)) \
  X(StreamDestroy, cuStreamDestroy_v2, hipStreamDestroy, Code(Handle)) \
  X(StreamQuery, cuStreamQuery, hipStreamQuery, Code(Handle)) \
  X(StreamWaitEvent, cuStreamWaitEvent, hipStreamWaitEvent, Code(Handle, Handle, unsigned)) \
  X(EventCreate, cuEventCreate, hipEventCreateWithFlags, Code(Handle*, unsigned)) \
  X(EventDestroy, cuEventDestroy_v2, hipEventDestroy, Code(Handle)) \
  X(EventRecord, cuEventRecord, hipEventRecord, Code(Handle, Handle)) \
  X(EventQuery, cuEventQuery, hipEventQuery, Code(Handle)) \
  X(Granularity, cuMemGetAllocationGranularity, hipMemGetAllocationGranularity, \
    Code(size_t*, const AllocationProperties*, int)) \
  X(Create, cuMemCreate, hipMemCreate, \
    Code(Physical*, size_t, const AllocationProperties*, uint64_t)) \
  X(Release, cuMemRelease, hipMemRelease, Code(Physical)) \
  X(Reserve, cuMemAddressReserve, hipMemAddressReserve, \
    Code(Address*, size_t, size_t, Address, uint64_t)) \
  X(Unreserve, cuMemAddressFree, hipMemAddressFree, Code(Address, size_t)) \
  X(Map, cuMemMap, hipMemMap, Code(Address, size_t, size_t, Physical, uint64_t)) \
  X(Unmap, cuMemUnmap, hipMemUnmap, Code(Address, size_t)) \
  X(SetAccess, cuMemSetAccess, hipMemSetAccess, Code(Address, size_t, const AccessRule*, size_t)) \
  X(Share, cuMemExportToShareableHandle, hipMemExportToShareableHandle, \
    Code(void*, Physical, int, uint64_t)) \
  X(Import, cuMemImportFromShareableHandle, hipMemImportFromShareableHandle, \
    Code(Physical*, void*, int)) \
  X(IpcGet, cuIpcGetMemHandle, hipIpcGetMemHandle, Code(IpcHandle*, Address)) \
  X(IpcOpen, cuIpcOpenMemHandle_v2, hipIpcOpenMemHandle, Code(Address*, IpcHandle, unsigned)) \
  X(IpcClose, cuIpcCloseMemHandle, hipIpcCloseMemHandle, Code(Address))

// X(symbol, type)
#define RDMAREG_CUDA_CALLS(X) \
  X(cuGetErrorName, Code(Code, const char**)) \
  X(cuDeviceGetAttribute, Code(int*, int, int)) \
  X(cuDevicePrimaryCtxRetain, Code(Handle*, int)) \
  X(cuCtxGetCurrent, Code(Handle*)) \
  X(cuCtxGetDevice, Code(int*)) \
  X(cuCtxPushCurrent_v2, Code(Handle)) \
  X(cuCtxPopCurrent_v2, Code(Handle*)) \
  X(cuCtxEnablePeerAccess, Code(Handle, unsigned)) \
  X(cuPointerGetAttributes, Code(unsigned, int*, void**, Address)) \
  X(cuMemRetainAllocationHandle, Code(Physical*, void*)) \
  X(cuMemcpyAsync, Code(Address, Address, size_t, Handle)) \
  X(cuMemGetHandleForAddressRange, Code(void*, Address, size_t, int, uint64_t)) \
  X(cuFlushGPUDirectRDMAWrites, Code(int, int))

#define RDMAREG_CUDA_13_CALLS(X) \
  X(cuMemcpyBatchAsync_v2, \
    Code(Address*, Address*, size_t*, size_t, CopyAttributes*, size_t*, size_t, Handle))

#define RDMAREG_HIP_CALLS(X) \
  X(hipGetErrorName, const char*(Code)) \
  X(hipGetLastError, Code()) \
  X(hipGetDevice, Code(int*)) \
  X(hipSetDevice, Code(int)) \
  X(hipDeviceEnablePeerAccess, Code(int, unsigned)) \
  X(hipExtGetLinkTypeAndHopCount, Code(int, int, uint32_t*, uint32_t*)) \
  X(hipMemGetAccess, Code(uint64_t*, const Location*, Address)) \
  X(hipMemcpyAsync, Code(Address, Address, size_t, int, Handle)) \
  X(hsa_system_get_info, Code(int, void*)) \
  X(hsa_amd_pointer_info, Code(Address, Address, Address, uint32_t*, Address)) \
  X(hsa_amd_portable_export_dmabuf, Code(Address, size_t, int*, uint64_t*))

#define RDMAREG_NVML_CALLS(X) \
  X(nvmlInit_v2, Code()) \
  X(nvmlDeviceGetHandleByPciBusId_v2, Code(const char*, Handle*)) \
  X(nvmlDeviceGetBAR1MemoryInfo, Code(Handle, Bar1Memory*)) \
  X(nvmlDeviceGetP2PStatus, Code(Handle, Handle, int, int*)) \
  X(nvmlDeviceGetNvLinkRemoteDeviceType, Code(Handle, unsigned, int*))

// clang-format on

// What a call returns if the installed driver is too old to have it. No vendor uses the value.
inline constexpr Code kMissingCall = -1;

#define RDMAREG_SHARED_CONSTANT(name, cuda, hip, value) inline constexpr int name = value;
#define RDMAREG_CONSTANT(name, vendor, value) inline constexpr int name = value;
RDMAREG_SHARED_CONSTANTS(RDMAREG_SHARED_CONSTANT)
RDMAREG_CUDA_CONSTANTS(RDMAREG_CONSTANT)
RDMAREG_CUDA_13_CONSTANTS(RDMAREG_CONSTANT)
RDMAREG_HIP_CONSTANTS(RDMAREG_CONSTANT)
RDMAREG_NVML_CONSTANTS(RDMAREG_CONSTANT)
#undef RDMAREG_SHARED_CONSTANT
#undef RDMAREG_CONSTANT

#define RDMAREG_SHARED_CALL(name, cuda, hip, type) std::add_pointer_t<type> name;
#define RDMAREG_CALL(name, type) std::add_pointer_t<type> name;
struct SharedCalls {
  RDMAREG_SHARED_CALLS(RDMAREG_SHARED_CALL)
};
struct CudaCalls {
  RDMAREG_CUDA_CALLS(RDMAREG_CALL)
  RDMAREG_CUDA_13_CALLS(RDMAREG_CALL)
};
struct HipCalls {
  RDMAREG_HIP_CALLS(RDMAREG_CALL)
};
struct NvmlCalls {
  RDMAREG_NVML_CALLS(RDMAREG_CALL)
};
#undef RDMAREG_SHARED_CALL
#undef RDMAREG_CALL

}  // namespace rdmareg::client::gpu::api

#endif  // RDMAREG_CLIENT_GPU_VENDOR_API_H_
