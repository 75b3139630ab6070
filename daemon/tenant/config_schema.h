#ifndef RDMAREG_DAEMON_TENANT_CONFIG_SCHEMA_H_
#define RDMAREG_DAEMON_TENANT_CONFIG_SCHEMA_H_

#include "absl/status/statusor.h"
#include "daemon/tenant/config.h"
#include "daemon/tenant/config_value.h"

namespace rdmareg {

// A key in a later document replaces the same key in an earlier one.
absl::StatusOr<Config> ReadConfig(const std::vector<ConfigValue>& documents);

// The parts of it that the device plugin's file shares. Check the version before all else, since
// the keys of another version would only confuse.
absl::Status CheckVersion(const ConfigValue& document);
absl::StatusOr<uint64_t> ReadLimit(Resource resource, const ConfigValue& value);
absl::StatusOr<uint64_t> ReadBandwidth(const ConfigValue& value);
absl::StatusOr<uint32_t> ReadWeight(const ConfigValue& value);
// Each of these replaces what `target` holds, and leaves a list empty for "any".
absl::Status ReadDevices(const ConfigValue& list, std::vector<std::string>& target);
absl::Status ReadSubnets(const ConfigValue& list, std::vector<Subnet>& target);
absl::Status ReadChoice(const ConfigValue& value, uint32_t most, Choice& target);

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_TENANT_CONFIG_SCHEMA_H_
