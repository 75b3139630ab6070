/* Clients, leases and events. Include <rdmareg.h>.
 *
 * A function that can fail returns a reason, and rdmareg_last_error() then has the cause and the
 * remedy. Every function is thread-safe, but a handle must not be used while it is being freed.
 *
 * A struct that starts with `size` can grow: zero it and set `size` to its sizeof. Zero is every
 * field's default, and NULL options mean all defaults. A struct that the library allocates grows
 * at its end, so lists of them are arrays of pointers.
 *
 * In the child of a fork, the parent's handles only give RDMAREG_FORKED. */
#ifndef RDMAREG_CORE_H_
#define RDMAREG_CORE_H_

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define RDMAREG_API __attribute__((visibility("default")))

/* Errors */

/* A newer library or daemon may give a reason that is not listed here. */
typedef int32_t rdmareg_reason;
enum {
  RDMAREG_OK = 0,
  RDMAREG_INVALID = 1,         /* A malformed argument. */
  RDMAREG_RANGE = 2,           /* A range that is empty, overflows or leaves its buffer. */
  RDMAREG_DESCRIPTOR = 3,      /* A descriptor of a kind that cannot be registered. */
  RDMAREG_NOT_FOUND = 4,       /* An id, name or address that the caller does not have. */
  RDMAREG_EXISTS = 5,          /* The name is taken. */
  RDMAREG_DENIED = 6,          /* Policy or the descriptor's access mode forbids it. */
  RDMAREG_UNAUTHENTICATED = 7, /* The daemon does not know this client. */
  RDMAREG_VERSION = 8,         /* A protocol, format or option that this side lacks. */
  RDMAREG_UNSUPPORTED = 9,     /* The NIC, driver or daemon cannot do this. */
  RDMAREG_QUOTA = 10,          /* A tenant's quota or a host-wide budget is used up. */
  RDMAREG_EXHAUSTED = 11,      /* The kernel, NIC or GPU ran out of something. */
  RDMAREG_BUSY = 12,           /* In use or full for now; try again after completions. */
  RDMAREG_STALE = 13,          /* From a connection that has ended. */
  RDMAREG_REVOKED = 14,        /* Ended by the operator or by the loss of its device. */
  RDMAREG_DRAINING = 15,       /* The operator has stopped new work here. */
  RDMAREG_UNAVAILABLE = 16,    /* No daemon, or the connection to it has ended. */
  RDMAREG_TIMEOUT = 17,        /* The deadline passed. */
  RDMAREG_CANCELLED = 18,      /* The caller cancelled it. */
  RDMAREG_MISMATCH = 19,       /* Things that do not belong together. */
  RDMAREG_DEVICE = 20,         /* The NIC or its driver failed. */
  RDMAREG_GPU = 21,            /* The GPU runtime failed or is missing. */
  RDMAREG_REMOTE_ACCESS = 22,  /* The peer's NIC refused the key, range or operation. */
  RDMAREG_PEER = 23,           /* The peer does not answer, or is not ready. */
  RDMAREG_FLUSHED = 24,        /* Not carried out, because its endpoint had failed or closed. */
  RDMAREG_EXPIRED = 25,        /* A name's time limit has passed. */
  RDMAREG_FORKED = 26,         /* The handle belongs to the parent process. */
  RDMAREG_PROTOCOL = 27,       /* The other side broke the protocol. */
  RDMAREG_INTERNAL = 28        /* A fault in rdmareg. */
};

/* The library's release, such as "1.2.0". */
RDMAREG_API const char* rdmareg_version(void);
/* The stable lower-case name of a reason, such as "not_found". */
RDMAREG_API const char* rdmareg_reason_name(rdmareg_reason reason);
/* The message of this thread's latest failure, valid until its next one. */
RDMAREG_API const char* rdmareg_last_error(void);

/* Lets this thread's long waits be interrupted, as by Ctrl-C. While it waits for the daemon, a
 * name, a stream, room or a completion, the library calls `check` about every 50 ms. If that
 * returns nonzero, the call ends as it would at its timeout, but with RDMAREG_CANCELLED. The
 * check runs under no lock and may call the library. NULL removes it. */
RDMAREG_API void rdmareg_set_interrupt_check(int (*check)(void* context), void* context);

/* Clients */

typedef struct rdmareg_client rdmareg_client;

