#include "absl/algorithm/container.h"
#include "absl/strings/str_cat.h"
#include "daemon/ctl/doctor/checks.h"
#include "daemon/ctl/library.h"
#include "daemon/ctl/output.h"
#include "daemon/device/sysfs.h"
#include "daemon/device/topology.h"
#include "daemon/support/units.h"

namespace rdmareg::ctl {
namespace {

struct Vendor {
  const char* id;
  uint32_t runtime;
  PciDevice::Kind kind;
  const char* name;
  const char* software;
};

constexpr Vendor kCuda = {"cuda", RDMAREG_GPU_CUDA, PciDevice::Kind::kNvidiaGpu, "NVIDIA",
                          "NVIDIA's driver, with libcuda.so.1"};
constexpr Vendor kHip = {"hip", RDMAREG_GPU_HIP, PciDevice::Kind::kAmdGpu, "AMD",
                         "ROCm 6.2 or later"};

void CheckRuntime(const HostInfo& host, const Vendor& vendor, Findings& findings) {
  rdmareg_gpu_runtime runtime{.size = sizeof runtime};
  const absl::Status started = Check(rdmareg_gpu_get_runtime(vendor.runtime, &runtime));
  const std::string why(started.message());
  if (started.ok()) {
    findings.Pass(vendor.id, "",
                  absl::StrCat("version ", runtime.major, ".", runtime.minor, " with ",
                               Count(runtime.gpu_count, "GPU")));
  } else if (absl::c_any_of(host.pci, [&](const PciDevice& d) { return d.kind == vendor.kind; })) {
    findings.Warn(vendor.id, "", absl::StrCat("there is an ", vendor.name, " GPU, but: ", why),
                  absl::StrCat("install ", vendor.software, ", and let this user open the GPU"));
  } else if (rdmareg_gpu_count() > 0) {
    findings.Pass(vendor.id, "", absl::StrCat("not needed: there is no ", vendor.name, " GPU"));
  } else {
    findings.Warn(
        vendor.id, "", why,
        absl::StrCat("none for host memory; an ", vendor.name, " GPU needs ", vendor.software));
  }
}

void CheckExport(const rdmareg_gpu_info& gpu, const std::string& subject, Findings& findings) {
  if (gpu.dmabuf != 0) {
    findings.Pass("dmabuf_gpu", subject, absl::StrCat(gpu.name, " exports dma-bufs"));
    return;
  }
  findings.Warn("dmabuf_gpu", subject, absl::StrCat("its memory is staged: ", gpu.why_not),
                gpu.vendor == RDMAREG_GPU_CUDA
                    ? "use NVIDIA's open kernel modules, 515 or later, on a GPU with GPUDirect RDMA"
                    : absl::StrCat("use ", kHip.software));
}

void CheckWindow(const HostInfo& host, const rdmareg_gpu_info& gpu, const std::string& subject,
                 Findings& findings) {
  uint64_t window = gpu.bar1_bytes;
  for (const PciDevice& device : host.pci) {
    if (window == 0 && CanonicalPciAddress(gpu.pci_address) == device.address) {
      window = device.LargestBar();
    }
  }
  const std::string sizes =
      absl::StrCat(FormatSize(window), " for ", FormatSize(gpu.memory_bytes), " of memory");
  if (window >= gpu.memory_bytes) {
    findings.Pass("bar1", subject, sizes);
  } else if (window == 0) {
    findings.Warn("bar1", subject, "its size is unknown", "see `lspci -v` on the host");
  } else {
    findings.Warn("bar1", subject, sizes + ": no more than that can be registered at once",
                  "turn on Resizable BAR and decoding above 4 GiB in the firmware");
  }
}

// Only direct mode can use such a module, and only where the dma-buf path is closed.
void CheckPeerMemory(const HostInfo& host, const std::vector<rdmareg_gpu_info>& gpus,
                     Findings& findings) {
  std::vector<std::string> loaded = ListDirectory(host.root + "/sys/kernel/mm/memory_peers");
  for (const char* module : {"nv_peer_mem", "nvidia_peermem"}) {
    if (Exists(absl::StrCat(host.root, "/sys/module/", module))) loaded = {module};
  }
  const bool staged =
      absl::c_any_of(gpus, [](const rdmareg_gpu_info& gpu) { return gpu.dmabuf == 0; }) ||
      absl::c_any_of(host.nics.devices, [](const auto& nic) { return !nic->caps().dmabuf; });
  if (!loaded.empty()) {
    findings.Pass("peer_memory", "",
                  loaded.front() + " is loaded, so direct mode can register GPU pointers in place");
  } else if (!gpus.empty() && staged) {
    findings.Warn("peer_memory", "", "no module is loaded, and dma-bufs cannot take its place here",
                  "mend the dma-buf checks; failing that, load nvidia_peermem or amdgpu's "
                  "PeerDirect, and use direct mode");
  } else {
    findings.Pass("peer_memory", "", "no module is loaded, and rdmareg needs none");
  }
}

}  // namespace

void CheckGpus(const HostInfo& host, Findings& findings) {
  CheckRuntime(host, kCuda, findings);
  CheckRuntime(host, kHip, findings);
  const auto listed = ListGpus();
  if (!listed.ok()) {
    findings.Warn("dmabuf_gpu", "", std::string(listed.status().message()),
                  "see the GPU driver's messages in the kernel's log");
  }
  const std::vector<rdmareg_gpu_info> gpus = listed.value_or(std::vector<rdmareg_gpu_info>());
  for (size_t i = 0; i < gpus.size(); ++i) CheckExport(gpus[i], absl::StrCat("gpu", i), findings);
  for (size_t i = 0; i < gpus.size(); ++i)
    CheckWindow(host, gpus[i], absl::StrCat("gpu", i), findings);
  CheckPeerMemory(host, gpus, findings);
}

}  // namespace rdmareg::ctl
