/* Peers: transfers by host and port, over every NIC. Include <rdmareg.h>; the conventions are those
 * of core.h. A `timeout_ms` of 0 means the client's timeout.
 *
 * A server offers memory and takes notices. A peer is a connection to one server, and moves bytes
 * to and from its offers. While a client has either, the library runs a thread for it, and connects
 * to the daemon again by itself after a restart. */
#ifndef RDMAREG_PEERS_H_
#define RDMAREG_PEERS_H_

#include "rdmareg/transfer.h"

#ifdef __cplusplus
extern "C" {
#endif

enum {
  RDMAREG_PEER_NO_TCP = 1 << 0,  /* With no RDMA path, fail rather than move the bytes over TCP. */
  RDMAREG_PEER_INSECURE = 1 << 1 /* Let a server listen beyond loopback with no secret. */
};

typedef struct rdmareg_peer_options {
  size_t size;
  /* Both sides must have the same. Default: the contents of the file that $RDMAREG_SECRET_FILE
   * names, else none. White space at either end does not count. */
  const void* secret;
  size_t secret_length;
  uint32_t flags;
  uint32_t queue_pairs; /* For a dial: how many for each pair of NICs, up to 16. Default: 1. */
  uint32_t retry_ms;    /* For a dial: how long to keep trying if no server answers. */
  uint32_t reserved;    /* Must be 0. */
} rdmareg_peer_options;

/* Servers */

typedef struct rdmareg_server rdmareg_server;

/* `address` is "host:port", with an IPv6 host in brackets. Port 0 takes a free one. */
RDMAREG_API rdmareg_reason rdmareg_listen(rdmareg_client* client, const char* address,
                                          const rdmareg_peer_options* options,
                                          rdmareg_server** server);
/* Withdraws every offer and ends every connection. The notices in its queue can still be taken. */
RDMAREG_API rdmareg_reason rdmareg_server_shut_down(rdmareg_server* server);
/* Shuts it down and frees the handle. Accepts NULL. */
RDMAREG_API void rdmareg_server_close(rdmareg_server* server);
/* What to dial. It lasts as long as the handle. */
RDMAREG_API rdmareg_reason rdmareg_server_address(rdmareg_server* server, const char** address);

/* How a lookup is to present an offer's parts, in a language that tells these apart. */
enum { RDMAREG_OFFER_ONE = 0, RDMAREG_OFFER_LIST = 1, RDMAREG_OFFER_MAP = 2 };

typedef struct rdmareg_offer_options {
  size_t size;
  const char* const* keys; /* One for each lease, which makes the shape a map. */
  uint32_t shape;          /* Default: a list if there are several leases. */
  uint32_t access;         /* Remote read, remote write or both. Default: each lease's own. */
} rdmareg_offer_options;

/* Lets peers reach the bytes of these leases and no others, through regions of the offer's own on
 * every NIC. The leases are busy until it is withdrawn. A name or key has at most 255 bytes. */
RDMAREG_API rdmareg_reason rdmareg_server_offer(rdmareg_server* server, const char* name,
                                                rdmareg_lease* const* leases, size_t count,
                                                const rdmareg_offer_options* options);
/* On success no peer can reach the memory through the offer. After RDMAREG_TIMEOUT or
 * RDMAREG_DEVICE it has been withdrawn, but the daemon has not confirmed that the NIC has let go.
 */
RDMAREG_API rdmareg_reason rdmareg_server_withdraw(rdmareg_server* server, const char* name);

typedef struct rdmareg_notice {
  const void* data;
  size_t length;
  const char* peer; /* The address and port that it came from. */
} rdmareg_notice;

/* Takes the oldest notice, or gives RDMAREG_TIMEOUT. All the bytes of its transfer are in place. */
RDMAREG_API rdmareg_reason rdmareg_server_next_notice(rdmareg_server* server, uint32_t timeout_ms,
                                                      const rdmareg_notice** notice);
/* The same without waiting: `notice` is NULL if there is none. */
RDMAREG_API rdmareg_reason rdmareg_server_poll_notice(rdmareg_server* server,
                                                      const rdmareg_notice** notice);
RDMAREG_API void rdmareg_notice_free(const rdmareg_notice* notice);
/* A descriptor that polls readable while there is a notice, or the server has been shut down. It
 * belongs to the server. */
RDMAREG_API rdmareg_reason rdmareg_server_fd(rdmareg_server* server, int* fd);

/* Peers */

typedef struct rdmareg_peer rdmareg_peer;

/* Returns once there is a path for bytes. RDMAREG_DENIED means that the secrets differ. A
 * connection that is lost later is made again, and calls meanwhile give RDMAREG_PEER. */
RDMAREG_API rdmareg_reason rdmareg_dial(rdmareg_client* client, const char* address,
                                        const rdmareg_peer_options* options, rdmareg_peer** peer);
/* Ends the connection for good. Transfers that are under way end as RDMAREG_FLUSHED. */
RDMAREG_API rdmareg_reason rdmareg_peer_shut_down(rdmareg_peer* peer);
/* Shuts it down and frees the handle. Accepts NULL. */
RDMAREG_API void rdmareg_peer_close(rdmareg_peer* peer);

typedef struct rdmareg_offer {
  const char* const* keys; /* One for each part. They are empty unless the shape is a map. */
  size_t count;
  uint32_t shape;
} rdmareg_offer;

RDMAREG_API rdmareg_reason rdmareg_peer_lookup(rdmareg_peer* peer, const char* name,
                                               const rdmareg_offer** offer);
/* A remote descriptor of one part, for rdmareg_peer_post on the same peer. It stays good through
 * restarts of either daemon, and turns stale when the offer is withdrawn or its process ends. Free
 * it with rdmareg_remote_free; it may outlive `offer`. */
RDMAREG_API rdmareg_reason rdmareg_offer_remote(const rdmareg_offer* offer, size_t index,
                                                rdmareg_remote** remote);
RDMAREG_API void rdmareg_offer_free(const rdmareg_offer* offer);

typedef struct rdmareg_offer_list {
  const char* const* names;
  size_t count;
} rdmareg_offer_list;

RDMAREG_API rdmareg_reason rdmareg_peer_offers(rdmareg_peer* peer, const rdmareg_offer_list** list);
RDMAREG_API void rdmareg_offer_list_free(const rdmareg_offer_list* list);

typedef struct rdmareg_peer_transfer rdmareg_peer_transfer;

/* Starts a transfer, and waits only for its stream and event. It has no flags, and its tag is not
 * used. Its leases are busy until it has ended. Its notice is delivered at most once: after all of
 * its bytes, and after the transfers that were posted before it have ended. Transfers are not
 * otherwise ordered. A call that fails has started nothing. */
RDMAREG_API rdmareg_reason rdmareg_peer_post(rdmareg_peer* peer, const rdmareg_transfer* transfer,
                                             rdmareg_peer_transfer** started);

typedef struct rdmareg_transfer_result {
  size_t size;
  uint64_t bytes;      /* Those known to have been moved. */
  const char* message; /* On failure, the cause and the remedy. Lasts as long as the handle. */
  rdmareg_reason reason;
  uint32_t ended; /* Nothing else here is set until it has. */
} rdmareg_transfer_result;

/* Success means that it has ended: see the result's `reason`. If that is RDMAREG_OK, its bytes have
 * arrived, and its notice is in the server's queue. */
RDMAREG_API rdmareg_reason rdmareg_peer_transfer_wait(rdmareg_peer_transfer* transfer,
                                                      rdmareg_transfer_result* result,
                                                      uint32_t timeout_ms);
/* The same without waiting. */
RDMAREG_API rdmareg_reason rdmareg_peer_transfer_test(rdmareg_peer_transfer* transfer,
                                                      rdmareg_transfer_result* result);
/* It soon ends: as RDMAREG_CANCELLED with no notice delivered, unless that was too late. */
RDMAREG_API rdmareg_reason rdmareg_peer_transfer_cancel(rdmareg_peer_transfer* transfer);
/* Frees the handle. A transfer that has not ended goes on. Accepts NULL. */
RDMAREG_API void rdmareg_peer_transfer_free(rdmareg_peer_transfer* transfer);
/* An eventfd that counts the peer's transfers as they end. Read it, or watch it edge-triggered, and
 * then test them. It belongs to the peer. */
RDMAREG_API rdmareg_reason rdmareg_peer_fd(rdmareg_peer* peer, int* fd);

/* Sends a notice by itself, and waits until the server's queue has taken it. After RDMAREG_TIMEOUT
 * it has not been delivered, and never will be. */
RDMAREG_API rdmareg_reason rdmareg_peer_notify(rdmareg_peer* peer, const void* data, size_t length,
                                               uint32_t timeout_ms);

enum { RDMAREG_RAIL_RDMA = 1, RDMAREG_RAIL_TCP = 2 };
enum {
  RDMAREG_RAIL_UP = 1,
  RDMAREG_RAIL_DOWN = 2,
  RDMAREG_RAIL_IDLE = 3 /* A TCP rail that has been used, now that RDMA is back. */
};

typedef struct rdmareg_rail {
  uint32_t kind;
  uint32_t state;
  const char* device; /* These two are empty for TCP. */
  const char* peer_device;
  uint64_t bytes;      /* Moved so far. */
  const char* message; /* Why it is down, or why TCP is in use. */
} rdmareg_rail;

typedef struct rdmareg_peer_info {
  uint64_t id;                      /* As events know it. */
  const rdmareg_rail* const* rails; /* Those that are up, or have been. */
  size_t rail_count;
} rdmareg_peer_info;

RDMAREG_API rdmareg_reason rdmareg_peer_describe(rdmareg_peer* peer,
                                                 const rdmareg_peer_info** info);
RDMAREG_API void rdmareg_peer_info_free(const rdmareg_peer_info* info);

#ifdef __cplusplus
}
#endif

#endif /* RDMAREG_PEERS_H_ */
