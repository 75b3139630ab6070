#include "daemon/tenant/identity.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <ctime>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/printable.h"
#include "base/unique_fd.h"
#include "daemon/support/error.h"
#include "daemon/support/file.h"

namespace rdmareg {
namespace {

constexpr int kPeerPidfd = 77;  // SO_PEERPIDFD, which headers before Linux 6.5 lack.

absl::Status Gone(pid_t pid) {
  return Error(Reason::kDenied,
               "process %d has ended, or the daemon cannot see it; cgroups need the daemon to run "
               "in the host's pid namespace, and to be exempt from hidepid",
               pid);
}

absl::StatusOr<std::string> ReadProcFile(pid_t pid, const char* name) {
  absl::StatusOr<std::string> text = ReadFile(absl::StrFormat("/proc/%d/%s", pid, name));
  if (text.ok() || ReasonOf(text.status()) == Reason::kExhausted) return text;
  return Gone(pid);
}

// The rest of the line that starts with `label`. The kernel lets no name in these files end a line.
absl::string_view LineAfter(absl::string_view text, absl::string_view label) {
  for (absl::string_view line : absl::StrSplit(text, '\n')) {
    if (absl::ConsumePrefix(&line, label)) return line;
  }
  return "";
}

std::vector<uint64_t> Numbers(absl::string_view line) {
  std::vector<uint64_t> numbers;
  for (const absl::string_view word : absl::StrSplit(line, absl::ByAnyChar(" \t"))) {
    if (uint64_t number = 0; absl::SimpleAtoi(word, &number)) numbers.push_back(number);
  }
  return numbers;
}

uint64_t TicksSinceBoot() {
  timespec now{};
  clock_gettime(CLOCK_BOOTTIME, &now);
  const int64_t per_second = sysconf(_SC_CLK_TCK);
  return now.tv_sec * per_second + now.tv_nsec * per_second / 1'000'000'000;
}

absl::StatusOr<uint64_t> ReadStartTicks(pid_t pid) {
  ASSIGN_OR_RETURN(const std::string stat, ReadProcFile(pid, "stat"));
  // It is field 22. Field 2 is the command, in parentheses, which may hold anything.
  const std::vector<std::string> rest = absl::StrSplit(stat.substr(stat.rfind(')') + 1), ' ');
  if (uint64_t ticks = 0; rest.size() > 20 && absl::SimpleAtoi(rest[20], &ticks)) return ticks;
  return Gone(pid);
}

}  // namespace

absl::StatusOr<Peer> ReadPeer(int socket) {
  ucred credentials{};
  socklen_t size = sizeof credentials;
  if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &credentials, &size) != 0) {
    return SystemError(Reason::kInternal, errno, "cannot read the peer's credentials");
  }
  Peer peer{credentials.pid, credentials.uid, {credentials.gid}};

  // Given no room, the kernel reports how much it needs.
  size = 0;
  if (getsockopt(socket, SOL_SOCKET, SO_PEERGROUPS, nullptr, &size) != 0 && errno == ERANGE) {
    peer.gids.resize(1 + size / sizeof(gid_t));
    if (getsockopt(socket, SOL_SOCKET, SO_PEERGROUPS, &peer.gids[1], &size) != 0) {
      return SystemError(Reason::kInternal, errno, "cannot read the peer's groups");
    }
  }
  return peer;
}

std::string ReadCommand(pid_t pid) {
  const UniqueFd file(open(absl::StrFormat("/proc/%d/comm", pid).c_str(), O_RDONLY | O_CLOEXEC));
  char line[64];
  const ssize_t size = file ? read(file.get(), line, sizeof line) : 0;
  return size > 0 ? Printable(std::string_view(line, size - 1)) : "";
}

absl::StatusOr<Process> ReadProcess(pid_t pid) {
  ASSIGN_OR_RETURN(const std::string status, ReadProcFile(pid, "status"));
  ASSIGN_OR_RETURN(const std::string cgroups, ReadProcFile(pid, "cgroup"));
  // The second of each is the effective one, which a socket records too.
  const std::vector<uint64_t> uids = Numbers(LineAfter(status, "Uid:"));
  const std::vector<uint64_t> gids = Numbers(LineAfter(status, "Gid:"));
  if (uids.size() < 2 || gids.size() < 2) return Gone(pid);
  Process process{{pid, static_cast<uid_t>(uids[1]), {static_cast<gid_t>(gids[1])}},
                  std::string(LineAfter(cgroups, "0::"))};
  for (const uint64_t gid : Numbers(LineAfter(status, "Groups:"))) {
    process.credentials.gids.push_back(gid);
  }
  return process;
}

absl::StatusOr<std::string> ReadPeerCgroup(int socket, const Peer& peer) {
  const uint64_t accepted = TicksSinceBoot();
  int raw = -1;
  socklen_t size = sizeof raw;
  const int error = getsockopt(socket, SOL_SOCKET, kPeerPidfd, &raw, &size) == 0 ? 0 : errno;
  const UniqueFd pidfd(raw);
  if (error != 0 && error != ENOPROTOOPT) {
    return SystemError(Reason::kDenied, error, "cannot find the process that connected");
  }
  ASSIGN_OR_RETURN(Process process, ReadProcess(peer.pid));

  // The pid was the peer's during that reading if the peer is still alive after it.
  if (pidfd) {
    pollfd exited{pidfd.get(), POLLIN};
    if (poll(&exited, 1, 0) != 0) return Gone(peer.pid);
  } else {
    // Before Linux 6.5 we can only rule out another user's process, and one that is too young.
    ASSIGN_OR_RETURN(const uint64_t started, ReadStartTicks(peer.pid));
    if (process.credentials.uid != peer.uid || started > accepted) return Gone(peer.pid);
  }
  return std::move(process.cgroup);
}

}  // namespace rdmareg
