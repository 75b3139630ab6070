// The C ABI of rdmareg/gpu.h: runtimes and topology.
#include <cstdio>
#include <string>

#include "client/abi/guard.h"
#include "client/gpu/span.h"
#include "client/gpu/topology.h"
#include "rdmareg/gpu.h"

using namespace rdmareg::client;       // NOLINT(google-build-using-namespace)
using namespace rdmareg::client::gpu;  // NOLINT(google-build-using-namespace)
using rdmareg::Reason;

namespace {

template <size_t kSize>
void SetText(char (&field)[kSize], const std::string& text) {
  std::snprintf(field, kSize, "%s", text.c_str());
}

}  // namespace

rdmareg_reason rdmareg_gpu_get_runtime(uint32_t vendor, rdmareg_gpu_runtime* runtime) {
  return Guard([&]() -> Status {
    if (vendor != RDMAREG_GPU_CUDA && vendor != RDMAREG_GPU_HIP) {
      return Fail(Reason::kInvalid, "%u is no GPU vendor", vendor);
    }
    RDMAREG_ASSIGN(const Runtime* const started, Runtime::Start(static_cast<Vendor>(vendor)));
    const auto [major, minor] = started->version();
    return WriteSized<rdmareg_gpu_runtime>({.major = static_cast<uint32_t>(major),
                                            .minor = static_cast<uint32_t>(minor),
                                            .gpu_count = started->gpu_count()},
                                           runtime);
  });
}

int32_t rdmareg_gpu_count(void) {
  int32_t count = 0;
  Guard([&] {
    count = GpuCount();
    return Status();
  });
  return count;
}

rdmareg_reason rdmareg_gpu_get_info(int32_t gpu, rdmareg_gpu_info* info) {
  return Guard([&]() -> Status {
    RDMAREG_ASSIGN(const Gpu found, GpuAt(gpu));
    const auto& [runtime, ordinal] = found;
    const Status can_export = runtime->CanExport(ordinal);
    rdmareg_gpu_info ours{.vendor = static_cast<uint32_t>(runtime->vendor()),
                          .ordinal = ordinal,
                          .bar1_bytes = runtime->Bar1Of(ordinal).size,
                          .dmabuf = can_export.ok()};
    RDMAREG_TRY(runtime->Check(runtime->calls().DeviceMemory(&ours.memory_bytes, ordinal),
                               "read the GPU's size"));
    RDMAREG_TRY(
        runtime->Check(runtime->calls().DeviceName(ours.name, sizeof ours.name - 1, ordinal),
                       "read the GPU's name"));
    // A driver too old to tell the UUID is worth describing all the more.
    if (const Result<std::string> uuid = Uuid(found); uuid.ok()) SetText(ours.uuid, *uuid);
    SetText(ours.pci_address, runtime->PciAddress(ordinal));
    SetText(ours.why_not, can_export.message());
    return WriteSized(ours, info);
  });
}

rdmareg_reason rdmareg_gpu_find(const char* uuid, int32_t* gpu) {
  return Guard([&]() -> Status {
    RDMAREG_TRY(NotNull(uuid, "uuid"));
    RDMAREG_TRY(NotNull(gpu, "gpu"));
    RDMAREG_ASSIGN(const Gpu found, FindGpu(uuid));
    *gpu = IndexOf(found);
    return {};
  });
}

int32_t rdmareg_gpu_of(const void* pointer) {
  int32_t gpu = -1;
  Guard([&] {
    if (const auto found = FindAllocation(AsAddress(pointer))) gpu = IndexOf(found->context.gpu);
    return Status();
  });
  return gpu;
}

rdmareg_reason rdmareg_gpu_get_link(int32_t gpu, int32_t peer, rdmareg_gpu_link* link) {
  return Guard([&]() -> Status {
    RDMAREG_ASSIGN(const Gpu ours, GpuAt(gpu));
    RDMAREG_ASSIGN(const Gpu theirs, GpuAt(peer));
    return WriteSized<rdmareg_gpu_link>({.type = static_cast<uint32_t>(LinkBetween(ours, theirs)),
                                         .peer_access = CanReach(ours, theirs).ok()},
                                        link);
  });
}

const char* rdmareg_gpu_link_name(uint32_t type) {
  constexpr const char* kNames[] = {"unknown", "self", "pcie", "nvlink", "nvswitch", "xgmi"};
  return kNames[type < std::size(kNames) ? type : 0];
}

rdmareg_reason rdmareg_gpu_enable_peer(int32_t gpu, int32_t peer) {
  return Guard([&]() -> Status {
    RDMAREG_ASSIGN(const Gpu ours, GpuAt(gpu));
    RDMAREG_ASSIGN(const Gpu theirs, GpuAt(peer));
    return EnablePeerAccess(ours, theirs);
  });
}
