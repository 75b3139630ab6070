#include "daemon/support/log.h"

#include <spdlog/spdlog.h>

#include "base/printable.h"

namespace rdmareg {

void LogText(Severity severity, const std::string& text) {
  constexpr spdlog::level::level_enum kLevels[] = {spdlog::level::debug, spdlog::level::info,
                                                   spdlog::level::warn, spdlog::level::err};
  const std::string line = Printable(text);
  spdlog::default_logger_raw()->log(kLevels[static_cast<int>(severity)],
                                    spdlog::string_view_t(line));
}

}  // namespace rdmareg
