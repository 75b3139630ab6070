#ifndef RDMAREG_CLIENT_NCCL_SOCKET_ADDRESS_H_
#define RDMAREG_CLIENT_NCCL_SOCKET_ADDRESS_H_

#include <netinet/in.h>
#include <sys/socket.h>

#include <string>

#include "client/nccl/settings.h"
#include "rdmareg/result.hpp"

namespace rdmareg::nccl {

// An IPv4 or IPv6 address and port. Linux lays these out alike on every host, so they can travel.
union SocketAddress {
  // The address of the interface that NCCL would choose for its own sockets.
  static Result<SocketAddress> Choose(const Settings& settings);

  bool is_ipv6() const { return any.sa_family == AF_INET6; }
  bool is_link_local() const { return is_ipv6() && IN6_IS_ADDR_LINKLOCAL(&ipv6.sin6_addr); }
  socklen_t size() const { return is_ipv6() ? sizeof ipv6 : sizeof ipv4; }
  std::string host() const;
  std::string ToString() const;

  sockaddr_in6 ipv6;
  sockaddr_in ipv4;
  sockaddr any;
};

}  // namespace rdmareg::nccl

#endif  // RDMAREG_CLIENT_NCCL_SOCKET_ADDRESS_H_
