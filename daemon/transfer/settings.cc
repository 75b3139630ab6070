#include "daemon/transfer/settings.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <utility>

#include "absl/strings/str_join.h"
#include "daemon/support/error.h"
#include "daemon/support/random.h"
#include "proto/frames.h"

namespace rdmareg {
namespace {

constexpr uint32_t kMax24Bits = 0xffffff;
constexpr uint32_t kMaxSendDepth = 256;

// With seven retries a silent peer is given up after about two seconds, and one that posts no
// receive after half a second.
constexpr uint32_t kAckTimeoutUs = 268'000;
constexpr uint32_t kRnrDelayUs = 81'920;

template <typename Field>
absl::Status Assign(Field& field, const char* name, uint32_t value,
                    uint32_t most = std::numeric_limits<Field>::max()) {
  if (value > most) return Error(Reason::kInvalid, "%s is %d; give at most %d", name, value, most);
  field = static_cast<Field>(value);
  return absl::OkStatus();
}

absl::Status CheckMtu(const char* name, uint32_t mtu) {
  if (mtu == 0 || IsMtu(mtu)) return absl::OkStatus();
  return Error(Reason::kInvalid, "%s is %d; give 256, 512, 1024, 2048 or 4096 bytes", name, mtu);
}

// The result is empty if neither the client nor the operator has a preference.
absl::StatusOr<std::optional<uint32_t>> Choose(const char* name, std::optional<uint32_t> asked,
                                               const Choice& choice) {
  if (!asked || asked == choice.preset) {
    return choice.preset || choice.allowed.empty() ? choice.preset : choice.allowed.front();
  }
  if (choice.allowed.empty() || std::ranges::count(choice.allowed, *asked) > 0) return asked;
  return Error(Reason::kDenied, "%s %d is not allowed to this tenant; give one of %s, or none",
               name, *asked, absl::StrJoin(choice.allowed, ", "));
}

bool Allows(const std::vector<Subnet>& subnets, const Gid& gid) {
  return subnets.empty() || std::ranges::any_of(subnets, [&](const Subnet& subnet) {
           return subnet.Contains(gid.bytes);
         });
}

std::string List(const std::vector<Subnet>& subnets) {
  return absl::StrJoin(subnets, ", ",
                       [](std::string* out, const Subnet& subnet) { *out += subnet.ToString(); });
}

// The smallest value of Connection::timeout that waits at least so long.
uint8_t TimeoutCode(uint32_t microseconds) {
  uint8_t code = 1;
  while ((uint64_t{4096} << code) < uint64_t{microseconds} * 1000) ++code;
  return code;
}

// The same for Connection::rnr_timer, whose longest is 0.
uint8_t RnrCode(uint32_t microseconds) {
  for (uint8_t code = 1; code < 32; ++code) {
    if (RnrDelay(code) >= microseconds) return code;
  }
  return 0;
}

absl::Status ChooseRouteFor(const EndpointRequest& request, const TenantPolicy& policy,
                            const DeviceList& devices, EndpointSettings& settings) {
  RouteQuery& query = settings.query;
  query.device = request.device;
  query.gid_index = request.gid_index;
  RETURN_IF_ERROR(Assign(query.port, "the port", request.port));
  ASSIGN_OR_RETURN(const std::optional<uint32_t> pkey, Choose("P_Key", request.pkey, policy.pkey));
  if (pkey) {
    RETURN_IF_ERROR(Assign(query.pkey.emplace(), "the P_Key", *pkey));
    query.limited_member = !Choose("P_Key", *pkey | kFullMember, policy.pkey).ok();
  }

  if (!request.subnet.empty()) {
    const std::optional<Subnet> subnet = Subnet::Parse(request.subnet);
    if (!subnet) {
      return Error(Reason::kInvalid, "\"%.64s\" is not a subnet; write one like 10.1.0.0/16",
                   request.subnet);
    }
    query.subnets = {*subnet};
  } else {
    for (const Subnet& source : policy.sources) {
      query.subnets = {source};
      if (ChooseRoute(devices, query).ok()) break;
      query.subnets.clear();
    }
  }
  ASSIGN_OR_RETURN(settings.route, ChooseRoute(devices, query));
  const Gid& gid = settings.route.gid.gid;
  if (!Allows(policy.sources, gid)) {
    return Error(Reason::kDenied, "this tenant may not send from %s; choose an address in %s",
                 gid.ToString(), List(policy.sources));
  }
  // A GID that replaces this one must pass the policy too.
  if (!policy.sources.empty()) query.subnets = policy.sources;
  return absl::OkStatus();
}

absl::Status ChooseConnection(const EndpointRequest& request, const TenantPolicy& policy,
                              const DeviceCaps& caps, Connection& ours) {
  ASSIGN_OR_RETURN(const std::optional<uint32_t> traffic_class,
                   Choose("traffic class", request.traffic_class, policy.traffic_class));
  ASSIGN_OR_RETURN(const std::optional<uint32_t> service_level,
                   Choose("service level", request.service_level, policy.service_level));
  RETURN_IF_ERROR(Assign(ours.traffic_class, "the traffic class", traffic_class.value_or(0)));
  RETURN_IF_ERROR(Assign(ours.service_level, "the service level", service_level.value_or(0), 15));
  RETURN_IF_ERROR(Assign(ours.local_psn, "the PSN",
                         request.psn.value_or(SecureRandom() & kMax24Bits), kMax24Bits));
  RETURN_IF_ERROR(Assign(ours.retries, "retries", request.retries.value_or(7), 7));
  RETURN_IF_ERROR(Assign(ours.rnr_retries, "rnr_retries", request.rnr_retries.value_or(6), 7));
  if (request.hop_limit != 0) {
    RETURN_IF_ERROR(Assign(ours.hop_limit, "the hop limit", request.hop_limit));
  }
  RETURN_IF_ERROR(CheckMtu("the MTU", request.mtu));
  ours.mtu = request.mtu != 0 ? request.mtu : kMaxMtu;
  ours.timeout = TimeoutCode(request.ack_timeout_us != 0 ? request.ack_timeout_us : kAckTimeoutUs);
  ours.rnr_timer = RnrCode(request.rnr_delay_us != 0 ? request.rnr_delay_us : kRnrDelayUs);
  ours.reads_out = caps.max_reads_out;
  ours.reads_in = caps.max_reads_in;
  return absl::OkStatus();
}

absl::Status ChooseSizes(const EndpointRequest& request, const Device& device,
                         EndpointSettings& settings) {
  const DeviceCaps& caps = device.caps();
  ASSIGN_OR_RETURN(settings.send_entries, RingSize("send_entries", request.send_entries, 2048));
  ASSIGN_OR_RETURN(settings.receive_entries,
                   RingSize("receive_entries", request.receive_entries,
                            std::min(256U, std::bit_floor(caps.max_queue_depth))));
  // A receive that waited in the ring would be of no use to the peer.
  if (settings.receive_entries > caps.max_queue_depth) {
    return Error(Reason::kInvalid, "receive_entries comes to %d, and %s takes at most %d",
                 settings.receive_entries, device.name(), caps.max_queue_depth);
  }
  settings.send_depth = std::min({settings.send_entries, kMaxSendDepth, caps.max_queue_depth});
  settings.rules = {.reliable = request.transport == Transport::kRc,
                    .max_gather = std::min(
                        {kMaxGather, caps.max_sges, caps.max_read_sges, settings.send_entries / 2}),
                    .max_bytes = caps.max_message_bytes};
  return absl::OkStatus();
}

absl::Status CheckReachable(const EndpointAddress& peer, const Route& route) {
  if (route.port.link_layer == LinkLayer::kInfiniBand) {
    if (peer.lid != 0) return absl::OkStatus();
    return Error(Reason::kInvalid, "the peer's address has no LID, which InfiniBand needs");
  }
  if (peer.gid.IsZero()) {
    return Error(Reason::kInvalid, "the peer's address has no GID or IP address, which RoCE needs");
  }
  if (peer.gid.IsIpv4() != route.gid.gid.IsIpv4()) {
    return Error(Reason::kMismatch,
                 "this endpoint's address %s and the peer's %s are of different families; choose "
                 "both by subnet",
                 route.gid.gid.ToString(), peer.gid.ToString());
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<uint32_t> RingSize(const char* name, uint32_t asked, uint32_t usual) {
  uint32_t size = 0;
  RETURN_IF_ERROR(Assign(size, name, asked != 0 ? asked : usual, proto::kMaxRingEntries));
  return std::bit_ceil(std::max(size, 2U));
}

absl::StatusOr<EndpointSettings> ChooseSettings(const EndpointRequest& request,
                                                const TenantPolicy& policy,
                                                const DeviceList& devices) {
  if (request.label.size() > proto::kMaxLabelBytes) {
    return Error(Reason::kInvalid, "the label has %d bytes; give at most %d", request.label.size(),
                 proto::kMaxLabelBytes);
  }
  EndpointSettings settings{.transport = request.transport, .label = request.label};
  RETURN_IF_ERROR(ChooseRouteFor(request, policy, devices, settings));
  const Device& device = *settings.route.device;
  RETURN_IF_ERROR(ChooseConnection(request, policy, device.caps(), settings.connection));
  RETURN_IF_ERROR(ChooseSizes(request, device, settings));
  return settings;
}

absl::StatusOr<Route> CurrentRoute(const EndpointSettings& settings, bool may_change) {
  const Route& old = settings.route;
  const std::vector<Port> ports = old.device->ports();
  RouteQuery query = settings.query;
  query.port = old.port.number;
  // VLANs share their parent's link-local GID, and VRFs can share any.
  const auto is_ours = [&](const GidEntry& entry) {
    return entry.gid == old.gid.gid && entry.type == old.gid.type &&
           entry.interface == old.gid.interface;
  };
  for (const Port& port : ports) {
    const auto entry = std::ranges::find_if(port.gids, is_ours);
    if (port.number == query.port && entry != port.gids.end()) query.gid_index = entry->index;
  }
  ASSIGN_OR_RETURN(Route route, ChoosePort(old.device->name(), ports, query));
  if (!may_change && (!is_ours(route.gid) || route.port.lid != old.port.lid)) {
    return Error(Reason::kStale,
                 "%s no longer has the address %s; reset the endpoint and give the peer its new "
                 "address",
                 old.device->name(), old.gid.gid.ToString());
  }
  route.device = old.device;
  return route;
}

absl::Status CheckIntact(const Route& route) {
  const auto same_gid = [&](const GidEntry& entry) {
    return entry.index == route.gid.index && entry.gid == route.gid.gid;
  };
  Route now = route;
  for (const Port& port : route.device->ports()) {
    if (port.number == route.port.number) now.port = port;
  }
  if (std::ranges::none_of(now.port.gids, same_gid)) {
    return Error(Reason::kDevice,
                 "the address %s has gone from GID index %d of %s; connect both sides again when "
                 "the link is up",
                 route.gid.gid.ToString(), route.gid.index, route.device->name());
  }
  if (now.port.lid != route.port.lid || now.pkey() != route.pkey()) {
    return Error(Reason::kDevice,
                 "the subnet manager has changed the LID or P_Key of %s; reset both sides and "
                 "connect them again",
                 route.device->name());
  }
  return absl::OkStatus();
}

absl::StatusOr<Connection> ConnectionTo(const EndpointAddress& peer,
                                        const EndpointSettings& settings,
                                        const TenantPolicy& policy) {
  if (peer.transport != settings.transport) {
    return Error(Reason::kMismatch, "this endpoint is %s and the peer is %s; make both the same",
                 NameOf(settings.transport), NameOf(peer.transport));
  }
  // Numbers 0 and 1 are those of the fabric's management.
  if (peer.qp_number < 2) {
    return Error(Reason::kInvalid, "the peer's QP number is %d; give that of its queue pair",
                 peer.qp_number);
  }
  RETURN_IF_ERROR(CheckMtu("the peer's MTU", peer.mtu));
  RETURN_IF_ERROR(CheckReachable(peer, settings.route));
  if (!policy.peers.empty() && settings.route.port.link_layer == LinkLayer::kInfiniBand) {
    return Error(Reason::kDenied,
                 "this tenant is limited to `peers`, which InfiniBand cannot enforce, since it "
                 "routes by LID; ask the operator to limit its P_Keys instead");
  }
  if (!Allows(policy.peers, peer.gid)) {
    return Error(Reason::kDenied, "this tenant may not connect to %s; its peers must be in %s",
                 peer.gid.ToString(), List(policy.peers));
  }

  Connection connection = settings.connection;
  connection.gid_index = settings.route.gid.index;
  connection.remote_gid = peer.gid;
  RETURN_IF_ERROR(Assign(connection.remote_lid, "the peer's LID", peer.lid));
  RETURN_IF_ERROR(
      Assign(connection.remote_queue_pair, "the peer's QP number", peer.qp_number, kMax24Bits));
  RETURN_IF_ERROR(Assign(connection.remote_psn, "the peer's PSN", peer.psn, kMax24Bits));
  connection.mtu =
      std::min({connection.mtu, settings.route.port.mtu, peer.mtu != 0 ? peer.mtu : kMaxMtu});
  // Every peer that serves reads at all serves one at a time.
  connection.reads_out =
      static_cast<uint8_t>(std::min<uint32_t>(connection.reads_out, std::max(peer.read_depth, 1U)));
  return connection;
}

}  // namespace rdmareg
