// Staging: memory that the NIC cannot reach gets a copy in a memfd, and the keys are the copy's.
#ifndef RDMAREG_CLIENT_MEMORY_STAGING_BUFFER_H_
#define RDMAREG_CLIENT_MEMORY_STAGING_BUFFER_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <shared_mutex>
#include <span>

#include "client/gpu/span.h"
#include "client/memory/buffer.h"
#include "client/memory/staging_memory.h"
#include "client/memory/staging_overlaps.h"

namespace rdmareg::client {

// Thread-safe. Its address and size are those of the program's memory.
class StagingBuffer final : public Buffer {
 public:
  using Direction = StagingMemory::Direction;

  // `span` is what a GPU runtime knows of the range, and nullopt for ordinary host memory.
  StagingBuffer(uintptr_t start, uint64_t length, std::optional<gpu::Span> span,
                std::shared_ptr<StagingMemory> memory);
  ~StagingBuffer() override { Invalidate(); }

  // The buffer as one of these, or NULL.
  static StagingBuffer* Of(Buffer& buffer) {
    return buffer.path == Path::kStaged ? static_cast<StagingBuffer*>(&buffer) : nullptr;
  }
  // Why a copy fails once the lease has gone.
  static Status Released();

  // Call it once the copy has been filled, before it is registered for peers to write.
  void AllowRemoteWrite(std::shared_ptr<StagingOverlaps> overlaps);

  // While peers are offered it, the copy has whatever they are moving and nothing else of use.
  void CountOffers(int change) { offers_ += change; }

  // Whether a read or a receive is bringing in bytes that lie among these ranges.
  bool Awaits(std::span<const Range> ranges);

  // As those of StagingMemory.
  bool copied_by_gpu() const { return memory_->copied_by_gpu(); }
  const std::shared_ptr<IncomingRanges>& incoming() const { return memory_->incoming(); }
  Status Copy(Direction direction, std::span<const Range> ranges, Deadline deadline) {
    return Copy(direction, ranges, deadline, false);
  }

  std::byte* copy() const { return memory_->At(address); }  // Of the first byte.

  int fd() const override { return memory_->fd(); }
  bool StillMapped(uintptr_t start, uint64_t length) const override {
    return !span_ || span_->Unchanged(start, length);
  }
  Status SyncToPeer(std::span<const Range> ranges, Deadline deadline) override;
  Status SyncFromPeer(std::span<const Range> ranges, Deadline deadline) override;
  // Waits for the copies under way, and refuses later ones.
  void Invalidate() override;

 private:
  Status Copy(Direction direction, std::span<const Range> ranges, Deadline deadline, bool sync);

  const std::optional<gpu::Span> span_;
  std::shared_ptr<StagingMemory> memory_;
  std::shared_ptr<StagingOverlaps> overlaps_;  // Only if peers can write.
  StagingOverlaps::Entry* entry_ = nullptr;
  std::atomic<int> offers_ = 0;
  std::atomic<bool> invalid_ = false;
  std::shared_mutex copying_;  // It guards no field: each copy shares it, and Invalidate takes it.
};

}  // namespace rdmareg::client

#endif  // RDMAREG_CLIENT_MEMORY_STAGING_BUFFER_H_
