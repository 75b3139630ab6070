// The stable cause of a failure: the same number and name in gRPC, C and Python. Append only.
#ifndef RDMAREG_PROTO_REASON_H_
#define RDMAREG_PROTO_REASON_H_

#include <array>
#include <cstdint>
#include <string_view>

namespace rdmareg {

// common.proto describes each.
enum class Reason : uint32_t {
  kOk = 0,
  kInvalid = 1,
  kRange = 2,
  kDescriptor = 3,
  kNotFound = 4,
  kExists = 5,
  kDenied = 6,
  kUnauthenticated = 7,
  kVersion = 8,
  kUnsupported = 9,
  kQuota = 10,
  kExhausted = 11,
  kBusy = 12,
  kStale = 13,
  kRevoked = 14,
  kDraining = 15,
  kUnavailable = 16,
  kTimeout = 17,
  kCancelled = 18,
  kMismatch = 19,
  kDevice = 20,
  kGpu = 21,
  kRemoteAccess = 22,
  kPeer = 23,
  kFlushed = 24,
  kExpired = 25,
  kForked = 26,
  kProtocol = 27,
  kInternal = 28,
};

inline constexpr auto kReasonNames = std::to_array<const char*>({
    "ok",        "invalid",         "range",   "descriptor",  "not_found",     "exists",
    "denied",    "unauthenticated", "version", "unsupported", "quota",         "exhausted",
    "busy",      "stale",           "revoked", "draining",    "unavailable",   "timeout",
    "cancelled", "mismatch",        "device",  "gpu",         "remote_access", "peer",
    "flushed",   "expired",         "forked",  "protocol",    "internal",
});

// A newer peer may send a reason that this release has no name for.
constexpr const char* ReasonName(Reason reason) {
  const auto index = static_cast<uint32_t>(reason);
  return index < kReasonNames.size() ? kReasonNames[index] : "unknown";
}

constexpr Reason ReasonFromName(std::string_view name) {
  for (uint32_t i = 0; i < kReasonNames.size(); ++i) {
    if (name == kReasonNames[i]) return static_cast<Reason>(i);
  }
  return Reason::kInternal;
}

}  // namespace rdmareg

#endif  // RDMAREG_PROTO_REASON_H_
