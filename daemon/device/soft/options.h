#ifndef RDMAREG_DAEMON_DEVICE_SOFT_OPTIONS_H_
#define RDMAREG_DAEMON_DEVICE_SOFT_OPTIONS_H_

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "daemon/device/port.h"

namespace rdmareg {

// The NIC that a soft device plays. docs/devices.md describes each option.
struct SoftOptions {
  static constexpr uint32_t kMostRegions = (1 << 24) - 1;  // A key has 24 bits of index.

  // Takes "soft" or "soft:KEY=VALUE,...".
  static absl::StatusOr<SoftOptions> Parse(const std::string& spec);

  uint64_t max_region = UINT64_MAX;
  uint32_t max_regions = kMostRegions;
  uint32_t max_message = 1 << 30;
  uint32_t max_sges = 30;
  uint32_t mtu = 4096;
  uint32_t speed_mbps = 100'000;
  bool dmabuf = true;
  bool gpudirect = false;  // Only a claim, for tests.
  bool atomics = true;
  std::string pci;
  int numa = -1;
  std::optional<Gid> address;  // By default 192.0.2.1 for soft0, 192.0.2.2 for soft1, and so on.
  std::string faults;          // A directory; see Faults.
};

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_DEVICE_SOFT_OPTIONS_H_
