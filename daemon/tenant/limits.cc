#include "daemon/tenant/limits.h"

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>

#include "base/mapping.h"

namespace rdmareg {
namespace {

uint64_t HostMemory() { return static_cast<uint64_t>(sysconf(_SC_PHYS_PAGES)) * PageSize(); }

// What is left for tenants after the daemon's own needs and room for one packet's descriptors.
uint64_t DescriptorBudget() {
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  return files.rlim_cur - std::min<uint64_t>(files.rlim_cur / 2, 1024);
}

}  // namespace

Limits DefaultHostLimits() {
  const uint64_t descriptors = DescriptorBudget();
  Limits limits;
  limits[Resource::kBytes] = kUnlimited;
  limits[Resource::kHostBytes] = HostMemory() / 4 * 3;
  limits[Resource::kMappings] = 49152;  // vm.max_map_count is 65,530 by default.
  limits[Resource::kRegions] = 1 << 21;
  limits[Resource::kLeases] = 1 << 22;
  limits[Resource::kEndpoints] = 16384;
  limits[Resource::kNames] = 16384;
  limits[Resource::kClients] = std::min<uint64_t>(descriptors / 6, 8192);
  limits[Resource::kConnections] = std::min<uint64_t>(descriptors / 6, 16384);  // Three each.
  limits[Resource::kDescriptors] = descriptors / 3;
  limits[Resource::kRequests] = 8192;
  return limits;
}

Limits DefaultTenantLimits() {
  Limits limits;
  limits[Resource::kBytes] = uint64_t{4} << 40;
  limits[Resource::kHostBytes] = kUnlimited;
  limits[Resource::kMappings] = 8192;
  limits[Resource::kRegions] = 1 << 18;
  limits[Resource::kLeases] = 1 << 19;
  limits[Resource::kEndpoints] = 1024;
  limits[Resource::kNames] = 1024;
  limits[Resource::kClients] = 256;
  limits[Resource::kConnections] = 768;  // The library may have three for each client.
  limits[Resource::kDescriptors] = 4096;
  limits[Resource::kRequests] = 512;

  const Limits host = DefaultHostLimits();
  for (const Resource resource : kResources) {
    limits[resource] = std::min(limits[resource], host[resource] / 3 * 2);
  }
  return limits;
}

}  // namespace rdmareg
