// The configuration file. docs/configuration.md describes it.
#ifndef RDMAREG_DAEMON_TENANT_CONFIG_H_
#define RDMAREG_DAEMON_TENANT_CONFIG_H_

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "daemon/support/log.h"
#include "daemon/tenant/policy.h"

namespace rdmareg {

inline constexpr char kDefaultConfigPath[] = "/etc/rdmareg/rdmareg.toml";

struct ListenAddress {
  // Takes "127.0.0.1:9747", ":9747" for every address, or a port alone for the loopback address.
  static absl::StatusOr<ListenAddress> Parse(std::string_view text);
  std::string ToString() const;
  bool operator==(const ListenAddress&) const = default;

  IpAddress host{};
  uint16_t port = 0;  // 0 lets the kernel choose.
};

struct Config {
  std::map<std::string, std::string> default_devices;  // See Topology::Override.
  Policy policy;
  std::vector<std::string> devices;  // Empty means every NIC.
  uint32_t ring_threads = 0;         // The most. 0 means one for each NIC.
  Severity log_level = Severity::kInfo;
  std::optional<ListenAddress> metrics;
  std::vector<std::string> files;  // Those that were read, in order.
};

// An error reads "FILE:LINE: KEY: expected ..., not ...". Names of users and groups are left for
// ResolveAccounts.
absl::StatusOr<Config> ParseConfig(std::string_view text, const std::string& file);
// Reads the file, and then conf.d/*.toml beside it. May block.
absl::StatusOr<Config> LoadConfig(const std::string& path);
// The default file, or "" if the host has no configuration.
std::string FindDefaultConfig();

// "mlx5_0, mlx5_1" is two devices. The commas of "soft:..." separate its options.
std::vector<std::string> SplitDevices(const std::string& text);

// Whether a tenant can have this name, which is also that of its socket directory.
absl::Status CheckTenantName(std::string_view name);

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_TENANT_CONFIG_H_
