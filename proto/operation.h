// What client and daemon both know about operations: their kinds, and the ways in which they fail.
#ifndef RDMAREG_PROTO_OPERATION_H_
#define RDMAREG_PROTO_OPERATION_H_

#include <array>
#include <cstddef>
#include <cstdint>

#include "proto/reason.h"
#include "proto/ring.h"

namespace rdmareg::proto {

inline constexpr uint32_t kAtomicBytes = 8;

constexpr bool IsKnown(Opcode op) { return op >= Opcode::kWrite && op <= Opcode::kFetchAdd; }
constexpr bool IsAtomic(Opcode op) { return op == Opcode::kCompareSwap || op == Opcode::kFetchAdd; }
constexpr bool NeedsRc(Opcode op) { return op == Opcode::kRead || IsAtomic(op); }
constexpr bool WritesLocally(Opcode op) { return NeedsRc(op) || op == Opcode::kReceive; }
constexpr bool NamesRemoteMemory(Opcode op) {
  return NeedsRc(op) || op == Opcode::kWrite || op == Opcode::kWriteImmediate;
}

constexpr const char* OpcodeName(Opcode op) {
  constexpr std::array kNames = {
      "write",   "write with immediate", "read",         "send", "send with immediate",
      "receive", "compare-and-swap",     "fetch-and-add"};
  return IsKnown(op) ? kNames[static_cast<size_t>(op) - 1] : "unknown operation";
}

struct FaultInfo {
  Reason reason;
  const char* message;  // The cause and the remedy.
};

// In the order of Fault.
inline constexpr auto kFaults = std::to_array<FaultInfo>({
    {Reason::kOk, ""},
    {Reason::kProtocol,
     "the ring is garbled, so something has overwritten it; make a new endpoint"},
    {Reason::kNotFound, "the operation names a lease that this client does not hold"},
    {Reason::kRevoked, "the operation's lease was revoked; register the memory again"},
    {Reason::kRange, "the operation's range leaves its lease, or a segment of it"},
    {Reason::kMismatch, "the lease has no keys on the endpoint's device; register it there too"},
    {Reason::kDenied, "the operation would write to a lease without local write access"},
    {Reason::kUnsupported, "UC has no read, compare-and-swap or fetch-and-add; use an RC endpoint"},
    {Reason::kRange, "the message has more bytes or pieces than the NIC allows; split it"},
    {Reason::kInvalid, "an atomic needs 8 local bytes and a remote address that 8 divides"},
    {Reason::kInvalid, "the endpoint is not connected; connect it to its peer first"},
    {Reason::kCancelled, "the transfer was cancelled; part of it may have been carried out"},
    {Reason::kFlushed, "the endpoint failed, was reset or was closed before the operation ended"},
    {Reason::kRemoteAccess,
     "the peer's NIC refused the key, the range or the kind of access; the peer may have released "
     "the memory, or its endpoint may be of another tenant or device"},
    {Reason::kRemoteAccess,
     "the peer's NIC rejected the request; its receive may be too short, or it may not allow this "
     "kind of operation"},
    {Reason::kPeer,
     "the peer did not answer; check that it is alive and connected to this endpoint, and that the "
     "link is up"},
    {Reason::kPeer, "the peer had no receive posted; post receives before it is sent to"},
    {Reason::kRange, "the message is longer than the receive; post a larger one"},
    {Reason::kUnsupported, "the device cannot reach this memory; stage it, or use a real NIC"},
    {Reason::kDevice, "the NIC could not carry out the operation; the endpoint's failure says why"},
});

// A newer daemon may report a fault that this release has no words for.
constexpr FaultInfo Describe(Fault fault) {
  const auto index = static_cast<size_t>(fault);
  return index < kFaults.size() ? kFaults[index] : FaultInfo{Reason::kInternal, "it failed"};
}

static_assert(kFaults.size() == static_cast<size_t>(Fault::kDevice) + 1);

}  // namespace rdmareg::proto

#endif  // RDMAREG_PROTO_OPERATION_H_
