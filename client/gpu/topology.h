// The host's GPUs, across both runtimes. These start the runtimes.
#ifndef RDMAREG_CLIENT_GPU_TOPOLOGY_H_
#define RDMAREG_CLIENT_GPU_TOPOLOGY_H_

#include <string>
#include <string_view>

#include "client/gpu/runtime.h"

namespace rdmareg::client::gpu {

// The public numbering: NVIDIA's GPUs, then AMD's.
int GpuCount();
Result<Gpu> GpuAt(int index);
int IndexOf(const Gpu& gpu);
Result<Context> ContextAt(int index);

// Unlike an ordinal, this is the same in every process.
Result<std::string> Uuid(const Gpu& gpu);
Result<Gpu> FindGpu(std::string_view uuid);

Link LinkBetween(const Gpu& gpu, const Gpu& peer);
// Fails, with the reason, unless `gpu` could reach the memory of `peer`.
Status CanReach(const Gpu& gpu, const Gpu& peer);
Status EnablePeerAccess(const Gpu& gpu, const Gpu& peer);

}  // namespace rdmareg::client::gpu

#endif  // RDMAREG_CLIENT_GPU_TOPOLOGY_H_