enum { RDMAREG_CONNECT_DIRECT = 1 << 0 /* Ask for a verbs context of this client's own. */ };

typedef struct rdmareg_connect_options {
  size_t size;
  const char* directory; /* Of the sockets. Default: $RDMAREG_DIR, else /run/rdmareg/client. */
  uint32_t flags;
  uint32_t timeout_ms; /* For each call to the daemon. Default: 30 s. */
  uint64_t keep_count; /* Bounds on what RDMAREG_KEEP retains. Default: 4,096 registrations */
  uint64_t keep_bytes; /* and 16 GiB. */
} rdmareg_connect_options;

RDMAREG_API rdmareg_reason rdmareg_connect(const rdmareg_connect_options* options,
                                           rdmareg_client** client);
/* Ends all that the client holds, for good, and fails other threads' calls. Its leases turn stale;
 * their handles and memory last until they are released. */
RDMAREG_API void rdmareg_disconnect(rdmareg_client* client);
/* The same, with a result. A failure, such as RDMAREG_TIMEOUT or RDMAREG_DEVICE, means that the
 * daemon has not confirmed that the NIC has let go, so peers may still reach the memory. The client
 * is closed all the same, and a second call does nothing. */
RDMAREG_API rdmareg_reason rdmareg_shut_down(rdmareg_client* client);
/* Disconnects and frees the handle. Accepts NULL. */
RDMAREG_API void rdmareg_close(rdmareg_client* client);

/* Connects again if the connection has ended, then registers every stale lease again: the handles
 * stay, the keys change. Revoked leases stay revoked. Returns the first failure, having tried all;
 * a lease that failed stays stale, and another call tries it again. */
RDMAREG_API rdmareg_reason rdmareg_reconnect(rdmareg_client* client);

/* Fails if the connection has ended. Makes no system call. `epoch` may be NULL. */
RDMAREG_API rdmareg_reason rdmareg_client_epoch(rdmareg_client* client, uint64_t* epoch);

/* Registration */

typedef struct rdmareg_lease rdmareg_lease;

/* Remote write and atomic imply local write. */
enum {
  RDMAREG_ACCESS_LOCAL_WRITE = 1 << 0,
  RDMAREG_ACCESS_REMOTE_WRITE = 1 << 1,
  RDMAREG_ACCESS_REMOTE_READ = 1 << 2,
  RDMAREG_ACCESS_REMOTE_ATOMIC = 1 << 3
};

enum {
  /* The keys reach these bytes and no others. The default with remote write or atomic access. */
  RDMAREG_EXACT = 1 << 0,
  /* The keys may reach the whole allocation, so that more leases share one region. */
  RDMAREG_INEXACT = 1 << 1,
  /* A region of its own, shared with no other lease. */
  RDMAREG_EXCLUSIVE = 1 << 2,
  RDMAREG_RELAXED_ORDERING = 1 << 3,
  /* After release, a pointer's registration stays cached and its keys stay valid. */
  RDMAREG_KEEP = 1 << 4,
  /* Adds local write if the memory is writable. NULL options mean this flag alone. */
  RDMAREG_LOCAL_WRITE_IF_POSSIBLE = 1 << 5,
  /* Fail rather than stage memory that the NIC cannot reach. */
  RDMAREG_REQUIRE_DIRECT = 1 << 6,
  RDMAREG_FORCE_STAGING = 1 << 7,
  /* Allow staging with remote access, where a peer sees a copy that is stale until synced. */
  RDMAREG_ALLOW_STAGING = 1 << 8
};

typedef struct rdmareg_register_options {
  size_t size;
  uint32_t access;
  uint32_t flags;
  const char* const* devices; /* Default: one device, the nearest to the memory. */
  size_t device_count;
  const char* label; /* Shown to the operator. At most 128 bytes. */
} rdmareg_register_options;

/* Registers the memory at a pointer, from the client's cache if it can. */
RDMAREG_API rdmareg_reason rdmareg_register(rdmareg_client* client, const void* pointer,
                                            size_t length, const rdmareg_register_options* options,
                                            rdmareg_lease** lease);
/* Like rdmareg_register, but gives RDMAREG_NOT_FOUND where that would have to register. */
RDMAREG_API rdmareg_reason rdmareg_lookup(rdmareg_client* client, const void* pointer,
                                          size_t length, const rdmareg_register_options* options,
                                          rdmareg_lease** lease);
