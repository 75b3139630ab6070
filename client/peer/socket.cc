#include "client/peer/socket.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/tcp.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <charconv>
#include <cstring>
#include <memory>

#include "base/printable.h"

namespace rdmareg::client::peer {
namespace {

void SetOption(const PrivateFd& socket, int level, int option, int value) {
  setsockopt(socket.get(), level, option, &value, sizeof value);
}

PrivateFd NewSocket(const SocketAddress& address) {
  PrivateFd socket = PrivateFd::Open([&] {
    return ::socket(address.any.sa_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
  });
  // Accepted sockets inherit this.
  if (socket) SetOption(socket, IPPROTO_TCP, TCP_NODELAY, 1);
  return socket;
}

SocketAddress Copy(const sockaddr& from) {
  SocketAddress address{};
  address.any.sa_family = from.sa_family;
  std::memcpy(&address, &from, address.size());
  return address;
}

// An IPv6 socket on every interface takes IPv4 too.
SocketAddress Reachable(const SocketAddress& bound) {
  const bool everywhere = bound.is_ipv6() ? IN6_IS_ADDR_UNSPECIFIED(&bound.ipv6.sin6_addr)
                                          : bound.ipv4.sin_addr.s_addr == INADDR_ANY;
  ifaddrs* all = nullptr;
  if (!everywhere || getifaddrs(&all) != 0) return bound;
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(all, freeifaddrs);
  SocketAddress best = bound;
  for (const ifaddrs* each = all; each != nullptr; each = each->ifa_next) {
    if (each->ifa_addr == nullptr || (each->ifa_flags & IFF_RUNNING) == 0) continue;
    const int family = each->ifa_addr->sa_family;
    if (family != AF_INET && family != bound.any.sa_family) continue;
    SocketAddress candidate = Copy(*each->ifa_addr);
    if (candidate.is_ipv6() && IN6_IS_ADDR_LINKLOCAL(&candidate.ipv6.sin6_addr)) continue;
    candidate.ipv4.sin_port = bound.ipv4.sin_port;  // Both families have it in the same place.
    best = candidate;
    if (!best.is_loopback()) break;
  }
  return best;
}

}  // namespace

bool SocketAddress::is_loopback() const {
  if (is_ipv6()) return IN6_IS_ADDR_LOOPBACK(&ipv6.sin6_addr);
  return ntohl(ipv4.sin_addr.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
}

std::string SocketAddress::ToString() const {
  std::array<char, NI_MAXHOST> host{};
  getnameinfo(&any, size(), host.data(), host.size(), nullptr, 0, NI_NUMERICHOST);
  return Format(is_ipv6() ? "[%s]:%u" : "%s:%u", host.data(), ntohs(ipv4.sin_port));
}

Result<HostPort> HostPort::Parse(std::string_view text) {
  const auto bad = [&](const char* why) {
    return Fail(Reason::kInvalid,
                "the address \"%.300s\" %s; write it as host:7000, 192.0.2.1:7000 or "
                "[2001:db8::1]:7000",
                Printable(text).c_str(), why);
  };
  const size_t colon = text.rfind(':');
  if (colon == std::string_view::npos || text.ends_with(']')) return bad("has no port");
  std::string_view host = text.substr(0, colon);
  if (host.starts_with('[') && host.ends_with(']')) {
    host = host.substr(1, host.size() - 2);
  } else if (host.find_first_of(":/[] ") != std::string_view::npos) {
    return bad("is not a host and a port");
  }
  HostPort parsed{.host = std::string(host)};
  const char* const end = text.data() + text.size();
  const auto [stop, error] = std::from_chars(text.data() + colon + 1, end, parsed.port);
  if (error != std::errc() || stop != end) return bad("has no port from 0 to 65535");
  return parsed;
}

Result<std::vector<SocketAddress>> HostPort::Resolve() const {
  const addrinfo hints{.ai_flags = AI_PASSIVE | AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(host.empty() ? nullptr : host.c_str(),
                                    std::to_string(port).c_str(), &hints, &found)) {
    return Fail(Reason::kNotFound, "cannot resolve the host \"%.300s\": %s; check its name",
                Printable(host).c_str(), gai_strerror(error));
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, freeaddrinfo);
  std::vector<SocketAddress> addresses;
  for (; found != nullptr; found = found->ai_next) addresses.push_back(Copy(*found->ai_addr));
  if (host.empty()) {
    std::partition(addresses.begin(), addresses.end(),
                   [](const auto& each) { return each.is_ipv6(); });
  }
  return addresses;
}

Result<Listener> Listener::Open(const SocketAddress& address) {
  PrivateFd socket = NewSocket(address);
  if (socket) {
    SetOption(socket, SOL_SOCKET, SO_REUSEADDR, 1);
    // A dialler speaks first, so its hello is then there when it is accepted.
    SetOption(socket, IPPROTO_TCP, TCP_DEFER_ACCEPT, 1);
    if (address.is_ipv6()) SetOption(socket, IPPROTO_IPV6, IPV6_V6ONLY, 0);
  }
  SocketAddress bound{};
  socklen_t size = sizeof bound;
  if (socket && bind(socket.get(), &address.any, address.size()) == 0 &&
      listen(socket.get(), SOMAXCONN) == 0 && getsockname(socket.get(), &bound.any, &size) == 0) {
    return Listener{std::move(socket), Reachable(bound)};
  }
  const int error = errno;
  const std::string text = address.ToString();
  if (error == EADDRINUSE) {
    return Fail(Reason::kExists, "%s is in use; choose another port, or 0 for a free one",
                text.c_str());
  }
  if (error == EADDRNOTAVAIL || error == EAFNOSUPPORT) {
    return Fail(Reason::kInvalid, "%s is not an address of this host; use 0.0.0.0 for all of them",
                text.c_str());
  }
  return FailErrno(error, "cannot listen on %s", text.c_str());
}

PrivateFd Listener::Accept(SocketAddress& from) const {
  socklen_t size = sizeof from;
  return PrivateFd::Open(
      [&] { return accept4(socket.get(), &from.any, &size, SOCK_CLOEXEC | SOCK_NONBLOCK); });
}

Result<PrivateFd> StartConnecting(const SocketAddress& address) {
  PrivateFd socket = NewSocket(address);
  if (!socket) return FailErrno(errno, "cannot make a socket");
  if (connect(socket.get(), &address.any, address.size()) == 0 || errno == EINPROGRESS) {
    return socket;
  }
  return Status(Reason::kPeer, ErrnoText(errno));
}

}  // namespace rdmareg::client::peer
