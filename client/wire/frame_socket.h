#ifndef RDMAREG_CLIENT_WIRE_FRAME_SOCKET_H_
#define RDMAREG_CLIENT_WIRE_FRAME_SOCKET_H_

#include <atomic>
#include <cstdint>
#include <mutex>
#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "base/packet.h"
#include "client/support/deadline.h"
#include "client/support/fork.h"
#include "client/support/status.h"
#include "client/wire/doorbell.h"
#include "proto/frames.h"

namespace rdmareg::client {

// The client's end of fd.sock. Thread-safe.
class FrameSocket {
 public:
  struct Greeting {
    proto::Welcome welcome;
    std::vector<UniqueFd> pages;
  };

  // `doorbell` must outlive this object.
  FrameSocket(PrivateFd socket, Doorbell& doorbell);
  ~FrameSocket() { Shutdown(); }

  Result<Greeting> Greet(uint64_t features, Deadline deadline);

  // Sends all of `fds`, at most kMaxPacketFds, or none.
  Status Send(uint64_t first_id, std::span<const int> fds, Deadline deadline);
  Result<PrivateFd> Take(uint64_t id, Deadline deadline);

  // Reads what has arrived. Fails from the end of the stream on, with the daemon's refusal if any.
  Status Drain();
  // Whether a Notify has been read since the last TakeNotice.
  bool notified() const { return notified_; }
  bool TakeNotice() { return notified_.exchange(false); }

  void Shutdown();

 private:
  Status SendFrame(std::span<const std::byte> bytes, std::span<const int> fds, Deadline deadline);
  Status Absorb(Packet packet);

  const PrivateFd socket_;
  Doorbell& doorbell_;
  std::atomic<bool> notified_ = false;

  std::mutex mutex_;  // Guards the rest.
  Status ended_;
  uint32_t credit_owed_ = 0;
  std::optional<Greeting> greeting_;
  // An empty one was dropped by the kernel, for want of a free number.
  std::unordered_map<uint64_t, PrivateFd> received_;
};

}  // namespace rdmareg::client

#endif  // RDMAREG_CLIENT_WIRE_FRAME_SOCKET_H_
