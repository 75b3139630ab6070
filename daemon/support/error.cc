#include "daemon/support/error.h"

#include <cerrno>
#include <system_error>

#include "absl/strings/cord.h"

namespace rdmareg {
namespace {

constexpr char kReasonUrl[] = "rdmareg.v1.Reason";

absl::StatusCode CodeOf(Reason reason) {
  using Code = absl::StatusCode;
  switch (reason) {
    case Reason::kInvalid:
    case Reason::kDescriptor:
    case Reason::kMismatch:
    case Reason::kProtocol:
      return Code::kInvalidArgument;
    case Reason::kRange:
      return Code::kOutOfRange;
    case Reason::kNotFound:
    case Reason::kExpired:
      return Code::kNotFound;
    case Reason::kExists:
      return Code::kAlreadyExists;
    case Reason::kDenied:
    case Reason::kRemoteAccess:
      return Code::kPermissionDenied;
    case Reason::kUnauthenticated:
      return Code::kUnauthenticated;
    case Reason::kUnsupported:
      return Code::kUnimplemented;
    case Reason::kQuota:
    case Reason::kExhausted:
      return Code::kResourceExhausted;
    case Reason::kVersion:
    case Reason::kBusy:
    case Reason::kStale:
    case Reason::kRevoked:
      return Code::kFailedPrecondition;
    case Reason::kDraining:
    case Reason::kUnavailable:
    case Reason::kPeer:
      return Code::kUnavailable;
    case Reason::kTimeout:
      return Code::kDeadlineExceeded;
    case Reason::kCancelled:
    case Reason::kFlushed:
      return Code::kCancelled;
    default:
      return Code::kInternal;
  }
}

}  // namespace

absl::Status MakeError(Reason reason, const std::string& message) {
  absl::Status status(CodeOf(reason), message);
  status.SetPayload(kReasonUrl, absl::Cord(ReasonName(reason)));
  return status;
}

absl::Status SystemError(Reason reason, int error, const std::string& what) {
  const bool shortage =
      error == ENOMEM || error == EMFILE || error == ENFILE || error == ENOSPC || error == EFBIG;
  return Error(shortage ? Reason::kExhausted : reason, "%s: %s", what,
               std::generic_category().message(error));
}

Reason ReasonOf(const absl::Status& status) {
  if (status.ok()) return Reason::kOk;
  const auto name = status.GetPayload(kReasonUrl);
  return name ? ReasonFromName(std::string(*name)) : Reason::kInternal;
}

absl::Status WithContext(const absl::Status& status, const std::string& context) {
  return status.ok() ? status : Error(ReasonOf(status), "%s: %s", context, status.message());
}

}  // namespace rdmareg
