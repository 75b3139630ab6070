#include "daemon/device/soft/completion_queue.h"

#include <algorithm>

#include "daemon/support/error.h"

namespace rdmareg {

absl::StatusOr<size_t> SoftCompletionQueue::Poll(std::span<WorkCompletion> out) {
  const absl::MutexLock lock(&mu_);
  if (overrun_) {
    return Error(Reason::kDevice, "a completion queue of %d entries has overrun", capacity_);
  }
  const size_t count = std::min(out.size(), entries_.size());
  for (WorkCompletion& completion : out.first(count)) {
    const Entry& entry = entries_.front();
    completion = entry.completion;
    entry.retired->store(entry.sequence, std::memory_order_relaxed);
    entries_.pop_front();
  }
  return count;
}

absl::Status SoftCompletionQueue::Arm(bool solicited_only) {
  const absl::MutexLock lock(&mu_);
  armed_ = std::max(armed_, solicited_only ? Armed::kSolicited : Armed::kAny);
  return absl::OkStatus();
}

void SoftCompletionQueue::Push(const Entry& entry) {
  {
    const absl::MutexLock lock(&mu_);
    overrun_ |= entries_.size() == capacity_;
    if (!overrun_) entries_.push_back(entry);
    const bool urgent = overrun_ || entry.solicited || entry.completion.status != WorkStatus::kOk;
    if (armed_ < (urgent ? Armed::kSolicited : Armed::kAny)) return;
    armed_ = Armed::kNo;
  }
  event_.Signal();
}

void SoftCompletionQueue::Purge(uint32_t queue_pair) {
  const absl::MutexLock lock(&mu_);
  std::erase_if(entries_, [&](const Entry& e) { return e.completion.queue_pair == queue_pair; });
}

}  // namespace rdmareg
