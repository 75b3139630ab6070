// NCCL's interface to network plugins, in versions 8 and 10. RCCL has the same.
//
// These are our own declarations of that ABI, so the build needs no NCCL. tests/nccl compares them
// with NCCL's header.
#ifndef RDMAREG_CLIENT_NCCL_NCCL_NET_H_
#define RDMAREG_CLIENT_NCCL_NCCL_NET_H_

#include <cstddef>
#include <cstdint>

namespace rdmareg::nccl {

enum NcclResult {
  kSuccess = 0,
  kSystemError = 2,
  kInternalError = 3,
  kInvalidUsage = 5,
  kRemoteError = 6,
};

// Kinds of memory, as bits.
inline constexpr int kHostPointer = 1;
inline constexpr int kCudaPointer = 2;
inline constexpr int kDmaBufPointer = 4;

inline constexpr size_t kHandleBytes = 128;
// On one connection, for each buffer that a grouped receive may have.
inline constexpr size_t kRequestsInFlight = 32;
inline constexpr size_t kLargestMessage = size_t{1} << 40;
inline constexpr int kNoTrafficClass = -1;

enum LogLevel { kWarning = 2, kInformation = 3 };
inline constexpr uint64_t kInitSubsystem = 0x1;
inline constexpr uint64_t kNetSubsystem = 0x10;
using Logger = void (*)(LogLevel level, uint64_t subsystems, const char* file, int line,
                        const char* format, ...);

struct PropertiesV8 {
  const char* name;
  const char* pci_path;
  uint64_t guid;
  int pointer_kinds;
  int global_registrations;
  int speed_mbps;
  int port;
  float latency_us;
  int max_connections;
  int max_grouped_receives;
  int offload_type;
  int offload_version;
};

struct NetV8 {
  const char* name;
  NcclResult (*init)(Logger logger);
  NcclResult (*devices)(int* count);
  NcclResult (*get_properties)(int device, PropertiesV8* properties);
  NcclResult (*listen)(int device, void* handle, void** listener);
  NcclResult (*connect)(int device, void* handle, void** comm, void** offload);
  NcclResult (*accept)(void* listener, void** comm, void** offload);
  NcclResult (*reg_mr)(void* comm, void* data, size_t size, int kind, void** region);
  NcclResult (*reg_mr_dma_buf)(void* comm, void* data, size_t size, int kind, uint64_t offset,
                               int fd, void** region);
  NcclResult (*dereg_mr)(void* comm, void* region);
  NcclResult (*isend)(void* comm, void* data, int size, int tag, void* region, void** request);
  NcclResult (*irecv)(void* comm, int count, void** data, int* sizes, int* tags, void** regions,
                      void** request);
  NcclResult (*iflush)(void* comm, int count, void** data, int* sizes, void** regions,
                       void** request);
  NcclResult (*test)(void* request, int* done, int* sizes);
  NcclResult (*close_send)(void* comm);
  NcclResult (*close_recv)(void* comm);
  NcclResult (*close_listen)(void* listener);
  // Optional, for plugins with code on the GPU.
  NcclResult (*get_device_mr)(void* comm, void* region, void** device_region);
  NcclResult (*irecv_consumed)(void* comm, int count, void* request);
};

// The physical NICs behind one that NCCL sees.
struct MergedDevicesV10 {
  int count;
  int devices[4];
};

struct ConfigV10 {
  int traffic_class;
};

struct PropertiesV10 {
  const char* name;
  const char* pci_path;
  uint64_t guid;
  int pointer_kinds;
  int global_registrations;
  int force_flush;
  int speed_mbps;
  int port;
  float latency_us;
  int max_connections;
  int max_grouped_receives;
  int offload_type;
  int offload_version;
  MergedDevicesV10 merged;
  size_t max_p2p_bytes;
  size_t max_collective_bytes;
};

struct NetV10 {
  const char* name;
  NcclResult (*init)(Logger logger, void* profiler);
  NcclResult (*devices)(int* count);
  NcclResult (*get_properties)(int device, PropertiesV10* properties);
  NcclResult (*listen)(int device, void* handle, void** listener);
  NcclResult (*connect)(int device, ConfigV10* config, void* handle, void** comm, void** offload);
  NcclResult (*accept)(void* listener, void** comm, void** offload);
  NcclResult (*reg_mr)(void* comm, void* data, size_t size, int kind, void** region);
  NcclResult (*reg_mr_dma_buf)(void* comm, void* data, size_t size, int kind, uint64_t offset,
                               int fd, void** region);
  NcclResult (*dereg_mr)(void* comm, void* region);
  NcclResult (*isend)(void* comm, void* data, size_t size, int tag, void* region, void* profile,
                      void** request);
  NcclResult (*irecv)(void* comm, int count, void** data, size_t* sizes, int* tags, void** regions,
                      void** profiles, void** request);
  NcclResult (*iflush)(void* comm, int count, void** data, int* sizes, void** regions,
                       void** request);
  NcclResult (*test)(void* request, int* done, int* sizes);
  NcclResult (*close_send)(void* comm);
  NcclResult (*close_recv)(void* comm);
  NcclResult (*close_listen)(void* listener);
  // The rest is optional.
  NcclResult (*get_device_mr)(void* comm, void* region, void** device_region);
  NcclResult (*irecv_consumed)(void* comm, int count, void* request);
  NcclResult (*merge_devices)(int* device, MergedDevicesV10* merged);
};

}  // namespace rdmareg::nccl

#endif  // RDMAREG_CLIENT_NCCL_NCCL_NET_H_
