#ifndef RDMAREG_DAEMON_DEVICE_SOFT_COMPLETION_QUEUE_H_
#define RDMAREG_DAEMON_DEVICE_SOFT_COMPLETION_QUEUE_H_

#include <atomic>
#include <cstdint>
#include <deque>
#include <utility>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "daemon/device/event_fd.h"
#include "daemon/device/queue.h"

namespace rdmareg {

class SoftCompletionQueue final : public CompletionQueue {
 public:
  struct Entry {
    WorkCompletion completion;
    bool solicited = false;
    // Polling the entry stores `sequence` here, which frees the work queue's slots up to it.
    std::atomic<uint64_t>* retired = nullptr;
    uint64_t sequence = 0;
  };

  SoftCompletionQueue(uint32_t capacity, EventFd event)
      : capacity_(capacity), event_(std::move(event)) {}

  absl::StatusOr<size_t> Poll(std::span<WorkCompletion> out) override;
  absl::Status Arm(bool solicited_only) override;
  int fd() const override { return event_.fd(); }
  void Acknowledge() override { event_.Clear(); }

  void Push(const Entry& entry);
  // Drops a queue pair's entries, as mlx5 does when one is reset or destroyed.
  void Purge(uint32_t queue_pair);

 private:
  enum class Armed : uint8_t { kNo, kSolicited, kAny };

  const uint32_t capacity_;
  const EventFd event_;
  absl::Mutex mu_;
  std::deque<Entry> entries_ ABSL_GUARDED_BY(mu_);
  Armed armed_ ABSL_GUARDED_BY(mu_) = Armed::kNo;
  bool overrun_ ABSL_GUARDED_BY(mu_) = false;
};

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_DEVICE_SOFT_COMPLETION_QUEUE_H_
