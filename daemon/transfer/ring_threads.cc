#include "daemon/transfer/ring_threads.h"

#include <algorithm>
#include <utility>

#include "daemon/support/error.h"

namespace rdmareg {

absl::StatusOr<std::shared_ptr<RingThread>> RingThreads::Acquire(const Device& device) {
  std::map<std::shared_ptr<RingThread>, size_t> nics_of;  // It may stop a thread, so outlives mu_.
  const absl::MutexLock lock(&mu_);
  std::weak_ptr<RingThread>& slot = by_device_[device.name()];
  std::shared_ptr<RingThread> thread = slot.lock();
  if (thread != nullptr) return thread;

  for (const auto& [name, other] : by_device_) {
    if (std::shared_ptr<RingThread> running = other.lock()) ++nics_of[std::move(running)];
  }
  const int node = device.caps().numa_node;
  if (const uint32_t limit = limit_; limit == 0 || nics_of.size() < limit) {
    ASSIGN_OR_RETURN(thread, RingThread::Start(node));
  } else {
    thread = std::ranges::min_element(nics_of, {}, [node](const auto& entry) {
               return std::pair(entry.second, entry.first->numa_node() != node);
             })->first;
  }
  slot = thread;
  return thread;
}

}  // namespace rdmareg
