// New regions of dma-bufs against plain verbs in one process: Soft-RoCE, in the guest. Neither side
// is timed while the kernel makes the dma-bufs.
#include <fcntl.h>
#include <linux/udmabuf.h>
#include <sys/ioctl.h>

#include <cstdlib>
#include <vector>

#include "base/mapping.h"
#include "tests/bench/plain_verbs.h"
#include "tests/bench/rows.h"

namespace rdmareg::bench {
namespace {

UniqueFd NewDmaBuf(size_t size) {
  const UniqueFd device(open("/dev/udmabuf", O_RDWR));
  const UniqueFd memory = NewMemfd(size);
  udmabuf_create request{.memfd = static_cast<uint32_t>(memory.get()), .size = size};
  UniqueFd fd(ioctl(device.get(), UDMABUF_CREATE, &request));
  Require(static_cast<bool>(fd), "cannot make a udmabuf");
  return fd;
}

// Ours registers `items` as a batch, and the peer makes one region of each of `buffers`.
void CompareRegistration(const char* id, const std::vector<BatchItem>& items,
                         const std::vector<UniqueFd>& buffers, size_t buffer_bytes) {
  Client client = *Client::Connect();
  const auto ours = [&] {
    std::vector<Result<Lease>> leases;
    const double seconds = Seconds([&] {
      leases = client.RegisterBatch(
          items, {.access = RDMAREG_ACCESS_REMOTE_READ, .flags = RDMAREG_REQUIRE_DIRECT});
    });
    for (const Result<Lease>& lease : leases) lease.status().Raise();
    return 1e3 * seconds;
  };
  const PlainVerbs verbs;
  const auto peer = [&] {
    std::vector<ibv_mr*> regions;
    const double seconds = Seconds([&] {
      for (const UniqueFd& fd : buffers) {
        regions.push_back(
            ibv_reg_dmabuf_mr(verbs.pd(), 0, buffer_bytes, 0, fd.get(), IBV_ACCESS_REMOTE_READ));
      }
    });
    for (ibv_mr* region : regions) Require(region && ibv_dereg_mr(region) == 0, "cannot register");
    return 1e3 * seconds;
  };
  Compare(id, "ms", 7, ours, peer);
}

// Ours starts from pointers, which the stand-in CUDA library exports as udmabufs.
void CompareModel(const char* id, size_t tensors_in_each) {
  setenv("STANDIN_REEXPORT", "1", 1);
  constexpr size_t kAllocations = 30;
  constexpr size_t kAllocationBytes = 2000 << 10;
  const size_t tensor_bytes = kAllocationBytes / tensors_in_each;
  std::vector<gpu::Memory> memories;
  std::vector<UniqueFd> fds;
  std::vector<BatchItem> tensors;
  while (fds.size() < kAllocations) {
    fds.push_back(NewDmaBuf(kAllocationBytes));
    auto* const start =
        static_cast<std::byte*>(memories.emplace_back(*gpu::Allocate(kAllocationBytes)).get());
    for (size_t at = 0; at < kAllocationBytes; at += tensor_bytes) {
      tensors.emplace_back(start + at, tensor_bytes);
    }
  }
  CompareRegistration(id, tensors, fds, kAllocationBytes);
}

}  // namespace

void MissBatch() {
  std::vector<UniqueFd> buffers;
  std::vector<BatchItem> items;
  while (items.size() < 1'000) {
    items.emplace_back(buffers.emplace_back(NewDmaBuf(PageSize())).get(), 0, PageSize());
  }
  CompareRegistration("miss_batch", items, buffers, PageSize());
}

void Model() { CompareModel("model", 100); }
void ModelWhole() { CompareModel("model_whole", 1); }

}  // namespace rdmareg::bench
