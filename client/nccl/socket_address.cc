#include "client/nccl/socket_address.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <optional>

#include "client/nccl/errors.h"

namespace rdmareg::nccl {
namespace {

// The first address that the list selects, but a link-local one only if there is no other.
std::optional<SocketAddress> Find(const ifaddrs* all, std::string_view list, int wanted_family) {
  std::optional<SocketAddress> link_local;
  for (const ifaddrs* each = all; each != nullptr; each = each->ifa_next) {
    if (each->ifa_addr == nullptr || (each->ifa_flags & IFF_RUNNING) == 0) continue;
    const int family = each->ifa_addr->sa_family;
    if (family != AF_INET && family != AF_INET6) continue;
    if (wanted_family != AF_UNSPEC && family != wanted_family) continue;
    if (!Selects(list, each->ifa_name)) continue;
    SocketAddress address{};
    address.any.sa_family = family;
    std::memcpy(&address, each->ifa_addr, address.size());
    if (!address.is_link_local()) return address;
    if (!link_local) link_local = address;
  }
  return link_local;
}

}  // namespace

Result<SocketAddress> SocketAddress::Choose(const Settings& settings) {
  ifaddrs* all = nullptr;
  if (getifaddrs(&all) != 0) return SystemError(RDMAREG_EXHAUSTED, errno, "list the interfaces");
  const detail::Handle<ifaddrs, freeifaddrs> owner(all);
  if (!settings.interfaces.empty()) {
    if (const auto found = Find(all, settings.interfaces, settings.family)) return *found;
  } else {
    for (const char* list : {"ib", "^docker,lo,virbr", "docker", "lo", "virbr"}) {
      if (const auto found = Find(all, list, settings.family)) return *found;
    }
  }
  return Error(RDMAREG_INVALID,
               "no running interface with an address fits NCCL_SOCKET_IFNAME=\"%.128s\" and "
               "NCCL_SOCKET_FAMILY; name one on which the ranks reach each other",
               settings.interfaces.c_str());
}

std::string SocketAddress::host() const {
  std::array<char, INET6_ADDRSTRLEN> text{};
  const void* const ip = is_ipv6() ? static_cast<const void*>(&ipv6.sin6_addr) : &ipv4.sin_addr;
  inet_ntop(any.sa_family, ip, text.data(), text.size());
  return text.data();
}

std::string SocketAddress::ToString() const {
  if (is_ipv6()) return "[" + host() + "]:" + std::to_string(ntohs(ipv6.sin6_port));
  return host() + ":" + std::to_string(ntohs(ipv4.sin_port));
}

}  // namespace rdmareg::nccl
