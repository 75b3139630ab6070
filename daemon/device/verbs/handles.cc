#include "daemon/device/verbs/handles.h"

#include <fcntl.h>

#include <cerrno>
#include <cstdlib>
#include <system_error>

#include "daemon/support/log.h"

namespace rdmareg {
namespace {

// Without this a provider keeps its buffers when the kernel answers EIO for a NIC that has gone.
// libibverbs reads it once; setting it is safe only before there are threads.
[[gnu::constructor]] void FreeRemovedNicsObjects() {
  setenv("RDMAV_ALLOW_DISASSOC_DESTROY", "1", 1);
}

template <typename T>
void Destroy(int (*destroy)(T*), T* object, const char* what) {
  ibv_context* const context = object->context;
  const int error = CallDestroy(destroy, object).error;
  if (error == 0 || IsGone(context, error)) return;
  Log(Severity::kError, "cannot destroy a %s of %s: %s", what, context->device->name,
      std::generic_category().message(error));
}

}  // namespace

void VerbsDeleter::operator()(ibv_device** list) const { ibv_free_device_list(list); }
void VerbsDeleter::operator()(ibv_context* context) const { ibv_close_device(context); }
void VerbsDeleter::operator()(ibv_pd* pd) const { Destroy(ibv_dealloc_pd, pd, "domain"); }
void VerbsDeleter::operator()(ibv_cq* cq) const { Destroy(ibv_destroy_cq, cq, "completion queue"); }
void VerbsDeleter::operator()(ibv_qp* qp) const { Destroy(ibv_destroy_qp, qp, "queue pair"); }

void VerbsDeleter::operator()(ibv_comp_channel* channel) const {
  // The library still counts a queue that the kernel destroyed along with its device.
  channel->refcnt = 0;
  ibv_destroy_comp_channel(channel);
}

int ErrnoOf(int result) { return result == -1 ? errno : std::abs(result); }

bool IsGone(ibv_context* context, int error) {
  // Firmware failures can be EIO too, but only after removal is every call.
  ibv_port_attr port{};
  return error == EIO && ErrnoOf(ibv_query_port(context, 1, &port)) == EIO;
}

int SetNonBlocking(int fd) {
  return fcntl(fd, F_SETFL, fcntl(fd, F_GETFL) | O_NONBLOCK) == 0 ? 0 : errno;
}

unsigned AccessFlags(Access access) {
  static_assert(kLocalWrite == IBV_ACCESS_LOCAL_WRITE && kRemoteWrite == IBV_ACCESS_REMOTE_WRITE &&
                kRemoteRead == IBV_ACCESS_REMOTE_READ && kRemoteAtomic == IBV_ACCESS_REMOTE_ATOMIC);
  return access & kAllAccess;
}

}  // namespace rdmareg
