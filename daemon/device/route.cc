#include "daemon/device/route.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "daemon/support/error.h"

namespace rdmareg {
namespace {

// What a user may call a device: its name, or the address or interface of one of its GIDs.
class Selector {
 public:
  explicit Selector(const std::string& text) : text_(text) {
    if (const auto gid = Gid::Parse(text); gid.ok()) address_ = *gid;
  }

  bool Covers(const std::string& name) const { return text_.empty() || text_ == name; }

  bool Covers(const Port& port, const GidEntry& entry) const {
    return address_ == entry.gid ||
           text_ == (entry.interface.empty() ? port.interface : entry.interface);
  }

  bool Names(const Device& device) const {
    if (Covers(device.name())) return true;
    for (const Port& port : device.ports()) {
      if (text_ == port.interface) return true;
      for (const GidEntry& entry : port.gids) {
        if (Covers(port, entry)) return true;
      }
    }
    return false;
  }

 private:
  const std::string& text_;
  std::optional<Gid> address_;
};

// Full membership comes first, since two limited members cannot talk to each other.
std::optional<uint16_t> PkeyIndex(const Port& port, const RouteQuery& query) {
  if (!query.pkey) return 0;
  const int partition = *query.pkey & ~kFullMember;
  if (partition == 0) return std::nullopt;
  for (const int wanted : {query.limited_member ? partition : partition | kFullMember, partition}) {
    const auto found = std::find(port.pkeys.begin(), port.pkeys.end(), wanted);
    if (found != port.pkeys.end()) return found - port.pkeys.begin();
  }
  return std::nullopt;
}

// The number of subnets that come before the first with `gid`.
size_t SubnetRank(const RouteQuery& query, const Gid& gid) {
  const auto has_it = [&](const Subnet& subnet) { return subnet.Contains(gid.bytes); };
  return std::find_if(query.subnets.begin(), query.subnets.end(), has_it) - query.subnets.begin();
}

bool Allows(const RouteQuery& query, const GidEntry& entry) {
  if (query.gid_index && *query.gid_index != entry.index) return false;
  return query.subnets.empty() || SubnetRank(query, entry.gid) < query.subnets.size();
}

// Lower is better. InfiniBand's usual GIDs look link-local, yet reach their whole subnet.
auto Rank(const GidEntry& entry, const RouteQuery& query) {
  const Gid& gid = entry.gid;
  const bool roce = entry.type != GidType::kInfiniBand;
  return std::tuple(SubnetRank(query, gid), entry.type == GidType::kRoceV1,
                    roce && gid.IsLinkLocal(), !gid.IsIpv4());
}

std::string Describe(const RouteQuery& query) {
  std::string text;
  if (!query.device.empty()) absl::StrAppend(&text, " of \"", query.device, "\"");
  if (query.port != 0) absl::StrAppend(&text, " on port ", query.port);
  if (query.gid_index) absl::StrAppend(&text, " at index ", *query.gid_index);
  for (const Subnet& subnet : query.subnets) {
    absl::StrAppend(&text, &subnet == query.subnets.data() ? " in " : " or ", subnet.ToString());
  }
  if (query.pkey) absl::StrAppendFormat(&text, " with P_Key %#06x", *query.pkey);
  return text;
}

absl::Status NoSuchDevice(const DeviceList& devices, const std::string& selector) {
  const std::string names = absl::StrJoin(
      devices, ", ", [](std::string* out, const auto& device) { out->append(device->name()); });
  return Error(Reason::kNotFound, "no device has the name, address or interface \"%s\"; there %s",
               selector, devices.empty() ? "is none" : "are: " + names);
}

}  // namespace

absl::StatusOr<Route> ChoosePort(const std::string& name, std::span<const Port> ports,
                                 const RouteQuery& query) {
  const Selector selector(query.device);
  const bool whole = selector.Covers(name);
  const Port* best_port = nullptr;
  const GidEntry* best = nullptr;
  const Port* down = nullptr;
  for (const Port& port : ports) {
    if (query.port != 0 && query.port != port.number) continue;
    // A RoCE port loses its GIDs with its interface, so its table says little while it is down.
    if (!port.active && (whole || query.device == port.interface)) down = &port;
    if (!PkeyIndex(port, query)) continue;
    for (const GidEntry& entry : port.gids) {
      if (!(whole || selector.Covers(port, entry)) || !Allows(query, entry)) continue;
      if (!port.active) {
        down = &port;
      } else if (best == nullptr || Rank(entry, query) < Rank(*best, query)) {
        best_port = &port;
        best = &entry;
      }
    }
  }
  if (best != nullptr) {
    return Route{nullptr, *best_port, *best, PkeyIndex(*best_port, query).value_or(0)};
  }
  if (down != nullptr) {
    return Error(Reason::kDevice, "port %d of %s is down; check its cable and %s", down->number,
                 name, down->link_layer == LinkLayer::kEthernet ? "interface" : "subnet manager");
  }
  return Error(Reason::kNotFound, "%s has no GID%s; `rdmaregctl devices` lists its addresses", name,
               Describe(query));
}

absl::StatusOr<Route> ChooseRoute(const DeviceList& devices, const RouteQuery& query) {
  const Selector selector(query.device);
  std::optional<Route> degraded;
  absl::Status failure;
  for (const auto& device : devices) {
    if (!selector.Names(*device)) continue;
    const absl::Status alive = device->CheckAlive();
    auto route = alive.ok() ? ChoosePort(device->name(), device->ports(), query) : alive;
    if (!route.ok()) {
      // That a match is out of order says more than that another device has none.
      if (failure.ok() || absl::IsNotFound(failure)) failure = route.status();
      continue;
    }
    route->device = device;
    if (device->health() == Health::kHealthy) return route;
    if (!degraded) degraded = *std::move(route);
  }
  if (degraded) return *std::move(degraded);
  return failure.ok() ? NoSuchDevice(devices, query.device) : failure;
}

absl::StatusOr<std::shared_ptr<Device>> FindDevice(const DeviceList& devices,
                                                   const std::string& selector) {
  for (const auto& device : devices) {
    if (device->name() == selector) return device;
  }
  const Selector parsed(selector);
  for (const auto& device : devices) {
    if (parsed.Names(*device)) return device;
  }
  return NoSuchDevice(devices, selector);
}

}  // namespace rdmareg