/* Registers a range of a dma-buf, or of a memfd sealed with F_SEAL_SHRINK. `fd` stays the
 * caller's, who may close it afterwards. */
RDMAREG_API rdmareg_reason rdmareg_register_fd(rdmareg_client* client, int fd, uint64_t offset,
                                               uint64_t length,
                                               const rdmareg_register_options* options,
                                               rdmareg_lease** lease);
/* Allocates and registers zeroed host memory, at the lease's `pointer`. Parts of it can be
 * registered by address. It is freed when all leases on it have been released. */
RDMAREG_API rdmareg_reason rdmareg_allocate(rdmareg_client* client, size_t length,
                                            const rdmareg_register_options* options,
                                            rdmareg_lease** lease);

typedef struct rdmareg_item {
  size_t size;
  const void* pointer; /* If NULL, the item is `fd` and `offset`. */
  uint64_t offset;
  uint64_t length;
  const rdmareg_register_options* options;
  int32_t fd;
  /* The results. */
  rdmareg_reason reason;
  rdmareg_lease* lease; /* NULL on failure. */
  const char* message;  /* Valid until this thread's next batch. */
} rdmareg_item;

/* Registers many ranges in few round trips. Each succeeds or fails by itself; the call returns the
 * first failure. */
RDMAREG_API rdmareg_reason rdmareg_register_batch(rdmareg_client* client, rdmareg_item* items,
                                                  size_t count);

/* Frees the handle, unless the result is RDMAREG_BUSY (operations are in flight). If this was the
 * region's last lease and is not kept, the NIC has let go on success. A stale or revoked lease is
 * released without complaint. Accepts NULL. */
RDMAREG_API rdmareg_reason rdmareg_release(rdmareg_lease* lease);
/* For destructors: always frees the handle. A busy lease ends when its operations have. It waits
 * for the daemon only if a peer could otherwise reach memory that the program may reuse. */
RDMAREG_API void rdmareg_release_deferred(rdmareg_lease* lease);
/* For garbage collectors: frees the handle, and does not wait for the daemon. Keep the memory until
 * `done`, which may be NULL, has been called: then the lease's operations have ended and no peer
 * can reach the memory through it. That happens once, on any thread, in this call or in a later one
 * on the same client. rdmareg_flush and rdmareg_disconnect wait for it; if the daemon does not
 * answer the latter, `done` is never called. */
RDMAREG_API void rdmareg_release_async(rdmareg_lease* lease, void (*done)(void* context),
                                       void* context);
/* Releases many leases in few round trips, and sets to NULL those that were not busy. Returns the
 * first failure. */
RDMAREG_API rdmareg_reason rdmareg_release_batch(rdmareg_lease** leases, size_t count);

/* Leases */

enum {
  RDMAREG_PATH_DMABUF = 1,
  RDMAREG_PATH_MEMFD = 2,
  RDMAREG_PATH_STAGED = 3,  /* The keys reach a copy in host memory; the library copies. */
  RDMAREG_PATH_IN_PLACE = 4 /* Direct mode registered the pointer itself. */
};

typedef struct rdmareg_lease_info {
  size_t size;
  uint64_t length;
  void* pointer;   /* Of the first byte; NULL for a descriptor's lease. */
  uint64_t epoch;  /* Of the keys. */
  uint64_t id;     /* As the operator and events know it. Cached leases share one. */
  const char* why; /* Why it took that path. Lasts as long as the lease. */
  uint32_t path;   /* RDMAREG_PATH_* */
  uint32_t access; /* As granted. */
  uint32_t exact;  /* Nonzero if the keys reach no other bytes. */
  uint32_t device_count;
} rdmareg_lease_info;

/* A run of a lease's bytes under one pair of keys. This struct never grows. */
typedef struct rdmareg_segment {
  uint64_t address; /* Opaque: for work requests and peers, not a pointer. */
  uint64_t length;
  uint32_t lkey;
  uint32_t rkey;
} rdmareg_segment;

/* RDMAREG_OK while the keys are live, else RDMAREG_STALE or RDMAREG_REVOKED. It makes no system
 * call unless the daemon has revoked something. */
