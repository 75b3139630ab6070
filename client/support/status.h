// Failures inside the library, each with a stable reason for programs and a message for people, and
// the debug log.
#ifndef RDMAREG_CLIENT_SUPPORT_STATUS_H_
#define RDMAREG_CLIENT_SUPPORT_STATUS_H_

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>

#include "proto/reason.h"

namespace rdmareg::client {

// Success is a null pointer, which keeps the many places that pass one along small and quick.
class [[nodiscard]] Status {
 public:
  Status() = default;
  Status(Reason reason, std::string message);
  Status(const Status& other);
  Status(Status&& other) noexcept = default;
  Status& operator=(const Status& other) { return *this = Status(other); }
  Status& operator=(Status&& other) noexcept = default;

  bool ok() const { return failure_ == nullptr; }
  Reason reason() const { return ok() ? Reason::kOk : failure_->reason; }
  const std::string& message() const;

  // Keeps the first failure of several.
  void Update(const Status& next) {
    if (ok() && !next.ok()) *this = next;
  }

 private:
  struct Failure {
    Reason reason;
    std::string message;
  };
  struct Deleter {
    void operator()(Failure* failure) const;
  };

  std::unique_ptr<Failure, Deleter> failure_;
};

// Whether a wait ran out or was interrupted, so that further calls would fare no better.
inline bool GaveUp(const Status& status) {
  return status.reason() == Reason::kTimeout || status.reason() == Reason::kCancelled;
}

// A value, or the failure that stands in its place.
template <typename T>
class [[nodiscard]] Result {
 public:
  template <typename U = T>
  requires std::is_convertible_v<U, T> Result(U&& value) : value_(std::forward<U>(value)) {}
  Result(Status failure) : status_(std::move(failure)) {}

  bool ok() const { return value_.has_value(); }
  const Status& status() const { return status_; }
  T& operator*() { return *value_; }
  const T& operator*() const { return *value_; }
  T* operator->() { return &*value_; }
  const T* operator->() const { return &*value_; }

 private:
  Status status_;
  std::optional<T> value_;
};

[[gnu::format(printf, 1, 2)]] std::string Format(const char* format, ...);

[[gnu::cold, gnu::format(printf, 2, 3)]] Status Fail(Reason reason, const char* format, ...);

// Appends the text of the errno value `error`, and derives the reason from it.
[[gnu::cold, gnu::format(printf, 2, 3)]] Status FailErrno(int error, const char* format, ...);

std::string ErrnoText(int error);

bool LogEnabled();
void LogLine(std::string_view text);

}  // namespace rdmareg::client

// Prints on standard error if the environment has RDMAREG_LOG, and evaluates its printf arguments
// only then. Never log keys.
#define RDMAREG_LOG(...)                                                  \
  do {                                                                    \
    if (::rdmareg::client::LogEnabled()) {                                \
      ::rdmareg::client::LogLine(::rdmareg::client::Format(__VA_ARGS__)); \
    }                                                                     \
  } while (false)

// Returns a failed Status to the caller.
#define RDMAREG_TRY(expression)                                        \
  do {                                                                 \
    if (::rdmareg::client::Status tried = (expression); !tried.ok()) { \
      return tried;                                                    \
    }                                                                  \
  } while (false)

// Moves a Result's value into `target`, which may be a declaration, or returns its failure.
#define RDMAREG_ASSIGN(target, ...) RDMAREG_ASSIGN_AT(__LINE__, target, __VA_ARGS__)
#define RDMAREG_ASSIGN_AT(line, target, ...) RDMAREG_ASSIGN_VIA(line, target, __VA_ARGS__)
#define RDMAREG_ASSIGN_VIA(line, target, ...)             \
  auto result_##line = (__VA_ARGS__);                     \
  if (!result_##line.ok()) return result_##line.status(); \
  target = std::move(*result_##line)

#endif  // RDMAREG_CLIENT_SUPPORT_STATUS_H_
