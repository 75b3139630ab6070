#include "daemon/tenant/policy.h"

#include <algorithm>

namespace rdmareg {

bool TenantPolicy::AllowsDevice(const std::string& name) const {
  return devices.empty() || std::find(devices.begin(), devices.end(), name) != devices.end();
}

}  // namespace rdmareg
