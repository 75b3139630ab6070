#ifndef RDMAREG_DAEMON_TRANSFER_RING_THREADS_H_
#define RDMAREG_DAEMON_TRANSFER_RING_THREADS_H_

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "daemon/transfer/ring_thread.h"

namespace rdmareg {

// Gives each NIC its ring thread, which ends with its last holder. Thread-safe.
class RingThreads {
 public:
  // Once there are this many, further NICs share them. 0 is no limit. Running threads go on.
  void set_limit(uint32_t limit) { limit_ = limit; }

  absl::StatusOr<std::shared_ptr<RingThread>> Acquire(const Device& device)
      ABSL_LOCKS_EXCLUDED(mu_);

 private:
  std::atomic<uint32_t> limit_ = 0;
  absl::Mutex mu_;
  std::map<std::string, std::weak_ptr<RingThread>> by_device_ ABSL_GUARDED_BY(mu_);
};

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_TRANSFER_RING_THREADS_H_
