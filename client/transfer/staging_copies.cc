#include "client/transfer/staging_copies.h"

#include <algorithm>

#include "client/memory/device_buffer.h"

namespace rdmareg::client {

void StagingCopies::Reset(bool inbound) {
  inbound_ = inbound;
  staged_ = copied_by_gpu_ = false;
  copied_ = 0;
  last_buffer_ = nullptr;
  targets_.clear();
  extents_.clear();
}

void StagingCopies::AddExtent(uint64_t position, const Lease& lease, uint64_t offset,
                              uint64_t length) {
  Buffer& buffer = *lease.buffer();
  offset += lease.buffer_offset();
  if (&buffer != last_buffer_) {
    const StagingBuffer* const staging = StagingBuffer::Of(buffer);
    const auto* const device = dynamic_cast<const DeviceBuffer*>(&buffer);
    if (staging == nullptr && (device == nullptr || !device->needs_flush())) return;
    staged_ |= staging != nullptr;
    copied_by_gpu_ |= staging != nullptr && staging->copied_by_gpu();
    last_buffer_ = &buffer;
    targets_.push_back({lease.buffer(), staging != nullptr, buffer.address,
                        staging != nullptr ? staging->incoming() : nullptr});
  } else if (Extent& last = extents_.back();
             last.position + last.length == position && last.offset + last.length == offset) {
    last.length += length;
    return;
  }
  extents_.push_back({position, offset, length, targets_.size() - 1});
}

Status StagingCopies::CopyBeforePost(uint64_t end, Deadline deadline) {
  if (!inbound_) return CopyUntil(end, deadline);
  // A copy of no bytes fails just as the real one would, but before a message has been used up.
  ranges_.clear();
  for (const Target& target : targets_) {
    if (target.staged) RDMAREG_TRY(CopyRanges(target, deadline));
  }
  return {};
}

Status StagingCopies::CopyAfterCompletion(uint64_t end, Deadline deadline) {
  return inbound_ ? CopyUntil(end, deadline) : Status();
}

bool StagingCopies::MeetsIncoming() {
  if (inbound_ || !staged_) return false;
  for (auto extent = extents_.begin(); extent != extents_.end();) {
    const size_t target = extent->target;
    for (ranges_.clear(); extent != extents_.end() && extent->target == target; ++extent) {
      ranges_.push_back({extent->offset, extent->length});
    }
    const std::shared_ptr<Buffer> buffer = targets_[target].buffer.lock();
    if (targets_[target].staged && buffer && StagingBuffer::Of(*buffer)->Awaits(ranges_))
      return true;
  }
  return false;
}

void StagingCopies::MarkIncoming(uint64_t end, IncomingRanges::State state) {
  if (!inbound_ || !staged_) return;
  for (const Target& target : targets_) {
    if (target.incoming) target.incoming->Remove(this);
  }
  for (const auto& [position, offset, length, index] : extents_) {
    const Target& target = targets_[index];
    if (position >= end || !target.incoming) continue;
    target.incoming->Add(this, target.address + offset, std::min(length, end - position), state);
  }
}

Status StagingCopies::CopyUntil(uint64_t end, Deadline deadline) {
  if (end <= copied_) return {};
  auto extent = std::ranges::partition_point(
      extents_, [this](const Extent& next) { return next.position + next.length <= copied_; });
  const auto due = [&] { return extent != extents_.end() && extent->position < end; };
  while (due()) {
    const size_t target = extent->target;
    uint64_t reached = 0;
    for (ranges_.clear(); due() && extent->target == target; ++extent) {
      const uint64_t from = std::max(extent->position, copied_);
      reached = std::min(extent->position + extent->length, end);
      ranges_.push_back({extent->offset + (from - extent->position), reached - from});
    }
    RDMAREG_TRY(CopyRanges(targets_[target], deadline));
    copied_ = reached;
  }
  copied_ = end;
  return {};
}

Status StagingCopies::CopyRanges(const Target& target, Deadline deadline) const {
  const std::shared_ptr<Buffer> buffer = target.buffer.lock();
  if (!buffer) return target.staged ? StagingBuffer::Released() : Status();
  if (!target.staged) return static_cast<const DeviceBuffer&>(*buffer).Flush();
  return StagingBuffer::Of(*buffer)->Copy(
      inbound_ ? StagingBuffer::Direction::kOut : StagingBuffer::Direction::kIn, ranges_, deadline);
}

}  // namespace rdmareg::client
