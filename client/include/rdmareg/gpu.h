/* GPUs, stream ordering and staged memory. Include <rdmareg.h>; core.h has the conventions.
 *
 * Registering GPU memory needs nothing from here: rdmareg_register takes any pointer. The
 * rdmareg_gpu_* functions load and start CUDA or HIP. They work in the caller's context if it is on
 * the GPU in question, else in that GPU's primary context, and leave the current one as it was.
 *
 * GPUs are numbered as their runtime numbers them; on a host with both kinds, AMD's follow
 * NVIDIA's. Streams and events are the vendor's own: a CUstream, cudaStream_t or hipStream_t. */
#ifndef RDMAREG_GPU_H_
#define RDMAREG_GPU_H_

#include "rdmareg/core.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Ordering and staging */

/* Wherever we take a stream, NULL means none and this means the (legacy) default stream. */
#define RDMAREG_DEFAULT_STREAM ((void*)1)

enum {
  /* Before a peer reads. Waits for the stream and event; a staged lease's copy is then filled. */
  RDMAREG_SYNC_TO_PEER = 1,
  /* After a peer wrote. Makes its bytes visible to the GPU. On a staged lease it copies the whole
   * range out of the staging copy, whether or not the peer wrote all of it: name only what the peer
   * wrote.
   */
  RDMAREG_SYNC_FROM_PEER = 2
};

typedef struct rdmareg_sync_options {
  size_t size;
  uint64_t offset;
  uint64_t length;     /* Default: to the lease's end. */
  void* stream;        /* Wait first for the work queued here so far... */
  void* event;         /* ...and for this. */
  uint32_t timeout_ms; /* Default: 30 s. */
  uint32_t reserved;   /* Must be 0. */
} rdmareg_sync_options;

/* Brings a lease's memory and what its keys reach into agreement, for one-sided operations by a
 * peer. This client's own transfers do not need it. It is valid on every lease. After
 * RDMAREG_TIMEOUT a copy may still be running: keep the memory until a later call succeeds. */
RDMAREG_API rdmareg_reason rdmareg_sync(const rdmareg_lease* lease, uint32_t direction,
                                        const rdmareg_sync_options* options);

/* Bytes of a lease. This struct never grows. */
typedef struct rdmareg_range {
  uint64_t offset;
  uint64_t length;
} rdmareg_range;

/* The same for these ranges and no other bytes. The options' offset and length must be 0. If any
 * range leaves the lease, nothing is copied. */
RDMAREG_API rdmareg_reason rdmareg_sync_ranges(const rdmareg_lease* lease, uint32_t direction,
                                               const rdmareg_range* ranges, size_t count,
                                               const rdmareg_sync_options* options);

/* Runtimes and topology */

enum { RDMAREG_GPU_CUDA = 1, RDMAREG_GPU_HIP = 2 };

typedef struct rdmareg_gpu_runtime {
  size_t size;
  uint32_t major;
  uint32_t minor;
  int32_t gpu_count;
} rdmareg_gpu_runtime;

/* Starts one vendor's runtime. Gives RDMAREG_GPU, with the cause, if it is missing or has no GPU.
 */
RDMAREG_API rdmareg_reason rdmareg_gpu_get_runtime(uint32_t vendor, rdmareg_gpu_runtime* runtime);
/* The number of GPUs of both vendors: 0 where no runtime starts. */
RDMAREG_API int32_t rdmareg_gpu_count(void);

typedef struct rdmareg_gpu_info {
  size_t size;
  uint32_t vendor; /* RDMAREG_GPU_CUDA or RDMAREG_GPU_HIP. */
  int32_t ordinal; /* In that runtime. */
  uint64_t memory_bytes;
  uint64_t bar1_bytes; /* The window through which a NIC reaches that memory; 0 if unknown. */
  uint32_t dmabuf;     /* Its driver exports dma-bufs. If not, `why_not` has cause and remedy. */
  char pci_address[20];
  char uuid[48]; /* As nvidia-smi or rocminfo prints it. */
  char name[128];
  char why_not[256];
} rdmareg_gpu_info;

