#include "client/wire/dial.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <cerrno>
#include <climits>
#include <cstdlib>

#include "base/printable.h"
#include "client/support/interrupt.h"
#include "proto/frames.h"

namespace rdmareg::client {
namespace {

Status CannotConnect(const std::string& path, int error) {
  const std::string cause = Format("cannot connect to the daemon at %s: %s",
                                   Printable(path).c_str(), ErrnoText(error).c_str());
  switch (error) {
    case EACCES:
    case EPERM:
      return {Reason::kDenied, cause + "; ask the operator for access to that socket"};
    case EAGAIN:
      return {Reason::kTimeout, cause + "; it is stopped or flooded with connections"};
    default:
      return {Reason::kUnavailable,
              cause + "; start rdmaregd, or set RDMAREG_DIR to the directory of its sockets"};
  }
}

bool Exists(const std::string& path) { return access(path.c_str(), F_OK) == 0; }

}  // namespace

std::string ChooseDirectory(const char* given) {
  if (given == nullptr || *given == '\0') given = secure_getenv("RDMAREG_DIR");
  if (given == nullptr || *given == '\0') {
    return std::string(proto::kDefaultRuntimeDirectory) + "/client";
  }
  std::string directory = given;
  while (directory.size() > 1 && directory.back() == '/') directory.pop_back();
  char current[PATH_MAX];
  if (directory.front() == '/' || getcwd(current, sizeof current) == nullptr) return directory;
  return current + ("/" + directory);
}

std::string SocketDirectory(const std::string& chosen) {
  return !Exists(chosen + "/fd.sock") && Exists(chosen + "/client/fd.sock") ? chosen + "/client"
                                                                            : chosen;
}

Result<PrivateFd> Dial(const std::string& directory, const char* name, int type,
                       Deadline deadline) {
  const std::string path = directory + "/" + name;
  sockaddr_un address{.sun_family = AF_UNIX};
  std::string reachable = path;
  UniqueFd shortcut;
  if (path.size() >= sizeof address.sun_path) {
    shortcut.Reset(open(directory.c_str(), O_PATH | O_DIRECTORY | O_CLOEXEC));
    if (!shortcut) return CannotConnect(path, errno);
    reachable = Format("/proc/self/fd/%d/%s", shortcut.get(), name);
  }
  reachable.copy(address.sun_path, sizeof address.sun_path - 1);

  PrivateFd fd =
      PrivateFd::Open([type] { return socket(AF_UNIX, type | SOCK_CLOEXEC | SOCK_NONBLOCK, 0); });
  if (!fd) return FailErrno(errno, "cannot make a socket");
  Backoff backoff(deadline);
  InterruptPoll interrupt;
  while (connect(fd.get(), reinterpret_cast<sockaddr*>(&address), sizeof address) != 0) {
    // EAGAIN is a full backlog, which poll cannot wait for.
    const int error = errno;
    if (error != EAGAIN || !backoff.Sleep()) return CannotConnect(path, error);
    RDMAREG_TRY(interrupt.Check());
  }
  return fd;
}

}  // namespace rdmareg::client
