#ifndef RDMAREG_DAEMON_SUPPORT_LOG_SINK_H_
#define RDMAREG_DAEMON_SUPPORT_LOG_SINK_H_

#include <string>
#include <vector>

#include "absl/time/time.h"
#include "daemon/support/log.h"

namespace rdmareg {

struct LogEntry {
  absl::Time time;
  Severity severity = Severity::kInfo;
  std::string text;
  std::vector<std::string> fields;  // "NAME=value", for the journal.
};

// Thread-safe. Blocks for as long as the log's reader does.
void WriteLogEntry(const LogEntry& entry);

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_SUPPORT_LOG_SINK_H_
