// How names pass from one daemon to the next.
#ifndef RDMAREG_DAEMON_NAMES_RESTORE_H_
#define RDMAREG_DAEMON_NAMES_RESTORE_H_

#include <memory>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "daemon/device/device_set.h"
#include "daemon/io/systemd.h"
#include "daemon/memory/domains.h"
#include "daemon/names/name_table.h"

namespace rdmareg {

// The parts of a tenant that its names are restored into.
struct RestoreTarget {
  std::shared_ptr<Tenant> tenant;
  std::shared_ptr<NameTable> names;
  std::shared_ptr<TenantDomains> domains;
  bool revoked = false;  // While its names waited.
};

// Registers and commits the stored names again, each tenant's on its workers, and waits up to a
// minute for that. One that cannot be restored is logged and leaves the store.
//
// Returns the descriptors of those whose tenant has no NIC yet, for a later call. They stay in the
// store until they have `waited` for longer than the tenant's max_name_ttl.
std::vector<Inherited::Stored> RestoreNames(
    std::vector<Inherited::Stored> stored, absl::Duration waited, NameStore& store,
    const DeviceSet& devices,
    absl::FunctionRef<RestoreTarget(const std::string& tenant)> target_of);

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_NAMES_RESTORE_H_
