#include "daemon/device/port.h"

#include <algorithm>
#include <array>

#include "daemon/support/error.h"

namespace rdmareg {

absl::StatusOr<Gid> Gid::Parse(std::string_view text) {
  if (const auto address = ParseIpAddress(text)) return Gid{*address};
  return Error(Reason::kInvalid, "\"%s\" is not an IPv4 or IPv6 address", std::string(text));
}

bool Gid::IsLinkLocal() const {
  return IsIpv4() ? bytes[12] == 169 && bytes[13] == 254
                  : bytes[0] == 0xfe && (bytes[1] & 0xc0) == 0x80;
}

const char* NameOf(GidType type) {
  constexpr std::array kNames = {"infiniband", "roce_v1", "roce_v2"};
  return kNames[static_cast<size_t>(type)];
}

const char* NameOf(LinkLayer layer) {
  return layer == LinkLayer::kEthernet ? "ethernet" : "infiniband";
}

std::vector<std::string> AddressesOf(const Port& port) {
  std::vector<std::string> addresses;
  for (const bool link_local : {false, true}) {
    for (const GidEntry& entry : port.gids) {
      if (entry.gid.IsLinkLocal() != link_local) continue;
      std::string text = entry.gid.ToString();
      if (std::find(addresses.begin(), addresses.end(), text) == addresses.end()) {
        addresses.push_back(std::move(text));
      }
    }
  }
  return addresses;
}

}  // namespace rdmareg
