// Failures are values. Only value() and Status::Raise() throw, for programs that prefer that.
#ifndef RDMAREG_RESULT_HPP_
#define RDMAREG_RESULT_HPP_

#include <cstdio>
#include <cstdlib>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>

#include "rdmareg/core.h"

namespace rdmareg {
inline namespace api1 {

class Exception : public std::runtime_error {
 public:
  Exception(rdmareg_reason reason, const std::string& message)
      : std::runtime_error(message), reason_(reason) {}
  rdmareg_reason reason() const { return reason_; }

 private:
  rdmareg_reason reason_;
};

class [[nodiscard]] Status {
 public:
  Status() = default;
  Status(rdmareg_reason reason, std::string message)
      : reason_(reason), message_(std::move(message)) {}

  // The outcome of the C call that this thread has just made.
  static Status Of(rdmareg_reason reason) {
    return reason == RDMAREG_OK ? Status() : Status(reason, rdmareg_last_error());
  }

  bool ok() const { return reason_ == RDMAREG_OK; }
  rdmareg_reason reason() const { return reason_; }
  const char* reason_name() const { return rdmareg_reason_name(reason_); }
  const std::string& message() const { return message_; }

  // On failure throws Exception or, if exceptions are off, prints the message and aborts.
  void Raise() const {
    if (ok()) return;
#ifdef __cpp_exceptions
    throw Exception(reason_, message_);
#else
    std::fprintf(stderr, "rdmareg: %s\n", message_.c_str());
    std::abort();
#endif
  }

 private:
  rdmareg_reason reason_ = RDMAREG_OK;
  std::string message_;
};

template <typename T>
class [[nodiscard]] Result {
 public:
  Result(T value) : value_(std::move(value)) {}
  Result(Status failure) : status_(std::move(failure)) {}

  // `value` if the C call that this thread has just made succeeded.
  static Result Of(rdmareg_reason reason, T value) {
    return reason == RDMAREG_OK ? Result(std::move(value)) : Result(Status::Of(reason));
  }

  bool ok() const { return status_.ok(); }
  const Status& status() const { return status_; }

  // Each of these raises a failure.
  T& value() & { return status_.Raise(), *value_; }
  const T& value() const& { return status_.Raise(), *value_; }
  T value() && { return std::move(value()); }
  T& operator*() & { return value(); }
  const T& operator*() const& { return value(); }
  T operator*() && { return std::move(value()); }
  T* operator->() { return &value(); }
  const T* operator->() const { return &value(); }

 private:
  Status status_;
  std::optional<T> value_;
};

namespace detail {

template <auto Free>
struct Deleter {
  template <typename T>
  void operator()(T* handle) const {
    Free(handle);
  }
};

// Owns a C handle that `Free` ends.
template <typename T, auto Free>
using Handle = std::unique_ptr<T, Deleter<Free>>;

// A zeroed C struct with its `size` set.
template <typename Struct>
Struct Sized() {
  Struct value{};
  value.size = sizeof value;
  return value;
}

// Runs `call` on the address of a `Raw`, and makes a T of what it wrote there.
template <typename T, typename Raw = T, typename Call>
Result<T> Obtain(Call call, Raw raw = {}) {
  const rdmareg_reason reason = call(&raw);
  if (reason != RDMAREG_OK) return Status::Of(reason);
  return T(raw);
}

inline const char* OrNull(const std::string& text) { return text.empty() ? nullptr : text.c_str(); }

}  // namespace detail
}  // namespace api1
}  // namespace rdmareg

#endif  // RDMAREG_RESULT_HPP_
