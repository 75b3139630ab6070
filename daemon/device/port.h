// A NIC's ports and their addresses, as plain values.
#ifndef RDMAREG_DAEMON_DEVICE_PORT_H_
#define RDMAREG_DAEMON_DEVICE_PORT_H_

#include <bit>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "daemon/support/subnet.h"

namespace rdmareg {

// A global identifier in network byte order. On RoCE it is an IPv6 or IPv4-mapped address.
struct Gid {
  IpAddress bytes{};

  // Takes an IPv4 or IPv6 address.
  static absl::StatusOr<Gid> Parse(std::string_view text);
  // Dotted for an IPv4-mapped address.
  std::string ToString() const { return FormatIpAddress(bytes); }

  bool IsZero() const { return *this == Gid(); }
  bool IsIpv4() const { return rdmareg::IsIpv4(bytes); }
  bool IsLinkLocal() const;  // fe80::/10 or 169.254/16.

  bool operator==(const Gid&) const = default;
};

enum class GidType : uint8_t { kInfiniBand, kRoceV1, kRoceV2 };

struct GidEntry {
  uint32_t index = 0;
  Gid gid;
  GidType type = GidType::kRoceV2;
  std::string interface;  // Empty on InfiniBand. A VLAN's entries name the VLAN.

  bool operator==(const GidEntry&) const = default;
};

enum class LinkLayer : uint8_t { kEthernet, kInfiniBand };

inline constexpr uint16_t kFullMember = 0x8000;  // In a P_Key.
inline constexpr uint32_t kMaxMtu = 4096;

constexpr bool IsMtu(uint32_t bytes) {
  return std::has_single_bit(bytes) && bytes >= 256 && bytes <= kMaxMtu;
}

struct Port {
  uint8_t number = 1;
  bool active = false;
  LinkLayer link_layer = LinkLayer::kEthernet;
  uint32_t mtu = 0;         // The active one, in bytes.
  uint32_t speed_mbps = 0;  // 0 if unknown.
  uint16_t lid = 0;
  bool needs_grh = false;       // An InfiniBand port that cannot address by LID alone.
  std::vector<uint16_t> pkeys;  // By index; 0 is an empty slot.
  std::string interface;
  std::vector<GidEntry> gids;  // The filled entries, by index. The table may have holes.
};

const char* NameOf(GidType type);     // "infiniband", "roce_v1", "roce_v2"
const char* NameOf(LinkLayer layer);  // "ethernet", "infiniband"

// The port's distinct addresses as text, the routable ones first.
std::vector<std::string> AddressesOf(const Port& port);

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_DEVICE_PORT_H_
