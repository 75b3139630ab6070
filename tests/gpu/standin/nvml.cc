// The stand-in libnvidia-ml.so.1: the BAR1 window, and the links that STANDIN_LINK describes.
#include "tests/gpu/standin/machine.h"

namespace rdmareg::standin {

#define DECLARE(name, type) STANDIN_EXPORT std::type_identity_t<type> name;
RDMAREG_NVML_CALLS(DECLARE)

namespace {
constexpr Code kNvmlNotSupported = 3;
constexpr int kNvmlPeerNotSupported = 5;
constexpr int kNvmlRemoteGpu = 0;
}  // namespace

Code nvmlInit_v2() { return kSuccess; }

Code nvmlDeviceGetHandleByPciBusId_v2(const char* address, Handle* device) {
  *device = device;
  return kSuccess;
}

Code nvmlDeviceGetBAR1MemoryInfo(Handle device, Bar1Memory* window) {
  const auto size = static_cast<uint64_t>(Setting("STANDIN_BAR1", kGpuMemory));
  *window = {.total = size, .free = size};
  return kSuccess;
}

Code nvmlDeviceGetP2PStatus(Handle device, Handle peer, int capability, int* status) {
  *status = LinkIs("nvlink") || LinkIs("nvswitch") ? kNvmlPeerOk : kNvmlPeerNotSupported;
  return kSuccess;
}

Code nvmlDeviceGetNvLinkRemoteDeviceType(Handle device, unsigned link, int* type) {
  if (link < 2) return kNvmlNotSupported;  // Not every link is in use.
  *type = LinkIs("nvswitch") ? kNvmlRemoteSwitch : kNvmlRemoteGpu;
  return kSuccess;
}

}  // namespace rdmareg::standin
