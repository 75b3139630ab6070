/* New versions of a name, updates in place, and holds. Include <rdmareg.h>; the conventions are
 * those of core.h. A `timeout_ms` of 0 means the client's timeout. */
#ifndef RDMAREG_UPDATE_H_
#define RDMAREG_UPDATE_H_

#include "rdmareg/names.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Learning of new versions */

/* Waits until the name stands for a whole version other than `seen`, which may be 0. The name need
 * not exist yet. The listing has that one name. */
RDMAREG_API rdmareg_reason rdmareg_name_wait(rdmareg_client* client, const char* name,
                                             uint64_t seen, uint32_t timeout_ms,
                                             const rdmareg_name_listing** listing);
/* Asks for RDMAREG_EVENT_NAME_CHANGED: now, after each reconnect, and whenever the name is
 * committed, updated or ended. It need not exist. A client can watch 128 names. */
RDMAREG_API rdmareg_reason rdmareg_name_watch(rdmareg_client* client, const char* name);
RDMAREG_API rdmareg_reason rdmareg_name_unwatch(rdmareg_client* client, const char* name);

/* Locks. A lock covers all parts of a name, and is taken through a lease on any of them. It
 * excludes other threads as it does other processes, so a thread that has one must not take a
 * second. It lasts through a restart of the daemon, and ends with its process. */

typedef struct rdmareg_lock rdmareg_lock;

enum {
  RDMAREG_LOCK_READ = 0,
  /* Begins an update in place: the stamp is zero, and the name is incomplete until the unlock. The
   * lease must be writable. */
  RDMAREG_LOCK_WRITE = 1,
  /* The same, with a promise to write every byte, so that the name may be incomplete already. */
  RDMAREG_LOCK_REWRITE = 2
};

/* RDMAREG_STALE if the name is incomplete, which means that an update failed. */
RDMAREG_API rdmareg_reason rdmareg_name_lock(const rdmareg_lease* lease, uint32_t mode,
                                             uint32_t timeout_ms, rdmareg_lock** lock);

typedef struct rdmareg_lock_info {
  size_t size;
  uint64_t version;     /* That was in the memory. After an update, the one that it made. */
  const void* metadata; /* As it was when the lock was taken. It lasts as long as the handle. */
  size_t metadata_length;
} rdmareg_lock_info;

RDMAREG_API rdmareg_reason rdmareg_lock_get_info(const rdmareg_lock* lock, rdmareg_lock_info* info);

enum {
  RDMAREG_UNLOCK_FINISHED = 0,  /* A writer's update makes a new version. */
  RDMAREG_UNLOCK_UNCHANGED = 1, /* It wrote nothing, so the name is as it was. */
  RDMAREG_UNLOCK_ABANDONED = 2  /* It leaves the name incomplete. */
};

typedef struct rdmareg_unlock_options {
  size_t size;
  /* The GPU work that uses the lease's part. With neither, its GPU's default stream. For the work
   * on other GPUs' parts, call rdmareg_sync first. */
  void* stream;
  void* event;
  const void* metadata; /* Unless NULL, that of the new version. */
  size_t metadata_length;
  uint32_t outcome;
  uint32_t timeout_ms;
} rdmareg_unlock_options;

/* Waits for the holder's GPU work, and lets go. After a failure the lock is still held: a writer
 * whose daemon has restarted can reconnect and call this again. An abandoned lock always ends. */
RDMAREG_API rdmareg_reason rdmareg_unlock(rdmareg_lock* lock,
                                          const rdmareg_unlock_options* options);
/* If the lock is still held, this waits for all work on its GPU and abandons it. Accepts NULL. */
RDMAREG_API void rdmareg_lock_free(rdmareg_lock* lock);

/* Holds */

/* Keeps a committed name's time limit from running, as a lease does. It has no keys, and lasts
 * through the end of the lease, of the client and of the daemon, until it is freed or the process
 * ends. It does not keep the name from being removed, replaced or revoked. */
typedef struct rdmareg_hold rdmareg_hold;
RDMAREG_API rdmareg_reason rdmareg_name_hold(const rdmareg_lease* lease, rdmareg_hold** hold);
RDMAREG_API void rdmareg_hold_free(rdmareg_hold* hold);

#ifdef __cplusplus
}
#endif

#endif /* RDMAREG_UPDATE_H_ */
