#include "daemon/device/work.h"

#include <array>
#include <cstddef>

namespace rdmareg {
namespace {

struct Meaning {
  Reason reason;
  const char* text;
};

Meaning MeaningOf(WorkStatus status) {
  switch (status) {
    case WorkStatus::kOk:
      return {Reason::kOk, "success"};
    case WorkStatus::kFlushed:
      return {Reason::kFlushed, "not carried out, because the endpoint had failed or closed"};
    case WorkStatus::kLocalLength:
      return {Reason::kRange, "the message is longer than the posted receive or the port's limit"};
    case WorkStatus::kLocalProtection:
      return {Reason::kDenied, "the NIC refused a local key, range or access"};
    case WorkStatus::kLocalOperation:
      return {Reason::kDevice, "the NIC rejected the request"};
    case WorkStatus::kRemoteAccess:
      return {Reason::kRemoteAccess,
              "remote access error: the peer refused the key, range or access; its lease may have "
              "ended, or belong to another tenant or device"};
    case WorkStatus::kRemoteInvalid:
      return {Reason::kRemoteAccess,
              "the peer refused the request: its receive is too short, or its "
              "endpoint does not allow the operation"};
    case WorkStatus::kRemoteOperation:
      return {Reason::kPeer, "the peer failed while carrying out the request; see its receives"};
    case WorkStatus::kRetryExceeded:
      return {Reason::kPeer,
              "the peer does not answer; check that it is alive, reachable and connected to this "
              "endpoint's current address"};
    case WorkStatus::kRnrRetryExceeded:
      return {Reason::kPeer,
              "the peer has posted no receive; post one first, or allow more retries"};
    case WorkStatus::kUnmappable:
      return {Reason::kUnsupported,
              "the soft device cannot move the bytes of a dma-buf that the CPU cannot map, such as "
              "GPU memory; use a real NIC, or staging"};
    case WorkStatus::kFatal:
      break;
  }
  return {Reason::kDevice, "the NIC failed; see the kernel's log"};
}

}  // namespace

const char* NameOf(Transport transport) { return transport == Transport::kRc ? "RC" : "UC"; }

const char* NameOf(Opcode opcode) {
  constexpr std::array kNames = {"write",
                                 "write with immediate",
                                 "read",
                                 "send",
                                 "send with immediate",
                                 "compare-and-swap",
                                 "fetch-and-add",
                                 "receive",
                                 "receive of a write"};
  return kNames[static_cast<size_t>(opcode)];
}

Reason ReasonOf(WorkStatus status) { return MeaningOf(status).reason; }

const char* Describe(WorkStatus status) { return MeaningOf(status).text; }

}  // namespace rdmareg
