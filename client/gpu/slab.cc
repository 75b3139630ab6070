#include "client/gpu/slab.h"

#include <fcntl.h>

#include <cinttypes>
#include <mutex>

#include "client/client.h"

namespace rdmareg::client::gpu {
namespace {

// A slab is sparse: only the pages in use take memory.
constexpr uint64_t kSlabBytes = 256 << 20;
constexpr uint64_t kLargestShared = kSlabBytes / 4;

class Slabs : public Extension {
 public:
  explicit Slabs(Client&) {}

  Result<SlabPages> Carve(uint64_t size) {
    const std::lock_guard lock(mu_);
    std::shared_ptr<const SharedMemory> slab = current_.lock();
    if (slab == nullptr || size > kSlabBytes - used_) {
      RDMAREG_ASSIGN(SharedMemory memory, SharedMemory::Reserve(kSlabBytes));
      current_ = slab = std::make_shared<SharedMemory>(std::move(memory));
      used_ = 0;
    }
    return SlabPages(std::move(slab), std::exchange(used_, used_ + size), size);
  }

 private:
  std::mutex mu_;
  std::weak_ptr<const SharedMemory> current_;  // A slab ends with its last pages.
  uint64_t used_ = 0;
};

}  // namespace

Result<SlabPages> SlabPages::Allocate(Client& client, uint64_t size) {
  if (size > kLargestShared) {
    RDMAREG_ASSIGN(SharedMemory memory, SharedMemory::Allocate(size));
    size = memory.size();
    return SlabPages(std::make_shared<SharedMemory>(std::move(memory)), 0, size);
  }
  RDMAREG_ASSIGN(SlabPages pages, client.extension<Slabs>().Carve(RoundUp(size, PageSize())));
  if (const int error = AllocatePages(pages.fd(), pages.offset(), pages.size()); error != 0) {
    return FailErrno(error, "cannot allocate %" PRIu64 " bytes of host memory", size);
  }
  return pages;
}

SlabPages::~SlabPages() {
  if (slab_ == nullptr) return;
  fallocate(fd(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(offset_),
            static_cast<off_t>(size_));
}

}  // namespace rdmareg::client::gpu
