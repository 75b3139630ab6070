// The host memory behind staged leases, and the copies to and from it.
#ifndef RDMAREG_CLIENT_MEMORY_STAGING_MEMORY_H_
#define RDMAREG_CLIENT_MEMORY_STAGING_MEMORY_H_

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <utility>

#include "client/gpu/sharing.h"
#include "client/gpu/stream.h"
#include "client/memory/buffer.h"
#include "client/memory/incoming_ranges.h"
#include "client/support/fork.h"
#include "client/support/mutex.h"

namespace rdmareg::client {

// Owns whole, zeroed pages of a slab. Their offsets are never given out again, so a key or an
// operation that outlives them reaches nobody else's bytes.
class SlabPages {
 public:
  SlabPages(std::shared_ptr<const SharedMemory> slab, uint64_t offset, uint64_t size)
      : slab_(std::move(slab)), offset_(offset), size_(size) {}
  SlabPages(SlabPages&&) noexcept = default;
  ~SlabPages();

  int fd() const { return slab_->fd(); }
  uint64_t offset() const { return offset_; }  // In the descriptor.
  std::byte* data() const { return slab_->data() + offset_; }
  uint64_t size() const { return size_; }

 private:
  std::shared_ptr<const SharedMemory> slab_;
  uint64_t offset_;
  uint64_t size_;
};

// Small allocations share a memfd, the slab, so that a lease does not cost a file descriptor.
// Thread-safe.
class SlabAllocator {
 public:
  Result<SlabPages> Allocate(uint64_t size);

 private:
  Result<SlabPages> Carve(uint64_t size);

  Mutex mutex_;
  // A slab ends with its last pages.
  std::weak_ptr<const SharedMemory> current_ RDMAREG_GUARDED_BY(mutex_);
  uint64_t used_ RDMAREG_GUARDED_BY(mutex_) = 0;
};

// Has a byte for each in a range of the program's addresses. Thread-safe.
class StagingMemory {
 public:
  enum class Direction { kIn, kOut };

  // With a GPU's context, that GPU makes the copies. The result is freed once none can touch it.
  static Result<std::shared_ptr<StagingMemory>> Make(SlabAllocator& slabs, uintptr_t start,
                                                     uint64_t length,
                                                     const std::optional<gpu::Context>& context);

  int fd() const { return pages_.fd(); }
  const std::shared_ptr<IncomingRanges>& incoming() const { return incoming_; }
  bool copied_by_gpu() const { return stream_.has_value(); }
  uint64_t OffsetOf(uintptr_t address) const { return pages_.offset() + (address - origin_); }
  std::byte* At(uintptr_t address) const { return pages_.data() + (address - origin_); }

  // The ranges count from the program's address `base`. The copy has finished on return, unless it
  // timed out: then the GPU may go on. The next copy, even of no ranges, waits for that, and the
  // NIC must not be given the memory before.
  Status Copy(Direction direction, uintptr_t base, std::span<const Range> ranges,
              Deadline deadline);

 private:
  StagingMemory(SlabPages pages, uintptr_t origin) : pages_(std::move(pages)), origin_(origin) {}

  // Frees `memory` unless a copy is still running, and those kept back earlier whose copies ended.
  static void Free(StagingMemory* memory);

  const SlabPages pages_;
  const uintptr_t origin_;  // The program's address that the first byte stands for.
  std::optional<gpu::PinnedMemory> pinned_;
  std::optional<gpu::Stream> stream_;
  std::atomic<bool> copy_pending_ = false;
  const std::shared_ptr<IncomingRanges> incoming_ = std::make_shared<IncomingRanges>();

  const ForkStamp stamp_;
  StagingMemory* next_to_free_ = nullptr;
};

}  // namespace rdmareg::client

#endif  // RDMAREG_CLIENT_MEMORY_STAGING_MEMORY_H_
