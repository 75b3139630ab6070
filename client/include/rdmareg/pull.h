/* Copying names from other hosts. Include <rdmareg.h>; the conventions are those of core.h. */
#ifndef RDMAREG_PULL_H_
#define RDMAREG_PULL_H_

#include "rdmareg/names.h"
#include "rdmareg/peers.h"

#ifdef __cplusplus
extern "C" {
#endif

enum {
  /* Update the copy that exists, under its write lock. A model's tensors are matched by key. If
   * the pull fails after its first byte, the copy is incomplete. */
  RDMAREG_PULL_IN_PLACE = 1 << 0,
  RDMAREG_PULL_TO_HOST = 1 << 1 /* Put a new copy in host memory. */
};

typedef struct rdmareg_pull_options {
  size_t size;
  const char* name; /* Of the copy. Default: the source's. */
  /* For a new copy. Default: remote read access. With no `gpu`, the source's first GPU becomes
   * GPU 0, its second GPU 1, and so on. With no `metadata`, it has the source's. In place, only
   * `metadata` counts. */
  const rdmareg_name_options* copy;
  uint64_t instance; /* In place: the memory to update. Default: what the name stands for. */
  /* Keys of a model's tensors, or shell patterns. Each must match. Default: all. */
  const char* const* tensors;
  size_t tensor_count;
  /* Called after each chunk. If it returns nonzero, the pull ends as RDMAREG_CANCELLED. */
  int (*progress)(uint64_t done, uint64_t total, void* context);
  void* context;
  uint64_t chunk_bytes; /* Read between two checks of the source. Default: 64 or 256 MiB. */
  uint64_t seen;        /* From a peer: wait for a version other than this. */
  uint32_t wait_ms;     /* From a peer: how long to wait for the name, or for that version. */
  uint32_t timeout_ms;  /* For each chunk, and for the write lock. Default: the client's. */
  uint32_t flags;
  uint32_t reserved; /* Must be 0. */
} rdmareg_pull_options;

/* Through peers */

/* Lets peers pull the tenant's names that match a shell pattern and have remote read access, now
 * and in future. NULL means all. Each call adds a pattern. */
RDMAREG_API rdmareg_reason rdmareg_server_offer_names(rdmareg_server* server, const char* pattern);

/* Copies one version of the peer's name, and gives a lease on the first part of the copy. The copy
 * has the source's version, unless an update in place has left out some of its tensors.
 * RDMAREG_STALE if the source changes meanwhile. */
RDMAREG_API rdmareg_reason rdmareg_peer_pull(rdmareg_peer* peer, const char* name,
                                             const rdmareg_pull_options* options,
                                             rdmareg_lease** lease);

/* Through an endpoint */

/* One version of a name, as another host needs it. It holds rkeys. */
typedef struct rdmareg_manifest {
  size_t size;
  const char* name;
  uint64_t version;
  uint64_t epoch;
  const void* metadata;
  size_t metadata_length;
  const rdmareg_remote* const* parts;
  const char* const* gpus; /* For each part: its GPU's UUID, or empty for host memory. */
  size_t part_count;
  const rdmareg_remote* stamp; /* See rdmareg_name_keys. */
} rdmareg_manifest;

/* `device` may be NULL if the name has only one. */
RDMAREG_API rdmareg_reason rdmareg_name_manifest(rdmareg_client* client, const char* name,
                                                 const char* device,
                                                 const rdmareg_manifest** manifest);
/* These two work as they do for an address. The serial form is ASCII text. */
RDMAREG_API rdmareg_reason rdmareg_manifest_serialize(const rdmareg_manifest* manifest, void* bytes,
                                                      size_t capacity, size_t* length);
RDMAREG_API rdmareg_reason rdmareg_manifest_parse(const void* bytes, size_t length,
                                                  const rdmareg_manifest** manifest);
/* For those that the library has made. Accepts NULL. */
RDMAREG_API void rdmareg_manifest_free(const rdmareg_manifest* manifest);

/* Like rdmareg_peer_pull, through an endpoint that is connected to the manifest's host. Its reads
 * do not show in the endpoint's queue. If one does not end in time, the endpoint is reset. */
RDMAREG_API rdmareg_reason rdmareg_pull(rdmareg_endpoint* endpoint,
                                        const rdmareg_manifest* manifest,
                                        const rdmareg_pull_options* options, rdmareg_lease** lease);

#ifdef __cplusplus
}
#endif

#endif /* RDMAREG_PULL_H_ */
