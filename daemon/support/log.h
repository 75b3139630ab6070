// The daemon's log. It goes to spdlog, whose headers stay out of every other file this way.
#ifndef RDMAREG_DAEMON_SUPPORT_LOG_H_
#define RDMAREG_DAEMON_SUPPORT_LOG_H_

#include <string>

#include "absl/strings/str_format.h"

namespace rdmareg {

enum class Severity { kDebug, kInfo, kWarning, kError };

// Thread-safe. Escapes whatever could forge a line or drive a terminal. Never pass keys or tokens.
void LogText(Severity severity, const std::string& text);

template <typename... Args>
void Log(Severity severity, const absl::FormatSpec<Args...>& format, const Args&... args) {
  LogText(severity, absl::StrFormat(format, args...));
}

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_SUPPORT_LOG_H_
