// CUDA and HIP behind one interface. What the two share is in calls(); the virtual methods are
// where they differ. A runtime lasts as long as the process. Thread-safe, with no lock.
#ifndef RDMAREG_CLIENT_GPU_RUNTIME_H_
#define RDMAREG_CLIENT_GPU_RUNTIME_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "client/gpu/library.h"
#include "client/gpu/vendor_api.h"
#include "client/support/fork.h"
#include "client/support/status.h"
#include "rdmareg/gpu.h"

namespace rdmareg::client::gpu {

using api::Address;

inline Address AsAddress(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }
inline void* AsPointer(Address address) { return reinterpret_cast<void*>(address); }

class Runtime;

enum class Vendor : uint32_t { kCuda = RDMAREG_GPU_CUDA, kHip = RDMAREG_GPU_HIP };
inline constexpr Vendor kVendors[] = {Vendor::kCuda, Vendor::kHip};

enum class Link : uint32_t {
  kSelf = RDMAREG_GPU_LINK_SELF,
  kPcie = RDMAREG_GPU_LINK_PCIE,
  kNvlink = RDMAREG_GPU_LINK_NVLINK,
  kNvswitch = RDMAREG_GPU_LINK_NVSWITCH,
  kXgmi = RDMAREG_GPU_LINK_XGMI,
};

struct Gpu {
  bool operator==(const Gpu&) const = default;

  Runtime* runtime = nullptr;
  int ordinal = 0;
};

// Where calls for a GPU are made.
struct Context {
  Runtime& runtime() const { return *gpu.runtime; }

  Gpu gpu;
  api::Handle handle = nullptr;  // HIP has none.
};

// One allocation, or one chunk of a VMM reservation.
struct Allocation {
  enum class Kind { kDevice, kChunk, kManaged, kPinnedHost };

  Address end() const { return base + size; }

  Context context;
  Kind kind = Kind::kDevice;
  Address base = 0;
  uint64_t size = 0;
  uint64_t id = 0;  // Never reused, unlike the address.
  // Of a chunk's reservation, as far as the runtime tells.
  Address reserved_base = 0;
  uint64_t reserved_size = 0;
};

// Whole blocks of a stream-ordered pool.
struct Blocks {
  auto operator<=>(const Blocks&) const = default;

  Address base = 0;
  uint64_t size = 0;
  std::vector<uint64_t> ids;  // Of their physical memory.
};

struct Dmabuf {
  PrivateFd fd;
  uint64_t offset = 0;  // Of the first byte asked for.
};

struct Bar1 {
  uint64_t size = 0;  // 0 if unknown.
  std::optional<uint64_t> used;
};

class Runtime {
 public:
  // Loads and initialises a runtime, or says why it cannot.
  static Result<Runtime*> Start(Vendor vendor);
  // The runtime, if the program has loaded and initialised it. Does neither.
  static Runtime* Running(Vendor vendor);

  virtual ~Runtime() = default;

  Vendor vendor() const { return vendor_; }
  const char* name() const { return vendor_ == Vendor::kCuda ? "CUDA" : "HIP"; }
  const api::SharedCalls& calls() const { return calls_; }
  int gpu_count() const;
  virtual std::pair<int, int> version() const = 0;

  // Every code from calls() must go through one of these. `doing` completes "CUDA could not".
  bool Succeeded(api::Code code) const {
    if (code != api::kSuccess) ForgetError();
    return code == api::kSuccess;
  }
  Status Check(api::Code code, const char* doing) const;

  // The id of the allocation at `address`, or 0. This is the cost of a cache hit.
  uint64_t BufferId(Address address) const {
    uint64_t id = 0;  // ROCm 6 writes only half of it.
    return Succeeded(calls_.PointerAttribute(&id, api::kPointerBufferId, address)) ? id : 0;
  }
  virtual std::optional<Allocation> Find(Address address) = 0;
  // What has to be exported in place of an allocation that the runtime cannot export alone.
  virtual std::optional<Blocks> BlocksAround(Address start, uint64_t length) const = 0;

  virtual std::optional<Context> CurrentContext() = 0;
  virtual Result<Context> PrimaryContext(int gpu) = 0;
  // The current context if it is on that GPU, else the primary one.
  Result<Context> ContextOn(int gpu);

  std::string PciAddress(int gpu) const;
  virtual Link LinkBetween(int gpu, int peer) const = 0;
  virtual Bar1 Bar1Of(int gpu) const = 0;
  // Fails as unsupported, with the remedy, if the driver exports no dma-bufs for this GPU.
  virtual Status CanExport(int gpu) const = 0;
  // Whether the GPU may miss a NIC's completed write until Flush is called.
  virtual bool NeedsFlush(int gpu) const = 0;
  // Whether a VMM allocation has to be marked as meant for RDMA.
  virtual bool MarksRdmaMemory(int gpu) const = 0;

  // The rest need a Scope.

  // A new descriptor that keeps the memory allocated. Unsupported means that staging is the way.
  virtual Result<Dmabuf> Export(Address start, uint64_t length) = 0;
  virtual api::Code Flush() = 0;
  virtual api::Code QueueCopy(Address to, Address from, uint64_t length, api::Handle stream) = 0;
  // Each range counts from both `to` and `from`. They must not overlap or be empty.
  virtual api::Code QueueCopies(Address to, Address from, std::span<const rdmareg_range> ranges,
                                api::Handle stream);
  virtual api::Code EnablePeer(const Context& peer) = 0;
  virtual api::Code Import(api::Physical* physical, int shareable_fd) = 0;

 protected:
  explicit Runtime(Vendor vendor) : vendor_(vendor) {}

  api::SharedCalls calls_{};

 private:
  friend class Scope;

  virtual bool Initialized() const = 0;
  virtual const char* ErrorName(api::Code code) const = 0;  // May be NULL.
  // Keeps a failure of ours from being reported by the program's next check for errors.
  virtual void ForgetError() const {}
  // `previous` is whatever Leave needs.
  virtual api::Code Enter(const Context& context, int& previous) = 0;
  virtual void Leave(int previous) = 0;

  const Vendor vendor_;
};

std::unique_ptr<Runtime> MakeCudaRuntime(const Library& library);
std::unique_ptr<Runtime> MakeHipRuntime(const Library& library);

// Makes a context this thread's current one, and then the previous one again. Meanwhile the thread
// is in relaxed capture mode. Otherwise a query, an allocation or a free of ours would break the
// capture of a graph on any thread.
class Scope {
 public:
  static Result<Scope> Enter(const Context& context);

  Scope(Scope&& other) noexcept
      : runtime_(std::exchange(other.runtime_, nullptr)),
        previous_(other.previous_),
        capture_mode_(other.capture_mode_) {}
  ~Scope();

 private:
  Scope(Runtime* runtime, int previous);

  Runtime* runtime_;
  int previous_;
  int capture_mode_ = api::kCaptureRelaxed;  // The one that is not in force.
};

// Makes one of the shared calls in a context: Call(context, "free", &api::SharedCalls::Free, p).
template <typename Member, typename... Arguments>
Status Call(const Context& context, const char* doing, Member call, Arguments... arguments) {
  RDMAREG_ASSIGN(const Scope scope, Scope::Enter(context));
  return context.runtime().Check((context.runtime().calls().*call)(arguments...), doing);
}

}  // namespace rdmareg::client::gpu

#endif  // RDMAREG_CLIENT_GPU_RUNTIME_H_
