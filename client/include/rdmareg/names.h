/* Named buffers: memory and keys that outlive the process that made them. Include <rdmareg.h>; the
 * conventions are those of core.h.
 *
 * A name belongs to a tenant, and stands for one version at a time. A version has one or more
 * parts, each a buffer in host or GPU memory, which a program holds through an ordinary lease: its
 * `pointer` is the memory. A GPU is given by its UUID, as in rdmareg_gpu_info. */
#ifndef RDMAREG_NAMES_H_
#define RDMAREG_NAMES_H_

#include "rdmareg/core.h"
#include "rdmareg/transfer.h"

#ifdef __cplusplus
extern "C" {
#endif

#define RDMAREG_MAX_NAME 255 /* Letters, digits and, after the first, any of ._-/:@+= */
#define RDMAREG_MAX_NAME_METADATA 4096
#define RDMAREG_NO_TIME_LIMIT INT64_MAX /* For `ttl_ms` and `expires_in_ms`. */

/* Making */

enum {
  RDMAREG_NAME_REPLACE = 1 << 0, /* If the name is taken, the commit replaces its version. */
  RDMAREG_NAME_RELAXED_ORDERING = 1 << 1
};

typedef struct rdmareg_name_options {
  size_t size;
  uint32_t access; /* Of the keys. Local write is always included. */
  uint32_t flags;
  const char* gpu; /* Default: host memory. */
  const void* metadata;
  size_t metadata_length;
  uint64_t ttl_ms; /* How long it outlives its last lease. Default: an hour. Policy caps it. */
  const char* const* devices; /* Of all its parts. Default: the one nearest to the first. */
  size_t device_count;
} rdmareg_name_options;

/* Allocates and registers the first part of a new version. Until the commit nobody else sees it,
 * and it ends with its leases. RDMAREG_EXISTS if the name is taken, or is being written. */
RDMAREG_API rdmareg_reason rdmareg_name_create(rdmareg_client* client, const char* name,
                                               size_t length, const rdmareg_name_options* options,
                                               rdmareg_lease** lease);
/* Adds a part to the uncommitted version that `draft` is on. There can be 64. */
RDMAREG_API rdmareg_reason rdmareg_name_add_part(const rdmareg_lease* draft, size_t length,
                                                 const char* gpu, rdmareg_lease** lease);

typedef struct rdmareg_commit_options {
  size_t size;
  /* The GPU work that fills the lease's part. With neither, its GPU's default stream. */
  void* stream;
  void* event;
  uint32_t timeout_ms; /* For that work. Default: 30 s. */
  uint32_t reserved;   /* Must be 0. */
} rdmareg_commit_options;

/* Waits for the writer's GPU work, then makes the name stand for the whole version. For the work
 * on other GPUs' parts, call rdmareg_sync first. The leases stay as they are. */
RDMAREG_API rdmareg_reason rdmareg_name_commit(const rdmareg_lease* draft,
                                               const rdmareg_commit_options* options);

/* Names a range of an ordinary GPU allocation, through an IPC handle, for the tenant's other
 * processes. The name is committed on return. It ends with `lease`, and so do their leases. The
 * options' `gpu` and `ttl_ms` must be 0. */
RDMAREG_API rdmareg_reason rdmareg_name_share(rdmareg_client* client, const char* name,
                                              const void* pointer, size_t length,
                                              const rdmareg_name_options* options,
                                              rdmareg_lease** lease);

/* Using */

/* Without it the memory is mapped read-only, and an incomplete name gives RDMAREG_STALE. */
enum { RDMAREG_OPEN_WRITABLE = 1 << 0 };

typedef struct rdmareg_open_options {
  size_t size;
  uint32_t flags;
  uint32_t wait_ms; /* For the name to be committed; then RDMAREG_TIMEOUT. Default: no wait. */
  const char* gpu;  /* Another GPU than its own that is to reach it. */
  /* Default: the one that the name stands for. Any can be had while somebody has a lease on it.
   * It may also be an `instance`, so open further parts with the instance of the first. */
  uint64_t version;
  uint32_t part;
  uint32_t reserved; /* Must be 0. */
} rdmareg_open_options;

/* Maps a part. The lease has the keys that the creator's had, except in direct mode. */
RDMAREG_API rdmareg_reason rdmareg_name_open(rdmareg_client* client, const char* name,
                                             const rdmareg_open_options* options,
                                             rdmareg_lease** lease);
/* Those who hold the version keep it until they let go. */
RDMAREG_API rdmareg_reason rdmareg_name_remove(rdmareg_client* client, const char* name);

/* rdmareg_hold_memory for a name's lease, whose memory may be a GPU's. */
RDMAREG_API rdmareg_reason rdmareg_name_hold_memory(const rdmareg_lease* lease,
                                                    rdmareg_memory_hold** hold);

/* Asking */

enum { RDMAREG_PART_HOST = 1, RDMAREG_PART_GPU = 2, RDMAREG_PART_IPC = 3 };

typedef struct rdmareg_name_part {
  uint64_t length;
  const char* gpu; /* Empty for host memory. */
  uint32_t kind;
} rdmareg_name_part;

enum {
  RDMAREG_NAME_WHOLE = 0,
  RDMAREG_NAME_UPDATING = 1,
  RDMAREG_NAME_INCOMPLETE = 2 /* An update failed, so it may mix two versions. */
};

typedef struct rdmareg_name_info {
  const char* name;
  uint64_t version; /* Rises with each replacement and update. A pull takes its source's. */
  const void* metadata;
  size_t metadata_length;
  uint64_t ttl_ms; /* As granted, which may be less than was asked for. */
  uint64_t age_ms;
  uint64_t expires_in_ms; /* If it has no leases and is not held. */
  uint64_t leases;
  uint32_t access;
  uint32_t stored; /* It survives a restart of the daemon. */
  const rdmareg_name_part* const* parts;
  size_t part_count;
  const char* const* devices;
  size_t device_count;
  const uint64_t* endpoints; /* The ids of those kept with it. */
  size_t endpoint_count;
  uint64_t instance; /* Stands for the memory: a replacement changes it, and an update does not. */
  uint32_t state;    /* RDMAREG_NAME_WHOLE and so on. */
  uint32_t held;     /* It has no leases, but a hold. */
} rdmareg_name_info;

/* The version that a lease is on, as it was when the lease was granted, and which part. `info`
 * lasts as long as the lease. RDMAREG_NOT_FOUND for other memory. `part` may be NULL. */
RDMAREG_API rdmareg_reason rdmareg_name_of(const rdmareg_lease* lease,
                                           const rdmareg_name_info** info, uint32_t* part);

typedef struct rdmareg_name_listing {
  const rdmareg_name_info* const* names;
  size_t count;
} rdmareg_name_listing;

/* The tenant's committed names that start with `prefix`, which may be NULL, in order. */
RDMAREG_API rdmareg_reason rdmareg_name_list(rdmareg_client* client, const char* prefix,
                                             const rdmareg_name_listing** listing);
RDMAREG_API void rdmareg_name_listing_free(const rdmareg_name_listing* listing);

/* Serving peers */

typedef struct rdmareg_name_keys {
  const rdmareg_name_info* info;
  uint64_t epoch;
  const rdmareg_remote* const* parts;
  /* 16 bytes: the epoch and the version, little-endian, until an update begins or the name stops
   * standing for that version. A peer that reads them after the parts knows that it has read one
   * version whole. */
  const rdmareg_remote* stamp;
} rdmareg_name_keys;

/* Describes a name for peers, without mapping or holding it. `device` may be NULL if the name has
 * only one. RDMAREG_BUSY during an update. */
RDMAREG_API rdmareg_reason rdmareg_name_export(rdmareg_client* client, const char* name,
                                               const char* device, const rdmareg_name_keys** keys);
RDMAREG_API void rdmareg_name_keys_free(const rdmareg_name_keys* keys);

/* The endpoint goes on serving its peer, through its closing and its client's death, until the
 * name ends or drops it. Replacing the name keeps it. */
RDMAREG_API rdmareg_reason rdmareg_name_keep_endpoint(rdmareg_endpoint* endpoint, const char* name);
RDMAREG_API rdmareg_reason rdmareg_name_drop_endpoint(rdmareg_client* client, const char* name,
                                                      uint64_t id);
/* Takes over a kept endpoint, still connected and still kept, with a queue of its own.
 * RDMAREG_BUSY while another client has it. */
RDMAREG_API rdmareg_reason rdmareg_name_resume_endpoint(rdmareg_client* client, const char* name,
                                                        uint64_t id, rdmareg_endpoint** endpoint);

#ifdef __cplusplus
}
#endif

#endif /* RDMAREG_NAMES_H_ */
