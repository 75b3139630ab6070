#ifndef RDMAREG_DAEMON_SUPPORT_SUBNET_H_
#define RDMAREG_DAEMON_SUPPORT_SUBNET_H_

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace rdmareg {

// IPv6, with IPv4 as ::ffff:a.b.c.d: the form of a RoCE GID.
using IpAddress = std::array<uint8_t, 16>;

std::optional<IpAddress> ParseIpAddress(std::string_view text);
std::string FormatIpAddress(const IpAddress& address);
bool IsIpv4(const IpAddress& address);

struct Subnet {
  // Takes "10.0.0.0/8", "fd00::/64" or a single address.
  static std::optional<Subnet> Parse(std::string_view text);

  bool Contains(const IpAddress& address) const;
  std::string ToString() const;
  bool operator==(const Subnet&) const = default;

  IpAddress base{};
  int prefix_bits = 0;  // Of all 128, for IPv4 too.
};

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_SUPPORT_SUBNET_H_
