#include "client/gpu/topology.h"

#include <algorithm>
#include <cctype>

#include "base/printable.h"

namespace rdmareg::client::gpu {
namespace {

int CountOf(Vendor vendor) {
  const Result<Runtime*> runtime = Runtime::Start(vendor);
  return runtime.ok() ? (*runtime)->gpu_count() : 0;
}

}  // namespace

int GpuCount() { return CountOf(Vendor::kCuda) + CountOf(Vendor::kHip); }

Result<Gpu> GpuAt(int index) {
  int passed = 0;
  std::string failures;
  for (const Vendor vendor : kVendors) {
    const Result<Runtime*> runtime = Runtime::Start(vendor);
    if (!runtime.ok()) {
      failures += (failures.empty() ? "" : ". Also, ") + runtime.status().message();
      continue;
    }
    const int count = (*runtime)->gpu_count();
    if (index >= passed && index - passed < count) return Gpu{*runtime, index - passed};
    passed += count;
  }
  if (passed == 0) return Fail(Reason::kGpu, "there is no GPU to use: %s", failures.c_str());
  return Fail(Reason::kNotFound, "there is no GPU %d: this process sees GPUs 0 to %d", index,
              passed - 1);
}

int IndexOf(const Gpu& gpu) {
  return gpu.ordinal + (gpu.runtime->vendor() == Vendor::kHip ? CountOf(Vendor::kCuda) : 0);
}

Result<Context> ContextAt(int index) {
  RDMAREG_ASSIGN(const Gpu gpu, GpuAt(index));
  return gpu.runtime->ContextOn(gpu.ordinal);
}

Result<std::string> Uuid(const Gpu& gpu) {
  api::Uuid uuid{};
  RDMAREG_TRY(gpu.runtime->Check(gpu.runtime->calls().DeviceUuid(&uuid, gpu.ordinal),
                                 "read the GPU's UUID"));
  std::string text = "GPU-";
  // AMD's is text already, and "XX" for every GPU that has no id.
  if (gpu.runtime->vendor() == Vendor::kHip && uuid.bytes[0] == 'X') {
    return text + "XX-" + gpu.runtime->PciAddress(gpu.ordinal);
  }
  if (std::ranges::all_of(uuid.bytes, [](uint8_t byte) { return std::isxdigit(byte) != 0; })) {
    return text.append(std::begin(uuid.bytes), std::end(uuid.bytes));
  }
  for (size_t i = 0; i < sizeof uuid.bytes; ++i) {
    text += Format(i >= 4 && i <= 10 && i % 2 == 0 ? "-%02x" : "%02x", uuid.bytes[i]);
  }
  return text;
}

Result<Gpu> FindGpu(std::string_view uuid) {
  for (int index = 0;; ++index) {
    Result<Gpu> gpu = GpuAt(index);
    if (gpu.status().reason() == Reason::kNotFound) break;
    if (!gpu.ok()) return gpu;
    if (const Result<std::string> its = Uuid(*gpu); its.ok() && *its == uuid) return gpu;
  }
  return Fail(Reason::kNotFound,
              "this process does not see %s; check CUDA_VISIBLE_DEVICES or HIP_VISIBLE_DEVICES, "
              "and the container's GPUs",
              Printable(uuid).c_str());
}

Link LinkBetween(const Gpu& gpu, const Gpu& peer) {
  if (gpu == peer) return Link::kSelf;
  return gpu.runtime == peer.runtime ? gpu.runtime->LinkBetween(gpu.ordinal, peer.ordinal)
                                     : Link::kPcie;
}

Status CanReach(const Gpu& gpu, const Gpu& peer) {
  if (gpu == peer) return {};
  if (gpu.runtime != peer.runtime) {
    return Fail(Reason::kUnsupported, "GPUs of different vendors cannot reach each other's memory");
  }
  int can = 0;
  RDMAREG_TRY(gpu.runtime->Check(
      gpu.runtime->calls().CanAccessPeer(&can, gpu.ordinal, peer.ordinal), "check peer access"));
  if (can != 0) return {};
  return Fail(Reason::kUnsupported,
              "GPU %d has no peer access to GPU %d; `rdmaregctl topo` shows the pairs that do",
              IndexOf(gpu), IndexOf(peer));
}

Status EnablePeerAccess(const Gpu& gpu, const Gpu& peer) {
  if (gpu == peer) return {};
  RDMAREG_TRY(CanReach(gpu, peer));
  Runtime& runtime = *gpu.runtime;
  RDMAREG_ASSIGN(const Context ours, runtime.ContextOn(gpu.ordinal));
  RDMAREG_ASSIGN(const Context theirs, runtime.ContextOn(peer.ordinal));
  RDMAREG_ASSIGN(const Scope scope, Scope::Enter(ours));
  const api::Code code = runtime.EnablePeer(theirs);
  const Status status = runtime.Check(code, "enable peer access");
  return code == api::kPeerEnabled ? Status() : status;
}

}  // namespace rdmareg::client::gpu
