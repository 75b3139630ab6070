#include "daemon/ctl/doctor/link.h"

#include <linux/dcbnl.h>
#include <linux/ethtool.h>
#include <linux/rtnetlink.h>
#include <linux/sockios.h>
#include <net/if.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstring>
#include <span>
#include <utility>

#include "base/unique_fd.h"

namespace rdmareg::ctl {
namespace {

using Bytes = std::span<const std::byte>;

// The payload of the netlink attribute of this type, or no bytes.
Bytes FindAttribute(Bytes list, int type) {
  for (rtattr header{}; list.size() >= sizeof header;) {
    std::memcpy(&header, list.data(), sizeof header);
    if (header.rta_len < sizeof header || header.rta_len > list.size()) break;
    if ((header.rta_type & NLA_TYPE_MASK) == type) {
      return list.first(header.rta_len).subspan(sizeof header);
    }
    list = list.subspan(std::min<size_t>(RTA_ALIGN(header.rta_len), list.size()));
  }
  return {};
}

}  // namespace

std::optional<uint32_t> LosslessPriorities(const std::string& interface) {
  struct {
    nlmsghdr header;
    dcbmsg command;
    rtattr attribute;
    char name[IFNAMSIZ];
  } request = {
      {.nlmsg_len = sizeof request, .nlmsg_type = RTM_GETDCB, .nlmsg_flags = NLM_F_REQUEST},
      {.cmd = DCB_CMD_IEEE_GET},
      {RTA_LENGTH(IFNAMSIZ), DCB_ATTR_IFNAME}};
  interface.copy(request.name, IFNAMSIZ - 1);
  const UniqueFd link(socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, NETLINK_ROUTE));
  if (send(link.get(), &request, sizeof request, 0) < 0) return std::nullopt;

  // The kernel has answered by the time that the send returns.
  alignas(nlmsghdr) std::array<std::byte, 16384> reply{};
  const ssize_t size = recv(link.get(), reply.data(), reply.size(), MSG_DONTWAIT);
  constexpr ssize_t kHeaders = NLMSG_SPACE(sizeof(dcbmsg));
  if (size < kHeaders || reinterpret_cast<nlmsghdr*>(reply.data())->nlmsg_type != RTM_GETDCB) {
    return std::nullopt;
  }
  const Bytes ieee = FindAttribute(Bytes(reply).first(size).subspan(kHeaders), DCB_ATTR_IEEE);
  const Bytes control = FindAttribute(ieee, DCB_ATTR_IEEE_PFC);
  if (control.size() < sizeof(ieee_pfc)) return std::nullopt;
  return std::to_integer<uint32_t>(control[offsetof(ieee_pfc, pfc_en)]);
}

uint32_t RatedSpeed(const std::string& interface) {
  // The settings are followed by masks of link modes, the supported ones first.
  constexpr size_t kHeaderWords = sizeof(ethtool_link_settings) / sizeof(uint32_t);
  std::array<uint32_t, kHeaderWords + size_t{3} * INT8_MAX> words{};
  auto& settings = *reinterpret_cast<ethtool_link_settings*>(words.data());
  ifreq request{};
  interface.copy(request.ifr_name, IFNAMSIZ - 1);
  request.ifr_data = reinterpret_cast<char*>(words.data());
  const UniqueFd any(socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  // The first call only gives the length of a mask, negated.
  for (int call = 0; call < 2; ++call) {
    settings.cmd = ETHTOOL_GLINKSETTINGS;
    settings.link_mode_masks_nwords = static_cast<int8_t>(-settings.link_mode_masks_nwords);
    if (ioctl(any.get(), SIOCETHTOOL, &request) != 0) return 0;
  }

  constexpr std::pair<int, uint32_t> kModes[] = {
      {ETHTOOL_LINK_MODE_400000baseCR4_Full_BIT, 400'000},
      {ETHTOOL_LINK_MODE_400000baseCR8_Full_BIT, 400'000},
      {ETHTOOL_LINK_MODE_200000baseCR2_Full_BIT, 200'000},
      {ETHTOOL_LINK_MODE_200000baseCR4_Full_BIT, 200'000},
      {ETHTOOL_LINK_MODE_100000baseCR2_Full_BIT, 100'000},
      {ETHTOOL_LINK_MODE_100000baseCR4_Full_BIT, 100'000},
      {ETHTOOL_LINK_MODE_50000baseCR2_Full_BIT, 50'000},
      {ETHTOOL_LINK_MODE_25000baseCR_Full_BIT, 25'000}};
  for (const auto& [bit, speed] : kModes) {
    const int word = bit / 32;
    if (word < settings.link_mode_masks_nwords &&
        (words[kHeaderWords + word] >> bit % 32 & 1) != 0) {
      return speed;
    }
  }
  return 0;
}

}  // namespace rdmareg::ctl
