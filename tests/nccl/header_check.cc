// Compiles only if our declarations agree with NCCL's own. test_header.py supplies its header.
#ifdef HAVE_NCCL
#include <nccl_net.h>

#include <cstddef>
#include <type_traits>

#include "client/nccl/nccl_net.h"

namespace ours = rdmareg::nccl;

// Maps one of our types to NCCL's.
template <typename T>
struct Theirs {
  using Type = T;
};
#define STANDS_FOR(our_type, their_type) \
  template <>                            \
  struct Theirs<our_type> {              \
    using Type = their_type;             \
  }
STANDS_FOR(ours::NcclResult, ncclResult_t);
STANDS_FOR(ours::Logger, ncclDebugLogger_t);
STANDS_FOR(ours::PropertiesV8*, ncclNetProperties_v8_t*);
STANDS_FOR(ncclNetDeviceHandle_v8_t**, void**);  // We never look at this one.
STANDS_FOR(ncclNetDeviceType, int);
STANDS_FOR(char*, const char*);

template <typename Result, typename... Arguments>
struct Theirs<Result (*)(Arguments...)> {
  using Type = typename Theirs<Result>::Type (*)(typename Theirs<Arguments>::Type...);
};

#define SAME_FIELD(our_struct, our_field, their_struct, their_field)                           \
  static_assert(offsetof(ours::our_struct, our_field) == offsetof(their_struct, their_field)); \
  static_assert(std::is_same_v<Theirs<decltype(ours::our_struct::our_field)>::Type,            \
                               Theirs<decltype(their_struct::their_field)>::Type>)
#define PROPERTY(our_field, their_field) \
  SAME_FIELD(PropertiesV8, our_field, ncclNetProperties_v8_t, their_field)
#define CALL(our_field, their_field) SAME_FIELD(NetV8, our_field, ncclNet_v8_t, their_field)

static_assert(sizeof(ours::PropertiesV8) == sizeof(ncclNetProperties_v8_t));
PROPERTY(name, name);
PROPERTY(pci_path, pciPath);
PROPERTY(guid, guid);
PROPERTY(pointer_kinds, ptrSupport);
PROPERTY(global_registrations, regIsGlobal);
PROPERTY(speed_mbps, speed);
PROPERTY(port, port);
PROPERTY(latency_us, latency);
PROPERTY(max_connections, maxComms);
PROPERTY(max_grouped_receives, maxRecvs);
PROPERTY(offload_type, netDeviceType);
PROPERTY(offload_version, netDeviceVersion);

static_assert(sizeof(ours::NetV8) == sizeof(ncclNet_v8_t));
CALL(name, name);
CALL(init, init);
CALL(devices, devices);
CALL(get_properties, getProperties);
CALL(listen, listen);
CALL(connect, connect);
CALL(accept, accept);
CALL(reg_mr, regMr);
CALL(reg_mr_dma_buf, regMrDmaBuf);
CALL(dereg_mr, deregMr);
CALL(isend, isend);
CALL(irecv, irecv);
CALL(iflush, iflush);
CALL(test, test);
CALL(close_send, closeSend);
CALL(close_recv, closeRecv);
CALL(close_listen, closeListen);
CALL(get_device_mr, getDeviceMr);
CALL(irecv_consumed, irecvConsumed);

#define SAME_VALUE(our_name, their_name) \
  static_assert(static_cast<size_t>(ours::our_name) == static_cast<size_t>(their_name))
SAME_VALUE(kSuccess, ncclSuccess);
SAME_VALUE(kSystemError, ncclSystemError);
SAME_VALUE(kInternalError, ncclInternalError);
SAME_VALUE(kInvalidUsage, ncclInvalidUsage);
SAME_VALUE(kRemoteError, ncclRemoteError);
SAME_VALUE(kHostPointer, NCCL_PTR_HOST);
SAME_VALUE(kCudaPointer, NCCL_PTR_CUDA);
SAME_VALUE(kDmaBufPointer, NCCL_PTR_DMABUF);
SAME_VALUE(kHandleBytes, NCCL_NET_HANDLE_MAXSIZE);
SAME_VALUE(kRequestsInFlight, NCCL_NET_MAX_REQUESTS);
#endif  // HAVE_NCCL
