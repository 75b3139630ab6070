#include "client/support/log.h"

#include <unistd.h>

#include <cstdlib>
#include <ctime>
#include <string>

#include "base/printable.h"

namespace rdmareg::client {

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
