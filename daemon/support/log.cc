#include "daemon/support/log.h"

#define SD_JOURNAL_SUPPRESS_LOCATION  // It would name this file for every entry.

#include <pthread.h>
#include <spdlog/logger.h>
#include <spdlog/sinks/base_sink.h>
#include <sys/stat.h>
#include <systemd/sd-journal.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <deque>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "base/printable.h"

namespace rdmareg {
namespace {

struct LogEntry {
  absl::Time time;
  Severity severity = Severity::kInfo;
  std::string text;
  std::vector<std::string> fields;  // "NAME=value", for the journal.
};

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

// Blocks for as long as the log's reader does.
void WriteLogEntry(const LogEntry& entry) {
  static const bool journal = StandardErrorIsJournal();
  if (!journal || !WriteToJournal(entry)) WriteToStandardError(entry);
}

std::atomic<Severity> level = Severity::kInfo;

// spdlog has a queue too, but it carries no fields, and its shutdown waits for a blocked sink.
class LogQueue {
 public:
  // Never destroyed: its thread may be blocked in a write when the process ends.
  static LogQueue& Get() {
    static auto* const queue = new LogQueue;
    return *queue;
  }

  void Post(LogEntry entry) ABSL_LOCKS_EXCLUDED(mu_) {
    {
      absl::MutexLock lock(&mu_);
      if (running_) return Enqueue(std::move(entry));
    }
    WriteLogEntry(entry);
  }

  void Start() ABSL_LOCKS_EXCLUDED(mu_) {
    absl::MutexLock lock(&mu_);
    stopping_ = false;
    if (std::exchange(running_, true)) return;
    // The thread inherits the mask, so it never takes a signal that is meant for another.
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    std::thread([this] { Run(); }).detach();
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
  }

  void Stop() ABSL_LOCKS_EXCLUDED(mu_) {
    absl::MutexLock lock(&mu_);
    stopping_ = true;
    mu_.AwaitWithTimeout(absl::Condition(
                             +[](bool* running) { return !*running; }, &running_),
                         absl::Seconds(2));
  }

  uint64_t dropped() ABSL_LOCKS_EXCLUDED(mu_) {
    absl::MutexLock lock(&mu_);
    return dropped_;
  }

 private:
  static constexpr size_t kMostBytes = 1 << 20;

  void Enqueue(LogEntry entry) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) {
    if (bytes_ >= kMostBytes) {
      ++dropped_;
      return;
    }
    bytes_ += entry.text.size();
    entries_.push_back(std::move(entry));
  }

  void Run() {
    pthread_setname_np(pthread_self(), "log");
    while (const std::optional<LogEntry> entry = Next()) WriteLogEntry(*entry);
  }

  bool HasWork() const ABSL_SHARED_LOCKS_REQUIRED(mu_) { return stopping_ || !entries_.empty(); }

  std::optional<LogEntry> Next() ABSL_LOCKS_EXCLUDED(mu_) {
    absl::MutexLock lock(&mu_);
    if (reported_ < dropped_ && bytes_ < kMostBytes / 2) {
      const uint64_t lost = dropped_ - std::exchange(reported_, dropped_);
      Enqueue({absl::Now(), Severity::kWarning,
               absl::StrCat(lost, " entries were dropped, because the log was not being read")});
    }
    mu_.Await(absl::Condition(this, &LogQueue::HasWork));
    if (entries_.empty()) {
      running_ = false;
      return std::nullopt;
    }
    LogEntry entry = std::move(entries_.front());
    entries_.pop_front();
    bytes_ -= entry.text.size();
    return entry;
  }

  absl::Mutex mu_;
  std::deque<LogEntry> entries_ ABSL_GUARDED_BY(mu_);
  size_t bytes_ ABSL_GUARDED_BY(mu_) = 0;
  uint64_t dropped_ ABSL_GUARDED_BY(mu_) = 0;
  uint64_t reported_ ABSL_GUARDED_BY(mu_) = 0;
  bool running_ ABSL_GUARDED_BY(mu_) = false;
  bool stopping_ ABSL_GUARDED_BY(mu_) = false;
};

std::string Quote(const std::string& value) {
  if (!value.empty() && value.find_first_of(" \"\\=") == std::string::npos) return value;
  return absl::StrCat("\"", absl::StrReplaceAll(value, {{"\\", "\\\\"}, {"\"", "\\\""}}), "\"");
}

}  // namespace

std::optional<Severity> ParseSeverity(std::string_view name) {
  const std::string word = absl::AsciiStrToLower(std::string(name));
  if (word == "debug") return Severity::kDebug;
  if (word == "info") return Severity::kInfo;
  if (word == "warning" || word == "warn") return Severity::kWarning;
  if (word == "error") return Severity::kError;
  return std::nullopt;
}

void SetLogLevel(Severity least) { level = least; }

void LogText(Severity severity, const std::string& text) {
  if (severity >= level) LogQueue::Get().Post({absl::Now(), severity, Printable(text)});
}

void LogAudit(std::span<const LogField> fields) {
  LogEntry entry{absl::Now(), Severity::kInfo, "audit"};
  for (const auto& [key, raw] : fields) {
    const std::string value = Printable(raw);
    absl::StrAppend(&entry.text, " ", key, "=", Quote(value));
    entry.fields.push_back(absl::StrCat("RDMAREG_", absl::AsciiStrToUpper(key), "=", value));
  }
  LogQueue::Get().Post(std::move(entry));
}

void StartBackgroundLog() { LogQueue::Get().Start(); }

void StopBackgroundLog() { LogQueue::Get().Stop(); }

uint64_t DroppedLogEntries() { return LogQueue::Get().dropped(); }

}  // namespace rdmareg
