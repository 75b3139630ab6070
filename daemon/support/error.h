// Statuses that carry a Reason. The message names the cause and the remedy.
#ifndef RDMAREG_DAEMON_SUPPORT_ERROR_H_
#define RDMAREG_DAEMON_SUPPORT_ERROR_H_

#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_format.h"
#include "proto/reason.h"

namespace rdmareg {

absl::Status MakeError(Reason reason, const std::string& message);

template <typename... Args>
absl::Status Error(Reason reason, const absl::FormatSpec<Args...>& format, const Args&... args) {
  return MakeError(reason, absl::StrFormat(format, args...));
}

// "what: text of errno". The reason is kExhausted if errno means a shortage, else `reason`.
absl::Status SystemError(Reason reason, int error, const std::string& what);

// kInternal for a failure that was not made here.
Reason ReasonOf(const absl::Status& status);

// "context: message", with the same reason.
absl::Status WithContext(const absl::Status& status, const std::string& context);

}  // namespace rdmareg

#define RETURN_IF_ERROR(expression)                             \
  do {                                                          \
    if (absl::Status failure_ = (expression); !failure_.ok()) { \
      return failure_;                                          \
    }                                                           \
  } while (false)

#define RDMAREG_JOIN_(a, b) a##b
#define RDMAREG_JOIN(a, b) RDMAREG_JOIN_(a, b)
// NOLINTBEGIN(bugprone-macro-parentheses): `target` is a declaration.
#define RDMAREG_ASSIGN_OR_RETURN(result, target, ...)  \
  auto result = (__VA_ARGS__);                         \
  if (!result.ok()) return std::move(result).status(); \
  target = *std::move(result)
// NOLINTEND(bugprone-macro-parentheses)
#define ASSIGN_OR_RETURN(target, ...) \
  RDMAREG_ASSIGN_OR_RETURN(RDMAREG_JOIN(result_, __LINE__), target, __VA_ARGS__)

#endif  // RDMAREG_DAEMON_SUPPORT_ERROR_H_