RDMAREG_API rdmareg_reason rdmareg_gpu_get_info(int32_t gpu, rdmareg_gpu_info* info);
RDMAREG_API rdmareg_reason rdmareg_gpu_find(const char* uuid, int32_t* gpu);
/* The GPU that holds or has pinned the memory at `pointer`, or -1. Starts no runtime. */
RDMAREG_API int32_t rdmareg_gpu_of(const void* pointer);

enum {
  RDMAREG_GPU_LINK_SELF = 1,
  RDMAREG_GPU_LINK_PCIE = 2,
  RDMAREG_GPU_LINK_NVLINK = 3,
  RDMAREG_GPU_LINK_NVSWITCH = 4, /* NVLink through a switch. */
  RDMAREG_GPU_LINK_XGMI = 5
};

typedef struct rdmareg_gpu_link {
  size_t size;
  uint32_t type;        /* RDMAREG_GPU_LINK_* */
  uint32_t peer_access; /* `gpu` can reach the memory of `peer`, once that is enabled. */
} rdmareg_gpu_link;

RDMAREG_API rdmareg_reason rdmareg_gpu_get_link(int32_t gpu, int32_t peer, rdmareg_gpu_link* link);
/* "self", "pcie", "nvlink", "nvswitch" or "xgmi". */
RDMAREG_API const char* rdmareg_gpu_link_name(uint32_t type);
/* Lets `gpu` reach the memory of `peer`. Succeeds if it already can. */
RDMAREG_API rdmareg_reason rdmareg_gpu_enable_peer(int32_t gpu, int32_t peer);

/* Enough of a GPU for a small program */

/* Retains the primary context for good. It is NULL with HIP, which has no contexts. */
RDMAREG_API rdmareg_reason rdmareg_gpu_primary_context(int32_t gpu, void** context);
RDMAREG_API rdmareg_reason rdmareg_gpu_memory_info(int32_t gpu, uint64_t* free_bytes,
                                                   uint64_t* total_bytes);

/* Device memory in whole pages of its own, so that its keys can reach nothing else. */
RDMAREG_API rdmareg_reason rdmareg_gpu_allocate(int32_t gpu, size_t length, void** pointer);
/* The memory lives on while it has leases. Accepts NULL. */
RDMAREG_API rdmareg_reason rdmareg_gpu_free(void* pointer);
/* rdmareg_allocate, with the memory pinned for the GPU too. `device_pointer` may be NULL. */
RDMAREG_API rdmareg_reason rdmareg_gpu_allocate_pinned(rdmareg_client* client, int32_t gpu,
                                                       size_t length,
                                                       const rdmareg_register_options* options,
                                                       rdmareg_lease** lease,
                                                       void** device_pointer);

/* Copies between host and GPU memory in any combination. With a stream, the copy is queued there.
 * With none, it follows the default stream's work and has finished on return. */
RDMAREG_API rdmareg_reason rdmareg_gpu_copy(void* to, const void* from, size_t length,
                                            void* stream);

/* The stream does not synchronise with the default stream. A timeout of 0 means 30 s. */
RDMAREG_API rdmareg_reason rdmareg_gpu_stream_create(int32_t gpu, void** stream);
RDMAREG_API rdmareg_reason rdmareg_gpu_stream_destroy(int32_t gpu, void* stream);
RDMAREG_API rdmareg_reason rdmareg_gpu_stream_wait(int32_t gpu, void* stream, uint32_t timeout_ms);
/* Holds back the stream's later work until the event has happened. */
RDMAREG_API rdmareg_reason rdmareg_gpu_stream_follow(int32_t gpu, void* stream, void* event);

RDMAREG_API rdmareg_reason rdmareg_gpu_event_create(int32_t gpu, void** event);
RDMAREG_API rdmareg_reason rdmareg_gpu_event_destroy(int32_t gpu, void* event);
RDMAREG_API rdmareg_reason rdmareg_gpu_event_record(int32_t gpu, void* event, void* stream);
RDMAREG_API rdmareg_reason rdmareg_gpu_event_wait(int32_t gpu, void* event, uint32_t timeout_ms);

#ifdef __cplusplus
}
#endif

#endif /* RDMAREG_GPU_H_ */
