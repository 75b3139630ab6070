// Turns what a client asks of an endpoint into what its tenant's policy and a device allow. These
// functions touch only memory.
#ifndef RDMAREG_DAEMON_TRANSFER_SETTINGS_H_
#define RDMAREG_DAEMON_TRANSFER_SETTINGS_H_

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "daemon/device/queue.h"
#include "daemon/device/route.h"
#include "daemon/tenant/policy.h"
#include "daemon/transfer/message.h"

namespace rdmareg {

// endpoints.proto describes the fields of these two.
struct EndpointRequest {
  Transport transport = Transport::kRc;
  std::string device;
  uint32_t port = 0;
  std::optional<uint32_t> gid_index;
  std::string subnet;
  std::optional<uint32_t> pkey;
  std::optional<uint32_t> psn;
  uint32_t mtu = 0;
  std::optional<uint32_t> traffic_class;
  std::optional<uint32_t> service_level;
  uint32_t hop_limit = 0;
  uint32_t ack_timeout_us = 0;
  std::optional<uint32_t> retries;
  uint32_t rnr_delay_us = 0;
  std::optional<uint32_t> rnr_retries;
  uint32_t send_entries = 0;
  uint32_t receive_entries = 0;
  std::string label;
};

struct EndpointAddress {
  Transport transport = Transport::kRc;
  Gid gid;
  uint32_t lid = 0;
  uint32_t qp_number = 0;
  uint32_t psn = 0;
  uint32_t mtu = 0;
  uint32_t read_depth = 0;
  uint64_t epoch = 0;
};

struct EndpointSettings {
  Transport transport;
  RouteQuery query;  // What led to `route`, for when its GID goes away.
  Route route;
  Connection connection;  // Our side of it. Its MTU is an upper bound.
  MessageRules rules;
  uint32_t send_entries;
  uint32_t receive_entries;
  uint32_t send_depth;  // Messages on the NIC; the rest wait in the ring.
  std::string label;
};

// `devices` are those that the tenant may use.
absl::StatusOr<EndpointSettings> ChooseSettings(const EndpointRequest& request,
                                                const TenantPolicy& policy,
                                                const DeviceList& devices);

// The settings' route as the port is now: a link flap can move a GID to another index. With
// `may_change`, a GID or LID that has gone is replaced, and without it that is an error.
absl::StatusOr<Route> CurrentRoute(const EndpointSettings& settings, bool may_change);

// A queue pair refers to its port's tables by index, so it must not outlive a change to its
// entries.
absl::Status CheckIntact(const Route& route);

absl::StatusOr<Connection> ConnectionTo(const EndpointAddress& peer,
                                        const EndpointSettings& settings,
                                        const TenantPolicy& policy);

// A power of two that is at least `asked`, or `usual` for 0.
absl::StatusOr<uint32_t> RingSize(const char* name, uint32_t asked, uint32_t usual);

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_TRANSFER_SETTINGS_H_
