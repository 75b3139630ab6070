// Which devices a client's new work may go to. Thread-safe.
#ifndef RDMAREG_DAEMON_SESSION_DEVICE_CHOICE_H_
#define RDMAREG_DAEMON_SESSION_DEVICE_CHOICE_H_

#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "daemon/device/device.h"
#include "daemon/session/client.h"

namespace rdmareg {

// Whoever comes through the socket directory that only root and the daemon's user can enter.
inline constexpr char kOperatorTenant[] = "(operator)";

// Those that the tenant's policy allows, whatever their state: the ones fit for new work first, and
// among those the nearest to the PCI address `near`, if there is one.
DeviceList AllowedDevices(Client& client, const std::string& near = "");

// The allowed devices that take new work, in that order. Fails if there are none, or if the tenant
// is draining.
absl::StatusOr<DeviceList> OpenDevices(Client& client, const std::string& near = "");

// The device with this name, IP address or interface, if it is allowed and takes new work.
absl::StatusOr<std::shared_ptr<Device>> OpenDevice(Client& client, const std::string& selector);

// Bounds the work that one request can ask for.
absl::Status CheckDeviceCount(int named);

// The client's domains on the devices that `selectors` name, or with none on the best one. May
// block in the driver.
absl::StatusOr<std::vector<std::shared_ptr<Domain>>> ChooseDomains(
    Client& client, std::span<const std::string> selectors, const std::string& near,
    BufferKind kind);

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_SESSION_DEVICE_CHOICE_H_
