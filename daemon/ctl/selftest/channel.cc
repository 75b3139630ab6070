#include "daemon/ctl/selftest/channel.h"

#include <netdb.h>
#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <nlohmann/json.hpp>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "daemon/ctl/library.h"

namespace rdmareg::ctl {
namespace {

constexpr int kVersion = 1;
constexpr char kVersionKey[] = "rdmareg_selftest";
constexpr size_t kLongestLine = 1 << 20;

using Addresses = Owned<addrinfo, freeaddrinfo>;

absl::StatusOr<Addresses> Resolve(const std::string& host, uint32_t port) {
  if (port > UINT16_MAX) return Error(Reason::kInvalid, "%d is not a TCP port", port);
  const addrinfo hints{.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* list = nullptr;
  const int error = getaddrinfo(host.c_str(), absl::StrCat(port).c_str(), &hints, &list);
  if (error != 0)
    return Error(Reason::kInvalid, "cannot look up %s: %s", host, gai_strerror(error));
  return Addresses(list);
}

absl::StatusOr<UniqueFd> Listen(const std::string& address, uint32_t port) {
  ASSIGN_OR_RETURN(const Addresses list, Resolve(address, port));
  UniqueFd fd(socket(list->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const int on = 1;
  const int off = 0;
  setsockopt(fd.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  if (list->ai_family == AF_INET6)
    setsockopt(fd.get(), IPPROTO_IPV6, IPV6_V6ONLY, &off, sizeof off);
  if (bind(fd.get(), list->ai_addr, list->ai_addrlen) == 0 && listen(fd.get(), 1) == 0) return fd;
  const int error = errno;
  return SystemError(Reason::kUnavailable, error,
                     absl::StrFormat("cannot listen on %s port %d", address, port));
}

std::string PortOf(int socket) {
  sockaddr_storage storage{};
  socklen_t size = sizeof storage;
  auto* const address = reinterpret_cast<sockaddr*>(&storage);
  std::array<char, NI_MAXSERV> port{};
  getsockname(socket, address, &size);
  getnameinfo(address, size, nullptr, 0, port.data(), port.size(), NI_NUMERICSERV);
  return port.data();
}

absl::Status NotASelftest() {
  return Error(Reason::kProtocol, "the other side is not `rdmaregctl selftest`; check --port");
}

absl::StatusOr<Note> Decode(const std::string& line) {
  // The parser's recursion is not bounded, and our objects are flat.
  if (std::count(line.begin(), line.end(), '[') + std::count(line.begin(), line.end(), '{') > 100) {
    return NotASelftest();
  }
  const auto object = nlohmann::json::parse(line, nullptr, /*allow_exceptions=*/false);
  if (!object.is_object() || !object.contains(kVersionKey)) return NotASelftest();
  if (object[kVersionKey] != kVersion) {
    return Error(Reason::kVersion,
                 "the other side's self-test is of another version than %d; use "
                 "the same release on both hosts",
                 kVersion);
  }
  Note note;
  for (const auto& item : object.items()) {
    if (item.value().is_string()) note[item.key()] = item.value();
  }
  return note;
}

}  // namespace

absl::StatusOr<uint64_t> Number(Note& note, const char* key, uint64_t most) {
  uint64_t value = 0;
  if (absl::SimpleAtoi(note[key], &value) && value <= most) return value;
  return Error(Reason::kProtocol, "the other side's \"%s\" is not a number up to %d", key, most);
}

absl::StatusOr<std::pair<Channel, Channel>> Channel::Pair(absl::Duration timeout) {
  std::array<int, 2> fds{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, fds.data()) != 0) {
    return SystemError(Reason::kInternal, errno, "socketpair");
  }
  return std::pair(Channel(UniqueFd(fds[0]), timeout), Channel(UniqueFd(fds[1]), timeout));
}

absl::StatusOr<Channel> Channel::Accept(const std::string& address, uint32_t port,
                                        absl::Duration patience, absl::Duration timeout) {
  auto listener = Listen(address.empty() ? "::" : address, port);
  if (!listener.ok() && address.empty()) listener = Listen("0.0.0.0", port);
  RETURN_IF_ERROR(listener.status());
  absl::FPrintF(stderr,
                "Listening on port %s. On the other host, run `rdmaregctl selftest "
                "--connect HOST`.\n",
                PortOf(listener->get()));
  pollfd entry{listener->get(), POLLIN};
  const bool limited = patience != absl::InfiniteDuration();
  if (poll(&entry, 1, limited ? static_cast<int>(Milliseconds(patience)) : -1) == 0) {
    return Error(Reason::kTimeout,
                 "nobody connected within %s; start the other side, or raise --timeout",
                 absl::FormatDuration(patience));
  }
  UniqueFd fd(accept4(listener->get(), nullptr, nullptr, SOCK_CLOEXEC));
  if (!fd) return SystemError(Reason::kUnavailable, errno, "accept");
  return Channel(std::move(fd), timeout);
}

absl::StatusOr<Channel> Channel::Dial(const std::string& host, uint32_t port,
                                      absl::Duration timeout) {
  ASSIGN_OR_RETURN(const Addresses list, Resolve(host, port));
  const absl::Time deadline = absl::Now() + timeout;
  const timeval limit = absl::ToTimeval(timeout);
  int error = 0;
  for (bool refused = true; refused && absl::Now() < deadline;) {
    refused = false;
    for (const addrinfo* each = list.get(); each != nullptr; each = each->ai_next) {
      UniqueFd fd(socket(each->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
      setsockopt(fd.get(), SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof limit);
      if (connect(fd.get(), each->ai_addr, each->ai_addrlen) == 0)
        return Channel(std::move(fd), timeout);
      error = errno == EINPROGRESS ? ETIMEDOUT : errno;
      refused |= error == ECONNREFUSED;
    }
    absl::SleepFor(absl::Milliseconds(100));
  }
  return SystemError(
      Reason::kPeer, error,
      absl::StrFormat("cannot reach `rdmaregctl selftest --listen` on %s port %d", host, port));
}

absl::Status Channel::Send(const Note& note) {
  nlohmann::json object = note;
  object[kVersionKey] = kVersion;
  const std::string line =
      object.dump(-1, ' ', true, nlohmann::json::error_handler_t::replace) + "\n";
  if (send(socket_.get(), line.data(), line.size(), MSG_NOSIGNAL) == std::ssize(line)) {
    return absl::OkStatus();
  }
  return Error(Reason::kPeer, "the other side has hung up");
}

absl::StatusOr<Note> Channel::Receive(absl::Duration slack) {
  const absl::Time deadline = absl::Now() + timeout_ + slack;
  while (unread_.find('\n') == std::string::npos) {
    if (unread_.size() > kLongestLine) return NotASelftest();
    pollfd entry{socket_.get(), POLLIN};
    if (poll(&entry, 1, static_cast<int>(Milliseconds(deadline - absl::Now()))) == 0) {
      socket_.Reset();  // A late answer would be taken for that of the next question.
      return Error(Reason::kTimeout, "the other side has said nothing for %s",
                   absl::FormatDuration(timeout_ + slack));
    }
    std::array<char, 4096> chunk{};
    const ssize_t size = read(socket_.get(), chunk.data(), chunk.size());
    if (size <= 0) return Error(Reason::kPeer, "the other side has hung up");
    unread_.append(chunk.data(), size);
  }
  const std::string line = unread_.substr(0, unread_.find('\n'));
  unread_.erase(0, line.size() + 1);
  return Decode(line);
}

absl::StatusOr<Note> Channel::Ask(const Note& question) {
  RETURN_IF_ERROR(Send(question));
  ASSIGN_OR_RETURN(Note answer, Receive());
  if (!answer.contains("reason")) return answer;
  return MakeError(ReasonFromName(answer["reason"]), "at the target: " + answer["message"]);
}

absl::Status Channel::Answer(const absl::StatusOr<Note>& answer) {
  if (answer.ok()) return Send(*answer);
  return Send({{"reason", ReasonName(ReasonOf(answer.status()))},
               {"message", std::string(answer.status().message())}});
}

}  // namespace rdmareg::ctl
