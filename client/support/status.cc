#include "client/support/status.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <ctime>

#include "base/printable.h"

namespace rdmareg::client {
namespace {

[[gnu::format(printf, 1, 0)]] std::string FormatList(const char* format, va_list arguments) {
  va_list again;
  va_copy(again, arguments);
  std::string text(std::max(0, std::vsnprintf(nullptr, 0, format, again)), '\0');
  va_end(again);
  std::vsnprintf(text.data(), text.size() + 1, format, arguments);
  return text;
}

Reason ReasonOfErrno(int error) {
  switch (error) {
    case EMFILE:
    case ENFILE:
    case ENOBUFS:
    case ENOMEM:
    case ENOSPC:
    case EFBIG:
      return Reason::kExhausted;
    case EACCES:
    case EPERM:
      return Reason::kDenied;
    case EBADF:
      return Reason::kDescriptor;
    case EINVAL:
      return Reason::kInvalid;
    case ECANCELED:
      return Reason::kCancelled;
    case ENOSYS:
    case EOPNOTSUPP:
      return Reason::kUnsupported;
    default:
      return Reason::kInternal;
  }
}

}  // namespace

Status::Status(Reason reason, std::string message)
    : failure_(reason == Reason::kOk ? nullptr : new Failure{reason, std::move(message)}) {}

Status::Status(const Status& other)
    : failure_(other.ok() ? nullptr : new Failure(*other.failure_)) {}

void Status::Deleter::operator()(Failure* failure) const { delete failure; }

const std::string& Status::message() const {
  static const std::string kNone;
  return ok() ? kNone : failure_->message;
}

std::string Format(const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  std::string text = FormatList(format, arguments);
  va_end(arguments);
  return text;
}

Status Fail(Reason reason, const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  std::string text = FormatList(format, arguments);
  va_end(arguments);
  return {reason, std::move(text)};
}

Status FailErrno(int error, const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  std::string text = FormatList(format, arguments) + ": " + ErrnoText(error);
  va_end(arguments);
  if (error == EMFILE) text += "; close descriptors or raise the limit (ulimit -n)";
  return {ReasonOfErrno(error), std::move(text)};
}

std::string ErrnoText(int error) {
  char buffer[128];
  return strerror_r(error, buffer, sizeof buffer);
}

bool LogEnabled() {
  static const bool enabled = [] {
    const char* const value = secure_getenv("RDMAREG_LOG");
    const std::string_view setting = value == nullptr ? "" : value;
    return !setting.empty() && setting != "0" && setting != "off";
  }();
  return enabled;
}

void LogLine(std::string_view text) {
  timespec now{};
  clock_gettime(CLOCK_REALTIME, &now);
  const std::string line =
      Format("rdmareg[%d] %lld.%06ld %s\n", getpid(), static_cast<long long>(now.tv_sec),
             now.tv_nsec / 1000, Printable(text).c_str());
  // One write keeps the lines of several threads apart, and takes no lock that a fork could orphan.
  [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, line.data(), line.size());
}

}  // namespace rdmareg::client
