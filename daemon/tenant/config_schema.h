#ifndef RDMAREG_DAEMON_TENANT_CONFIG_SCHEMA_H_
#define RDMAREG_DAEMON_TENANT_CONFIG_SCHEMA_H_

#include "absl/status/statusor.h"
#include "daemon/tenant/config.h"
#include "daemon/tenant/config_value.h"

namespace rdmareg {

absl::StatusOr<Config> ReadConfig(const ConfigValue& document);

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_TENANT_CONFIG_SCHEMA_H_
