#include "client/memory/staging_memory.h"

#include <fcntl.h>

#include <algorithm>
#include <cinttypes>
#include <cstring>
#include <vector>

namespace rdmareg::client {
namespace {

// A slab is sparse: only the pages in use take memory.
constexpr uint64_t kSlabBytes = 256 << 20;
constexpr uint64_t kLargestShared = kSlabBytes / 4;

// A staged byte is aligned as its original is, up to this. Atomic operations need that, and copies
// are faster for it.
constexpr uint64_t kAlignment = 256;

// The same bytes in the fewest ranges, since the driver's cost is mostly by the range.
std::vector<Range> Merged(std::span<const Range> ranges) {
  std::vector<Range> sorted(ranges.begin(), ranges.end());
  std::ranges::sort(sorted, {}, &Range::offset);
  std::vector<Range> merged;
  for (const auto& [offset, length] : sorted) {
    if (!merged.empty() && offset <= merged.back().offset + merged.back().length) {
      merged.back().length = std::max(merged.back().length, offset + length - merged.back().offset);
    } else if (length > 0) {
      merged.push_back({offset, length});
    }
  }
  return merged;
}

}  // namespace

SlabPages::~SlabPages() {
  if (slab_ == nullptr) return;
  fallocate(fd(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(offset_),
            static_cast<off_t>(size_));
}

Result<SlabPages> SlabAllocator::Allocate(uint64_t size) {
  if (size > kLargestShared) {
    RDMAREG_ASSIGN(SharedMemory memory, SharedMemory::Allocate(size));
    size = memory.size();
    return SlabPages(std::make_shared<SharedMemory>(std::move(memory)), 0, size);
  }
  RDMAREG_ASSIGN(SlabPages pages, Carve(RoundUp(size, PageSize())));
  if (const int error = AllocatePages(pages.fd(), pages.offset(), pages.size()); error != 0) {
    return FailErrno(error, "cannot allocate %" PRIu64 " bytes of host memory", size);
  }
  return pages;
}

Result<SlabPages> SlabAllocator::Carve(uint64_t size) {
  const MutexLock lock(mutex_);
  std::shared_ptr<const SharedMemory> slab = current_.lock();
  if (slab == nullptr || size > kSlabBytes - used_) {
    RDMAREG_ASSIGN(SharedMemory memory, SharedMemory::Reserve(kSlabBytes));
    current_ = slab = std::make_shared<SharedMemory>(std::move(memory));
    used_ = 0;
  }
  return SlabPages(std::move(slab), std::exchange(used_, used_ + size), size);
}

Result<std::shared_ptr<StagingMemory>> StagingMemory::Make(
    SlabAllocator& slabs, uintptr_t start, uint64_t length,
    const std::optional<gpu::Context>& context) {
  RDMAREG_ASSIGN(SlabPages pages, slabs.Allocate(start % kAlignment + length));
  std::shared_ptr<StagingMemory> memory(
      new StagingMemory(std::move(pages), RoundDown(start, kAlignment)), Free);
  if (context) {
    RDMAREG_ASSIGN(gpu::PinnedMemory pinned, gpu::PinnedMemory::Make(*context, memory->pages_));
    memory->pinned_.emplace(std::move(pinned));
    RDMAREG_ASSIGN(memory->stream_, gpu::MakeStream(*context));
  }
  return memory;
}

void StagingMemory::Free(StagingMemory* memory) {
  static std::atomic<StagingMemory*> kept_back;
  memory->next_to_free_ = kept_back.exchange(nullptr);
  for (StagingMemory* next = memory; next != nullptr;) {
    StagingMemory* const candidate = std::exchange(next, next->next_to_free_);
    if (candidate->stamp_.forked()) continue;
    const std::optional<gpu::Stream>& stream = candidate->stream_;
    if (!stream ||
        AwaitStream(stream->context(), stream->get(), Deadline()).reason() != Reason::kTimeout) {
      delete candidate;
      continue;
    }
    candidate->next_to_free_ = kept_back.load();
    while (!kept_back.compare_exchange_weak(candidate->next_to_free_, candidate)) {
    }
  }
}

Status StagingMemory::Copy(Direction direction, uintptr_t base, std::span<const Range> ranges,
                           Deadline deadline) {
  const gpu::Address staged = gpu::AsAddress(At(base));
  const gpu::Address to = direction == Direction::kIn ? staged : base;
  const gpu::Address from = direction == Direction::kIn ? base : staged;
  if (!stream_) {
    for (const auto& [offset, length] : ranges) {
      std::memcpy(gpu::AsPointer(to + offset), gpu::AsPointer(from + offset), length);
    }
    return {};
  }

  if (copy_pending_) {
    RDMAREG_TRY(AwaitStream(stream_->context(), stream_->get(), deadline));
    copy_pending_ = false;
  }
  gpu::Runtime& runtime = stream_->context().runtime();
  RDMAREG_ASSIGN(const gpu::Scope scope, gpu::Scope::Enter(stream_->context()));
  Status status = runtime.Check(runtime.QueueCopies(to, from, Merged(ranges), stream_->get()),
                                "copy staged memory");
  const Status finished = AwaitStream(stream_->context(), stream_->get(), deadline);
  if (!finished.ok()) copy_pending_ = true;
  status.Update(finished);
  return status;
}

}  // namespace rdmareg::client
