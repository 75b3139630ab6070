// An operation from its description to its completion, and how it becomes ring entries.
#ifndef RDMAREG_CLIENT_TRANSFER_OPERATION_H_
#define RDMAREG_CLIENT_TRANSFER_OPERATION_H_

#include <cstdint>
#include <list>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "client/cache/lease.h"
#include "client/gpu/stream.h"
#include "client/support/status.h"
#include "client/transfer/staging_copies.h"
#include "proto/operation.h"
#include "proto/peer_formats.h"
#include "proto/ring.h"
#include "rdmareg/transfer.h"

namespace rdmareg::client {

// Whether a call may wait for the daemon or for a GPU.
enum class Blocking { kAllowed, kNever };

// A long staged write or read moves in parts of this size, so that one is copied while the NIC has
// another. That hides the cost of starting a copy, and keeps the NIC waiting little.
inline constexpr uint64_t kStagedPartBytes = 4 << 20;

// A peer's memory. Immutable.
struct Remote {
  explicit Remote(proto::RemoteMemory described);

  Status CheckHasKeys() const;

  proto::RemoteMemory memory;
  std::vector<rdmareg_segment> segments;
  std::vector<uint64_t> ends;  // Of each segment, as an offset.
  // If it is from a peer's lookup: what it stands for there. The segments then have no keys.
  std::shared_ptr<const void> offered;
};

Status CheckRange(const char* what, uint64_t offset, uint64_t length, uint64_t size);

// Waits for the program's GPU work that is to come before these leases are touched.
Status AwaitGpuWork(const gpu::PendingWork& work, std::span<Lease* const> leases,
                    Deadline deadline);

// What stays the same for an endpoint's life.
struct EndpointTraits {
  uint64_t id;
  uint64_t connection;  // Its serial.
  const char* device;   // From InternDevice.
  bool reliable;
  bool atomics;
  uint32_t max_gather;
  uint32_t max_message;
};

// Fails as a mismatch that names both, unless the keys are good on an endpoint's `device`.
Result<const Placement*> PlacementOn(const Keys& keys, const char* device);

// A queue reuses these records with their vectors' memory, so that posting allocates nothing.
struct Operation {
  bool has(uint32_t flag) const { return (flags & flag) != 0; }
  bool receives() const { return opcode == proto::Opcode::kReceive; }
  bool signalled() const { return receives() || !has(RDMAREG_POST_UNSIGNALLED); }

  // Adds the outcome of the operation, or of its next part. The first failure stands.
  void RecordResult(const proto::FaultInfo& outcome, uint64_t moved);
  // Copies in what has arrived, and puts a failure to do so in the completion. It fails only if it
  // is interrupted, and may then be called again.
  Status CopyAfterCompletion();

  proto::Opcode opcode;
  uint32_t flags;  // RDMAREG_POST_*
  uint32_t timeout_ms;
  gpu::PendingWork order;
  uint64_t bytes;
  std::optional<std::string_view> notice;  // The last entry sends it. Its bytes last for the post.
  std::vector<proto::Request> entries;
  std::vector<Lease*> leases;  // Pinned from the start of the post until the operation ends.
  StagingCopies copies;

  // Its positions in the ring.
  uint64_t begin;
  uint64_t end;
  bool withdrawn;  // A receive whose post has failed. It is reported only if a message lands in it.
  bool hidden;     // The library posted it on the program's queue, so only Await may take it.
  std::optional<proto::FaultInfo> cut_short;  // Why the library cancelled the rest of it.
  rdmareg_completion completion;
};

// Records move between lists by splicing.
using Operations = std::list<Operation>;

// Fills in an operation: merges neighbouring pieces, and cuts at segment and message limits. It
// refuses all that the daemon or the peer's NIC would, so that a mistake costs an error and not the
// connection. Call Begin, then add the memory in order, then call Finish.
class OperationBuilder {
 public:
  // `peer_epoch` is that of the endpoint's peer, or 0.
  OperationBuilder(Operation& operation, const EndpointTraits& endpoint, uint64_t peer_epoch,
                   Blocking blocking)
      : operation_(operation),
        endpoint_(endpoint),
        peer_epoch_(peer_epoch),
        blocking_(blocking),
        max_message_(endpoint.max_message) {}

  // Takes all but the memory from `description`.
  Status Begin(const rdmareg_operation& description);
  bool one_sided() const { return proto::NamesRemoteMemory(operation_.opcode); }

  // The caller stages and flushes the memory that it adds from here on.
  void LeaveCopiesToCaller() { copies_ = false; }

  // The address and the rkey count only if the operation is one-sided.
  Status Add(Lease& lease, uint64_t offset, uint64_t length, uint64_t remote_address,
             uint32_t rkey);
  Status Add(Lease& lease, uint64_t offset, uint64_t length, const Remote& remote,
             uint64_t remote_offset);
  void HideFromPolls() { operation_.hidden = true; }
  void AddNotice(std::string_view notice) { operation_.notice = notice; }

  Status Finish();

 private:
  proto::Request& head() { return operation_.entries[head_]; }
  Status CheckAccess(const Remote& remote) const;
  Status SwitchTo(Lease& lease);
  uint32_t AddToMessage(uint64_t offset, uint64_t length, uint64_t remote_address, uint32_t rkey,
                        bool starts_segment);
  void BeginMessage(uint64_t remote_address, uint32_t rkey);

  Operation& operation_;
  const EndpointTraits& endpoint_;
  const uint64_t peer_epoch_;
  const Blocking blocking_;
  uint32_t max_message_;
  bool copies_ = true;
  proto::Request blank_{};  // What each of its messages starts from.

  size_t messages_ = 0;
  size_t head_ = 0;  // The first entry of the last message.
  uint32_t message_bytes_ = 0;

  // Of the last lease.
  Lease::Reference reference_{};
  std::shared_ptr<const Keys> keys_;
  std::span<const rdmareg_segment> segments_;
};

}  // namespace rdmareg::client

#endif  // RDMAREG_CLIENT_TRANSFER_OPERATION_H_
