// Reads the small files and links of /sys and /proc.
#ifndef RDMAREG_DAEMON_DEVICE_SYSFS_H_
#define RDMAREG_DAEMON_DEVICE_SYSFS_H_

#include <optional>
#include <string>
#include <vector>

namespace rdmareg {

// The first 64 KiB, without white space at the end.
std::optional<std::string> ReadAttribute(const std::string& path);

// Where `path` leads, or empty.
std::string RealPath(const std::string& path);
// The last part of that.
std::string LinkName(const std::string& path);

// Sorted, and empty if it cannot be read.
std::vector<std::string> ListDirectory(const std::string& path);

bool Exists(const std::string& path);

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_DEVICE_SYSFS_H_
