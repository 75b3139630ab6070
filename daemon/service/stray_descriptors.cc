#include "daemon/service/stray_descriptors.h"

#include <sys/socket.h>
#include <sys/syscall.h>

#include <cerrno>
#include <map>
#include <utility>

#include "absl/synchronization/mutex.h"
#include "base/packet.h"
#include "daemon/support/error.h"

namespace rdmareg {
namespace {

struct Guarded {
  absl::Mutex mu;
  std::map<uint64_t, std::shared_ptr<Tenant>> tenants ABSL_GUARDED_BY(mu);  // By socket cookie.
};

Guarded& guarded() {
  static auto* const instance = new Guarded;
  return *instance;
}

// The same for all duplicates of a socket, and never reused.
uint64_t CookieOf(int socket) {
  uint64_t cookie = 0;
  socklen_t size = sizeof cookie;
  getsockopt(socket, SOL_SOCKET, SO_COOKIE, &cookie, &size);
  return cookie;
}

std::shared_ptr<Tenant> TenantOf(int socket) {
  const uint64_t cookie = CookieOf(socket);
  Guarded& all = guarded();
  absl::MutexLock lock(&all.mu);
  const auto entry = all.tenants.find(cookie);
  return entry == all.tenants.end() ? nullptr : entry->second;
}

void Dispose(int socket, std::vector<UniqueFd> fds) {
  const std::shared_ptr<Tenant> tenant = TenantOf(socket);
  if (!tenant) {
    for (UniqueFd& fd : fds) CloseRefused(std::move(fd));
    return;
  }
  tenant->NoteRefusal(0, "frame",
                      Error(Reason::kProtocol, "descriptors came on rpc.sock; use fd.sock"));
  tenant->Discard(std::move(fds));
}

}  // namespace

StrayDescriptorGuard::StrayDescriptorGuard(const std::shared_ptr<const PeerSocket>& connection)
    : cookie_(CookieOf(connection->socket.get())) {
  Guarded& all = guarded();
  absl::MutexLock lock(&all.mu);
  all.tenants[cookie_] = connection->state->tenant;
}

StrayDescriptorGuard::~StrayDescriptorGuard() {
  Guarded& all = guarded();
  absl::MutexLock lock(&all.mu);
  all.tenants.erase(cookie_);
}

}  // namespace rdmareg

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
extern "C" ssize_t recvmsg(int socket, msghdr* message, int flags) {
  if (message->msg_control != nullptr) return syscall(SYS_recvmsg, socket, message, flags);

  rdmareg::PacketControl control;
  msghdr roomy = *message;
  roomy.msg_control = &control;
  roomy.msg_controllen = sizeof control;
  const ssize_t size = syscall(SYS_recvmsg, socket, &roomy, flags | MSG_CMSG_CLOEXEC);
  if (size < 0) return size;
  message->msg_namelen = roomy.msg_namelen;
  message->msg_flags = roomy.msg_flags;

  std::vector<rdmareg::UniqueFd> fds = rdmareg::OwnDescriptors(roomy);
  if (fds.empty()) return size;
  rdmareg::Dispose(socket, std::move(fds));
  errno = ECONNRESET;
  return -1;
}
