// Completion queues and queue pairs. Posting, polling and arming never wait for the kernel's locks.
// Everything else, destruction included, is a driver call and may block without limit.
#ifndef RDMAREG_DAEMON_DEVICE_QUEUE_H_
#define RDMAREG_DAEMON_DEVICE_QUEUE_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "daemon/device/port.h"
#include "daemon/device/work.h"
#include "proto/access.h"

namespace rdmareg {

// Thread-safe. It must have room for all that its queue pairs can complete: an overrun is fatal to
// them. To sleep: Arm(), Poll() until empty, wait for fd(), Acknowledge(), and again.
class CompletionQueue {
 public:
  virtual ~CompletionQueue() = default;

  // Fills the front of `out` and returns the count.
  virtual absl::StatusOr<size_t> Poll(std::span<WorkCompletion> out) = 0;

  // Makes fd() readable when the next completion is added; those already there do not count. With
  // `solicited_only`, that is the next failure or receive of a solicited message.
  virtual absl::Status Arm(bool solicited_only) = 0;
  virtual int fd() const = 0;
  // Makes fd() unreadable again. Harmless if it is not readable.
  virtual void Acknowledge() = 0;
};

// What a queue pair is made with.
struct QueuePairOptions {
  Transport transport = Transport::kRc;
  // From the same domain. The queue pair keeps them alive; they may be one and the same.
  std::shared_ptr<CompletionQueue> send_completions;
  std::shared_ptr<CompletionQueue> receive_completions;
  uint32_t send_depth = 128;
  uint32_t receive_depth = 128;
  uint32_t send_sges = 1;
  uint32_t receive_sges = 1;
  uint8_t port = 1;
  uint16_t pkey_index = 0;
  // What peers may attempt. Whatever the transport or the NIC lacks is left out.
  Access remote_access = kRemoteRead | kRemoteModify;
  uint64_t tag = 0;  // Names it in a DeviceEvent, since queue pair numbers are reused.
};

struct Connection {
  uint32_t gid_index = 0;              // Local.
  std::optional<uint16_t> pkey_index;  // If the P_Key has moved since the queue pair was made.
  uint32_t local_psn = 0;              // 24 bits.
  Gid remote_gid;                      // On InfiniBand it may be zero.
  uint16_t remote_lid = 0;
  uint32_t remote_queue_pair = 0;
  uint32_t remote_psn = 0;
  uint32_t mtu = 1024;  // Bytes: the smaller of the two sides'.
  uint8_t traffic_class = 0;
  uint8_t service_level = 0;
  uint8_t hop_limit = 64;

  // RC only.
  uint8_t timeout = 14;     // 4.096 us * 2^timeout for each try; 0 is for ever.
  uint8_t retries = 7;      // Up to 7.
  uint8_t rnr_retries = 6;  // Up to 6; 7 is for ever.
  uint8_t rnr_timer = 12;   // How long the peer waits for our receive; see RnrDelay().
  uint8_t reads_out = 1;    // Reads and atomics in flight: at most the peer's `reads_in`.
  uint8_t reads_in = 1;
};

// Refuses a field that is out of its range, by name. Connect() does this too.
absl::Status Validate(const Connection& connection);

// The wait that a value of `rnr_timer` stands for, in microseconds: from 10 (1) to 491,520 (31),
// and 655,360 for 0.
uint32_t RnrDelay(uint8_t rnr_timer);

inline constexpr uint32_t kPsnMask = 0xffffff;

// How many PSNs a message uses up. Those of a read go to its response.
constexpr uint64_t PacketCount(uint64_t bytes, uint32_t mtu) {
  return bytes <= mtu ? 1 : (bytes + mtu - 1) / mtu;
}

struct QueuePairStatus {
  bool in_error = false;
  uint32_t expected_psn = 0;  // Of the peer's next packet. It stays as it was in the error state.
};

// A post stops at the first request that it cannot queue; those before it are under way.
struct Posted {
  size_t count = 0;
  absl::Status status;  // kBusy if the queue is full.
};

// Thread-safe. Takes receives from its creation, and sends once connected. A send's slot is free
// again when its completion, or a later one, has been polled. Once the destructor has returned,
// or Reset() or Recreate() has succeeded, the NIC touches no memory on its behalf.
class QueuePair {
 public:
  virtual ~QueuePair() = default;

  virtual uint32_t number() const = 0;

  // For a new or reset queue pair. After a failure, Reset() before trying again.
  virtual absl::Status Connect(const Connection& connection) = 0;
  // Completes all outstanding and later requests with kFlushed.
  virtual absl::Status ToError() = 0;
  // Makes it as new. Outstanding requests vanish, and so may completions that have not been polled.
  // The number changes where the driver cannot reset, so no other call may overlap this one.
  virtual absl::Status Reset() = 0;
  // Like Reset(), but by destroying it, so the number changes. If it cannot, the old one remains.
  virtual absl::Status Recreate() = 0;
  // For one that has been connected since it was last reset.
  virtual absl::StatusOr<QueuePairStatus> Query() = 0;

  virtual Posted PostSend(std::span<const SendRequest> requests) = 0;
  virtual Posted PostReceive(std::span<const ReceiveRequest> requests) = 0;
};

// For implementations, so that all refuse the same requests in the same words.
absl::Status Validate(const SendRequest& request, const QueuePairOptions& options);
absl::Status Validate(const ReceiveRequest& request, const QueuePairOptions& options);
absl::Status QueueFullError(const char* queue, uint32_t depth);
absl::Status NotConnectedError();
absl::Status NotResetError();

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_DEVICE_QUEUE_H_
