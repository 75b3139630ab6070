#include "daemon/service/runtime_dir.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <cerrno>

#include "daemon/support/error.h"

namespace rdmareg {
namespace {

absl::Status Unusable(const std::string& path) {
  const int error = errno;
  return Error(Reason::kUnavailable, "%s; give --runtime-dir a directory that this user can write",
               SystemError(Reason::kUnavailable, error, "cannot use " + path).message());
}

}  // namespace

absl::Status MakeDirectory(const std::string& path, mode_t mode) {
  if (mkdir(path.c_str(), mode) != 0 && errno != EEXIST) return Unusable(path);
  // One that systemd made for an activated socket may be root's, and right as it is.
  struct stat found {};
  if (stat(path.c_str(), &found) != 0) return Unusable(path);
  if ((found.st_mode & ALLPERMS) == mode) return absl::OkStatus();
  return chmod(path.c_str(), mode) == 0 ? absl::OkStatus() : Unusable(path);
}

absl::StatusOr<UniqueFd> LockRuntimeDirectory(const std::string& path) {
  // A directory that exists keeps its mode: it is how an operator limits who may connect.
  for (size_t end = 0; end != std::string::npos;) {
    end = path.find('/', end + 1);
    const std::string ancestor = path.substr(0, end);
    if (access(ancestor.c_str(), F_OK) != 0) RETURN_IF_ERROR(MakeDirectory(ancestor, 0755));
  }

  // Only we can open the file, so no tenant can take the lock and keep the daemon out.
  const std::string lock_path = path + "/lock";
  UniqueFd lock(open(lock_path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600));
  if (!lock) return Unusable(path);
  if (flock(lock.get(), LOCK_EX | LOCK_NB) == 0) return lock;
  if (errno != EWOULDBLOCK) return Unusable(lock_path);
  return Error(Reason::kBusy,
               "another rdmaregd is running in %s; stop it, or choose another --runtime-dir", path);
}

}  // namespace rdmareg
