#include "client/cache/request.h"

#include <algorithm>

#include "base/printable.h"
#include "client/abi/guard.h"
#include "proto/frames.h"

namespace rdmareg::client {
namespace {

struct Conflict {
  uint32_t flags;
  const char* message;
};
constexpr Conflict kConflicts[] = {
    {RDMAREG_EXACT | RDMAREG_INEXACT, "a lease cannot be both exact and inexact"},
    {RDMAREG_REQUIRE_DIRECT | RDMAREG_FORCE_STAGING,
     "a lease cannot both require the direct path and force staging"},
};

}  // namespace

Result<Request> Request::Read(const rdmareg_register_options* options) {
  if (options == nullptr) return Request();
  RDMAREG_ASSIGN(const rdmareg_register_options given, ReadSized(options));
  if ((given.access & ~kAllAccess) != 0 || (given.flags & ~kKnownFlags) != 0) {
    return Fail(Reason::kInvalid,
                "access %#x or flags %#x has bits that this library does not know", given.access,
                given.flags);
  }
  for (const Conflict& conflict : kConflicts) {
    if ((given.flags & conflict.flags) == conflict.flags) {
      return Status(Reason::kInvalid, conflict.message);
    }
  }

  Request request{.access = given.access, .flags = given.flags};
  if (given.device_count > 0) RDMAREG_TRY(NotNull(given.devices, "devices"));
  for (size_t i = 0; i < given.device_count; ++i) {
    RDMAREG_TRY(NotNull(given.devices[i], "devices[i]"));
    // Protobuf's strings must be UTF-8, or the daemon would reject the whole batch.
    request.devices.push_back(Printable(given.devices[i]));
  }
  if (given.label != nullptr) request.label = Printable(given.label);
  if (request.label.size() > proto::kMaxLabelBytes) {
    return Fail(Reason::kInvalid, "the label has %zu bytes; shorten it to %zu",
                request.label.size(), proto::kMaxLabelBytes);
  }
  return request;
}

}  // namespace rdmareg::client
