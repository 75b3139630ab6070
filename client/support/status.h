// Failures inside the library: a stable reason for programs and a message for people.
#ifndef RDMAREG_CLIENT_SUPPORT_STATUS_H_
#define RDMAREG_CLIENT_SUPPORT_STATUS_H_

#include <memory>
#include <optional>
#include <string>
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

}  // namespace rdmareg::client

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
