#include "daemon/support/log.h"

#include <pthread.h>

#include <atomic>
#include <csignal>
#include <deque>
#include <thread>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"
#include "base/printable.h"
#include "daemon/support/log_sink.h"

namespace rdmareg {
namespace {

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
