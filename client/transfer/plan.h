// An operation as the program asked for it, checked, and before it is cut to the NIC's limits.
#ifndef RDMAREG_CLIENT_TRANSFER_PLAN_H_
#define RDMAREG_CLIENT_TRANSFER_PLAN_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "client/cache/lease.h"
#include "client/support/status.h"
#include "proto/peer_formats.h"
#include "proto/ring.h"
#include "rdmareg/transfer.h"

// The object behind the handle.
struct rdmareg_remote {
  explicit rdmareg_remote(rdmareg::proto::RemoteMemory described);

  rdmareg::proto::RemoteMemory memory;
  std::vector<rdmareg_segment> segments;
  std::vector<uint64_t> ends;  // Of each segment, as an offset.
};

namespace rdmareg::client {

// Bytes of a lease and, for an operation on remote memory, as many within one remote segment.
struct Piece {
  Lease* lease = nullptr;
  uint64_t offset = 0;
  uint64_t length = 0;  // Not 0.
  uint64_t remote_address = 0;
  uint32_t rkey = 0;
};

// Receives the completion of an operation that the library posts for itself. Endpoint::Await reads
// it.
using Outcome = std::optional<rdmareg_completion>;

// Runs under no lock in the call that hands a completion to the program, and may change it. The
// leases may be gone by then, so it holds what it needs. It never runs if nobody polls.
using Finisher = std::function<void(rdmareg_completion&)>;

struct Plan {
  // `peer_epoch` is that of the endpoint's peer, or 0.
  static Result<Plan> Of(const rdmareg_operation& operation, uint64_t peer_epoch);
  static Result<Plan> Of(const rdmareg_transfer& transfer, uint64_t peer_epoch);

  bool has(uint32_t flag) const { return (flags & flag) != 0; }

  proto::Opcode opcode = proto::Opcode::kWrite;
  uint32_t flags = 0;  // RDMAREG_POST_*
  uint64_t tag = 0;
  std::vector<Piece> pieces;
  uint32_t immediate = 0;
  uint64_t operand = 0;
  uint64_t swap = 0;
  std::optional<std::string_view> notice;
  void* stream = nullptr;
  void* event = nullptr;

  // If set, the completion goes here and the program never sees it.
  std::shared_ptr<Outcome> outcome;
  Finisher finisher;
};

}  // namespace rdmareg::client

#endif  // RDMAREG_CLIENT_TRANSFER_PLAN_H_
