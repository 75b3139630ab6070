// What goes into a queue pair and comes out of a completion queue.
#ifndef RDMAREG_DAEMON_DEVICE_WORK_H_
#define RDMAREG_DAEMON_DEVICE_WORK_H_

#include <cstdint>
#include <span>

namespace rdmareg {

enum class Transport : uint8_t { kRc, kUc };

enum class Opcode : uint8_t {
  kWrite,
  kWriteWithImmediate,
  kRead,
  kSend,
  kSendWithImmediate,
  kCompareAndSwap,
  kFetchAndAdd,
  // In completions only.
  kReceive,
  kReceiveWrite,  // A receive that a peer's write with immediate used up.
};

// One scatter-gather element. Leave out empty ones: mlx5 reads a length of 0 as 2 GiB.
struct Sge {
  uint64_t address = 0;  // In terms of the region's iova.
  uint32_t length = 0;
  uint32_t lkey = 0;
};

struct SendRequest {
  uint64_t id = 0;
  Opcode opcode = Opcode::kWrite;
  bool signaled = true;  // A request that fails completes either way.
  bool solicited = false;
  bool fence = false;
  std::span<const Sge> local;  // Read during the post only. An atomic takes one of 8 bytes.
  uint64_t remote_address = 0;
  uint32_t rkey = 0;
  uint32_t immediate = 0;       // In host byte order.
  uint64_t compare_or_add = 0;  // The value to compare with, or to add.
  uint64_t swap = 0;
};

struct ReceiveRequest {
  uint64_t id = 0;
  std::span<const Sge> local;
};

enum class WorkStatus : uint8_t {
  kOk,
  kFlushed,           // The queue pair was in error.
  kLocalLength,       // A message too long for the port, or for the posted receive.
  kLocalProtection,   // A bad lkey, range or access.
  kLocalOperation,    // The NIC could not make sense of the request.
  kRemoteAccess,      // A bad rkey, range or access.
  kRemoteInvalid,     // The peer forbids the operation, or its receive is too short.
  kRemoteOperation,   // The peer failed while carrying it out.
  kRetryExceeded,     // The peer does not answer.
  kRnrRetryExceeded,  // The peer has posted no receive.
  kUnmappable,        // soft only: the CPU cannot reach this memory.
  kFatal,
};

// If `status` is not kOk, only `id`, `queue_pair` and `vendor_error` mean anything, and the queue
// pair is in error.
struct WorkCompletion {
  uint64_t id = 0;
  uint32_t queue_pair = 0;  // Its number.
  WorkStatus status = WorkStatus::kOk;
  Opcode opcode = Opcode::kWrite;  // A sender sees kWrite or kSend with an immediate too.
  bool has_immediate = false;
  uint32_t immediate = 0;  // In host byte order.
  uint32_t length = 0;     // Of a receive.
  uint32_t vendor_error = 0;
};

const char* NameOf(Transport transport);  // "RC", "UC"
const char* NameOf(Opcode opcode);        // "write with immediate"
const char* NameOf(WorkStatus status);    // "local protection error"

constexpr bool IsAtomic(Opcode opcode) {
  return opcode == Opcode::kCompareAndSwap || opcode == Opcode::kFetchAndAdd;
}

constexpr bool Supports(Transport transport, Opcode opcode) {
  return transport == Transport::kRc || (opcode != Opcode::kRead && !IsAtomic(opcode));
}

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_DEVICE_WORK_H_
