/* Endpoints, transfers and direct mode. Include <rdmareg.h>; the conventions are those of core.h.
 * A `timeout_ms` of 0 means the client's timeout. */
#ifndef RDMAREG_TRANSFER_H_
#define RDMAREG_TRANSFER_H_

#include "rdmareg/core.h"

#ifdef __cplusplus
extern "C" {
#endif

/* What peers exchange */

enum { RDMAREG_RC = 0, RDMAREG_UC = 1 };

/* All that one side of a connection must know of the other. For a plain verbs peer, fill in what
 * is known and leave the rest 0. */
typedef struct rdmareg_address {
  size_t size;
  uint8_t gid[16]; /* On RoCE the IP address, with IPv4 as ::ffff:a.b.c.d. */
  uint32_t qp_number;
  uint32_t psn; /* Of the first packet that this side sends. */
  uint32_t mtu; /* Bytes. */
  uint32_t lid;
  uint32_t transport;
  uint32_t read_depth; /* How many reads and atomics it serves at once: max_dest_rd_atomic. */
  uint64_t epoch;
} rdmareg_address;

/* Sets the GID from an IPv4 or IPv6 address. */
RDMAREG_API rdmareg_reason rdmareg_address_set_ip(rdmareg_address* address, const char* ip);
/* Sets `length` to that of the serial form, and writes it unless `bytes` is NULL. RDMAREG_RANGE if
 * it does not fit. */
RDMAREG_API rdmareg_reason rdmareg_address_serialize(const rdmareg_address* address, void* bytes,
                                                     size_t capacity, size_t* length);
/* RDMAREG_VERSION if the bytes are from a newer release, RDMAREG_INVALID if they are damaged. */
RDMAREG_API rdmareg_reason rdmareg_address_parse(const void* bytes, size_t length,
                                                 rdmareg_address* address);

/* A remote descriptor: a peer's memory, as operations name it. Immutable, and of no client. */
typedef struct rdmareg_remote rdmareg_remote;

typedef struct rdmareg_remote_info {
  size_t size;
  uint64_t length;
  uint64_t epoch; /* 0 for a plain verbs peer's memory, as is `path`. */
  uint32_t path;
  uint32_t access;
  const rdmareg_segment* segments; /* Without lkeys. They last as long as the descriptor. */
  size_t segment_count;
} rdmareg_remote_info;

/* Describes a lease for peers. `device` may be NULL if the lease has only one. */
RDMAREG_API rdmareg_reason rdmareg_remote_from_lease(const rdmareg_lease* lease, const char* device,
                                                     rdmareg_remote** remote);
/* Describes a plain verbs peer's memory. */
RDMAREG_API rdmareg_reason rdmareg_remote_from_segments(const rdmareg_segment* segments,
                                                        size_t count, uint32_t access,
                                                        rdmareg_remote** remote);
/* These two work as they do for an address. */
RDMAREG_API rdmareg_reason rdmareg_remote_serialize(const rdmareg_remote* remote, void* bytes,
                                                    size_t capacity, size_t* length);
RDMAREG_API rdmareg_reason rdmareg_remote_parse(const void* bytes, size_t length,
                                                rdmareg_remote** remote);
RDMAREG_API rdmareg_reason rdmareg_remote_get_info(const rdmareg_remote* remote,
                                                   rdmareg_remote_info* info);
/* Operations that were posted with it are not affected. Accepts NULL. */
RDMAREG_API void rdmareg_remote_free(rdmareg_remote* remote);

/* Completion queues */

typedef struct rdmareg_queue rdmareg_queue;

enum {
  RDMAREG_OP_WRITE = 1,
  RDMAREG_OP_WRITE_IMMEDIATE = 2,
  RDMAREG_OP_READ = 3,
  RDMAREG_OP_SEND = 4,
  RDMAREG_OP_SEND_IMMEDIATE = 5,
  RDMAREG_OP_RECEIVE = 6,
  RDMAREG_OP_COMPARE_SWAP = 7,
  RDMAREG_OP_FETCH_ADD = 8
};

enum {
  RDMAREG_COMPLETION_IMMEDIATE = 1 << 0, /* `immediate` is set. */
  RDMAREG_COMPLETION_BY_WRITE = 1 << 1   /* A peer's write with immediate used up this receive. */
};

/* The end of an operation: the NIC has let go of its memory. This struct never grows. */
typedef struct rdmareg_completion {
  uint64_t tag;
  uint64_t endpoint;   /* Its id. */
  uint64_t bytes;      /* Moved or received. */
  const char* message; /* On failure, the cause and the remedy. Lasts as long as the process. */
  rdmareg_reason reason;
  uint32_t opcode;
  uint32_t flags;
  uint32_t immediate;
  uint64_t reserved[2];
} rdmareg_completion;

/* A queue for endpoints to share. It cannot overflow: when it is full they wait. `entries` is at
 * most 65,536; 0 means 1,024. */
RDMAREG_API rdmareg_reason rdmareg_queue_create(rdmareg_client* client, uint32_t entries,
                                                rdmareg_queue** queue);
/* Frees the handle. Endpoints that use the queue keep it alive. Accepts NULL. */
RDMAREG_API void rdmareg_queue_close(rdmareg_queue* queue);

/* Takes up to `capacity` completions, without waiting for operations to end. It does wait while it
 * copies staged bytes to a GPU, or finishes a deferred release. If the connection has ended,
 * operations complete with that reason, and after the last of them the call fails with it. */
RDMAREG_API rdmareg_reason rdmareg_queue_poll(rdmareg_queue* queue, rdmareg_completion* completions,
                                              size_t capacity, size_t* count);
/* The same, but it never blocks, in the sense of rdmareg_try_post. It copies staged host memory
 * with the CPU, and flushes a GPU that needs it. It leaves deferred releases to the next call on
 * the queue that may block. If the next completion needs a copy to a GPU, which cannot be so for an
 * operation of rdmareg_try_post, it gives RDMAREG_BUSY: take that one with rdmareg_queue_poll. */
RDMAREG_API rdmareg_reason rdmareg_queue_try_poll(rdmareg_queue* queue,
                                                  rdmareg_completion* completions, size_t capacity,
                                                  size_t* count);
/* Like rdmareg_queue_poll, but waits for at least one, or gives RDMAREG_TIMEOUT. With a
 * `capacity` of 0 it waits in the same way, and takes none. */
RDMAREG_API rdmareg_reason rdmareg_queue_wait(rdmareg_queue* queue, rdmareg_completion* completions,
                                              size_t capacity, size_t* count, uint32_t timeout_ms);
/* A descriptor for epoll, which belongs to the queue. When it is readable, poll the queue until
 * that gives nothing. */
RDMAREG_API rdmareg_reason rdmareg_queue_fd(rdmareg_queue* queue, int* fd);

/* Endpoints */

typedef struct rdmareg_endpoint rdmareg_endpoint;

/* For these settings 0 is a value, so they count only if their bit is in `given`. */
enum {
  RDMAREG_GIVEN_GID_INDEX = 1 << 0,
  RDMAREG_GIVEN_PKEY = 1 << 1,
  RDMAREG_GIVEN_PSN = 1 << 2,
  RDMAREG_GIVEN_TRAFFIC_CLASS = 1 << 3,
  RDMAREG_GIVEN_SERVICE_LEVEL = 1 << 4,
  RDMAREG_GIVEN_RETRIES = 1 << 5,
  RDMAREG_GIVEN_RNR_RETRIES = 1 << 6
};

typedef struct rdmareg_endpoint_options {
  size_t size;
  const char* device;        /* A device's name, an IP address or a network interface. */
  const rdmareg_lease* near; /* The device is to be one on which this lease has keys. */
  rdmareg_queue* queue;      /* Default: a queue of its own. */
  const char* subnet;        /* Such as "10.1.0.0/16": the GID is to lie in it. */
  const char* label;         /* Shown to the operator. At most 128 bytes. */
  uint32_t transport;
  uint32_t port;
  uint32_t mtu;             /* Bytes. Default: the port's. */
  uint32_t hop_limit;       /* Default: 64. */
  uint32_t ack_timeout_us;  /* For each try, rounded up. Default: 268 ms. */
  uint32_t rnr_delay_us;    /* A peer's wait when no receive is posted. Default: 82 ms. */
  uint32_t send_entries;    /* Pieces of local memory in flight. Default: 2,048. */
  uint32_t receive_entries; /* Default: 256. */
  uint32_t given;
  uint32_t gid_index;
  uint32_t pkey;
  uint32_t psn; /* Default: random. */
  uint32_t traffic_class;
  uint32_t service_level;
  uint32_t retries;     /* Up to 7, the default. */
  uint32_t rnr_retries; /* Up to 6, the default; 7 means without end. */
} rdmareg_endpoint_options;

enum {
  RDMAREG_ENDPOINT_UNCONNECTED = 0,
  RDMAREG_ENDPOINT_CONNECTED = 1,
  RDMAREG_ENDPOINT_FAILED = 2
};

typedef struct rdmareg_endpoint_info {
  size_t size;
  uint64_t id;         /* As completions, events and the operator know it. */
  const char* device;  /* Lasts as long as the process. */
  const char* failure; /* Why it has failed. Valid until this thread's next query. */
  rdmareg_reason failure_reason;
  uint32_t state;
  uint32_t port;
  uint32_t gid_index;
  uint32_t path_mtu;    /* Once connected: the smaller of the two sides'. */
  uint32_t max_gather;  /* Slices in a send or receive. */
  uint32_t max_message; /* Bytes in a send or receive. */
  uint32_t send_entries;
  uint32_t receive_entries;
} rdmareg_endpoint_info;

/* It takes receives at once, and other operations once connected. It ends with the connection to
 * the daemon: after a reconnect, make another. */
RDMAREG_API rdmareg_reason rdmareg_endpoint_create(rdmareg_client* client,
                                                   const rdmareg_endpoint_options* options,
                                                   rdmareg_endpoint** endpoint);
/* Ends the endpoint and fails other threads' calls on it. Its operations complete as flushed. If
 * the daemon does not answer, the call fails and the operations keep their leases: call again. */
RDMAREG_API rdmareg_reason rdmareg_endpoint_shut_down(rdmareg_endpoint* endpoint);
/* Shuts it down and frees the handle. Accepts NULL. If the daemon does not answer, the operations
 * complete as RDMAREG_TIMEOUT, and the NIC may still use their memory. */
RDMAREG_API void rdmareg_endpoint_close(rdmareg_endpoint* endpoint);

RDMAREG_API rdmareg_reason rdmareg_endpoint_address(rdmareg_endpoint* endpoint,
                                                    rdmareg_address* address);
/* Both sides connect, each with the other's address. An endpoint that is connected or has failed
 * is reset first. */
RDMAREG_API rdmareg_reason rdmareg_endpoint_connect(rdmareg_endpoint* endpoint,
                                                    const rdmareg_address* peer);
/* Flushes its operations and leaves it unconnected. Its address stays, unless the GID has gone. */
RDMAREG_API rdmareg_reason rdmareg_endpoint_reset(rdmareg_endpoint* endpoint);
/* Asks the daemon. */
RDMAREG_API rdmareg_reason rdmareg_endpoint_query(rdmareg_endpoint* endpoint,
                                                  rdmareg_endpoint_info* info);
/* A new handle on the queue that its completions go to. */
RDMAREG_API rdmareg_reason rdmareg_endpoint_queue(rdmareg_endpoint* endpoint,
                                                  rdmareg_queue** queue);

/* Operations. A call that fails has posted nothing. After one that succeeds there is one
 * completion, and the leases are busy until then. An operation that fails takes its endpoint with
 * it; one that is cancelled does not.
 *
 * Posting and polling allocate no memory, once a queue has had as many operations of that size in
 * flight before. Operations of more than 64 pieces are the exception. */

/* This struct never grows. */
typedef struct rdmareg_slice {
  rdmareg_lease* lease;
  uint64_t offset;
  uint64_t length;
} rdmareg_slice;

enum {
  RDMAREG_POST_UNSIGNALLED = 1 << 0, /* No completion, unless it fails. */
  RDMAREG_POST_SOLICITED = 1 << 1,
  RDMAREG_POST_FENCE = 1 << 2, /* Starts only after earlier reads and atomics have ended. */
  RDMAREG_POST_WAIT = 1 << 3,  /* Wait for room in the queue, rather than give RDMAREG_BUSY. */
  /* Return before the NIC has the receive. For when enough others are posted already. */
  RDMAREG_POST_LAZY = 1 << 4,
  /* `remote_address` and `rkey` name the peer's memory, in place of `remote` and `remote_offset`.
   * Only the peer's NIC can check them, so a wrong one fails the endpoint. */
  RDMAREG_POST_RAW_REMOTE = 1 << 5
};

typedef struct rdmareg_operation {
  size_t size;
  uint32_t opcode;
  uint32_t flags;
  uint64_t tag;
  /* Gathered from or scattered to, in order. None makes an operation of no bytes. An atomic takes
   * one slice of 8 bytes, which receives the old value. */
  const rdmareg_slice* local;
  size_t local_count;
  const rdmareg_remote* remote;
  uint64_t remote_offset;
  uint64_t operand; /* What to compare with, or to add. */
  uint64_t swap;
  void* stream; /* A CUDA or HIP stream and event to wait for before GPU memory is touched. */
  void* event;
  uint32_t immediate;
  uint32_t timeout_ms;
  uint64_t remote_address; /* With RDMAREG_POST_RAW_REMOTE: within one of the peer's segments. */
  uint32_t rkey;
  uint32_t reserved; /* Must be 0. */
} rdmareg_operation;

/* Unless it is lazy, a receive succeeds only once the NIC has it. If that wait times out or is
 * interrupted, the receive is withdrawn, and its leases stay busy until the daemon has passed it
 * and the earlier receives have ended. Should the daemon have been handing it to the NIC at that
 * very moment, a message that lands in it is still reported by a completion. */
RDMAREG_API rdmareg_reason rdmareg_post(rdmareg_endpoint* endpoint,
                                        const rdmareg_operation* operation);

/* Posts all of the operations, in order and with one doorbell, or none of them. Each has its own
 * completion. They must fit the endpoint's queues together, and have the same `size`. The first
 * one's RDMAREG_POST_WAIT and `timeout_ms` count for the whole call. Receives are lazy. */
RDMAREG_API rdmareg_reason rdmareg_post_batch(rdmareg_endpoint* endpoint,
                                              const rdmareg_operation* operations, size_t count);

/* Like rdmareg_post_batch, but it never blocks: it does not call the daemon or wait for it, does
 * not wait for a GPU, and takes only locks that no thread holds while it waits.
 * - RDMAREG_BUSY means that there is no room yet, or that a fence must first let staged bytes
 *   arrive. Poll, and try again.
 * - Staged host memory is copied with the CPU: here if it is sent, else when the completion is
 * taken.
 * - RDMAREG_POST_WAIT, a stream, an event and staged GPU memory give RDMAREG_UNSUPPORTED.
 * - If a lease was revoked and the library has not heard yet, the completion says so, and the
 *   endpoint fails. */
RDMAREG_API rdmareg_reason rdmareg_try_post(rdmareg_endpoint* endpoint,
                                            const rdmareg_operation* operations, size_t count);

/* Pages of one lease, and where each is in the peer's memory. This struct never grows. */
typedef struct rdmareg_pages {
  rdmareg_lease* lease;
  const rdmareg_remote* remote;
  const uint64_t* local_offsets;
  const uint64_t* remote_offsets;
  const uint64_t* lengths; /* If NULL, each page has `page_bytes`. */
  uint64_t page_bytes;
  size_t count;
} rdmareg_pages;

#define RDMAREG_MAX_NOTICE 4096

typedef struct rdmareg_transfer {
  size_t size;
  uint32_t opcode; /* RDMAREG_OP_WRITE or RDMAREG_OP_READ. */
  uint32_t flags;
  uint64_t tag;
  const rdmareg_pages* lists;
  size_t list_count;
  /* Unless NULL, bytes that follow all the data as a send, into the peer's next receive. */
  const void* notice;
  size_t notice_length;
  void* stream;
  void* event;
  uint32_t timeout_ms;
  uint32_t reserved; /* Must be 0. */
} rdmareg_transfer;

/* Moves lists of pages as one operation. The call waits for room, and returns once the last page
 * is queued. If its time runs out or it is interrupted with only some queued, the call succeeds and
 * the completion says RDMAREG_TIMEOUT or RDMAREG_CANCELLED. So it is with a long rdmareg_post. */
RDMAREG_API rdmareg_reason rdmareg_post_transfer(rdmareg_endpoint* endpoint,
                                                 const rdmareg_transfer* transfer);

/* Withdraws what the NIC has not yet been given of the operations with this tag, other than
 * receives. Each still completes: as RDMAREG_CANCELLED, unless it was too late. */
RDMAREG_API rdmareg_reason rdmareg_cancel(rdmareg_endpoint* endpoint, uint64_t tag);

/* Waits for the endpoint's completion with this tag, and leaves the others in the queue. Success
 * means that there is one: see its `reason`. RDMAREG_NOT_FOUND if none is to come. */
RDMAREG_API rdmareg_reason rdmareg_await(rdmareg_endpoint* endpoint, uint64_t tag,
                                         rdmareg_completion* completion, uint32_t timeout_ms);

/* Direct mode */

struct ibv_context;
struct ibv_pd;

/* For a client that connected with RDMAREG_CONNECT_DIRECT: its own verbs context and protection
 * domain on a device, or on the default one if that is NULL. The keys of its leases work on the
 * queue pairs that it makes there, and registering a pointer that has no descriptor, such as heap
 * memory, then does so in place. Both belong to the client: destroy what was made in them before
 * closing or reconnecting it. */
RDMAREG_API rdmareg_reason rdmareg_direct_verbs(rdmareg_client* client, const char* device,
                                                struct ibv_context** context, struct ibv_pd** pd);

#ifdef __cplusplus
}
#endif

#endif /* RDMAREG_TRANSFER_H_ */
