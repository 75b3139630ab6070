#include "client/memory/staging_buffer.h"

#include <algorithm>
#include <cinttypes>
#include <mutex>
#include <utility>
#include <vector>

namespace rdmareg::client {

StagingBuffer::StagingBuffer(uintptr_t start, uint64_t length, std::optional<gpu::Span> span,
                             std::shared_ptr<StagingMemory> memory)
    : span_(std::move(span)), memory_(std::move(memory)) {
  address = start;
  size = length;
  fd_offset = memory_->OffsetOf(start);
  path = Path::kStaged;
  if (!span_) return;
  remappable = span_->kind() == gpu::Allocation::Kind::kChunk;
  context = span_->context();
  near = context->runtime().PciAddress(context->gpu.ordinal);
}

Status StagingBuffer::Released() {
  return Fail(Reason::kStale,
              "the staged lease was released, or its memory freed, before its bytes were copied");
}

void StagingBuffer::AllowRemoteWrite(std::shared_ptr<StagingOverlaps> overlaps) {
  overlaps_ = std::move(overlaps);
  entry_ = overlaps_->Add(address, size, memory_);
  fd_offset = memory_->OffsetOf(address);
}

Status StagingBuffer::SyncToPeer(std::span<const Range> ranges, Deadline deadline) {
  return Copy(Direction::kIn, ranges, deadline, true);
}

Status StagingBuffer::SyncFromPeer(std::span<const Range> ranges, Deadline deadline) {
  if (offers_ > 0) {
    return Fail(Reason::kInvalid,
                "the server copies what peers write to an offered lease; do not sync it");
  }
  if (overlaps_ != nullptr) return Copy(Direction::kOut, ranges, deadline, true);
  // The copy is at best an old one, which would overwrite the program's bytes.
  return Fail(Reason::kDenied,
              "no peer can have written to this staged lease; register it with remote write");
}

bool StagingBuffer::Awaits(std::span<const Range> ranges) {
  uint64_t start = size;
  uint64_t end = 0;
  for (const auto& [offset, length] : ranges) {
    start = std::min(start, offset);
    end = std::max(end, offset + length);
  }
  return start < end && incoming()->Overlap(address + start, address + end);
}

void StagingBuffer::Invalidate() {
  invalid_ = true;
  const std::lock_guard lock(copying_);
  if (entry_ != nullptr) overlaps_->Remove(std::exchange(entry_, nullptr));
}

Status StagingBuffer::Copy(Direction direction, std::span<const Range> ranges, Deadline deadline,
                           bool sync) {
  const std::shared_lock lock(copying_);
  if (invalid_) return Released();
  if (direction == Direction::kOut && read_only)
    return Fail(Reason::kDenied, "the lease's memory is read-only");
  if (span_ && !span_->Unchanged(address, size)) {
    return Fail(Reason::kStale,
                "the GPU memory at %#" PRIxPTR " has been freed; release its lease first", address);
  }
  if (sync && direction == Direction::kOut) RDMAREG_TRY(overlaps_->CheckCopyOut(*entry_, ranges));
  std::vector<Range> rest;
  if (direction == Direction::kIn && Awaits(ranges)) {
    RDMAREG_ASSIGN(rest, incoming()->Exclude(address, ranges, sync));
    ranges = rest;
  }
  RDMAREG_TRY(memory_->Copy(direction, address, ranges, deadline));
  if (sync && entry_ != nullptr) overlaps_->RecordCopy(*entry_, direction, ranges);
  return {};
}

}  // namespace rdmareg::client
