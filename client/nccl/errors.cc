#include "client/nccl/errors.h"

#include <array>
#include <atomic>
#include <cstdarg>
#include <cstdio>
#include <system_error>

#include "base/printable.h"

namespace rdmareg::nccl {
namespace {

std::atomic<Logger> nccl_logger = nullptr;

__attribute__((format(printf, 1, 0))) std::string Format(const char* format, va_list arguments) {
  std::array<char, 1024> text{};  // NCCL cuts its lines at this length too.
  std::vsnprintf(text.data(), text.size(), format, arguments);
  return Printable(text.data());
}

void Log(LogLevel level, const std::string& text) {
  if (const Logger logger = nccl_logger) {
    logger(level, kInitSubsystem | kNetSubsystem, "rdmareg", 0, "NET/rdmareg: %s", text.c_str());
  }
}

}  // namespace

Status Error(rdmareg_reason reason, const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  Status status(reason, Format(format, arguments));
  va_end(arguments);
  return status;
}

Status SystemError(rdmareg_reason reason, int error, const std::string& action) {
  return Error(reason, "cannot %s: %s", action.c_str(),
               std::generic_category().message(error).c_str());
}

Status WithContext(const Status& status, const std::string& context) {
  return status.ok() ? status : Status(status.reason(), context + ": " + status.message());
}

void SetLogger(Logger logger) { nccl_logger = logger; }

void Inform(const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  Log(kInformation, Format(format, arguments));
  va_end(arguments);
}

NcclResult Report(const Status& status) {
  if (status.ok()) return kSuccess;
  Log(kWarning, status.message() + " [" + status.reason_name() + "]");
  switch (status.reason()) {
    case RDMAREG_PEER:
    case RDMAREG_REMOTE_ACCESS:
    case RDMAREG_PROTOCOL:
      return kRemoteError;
    case RDMAREG_INVALID:
    case RDMAREG_RANGE:
    case RDMAREG_MISMATCH:
    case RDMAREG_VERSION:
      return kInvalidUsage;
    case RDMAREG_INTERNAL:
      return kInternalError;
    default:
      return kSystemError;
  }
}

}  // namespace rdmareg::nccl
