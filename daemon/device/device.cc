#include "daemon/device/device.h"

#include <algorithm>
#include <array>
#include <utility>

#include "daemon/support/error.h"

namespace rdmareg {

const char* NameOf(Health health) {
  constexpr std::array kNames = {"healthy", "down", "degraded", "failed"};
  return kNames[static_cast<size_t>(health)];
}

Device::Device(std::string name, DeviceCaps caps, std::vector<Port> ports)
    : name_(std::move(name)), caps_(std::move(caps)), ports_(std::move(ports)) {}

std::vector<Port> Device::ports() const {
  const absl::MutexLock lock(&mu_);
  return ports_;
}

Health Device::health() const {
  if (failed_) return Health::kFailed;
  if (watch_.Longest() > kDegradedAfter) return Health::kDegraded;
  const absl::MutexLock lock(&mu_);
  const bool up = std::any_of(ports_.begin(), ports_.end(), [](const Port& p) { return p.active; });
  return up ? Health::kHealthy : Health::kDown;
}

PortCounters Device::ReadCounters(const Port& port) const {
  return ReadPortCounters(absl::StrFormat("/sys/class/infiniband/%s/ports/%d", name_, port.number),
                          "/sys/class/net/" + port.interface);
}

absl::Status Device::CheckAlive() const {
  if (!failed_) return absl::OkStatus();
  return Error(Reason::kDevice, "%s has failed or was removed; see the kernel's log", name_);
}

absl::StatusOr<std::shared_ptr<Domain>> Device::CreateDomain() {
  RETURN_IF_ERROR(CheckAlive());
  const auto call = Watch();
  return DoCreateDomain(/*exported=*/false);
}

absl::StatusOr<std::shared_ptr<Domain>> Device::CreateExportedDomain() {
  RETURN_IF_ERROR(CheckAlive());
  if (!caps_.direct) {
    return Error(Reason::kUnsupported,
                 "the %s provider of %s cannot import a context, which direct mode needs; connect "
                 "in brokered mode and use the daemon's endpoints",
                 caps_.provider, name_);
  }
  const auto call = Watch();
  return DoCreateDomain(/*exported=*/true);
}

std::vector<DeviceEvent> Device::UpdatePorts(std::vector<Port> ports) {
  using Kind = DeviceEvent::Kind;
  std::vector<DeviceEvent> events;
  const auto report = [&](Kind kind, const Port& port, const char* what) {
    events.push_back({.kind = kind,
                      .device = shared_from_this(),
                      .port = port.number,
                      .what = absl::StrFormat("port %d of %s %s", port.number, name_, what)});
  };
  const absl::MutexLock lock(&mu_);
  for (size_t i = 0; i < std::min(ports.size(), ports_.size()); ++i) {
    const Port& was = ports_[i];
    const Port& now = ports[i];
    if (was.active && !now.active) report(Kind::kPortDown, now, "is down");
    if (was.gids != now.gids || was.lid != now.lid || was.pkeys != now.pkeys) {
      report(Kind::kAddressChange, now, "has changed its addresses");
    }
    if (!was.active && now.active) report(Kind::kPortUp, now, "is up");
  }
  ports_ = std::move(ports);
  return events;
}

}  // namespace rdmareg
