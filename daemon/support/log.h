// The daemon's log: standard error through spdlog, or the journal if that is where standard error
// leads. Thread-safe.
#ifndef RDMAREG_DAEMON_SUPPORT_LOG_H_
#define RDMAREG_DAEMON_SUPPORT_LOG_H_

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "absl/strings/str_format.h"

namespace rdmareg {

enum class Severity { kDebug, kInfo, kWarning, kError };

std::optional<Severity> ParseSeverity(std::string_view name);
// Lesser entries are dropped, except those of the audit log.
void SetLogLevel(Severity least);

// Escapes whatever could forge a line or drive a terminal. Never pass keys or tokens.
void LogText(Severity severity, const std::string& text);

template <typename... Args>
void Log(Severity severity, const absl::FormatSpec<Args...>& format, const Args&... args) {
  LogText(severity, absl::StrFormat(format, args...));
}

// Writes `audit key=value key="other value"`. The journal also gets each as the field RDMAREG_KEY.
using LogField = std::pair<const char*, std::string>;
void LogAudit(std::span<const LogField> fields);

// Between these two a thread does the writing, so a reader that stops reading stalls nobody else.
// What then overflows the queue is dropped and counted. Stopping waits briefly for the rest.
void StartBackgroundLog();
void StopBackgroundLog();
uint64_t DroppedLogEntries();

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_SUPPORT_LOG_H_
