#include "daemon/support/log_sink.h"

#define SD_JOURNAL_SUPPRESS_LOCATION  // It would name this file for every entry.

#include <spdlog/logger.h>
#include <spdlog/sinks/base_sink.h>
#include <sys/stat.h>
#include <systemd/sd-journal.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <mutex>

#include "absl/strings/str_cat.h"

namespace rdmareg {
namespace {

// spdlog's own sinks go through stdio, where a blocked writer holds a lock that exit() can want.
class StandardErrorSink : public spdlog::sinks::base_sink<std::mutex> {
  void sink_it_(const spdlog::details::log_msg& message) override {
    spdlog::memory_buf_t line;
    formatter_->format(message, line);
    for (std::string_view rest(line.data(), line.size()); !rest.empty();) {
      const ssize_t written = write(STDERR_FILENO, rest.data(), rest.size());
      if (written < 0 && errno != EINTR) return;
      if (written > 0) rest.remove_prefix(written);
    }
  }
  void flush_() override {}
};

void WriteToStandardError(const LogEntry& entry) {
  static auto* const logger = [] {
    auto* const made = new spdlog::logger("rdmaregd", std::make_shared<StandardErrorSink>());
    made->set_level(spdlog::level::trace);
    made->set_pattern("%Y-%m-%dT%H:%M:%S.%eZ %l %v", spdlog::pattern_time_type::utc);
    return made;
  }();
  constexpr spdlog::level::level_enum kLevels[] = {spdlog::level::debug, spdlog::level::info,
                                                   spdlog::level::warn, spdlog::level::err};
  logger->log(absl::ToChronoTime(entry.time), {}, kLevels[static_cast<int>(entry.severity)],
              entry.text);
}

// The variable is inherited, so it counts only if it describes our own standard error.
bool StandardErrorIsJournal() {
  const char* const stream = secure_getenv("JOURNAL_STREAM");
  struct stat about {};
  return stream != nullptr && fstat(STDERR_FILENO, &about) == 0 &&
         stream == absl::StrCat(about.st_dev, ":", about.st_ino);
}

bool WriteToJournal(const LogEntry& entry) {
  constexpr int kPriorities[] = {LOG_DEBUG, LOG_INFO, LOG_WARNING, LOG_ERR};
  std::vector<std::string> fields = entry.fields;
  fields.push_back("MESSAGE=" + entry.text);
  fields.push_back(absl::StrCat("PRIORITY=", kPriorities[static_cast<int>(entry.severity)]));
  std::vector<iovec> parts;
  parts.reserve(fields.size());
  for (std::string& field : fields) parts.push_back({field.data(), field.size()});
  return sd_journal_sendv(parts.data(), static_cast<int>(parts.size())) == 0;
}

}  // namespace

void WriteLogEntry(const LogEntry& entry) {
  static const bool journal = StandardErrorIsJournal();
  if (!journal || !WriteToJournal(entry)) WriteToStandardError(entry);
}

}  // namespace rdmareg
