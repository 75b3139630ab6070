// Small files, whole. Both functions may block.
#ifndef RDMAREG_DAEMON_SUPPORT_FILE_H_
#define RDMAREG_DAEMON_SUPPORT_FILE_H_

#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace rdmareg {

absl::StatusOr<std::string> ReadFile(const std::string& path);

// A crash at any moment leaves either the old contents or the new. Only the owner may read them.
absl::Status ReplaceFile(const std::string& path, std::string_view contents);

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_SUPPORT_FILE_H_