RDMAREG_API rdmareg_reason rdmareg_lease_check(const rdmareg_lease* lease);
/* Says that the memory of a staged lease has been freed or moved, or is about to be. Waits for a
 * copy that is running; from then on the library never touches that memory, and whatever would
 * have to fails as RDMAREG_STALE. Other leases hold their memory, and are unaffected. The handle
 * must still be released. */
RDMAREG_API rdmareg_reason rdmareg_lease_invalidate(rdmareg_lease* lease);
/* Works on stale and revoked leases too. */
RDMAREG_API rdmareg_reason rdmareg_lease_get_info(const rdmareg_lease* lease,
                                                  rdmareg_lease_info* info);
/* The name of the lease's device number `index`, and the id of its region there. Either result
 * may be NULL. The name lasts as long as the process. */
RDMAREG_API rdmareg_reason rdmareg_lease_device(const rdmareg_lease* lease, size_t index,
                                                const char** name, uint64_t* region);
/* Writes up to `capacity` segments, in order, and sets `count` to how many there are. `device` may
 * be NULL if the lease has only one. Fails unless the keys are live. */
RDMAREG_API rdmareg_reason rdmareg_lease_segments(const rdmareg_lease* lease, const char* device,
                                                  rdmareg_segment* segments, size_t capacity,
                                                  size_t* count);
/* The same for the usual lease of one segment; RDMAREG_MISMATCH if there are more. */
RDMAREG_API rdmareg_reason rdmareg_lease_segment(const rdmareg_lease* lease, const char* device,
                                                 rdmareg_segment* segment);

/* Keeps host memory that the library mapped for a lease from being unmapped, even after release:
 * for languages whose views of it can outlive the lease. RDMAREG_UNSUPPORTED for other memory.
 * `writable` may be NULL. */
typedef struct rdmareg_memory_hold rdmareg_memory_hold;
RDMAREG_API rdmareg_reason rdmareg_hold_memory(const rdmareg_lease* lease,
                                               rdmareg_memory_hold** hold, int* writable);
RDMAREG_API void rdmareg_memory_hold_free(rdmareg_memory_hold* hold);

/* The client's cache */

typedef struct rdmareg_statistics {
  size_t size;
  uint64_t hits;      /* Registrations and lookups by pointer that the cache served. */
  uint64_t misses;    /* Those that it did not. */
  uint64_t evictions; /* Kept registrations dropped by the bounds or by a flush. */
  uint64_t registrations;
  uint64_t kept_count;
  uint64_t kept_bytes;
} rdmareg_statistics;

RDMAREG_API rdmareg_reason rdmareg_get_statistics(rdmareg_client* client,
                                                  rdmareg_statistics* statistics);
/* Stops keeping all that RDMAREG_KEEP has retained, and waits for the releases that were sent
 * without waiting or that timed out. What is in use ends with its last lease. */
RDMAREG_API rdmareg_reason rdmareg_flush(rdmareg_client* client);

/* Events */

enum {
  /* `device` is the NIC whose loss ended the lease. It is empty for any other cause, such as the
   * operator. */
  RDMAREG_EVENT_LEASE_REVOKED = 1,
  RDMAREG_EVENT_PORT_DOWN = 2,
  RDMAREG_EVENT_PORT_UP = 3,
  RDMAREG_EVENT_GID_CHANGED = 4,
  RDMAREG_EVENT_DEVICE_ADDED = 5,
  RDMAREG_EVENT_DEVICE_REMOVED = 6,
  RDMAREG_EVENT_DEVICE_FAILED = 7,
  RDMAREG_EVENT_ENDPOINT_FAILED = 8,
  RDMAREG_EVENT_EVENTS_LOST = 9,
  /* The lease's keys on `device` died with that NIC. Its keys on the others still work. */
  RDMAREG_EVENT_PLACEMENT_LOST = 10,
  /* See rdmareg_name_watch. `message` is the name, and `id` its version, or 0 if none is whole. */
  RDMAREG_EVENT_NAME_CHANGED = 13,
  /* Kinds from 1000 on come from the library. */
  RDMAREG_EVENT_DISCONNECTED = 1000, /* All keys are dead: see rdmareg_reconnect. */
  RDMAREG_EVENT_RECONNECTED = 1001,  /* `id` is the epoch. Peers need the new keys. */
  /* For these, `id` is that of a peer which this client dialled, or 0 for one that dialled it. */
  RDMAREG_EVENT_PEER_LOST = 1002,
  RDMAREG_EVENT_PEER_CONNECTED = 1003, /* Again, after it was lost. */
  RDMAREG_EVENT_RAIL_DOWN = 1004,
  RDMAREG_EVENT_RAIL_UP = 1005, /* After it had failed. */
  RDMAREG_EVENT_TCP_FALLBACK = 1006
};

