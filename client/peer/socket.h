// TCP sockets, from the "host:port" that a program gives. All of them are non-blocking.
#ifndef RDMAREG_CLIENT_PEER_SOCKET_H_
#define RDMAREG_CLIENT_PEER_SOCKET_H_

#include <netinet/in.h>
#include <sys/socket.h>

#include <string>
#include <string_view>
#include <vector>

#include "client/support/fork.h"
#include "client/support/status.h"

namespace rdmareg::client::peer {

union SocketAddress {
  bool is_ipv6() const { return any.sa_family == AF_INET6; }
  socklen_t size() const { return is_ipv6() ? sizeof ipv6 : sizeof ipv4; }
  bool is_loopback() const;
  std::string ToString() const;

  sockaddr_in6 ipv6;
  sockaddr_in ipv4;
  sockaddr any;
};

struct HostPort {
  // Takes "name:7000", "192.0.2.1:7000" and "[2001:db8::1]:7000". An empty host is every interface.
  static Result<HostPort> Parse(std::string_view text);

  // Blocks for the name service.
  Result<std::vector<SocketAddress>> Resolve() const;

  std::string host;
  uint16_t port = 0;
};

struct Listener {
  static Result<Listener> Open(const SocketAddress& address);

  // The result is empty if there is no connection to be had, and errno says why.
  PrivateFd Accept(SocketAddress& from) const;

  PrivateFd socket;
  // What to dial. For a socket on every interface, it is that of the first one that is up.
  SocketAddress address;
};

// The connection is still being made on return. If that fails, so does the first read.
Result<PrivateFd> StartConnecting(const SocketAddress& address);

}  // namespace rdmareg::client::peer

#endif  // RDMAREG_CLIENT_PEER_SOCKET_H_
