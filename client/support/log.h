// Debug output on standard error, if the environment has RDMAREG_LOG. Never log keys.
#ifndef RDMAREG_CLIENT_SUPPORT_LOG_H_
#define RDMAREG_CLIENT_SUPPORT_LOG_H_

#include <string_view>

#include "client/support/status.h"

namespace rdmareg::client {

bool LogEnabled();
void LogLine(std::string_view text);

}  // namespace rdmareg::client

// Takes printf's arguments, and evaluates them only if logging is on.
#define RDMAREG_LOG(...)                                                  \
  do {                                                                    \
    if (::rdmareg::client::LogEnabled()) {                                \
      ::rdmareg::client::LogLine(::rdmareg::client::Format(__VA_ARGS__)); \
    }                                                                     \
  } while (false)

#endif  // RDMAREG_CLIENT_SUPPORT_LOG_H_
