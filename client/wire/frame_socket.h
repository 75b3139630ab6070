#ifndef RDMAREG_CLIENT_WIRE_FRAME_SOCKET_H_
#define RDMAREG_CLIENT_WIRE_FRAME_SOCKET_H_

#include <atomic>
#include <cstdint>
#include <deque>
#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "base/packet.h"
#include "client/support/deadline.h"
#include "client/support/fork.h"
#include "client/support/mutex.h"
#include "client/support/status.h"
#include "client/wire/event_notifier.h"
#include "proto/frames.h"

namespace rdmareg::client {

// The client's end of fd.sock. Thread-safe.
class FrameSocket {
 public:
  struct Greeting {
    proto::Welcome welcome;
    std::vector<UniqueFd> pages;
  };

  // `notifier` must outlive this object.
  FrameSocket(PrivateFd socket, EventNotifier& notifier);
  ~FrameSocket() { Shutdown(); }

  Result<Greeting> Greet(uint64_t features, Deadline deadline);

  // Sends all of `fds`, at most kMaxPacketFds, or none.
  Status Send(uint64_t first_id, std::span<const int> fds, Deadline deadline);
  Result<PrivateFd> Take(uint64_t id, Deadline deadline);

  // Adds leases to the Release frames that are yet to be sent. Returns the number of the last
  // frame, counting from 1.
  uint64_t QueueRelease(std::span<const uint64_t> leases);
  // Sends those frames, waiting for room until the deadline. Returns whether none is left.
  bool FlushReleases(Deadline deadline);
  uint64_t last_release() const { return last_release_; }

  // Reads what has arrived. Fails from the end of the stream on, with the daemon's refusal if any.
  Status Drain();
  // Whether a Notify has been read since the last TakeNotice.
  bool notified() const { return notified_; }
  bool TakeNotice() { return notified_.exchange(false); }

  void Shutdown();

 private:
  Status SendFrame(std::span<const std::byte> bytes, std::span<const int> fds, Deadline deadline);
  Status Accept(Packet packet) RDMAREG_REQUIRES(mutex_);

  const PrivateFd socket_;
  EventNotifier& notifier_;
  std::atomic<bool> notified_ = false;
  std::atomic<uint64_t> last_release_ = 0;

  Mutex mutex_;
  Status ended_ RDMAREG_GUARDED_BY(mutex_);
  uint32_t credit_owed_ RDMAREG_GUARDED_BY(mutex_) = 0;
  std::optional<Greeting> greeting_ RDMAREG_GUARDED_BY(mutex_);
  // An empty one was dropped by the kernel, for want of a free number.
  std::unordered_map<uint64_t, PrivateFd> received_ RDMAREG_GUARDED_BY(mutex_);
  std::deque<std::vector<uint64_t>> unsent_releases_ RDMAREG_GUARDED_BY(mutex_);  // By frame.
};

}  // namespace rdmareg::client

#endif  // RDMAREG_CLIENT_WIRE_FRAME_SOCKET_H_
