// Owners of libibverbs objects. Destruction may block in the driver.
#ifndef RDMAREG_DAEMON_DEVICE_VERBS_HANDLES_H_
#define RDMAREG_DAEMON_DEVICE_VERBS_HANDLES_H_

#include <infiniband/verbs.h>

#include <cerrno>
#include <memory>

#include "proto/access.h"

namespace rdmareg {

// Logs a failure.
struct VerbsDeleter {
  void operator()(ibv_device** list) const;
  void operator()(ibv_context* context) const;
  void operator()(ibv_pd* pd) const;
  void operator()(ibv_comp_channel* channel) const;
  void operator()(ibv_cq* cq) const;
  void operator()(ibv_qp* qp) const;
};

template <typename T>
using Verbs = std::unique_ptr<T, VerbsDeleter>;

// The errno value of a call's result. Most calls return it, some negate it, and some return -1.
int ErrnoOf(int result);

// Whether `error` came of the device's removal, with which the kernel destroys all of its objects.
bool IsGone(ibv_context* context, int error);

// Returns 0 or an errno value.
int SetNonBlocking(int fd);

unsigned AccessFlags(Access access);

struct Destroyed {
  int error;
  bool freed;  // The handle, which a failure can take with it.
};

// We have libibverbs treat EIO as success. But failing firmware gives EIO too, and the NIC may then
// still have the object, so this recovers the kernel's answer.
template <typename T>
Destroyed CallDestroy(int (*destroy)(T*), T* object) {
  errno = 0;
  const int error = ErrnoOf(destroy(object));
  return {.error = error == 0 && errno == EIO ? EIO : error, .freed = error == 0};
}

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_DEVICE_VERBS_HANDLES_H_
