// Chooses the device, port and source GID of an endpoint. These functions touch only memory.
#ifndef RDMAREG_DAEMON_DEVICE_ROUTE_H_
#define RDMAREG_DAEMON_DEVICE_ROUTE_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "daemon/device/device.h"
#include "daemon/device/port.h"

namespace rdmareg {

// Every field that is set must hold.
struct RouteQuery {
  std::string device;  // A device's name, one of its IP addresses, or an interface.
  uint8_t port = 0;    // 0 is any.
  std::optional<uint32_t> gid_index;
  std::vector<Subnet> subnets;   // The GID is in one of these, preferably an early one.
  std::optional<uint16_t> pkey;  // Matched without its membership bit...
  bool limited_member = false;   // ...unless only the entry without that bit will do.
};

struct Route {
  uint16_t pkey() const { return pkey_index < port.pkeys.size() ? port.pkeys[pkey_index] : 0; }

  std::shared_ptr<Device> device;  // Not set by ChoosePort().
  Port port;
  GidEntry gid;
  uint16_t pkey_index = 0;
};

// Scans every entry of every active port. RoCEv2 comes before RoCEv1, routable before link-local,
// IPv4 before IPv6, and then the lowest port and index. Fails with kNotFound if nothing matches,
// and with kDevice if all that matches is down. `name` is that of the ports' device.
absl::StatusOr<Route> ChoosePort(const std::string& name, std::span<const Port> ports,
                                 const RouteQuery& query);

// The first of `devices` with a route, where healthy ones come before degraded ones.
absl::StatusOr<Route> ChooseRoute(const DeviceList& devices, const RouteQuery& query);

// The device with this name, IP address or interface, whatever its health. The error lists them.
absl::StatusOr<std::shared_ptr<Device>> FindDevice(const DeviceList& devices,
                                                   const std::string& selector);

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_DEVICE_ROUTE_H_