typedef struct rdmareg_event {
  uint32_t kind;
  uint32_t port;
  uint64_t id; /* Of the lease or endpoint. */
  const char* device;
  const char* message;
} rdmareg_event;

/* `event` lasts for the call. The handler may call the library, except to close the client. */
typedef void (*rdmareg_event_handler)(const rdmareg_event* event, void* context);

/* A descriptor that polls readable when rdmareg_process_events has work. It belongs to the client
 * and stays the same across reconnects. */
RDMAREG_API rdmareg_reason rdmareg_event_fd(rdmareg_client* client, int* fd);
/* Passes the pending events to `handler`, which may be NULL. Does not wait for any. */
RDMAREG_API rdmareg_reason rdmareg_process_events(rdmareg_client* client,
                                                  rdmareg_event_handler handler, void* context);

/* Devices, quota and what the host can do */

typedef struct rdmareg_port {
  uint32_t number;
  uint32_t active;
  uint32_t mtu;           /* Bytes. */
  const char* link_layer; /* "ethernet" or "infiniband". */
  const char* interface;
  const char* const* addresses;
  size_t address_count;
  uint32_t speed_mbps; /* 0 if unknown. */
} rdmareg_port;

typedef struct rdmareg_device {
  const char* name;
  const char* provider;
  const char* health; /* "healthy", "down", "degraded" or "failed". */
  const char* pci_address;
  uint64_t max_region_bytes;
  int32_t numa_node; /* -1 if unknown. */
  uint32_t draining;
  uint32_t dmabuf; /* It can register a dma-buf. */
  uint32_t direct; /* Its provider can serve direct mode. */
  const rdmareg_port* const* ports;
  size_t port_count;
  uint64_t guid;      /* The system image GUID, which all functions of one card share. */
  uint32_t gpudirect; /* It can move the bytes of a GPU's dma-buf. Software NICs cannot. */
} rdmareg_device;

typedef struct rdmareg_skipped_device {
  const char* name;
  const char* why;
} rdmareg_skipped_device;

typedef struct rdmareg_usage {
  const char* resource; /* Its key in the daemon's configuration, such as "bytes". */
  uint64_t used;
  uint64_t limit;
} rdmareg_usage;

typedef struct rdmareg_description {
  const char* release; /* The daemon's. */
  const char* tenant;
  uint64_t epoch;
  const rdmareg_device* const* devices; /* The first is the default. */
  size_t device_count;
  const rdmareg_skipped_device* const* skipped;
  size_t skipped_count;
  const rdmareg_usage* const* usage;
  size_t usage_count;
  uint32_t direct_allowed;
} rdmareg_description;

/* The devices that this client may use and its tenant's quota. If `near` is a PCI address, the
 * devices come nearest to it first. */
RDMAREG_API rdmareg_reason rdmareg_describe(rdmareg_client* client, const char* near,
                                            const rdmareg_description** description);
RDMAREG_API void rdmareg_description_free(const rdmareg_description* description);

typedef struct rdmareg_host {
  const char* directory;             /* Where the daemon's sockets were sought. */
  const rdmareg_description* daemon; /* NULL if it could not be reached... */
  const char* message;               /* ...and then, why. */
  rdmareg_reason reason;
  uint32_t memfd;   /* This process can make sealed memfds... */
  uint32_t udmabuf; /* ...turn them into dma-bufs... */
  uint32_t cuda;    /* ...and open an NVIDIA... */
  uint32_t hip;     /* ...or an AMD GPU. */
} rdmareg_host;

/* Says what this host can do for this process. Succeeds without a daemon too. */
RDMAREG_API rdmareg_reason rdmareg_probe(const rdmareg_connect_options* options,
                                         const rdmareg_host** host);
RDMAREG_API void rdmareg_host_free(const rdmareg_host* host);

#ifdef __cplusplus
}
#endif

#endif /* RDMAREG_CORE_H_ */
