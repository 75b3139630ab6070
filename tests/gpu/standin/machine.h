// The GPUs behind the stand-in CUDA and HIP libraries. Test code only.
//
// Like the real thing, device memory cannot be touched by the CPU, a freed address is reused at
// once, and an exported descriptor keeps its pages. Work on a stream runs only when somebody waits
// for it, so a missing wait always shows as wrong bytes. Exports are udmabufs where the kernel has
// them, and the sealed memfd itself elsewhere.
//
// Settings, from the environment: STANDIN_GPUS (2), STANDIN_VERSION, STANDIN_DMABUF (1),
// STANDIN_BAR1 (bytes that open exports may cover), STANDIN_LINK (none, pcie, nvlink, nvswitch or
// xgmi), STANDIN_ORDERING (0), STANDIN_HOST_FLUSH (1), STANDIN_ANONYMOUS (1: AMD GPUs have no id)
// and STANDIN_REEXPORT (1: CUDA's later exports of an allocation are copies of its first).
#ifndef RDMAREG_TESTS_GPU_STANDIN_MACHINE_H_
#define RDMAREG_TESTS_GPU_STANDIN_MACHINE_H_

#include <sys/types.h>

#include <cstdint>
#include <cstdlib>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "base/mapping.h"
#include "base/unique_fd.h"
#include "client/gpu/vendor_api.h"

#define STANDIN_EXPORT extern "C" __attribute__((visibility("default")))

namespace rdmareg::standin {

using namespace client::gpu::api;  // NOLINT(google-build-using-namespace): what we implement.

inline constexpr uint64_t kGranule = 2 << 20;
inline constexpr uint64_t kGpuMemory = uint64_t{1} << 30;

inline int64_t Setting(const char* name, int64_t otherwise) {
  const char* const text = std::getenv(name);
  return text == nullptr ? otherwise : std::strtoll(text, nullptr, 0);
}

inline bool LinkIs(std::string_view type) {
  const char* const text = std::getenv("STANDIN_LINK");
  return text != nullptr && type == text;
}

// Physical memory.
struct Pages {
  static std::shared_ptr<Pages> Create(uint64_t size);
  static std::shared_ptr<Pages> Adopt(UniqueFd fd);

  UniqueFd fd;
  Mapping bytes;
  UniqueFd dmabuf;  // AMD has one for all that lies in these pages.
};

// What a `Physical` points to.
struct Unmapped {
  std::shared_ptr<Pages> pages;
  int gpu;
};

struct Allocation {
  enum Kind { kPlain, kPooled, kChunk, kManaged, kPinned };
  Kind kind;
  Address base;
  uint64_t size;
  int gpu;
  std::shared_ptr<Pages> pages;  // Null for host memory.
  uint64_t offset = 0;           // Of `base` in `pages`.
  Address reservation = 0;       // What to give back when it is freed.
  uint64_t id = 0;
  std::map<int, int> protection;  // Of a chunk, by GPU.
  bool ipc = false;               // It was opened by its handle.
};

struct Stream {
  // Runs the first `count` pieces of work ever queued. False if the machine is stalled.
  bool RunUntil(uint64_t count);
  uint64_t queued() const { return finished + work.size(); }

  std::deque<std::function<bool()>> work;
  uint64_t finished = 0;
};

struct Event {
  Stream* stream = nullptr;
  uint64_t count = 0;
};

struct Machine {
  Address Reserve(uint64_t size);
  Allocation& Add(Allocation allocation);
  Allocation* Find(Address address);
  Code Remove(Address base);
  // Null is the current GPU's default stream, and so are the small constants of both vendors.
  Stream& StreamOf(Handle handle);
  void Move(Address to, Address from, uint64_t size);
  Code QueueCopy(Address to, Address from, uint64_t size, Handle stream);
  // The CPU's view of what lies at `address`; `size` is cut to what is contiguous.
  std::byte* Reach(Address address, uint64_t& size);

  struct Run {
    Pages* pages;
    uint64_t offset;
    uint64_t size;
  };
  static Code NewDmabuf(const std::vector<Run>& runs, int* fd);
  // Charges an export to the BAR1 window for as long as its descriptor stays open.
  Code ChargeWindow(int fd, uint64_t size);

  std::recursive_mutex mutex;
  bool initialized = false;
  bool capturing = false;  // Some thread is capturing a graph, in the default mode.
  int allowance = -1;      // Of work, until it stalls.
  const int gpus = static_cast<int>(Setting("STANDIN_GPUS", 2));
  std::map<Address, uint64_t> reservations;
  std::map<Address, Allocation> allocations;
  std::optional<Allocation> pool;  // Its one block. `offset` is how much has been handed out.
  std::deque<Stream> streams = std::deque<Stream>(gpus);
  std::set<std::pair<int, int>> peers;
  std::map<std::string, uint64_t, std::less<>> counts;
  std::map<std::string, Code, std::less<>> faults;

 private:
  struct Charge {
    ino_t inode;
    uint64_t size;
  };
  std::map<int, Charge> window_;
  uint64_t last_id_ = 0;
};

Machine& TheMachine();

// What differs by vendor, from cuda.cc or hip.cc.
extern const bool kIsHip;
extern const int kDefaultVersion;
int CurrentGpu();  // Negative without a current context.
Code Admit(std::string_view call);
Code Report(Code code);
Allocation PlaceAllocation(uint64_t size);
Code ShareableFd(Pages& pages, int* fd);
int ImportedFd(void* os_handle);

// Runs the body of an entry point: locked, counted, and failed if a test asked for that.
template <typename Body>
Code Enter(std::string_view call, Body body) {
  Machine& machine = TheMachine();
  const std::lock_guard lock(machine.mutex);
  ++machine.counts[std::string(call)];
  if (const auto fault = machine.faults.find(call); fault != machine.faults.end()) {
    return Report(fault->second);
  }
  const Code code = Admit(call);
  return Report(code != kSuccess ? code : body(machine));
}

}  // namespace rdmareg::standin

#endif  // RDMAREG_TESTS_GPU_STANDIN_MACHINE_H_
