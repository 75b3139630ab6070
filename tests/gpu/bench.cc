// Measures gpu_hit, gpu_staged and gpu_pages. It needs a daemon at $RDMAREG_DIR. Without an NVIDIA
// GPU it prints no rows.
#include <dlfcn.h>

#include <cstdio>
#include <rdmareg.hpp>
#include <vector>

#include "client/gpu/vendor_api.h"
#include "tests/bench/measure.h"
#include "tests/bench/side.h"

namespace {

namespace api = rdmareg::client::gpu::api;
namespace gpu = rdmareg::gpu;
using rdmareg::bench::Check;
using rdmareg::bench::Require;
using rdmareg::bench::Seconds;

constexpr int kRounds = 21;

template <typename Type>
Type* Driver(const char* symbol) {
  return reinterpret_cast<Type*>(dlsym(dlopen("libcuda.so.1", RTLD_LAZY), symbol));
}

// `figure` turns the seconds of one round into the row's unit.
template <typename Ours, typename Peer, typename Figure>
void Row(const char* id, const char* unit, Ours ours, Peer peer, Figure figure) {
  rdmareg::bench::Compare(
      id, unit, kRounds, [&] { return figure(Seconds(ours)); },
      [&] { return figure(Seconds(peer)); });
}

// The tensors are spread over a model's allocations.
void Hit(rdmareg::Client& client) {
  constexpr size_t kAllocations = 30;
  constexpr size_t kAllocationBytes = 4 << 20;
  constexpr size_t kTensorBytes = 4096;
  constexpr size_t kPasses = 200;
  const rdmareg::RegisterOptions options{.access = RDMAREG_ACCESS_REMOTE_READ};
  std::vector<gpu::Memory> memories;
  std::vector<rdmareg::Lease> held;
  for (size_t i = 0; i < kAllocations; ++i) {
    memories.push_back(*gpu::Allocate(kAllocationBytes));
    held.push_back(*client.Register(memories.back().get(), kAllocationBytes, options));
  }
  std::vector<char*> tensors(1024);
  for (size_t i = 0; i < tensors.size(); ++i) {
    tensors[i] = static_cast<char*>(memories[i * 7 % kAllocations].get()) + i * kTensorBytes;
  }

  const rdmareg_register_options raw = options.ToC();
  auto* const query = Driver<api::Code(void*, int, void*)>("cuPointerGetAttribute");
  const auto hit = [&](char* tensor) {
    rdmareg_lease* lease = nullptr;
    rdmareg_segment segment;
    Check(rdmareg_register(client.get(), tensor, kTensorBytes, &raw, &lease));
    Check(rdmareg_lease_segment(lease, nullptr, &segment));
    Check(rdmareg_release(lease));
  };
  const auto ask = [&](char* tensor) {
    uint64_t id = 0;
    Require(query(&id, api::kPointerBufferId, tensor) == 0, "a query failed");
  };
  const auto round = [&](auto use) {
    return [&, use] {
      for (size_t i = 0; i < kPasses; ++i) {
        for (char* const tensor : tensors) use(tensor);
      }
    };
  };
  Row("gpu_hit", "ns", round(hit), round(ask),
      [&](double seconds) { return seconds * 1e9 / kPasses / tensors.size(); });
}

void Staged(rdmareg::Client& client) {
  constexpr size_t kBytes = size_t{1} << 30;
  const gpu::Memory memory = *gpu::Allocate(kBytes);
  const rdmareg::Lease lease = *client.Register(
      memory.get(), kBytes, {.access = RDMAREG_ACCESS_REMOTE_READ, .flags = RDMAREG_FORCE_STAGING});
  void* pinned = nullptr;
  Require(Driver<api::Code(void**, size_t, unsigned)>("cuMemHostAlloc")(&pinned, kBytes, 0) == 0,
          "no pinned memory");
  auto* const copy = Driver<api::Code(void*, void*, size_t)>("cuMemcpyDtoH_v2");
  Row(
      "gpu_staged", "GB/s", [&] { rdmareg::SyncToPeer(lease).Raise(); },
      [&] { Require(copy(pinned, memory.get(), kBytes) == 0, "no copy"); },
      [](double seconds) { return kBytes / seconds / 1e9; });
}

void StagedPages() {
  const rdmareg::bench::Scatter scatter(16'384, 32 << 10);
  const gpu::Memory memory = *gpu::Allocate(scatter.pool_bytes);
  rdmareg::bench::Link link(1, scatter.pool_bytes);
  link.near.lease = *link.near.client.Register(memory.get(), scatter.pool_bytes,
                                               {.flags = RDMAREG_FORCE_STAGING});
  Row(
      "gpu_pages", "ms", [&] { link.WritePages(scatter); },
      [&] { link.Write(scatter.pool_bytes / 2); }, [](double seconds) { return seconds * 1e3; });
}

}  // namespace

int main() try {
  if (const auto runtime = gpu::Runtime(RDMAREG_GPU_CUDA); !runtime.ok()) {
    std::fprintf(stderr, "the GPU rows are left out: %s\n", runtime.status().message().c_str());
    return 0;
  }
  Require(Driver<api::Code(void*)>("cuCtxPushCurrent_v2")(*gpu::PrimaryContext()) == 0,
          "no context");
  rdmareg::Client client = *rdmareg::Client::Connect();
  Hit(client);
  Staged(client);
  StagedPages();
} catch (const std::exception& error) {
  std::fprintf(stderr, "gpu_bench: %s\n", error.what());
  return 1;
}
