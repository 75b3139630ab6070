#include "client/gpu/nvml.h"

namespace rdmareg::client::gpu {
namespace {

std::optional<api::NvmlCalls> Start() {
  const Result<Library> library = Library::Load({"libnvidia-ml.so.1"});
  if (!library.ok()) return std::nullopt;
  api::NvmlCalls calls{};
#define BIND(name, type) library->Bind(calls.name, #name);
  RDMAREG_NVML_CALLS(BIND)
#undef BIND
  return calls.nvmlInit_v2() == api::kSuccess ? std::optional(calls) : std::nullopt;
}

const std::optional<api::NvmlCalls>& Nvml() {
  static const std::optional<api::NvmlCalls> calls = Start();
  return calls;
}

api::Handle Device(const std::string& address) {
  api::Handle device = nullptr;
  return Nvml() && Nvml()->nvmlDeviceGetHandleByPciBusId_v2(address.c_str(), &device) == 0
             ? device
             : nullptr;
}

}  // namespace

Link NvidiaLink(const std::string& gpu, const std::string& peer) {
  const api::Handle ours = Device(gpu);
  const api::Handle theirs = Device(peer);
  int status = -1;
  if (ours == nullptr || theirs == nullptr ||
      Nvml()->nvmlDeviceGetP2PStatus(ours, theirs, api::kNvmlCapabilityNvlink, &status) != 0 ||
      status != api::kNvmlPeerOk) {
    return Link::kPcie;
  }
  for (unsigned link = 0; link < api::kNvmlMaxLinks; ++link) {
    int remote = -1;
    if (Nvml()->nvmlDeviceGetNvLinkRemoteDeviceType(ours, link, &remote) == api::kSuccess &&
        remote == api::kNvmlRemoteSwitch) {
      return Link::kNvswitch;
    }
  }
  return Link::kNvlink;
}

Bar1 NvidiaBar1(const std::string& gpu) {
  const api::Handle device = Device(gpu);
  api::Bar1Memory window{};
  if (device == nullptr || Nvml()->nvmlDeviceGetBAR1MemoryInfo(device, &window) != 0) return {};
  return {window.total, window.used};
}

}  // namespace rdmareg::client::gpu
