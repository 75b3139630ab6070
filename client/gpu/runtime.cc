#include "client/gpu/runtime.h"

#include <algorithm>
#include <atomic>
#include <cctype>
#include <cstdlib>

namespace rdmareg::client::gpu {
namespace {

std::atomic<Runtime*>& Slot(Vendor vendor) {
  static std::atomic<Runtime*> cuda;
  static std::atomic<Runtime*> hip;
  return vendor == Vendor::kCuda ? cuda : hip;
}

// Threads may race to get here. A lock would be simpler, but a fork could leave it held.
Runtime* Publish(Vendor vendor, const Library& library) {
  auto made = vendor == Vendor::kCuda ? MakeCudaRuntime(library) : MakeHipRuntime(library);
  Runtime* earlier = nullptr;
  return Slot(vendor).compare_exchange_strong(earlier, made.get()) ? made.release() : earlier;
}

Runtime* IfLoaded(Vendor vendor) {
  if (Runtime* const known = Slot(vendor).load()) return known;
  const auto library = Library::Loaded(vendor == Vendor::kCuda ? "libcuda.so" : "libamdhip64");
  return library ? Publish(vendor, *library) : nullptr;
}

// Only one copy of ROCm can open the GPUs, so a framework that brings its own must get to name it.
Result<Library> LoadHip() {
  const char* const named = secure_getenv("RDMAREG_HIP_LIBRARY");
  if (named != nullptr && *named != '\0') return Library::Load({named});
  return Library::Load({"libamdhip64.so.7", "libamdhip64.so.6", "/opt/rocm/lib/libamdhip64.so"});
}

Result<Runtime*> Load(Vendor vendor) {
  if (Runtime* const loaded = IfLoaded(vendor)) return loaded;
  const bool cuda = vendor == Vendor::kCuda;
  const Result<Library> library = cuda ? Library::Load({"libcuda.so.1"}) : LoadHip();
  if (library.ok()) return Publish(vendor, *library);
  return Fail(Reason::kGpu, "no %s (%s); install it, or let this container see it",
              cuda ? "NVIDIA driver" : "ROCm 6.2 or later", library.status().message().c_str());
}

}  // namespace

Result<Runtime*> Runtime::Start(Vendor vendor) {
  RDMAREG_ASSIGN(Runtime* const runtime, Load(vendor));
  RDMAREG_TRY(runtime->Check(runtime->calls_.Init(0), "start"));
  return runtime;
}

Runtime* Runtime::Running(Vendor vendor) {
  Runtime* const runtime = IfLoaded(vendor);
  return runtime != nullptr && runtime->Initialized() ? runtime : nullptr;
}

int Runtime::gpu_count() const {
  int count = 0;
  return Succeeded(calls_.DeviceCount(&count)) ? count : 0;
}

Status Runtime::Check(api::Code code, const char* doing) const {
  if (Succeeded(code)) return {};
  if (code == api::kMissingCall) {
    const auto [major, minor] = version();
    return Fail(Reason::kUnsupported, "%s %d.%d is too old to %s; upgrade the GPU driver", name(),
                major, minor, doing);
  }
  const Reason reason = code == api::kOutOfMemory    ? Reason::kExhausted
                        : code == api::kNotSupported ? Reason::kUnsupported
                                                     : Reason::kGpu;
  const char* const hint =
      code == api::kNoDevice         ? "; check the driver, and which GPUs this process may see"
      : code == api::kNotInitialized ? "; a process cannot use a GPU runtime that it forked with"
                                     : "";
  const char* const error = ErrorName(code);
  return Fail(reason, "%s could not %s: %s (%d)%s", name(), doing,
              error != nullptr ? error : "error", code, hint);
}

Result<Context> Runtime::ContextOn(int gpu) {
  const std::optional<Context> current = CurrentContext();
  return current && current->gpu.ordinal == gpu ? *current : PrimaryContext(gpu);
}

std::string Runtime::PciAddress(int gpu) const {
  char text[sizeof(rdmareg_gpu_info::pci_address)] = {};
  if (!Succeeded(calls_.DevicePciAddress(text, sizeof text - 1, gpu))) return {};
  // CUDA writes capitals, the kernel does not.
  std::ranges::transform(text, text, [](unsigned char c) { return std::tolower(c); });
  return text;
}

api::Code Runtime::QueueCopies(Address to, Address from, std::span<const rdmareg_range> ranges,
                               api::Handle stream) {
  for (const auto& [offset, length] : ranges) {
    const api::Code code = QueueCopy(to + offset, from + offset, length, stream);
    if (code != api::kSuccess) return code;
  }
  return api::kSuccess;
}

Result<Scope> Scope::Enter(const Context& context) {
  Runtime& runtime = context.runtime();
  int previous = 0;
  RDMAREG_TRY(runtime.Check(runtime.Enter(context, previous), "switch to the GPU"));
  return Scope(&runtime, previous);
}

Scope::Scope(Runtime* runtime, int previous) : runtime_(runtime), previous_(previous) {
  runtime_->Succeeded(runtime_->calls().SwapCaptureMode(&capture_mode_));
}

Scope::~Scope() {
  if (runtime_ == nullptr) return;
  runtime_->Succeeded(runtime_->calls().SwapCaptureMode(&capture_mode_));
  runtime_->Leave(previous_);
}

}  // namespace rdmareg::client::gpu
