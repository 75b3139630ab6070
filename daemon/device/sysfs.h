// Reads the small files and links of /sys and /proc.
#ifndef RDMAREG_DAEMON_DEVICE_SYSFS_H_
#define RDMAREG_DAEMON_DEVICE_SYSFS_H_

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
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

std::string PciAddress(uint32_t domain, uint32_t bus, uint32_t device, uint32_t function);
// "0000:3b:00.0" from any usual spelling, such as CUDA's "00000000:3B:00.0" or "3b:00.0".
std::optional<std::string> CanonicalPciAddress(std::string_view text);

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_DEVICE_SYSFS_H_
