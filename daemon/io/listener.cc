#include "daemon/io/listener.h"

#include <fcntl.h>
#include <sys/epoll.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <sys/xattr.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <ctime>
#include <utility>

#include "daemon/support/error.h"
#include "daemon/support/log.h"

namespace rdmareg {
namespace {

constexpr std::chrono::milliseconds kPause(50);

bool IsBoundTo(int socket, const std::string& path) {
  sockaddr_un address{};
  socklen_t size = sizeof address - 1;
  struct stat bound {};
  struct stat wanted {};
  // The files are compared, since /run and /var/run spell one place differently.
  return getsockname(socket, reinterpret_cast<sockaddr*>(&address), &size) == 0 &&
         address.sun_family == AF_UNIX && stat(address.sun_path, &bound) == 0 &&
         stat(path.c_str(), &wanted) == 0 && bound.st_dev == wanted.st_dev &&
         bound.st_ino == wanted.st_ino;
}

absl::StatusOr<UniqueFd> Listen(const std::string& path, int type, mode_t mode) {
  sockaddr_un address{.sun_family = AF_UNIX};
  if (path.size() >= sizeof address.sun_path) {
    return Error(Reason::kInvalid,
                 "the socket path %s is over the limit of %d bytes; use a shorter --runtime-dir",
                 path, sizeof address.sun_path - 1);
  }
  path.copy(address.sun_path, path.size());
  unlink(path.c_str());
  UniqueFd listener(socket(AF_UNIX, type | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  // Nobody can connect before listen(), and by then the mode is set.
  if (!listener ||
      bind(listener.get(), reinterpret_cast<sockaddr*>(&address), sizeof address) != 0 ||
      chmod(path.c_str(), mode) != 0 || listen(listener.get(), SOMAXCONN) != 0) {
    const int error = errno;
    return SystemError(Reason::kUnavailable, error, "cannot listen on " + path);
  }
  return listener;
}

absl::Status Unusable(const std::string& path) {
  const int error = errno;
  return Error(Reason::kUnavailable, "%s; give --runtime-dir a directory that this user can write",
               SystemError(Reason::kUnavailable, error, "cannot use " + path).message());
}

}  // namespace

absl::StatusOr<std::unique_ptr<Listener>> Listener::Open(EventLoop& loop, std::string path,
                                                         int type, mode_t mode,
                                                         std::vector<UniqueFd>& activated) {
  const auto given = std::find_if(activated.begin(), activated.end(),
                                  [&](const UniqueFd& fd) { return IsBoundTo(fd.get(), path); });
  const bool ours = given == activated.end();
  UniqueFd socket;
  if (ours) {
    ASSIGN_OR_RETURN(socket, Listen(path, type, mode));
  } else {
    socket = std::move(*given);
    activated.erase(given);
    fcntl(socket.get(), F_SETFL, O_NONBLOCK);
  }
  return std::unique_ptr<Listener>(new Listener(loop, std::move(path), std::move(socket), ours));
}

Listener::~Listener() {
  loop_.Cancel(pause_);
  loop_.Unwatch(socket_.get());
  if (owns_path_) unlink(path_.c_str());
  CloseRefused(std::move(socket_));  // With the connections in its backlog.
}

absl::Status Listener::Serve(Handler handler) {
  handler_ = std::move(handler);
  return loop_.Watch(socket_.get(), [this] { Accept(); });
}

void Listener::Accept() {
  UniqueFd accepted(accept4(socket_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
  if (accepted) {
    out_of_descriptors_ = false;
    return handler_(std::move(accepted));
  }
  const int error = errno;
  if (error == EAGAIN || error == ECONNABORTED) return;

  // The socket stays readable while we are out of descriptors, so stop watching it for a moment.
  if (!std::exchange(out_of_descriptors_, true)) {
    Log(Severity::kError, "%s; peers wait until something is freed",
        SystemError(Reason::kUnavailable, error, "cannot accept on " + path_).message());
  }
  loop_.Rewatch(socket_.get(), 0);
  pause_ = loop_.After(kPause, [this] { loop_.Rewatch(socket_.get(), EPOLLIN); });
}

absl::Status MakeDirectory(const std::string& path, mode_t mode) {
  if (mkdir(path.c_str(), mode) != 0 && errno != EEXIST) return Unusable(path);
  // One that systemd made for an activated socket may be root's, and right as it is.
  struct stat found {};
  if (stat(path.c_str(), &found) != 0) return Unusable(path);
  if ((found.st_mode & ALLPERMS) == mode) return absl::OkStatus();
  return chmod(path.c_str(), mode) == 0 ? absl::OkStatus() : Unusable(path);
}

absl::Status MakeLabelledDirectory(const std::string& path, mode_t mode,
                                   const std::string& context) {
  RETURN_IF_ERROR(MakeDirectory(path, mode));
  if (setxattr(path.c_str(), "security.selinux", context.c_str(), context.size() + 1, 0) == 0) {
    return absl::OkStatus();
  }
  const int error = errno;
  return SystemError(Reason::kInvalid, error,
                     "cannot give " + path + " the SELinux context " + context);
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

void CloseRefused(UniqueFd socket) {
  struct sigaction interrupt {};
  interrupt.sa_handler = [](int) {};
  interrupt.sa_flags = SA_RESTART;
  sigaction(SIGRTMIN, &interrupt, nullptr);

  sigevent target{};
  target.sigev_notify = SIGEV_THREAD_ID;
  target.sigev_signo = SIGRTMIN;
  target._sigev_un._tid = gettid();  // glibc has no name for this field before 2.41.
  timer_t timer{};
  if (timer_create(CLOCK_MONOTONIC, &target, &timer) != 0) return;
  constexpr timespec kInterval{.tv_nsec = 200'000};
  constexpr itimerspec kRepeating{.it_interval = kInterval, .it_value = kInterval};
  timer_settime(timer, 0, &kRepeating, nullptr);
  socket.Reset();
  timer_delete(timer);
}

}  // namespace rdmareg
