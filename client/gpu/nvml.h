// What only NVIDIA's management library knows. It comes with the driver, but a container may lack
// it: then every link counts as PCIe and the window is unknown. GPUs are named by PCI address.
#ifndef RDMAREG_CLIENT_GPU_NVML_H_
#define RDMAREG_CLIENT_GPU_NVML_H_

#include <string>

#include "client/gpu/runtime.h"

namespace rdmareg::client::gpu {

Link NvidiaLink(const std::string& gpu, const std::string& peer);
Bar1 NvidiaBar1(const std::string& gpu);

}  // namespace rdmareg::client::gpu

#endif  // RDMAREG_CLIENT_GPU_NVML_H_
