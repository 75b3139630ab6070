#include "daemon/device/sysfs.h"

#include <dirent.h>
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>
#include <cstdlib>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "base/unique_fd.h"

namespace rdmareg {

std::optional<std::string> ReadAttribute(const std::string& path) {
  const UniqueFd fd(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  if (!fd) return std::nullopt;
  std::string text;
  std::array<char, 4096> chunk{};
  while (text.size() < 16 * chunk.size()) {
    const ssize_t size = read(fd.get(), chunk.data(), chunk.size());
    if (size < 0) return std::nullopt;
    if (size == 0) break;
    text.append(chunk.data(), size);
  }
  absl::StripTrailingAsciiWhitespace(&text);
  return text;
}

std::string RealPath(const std::string& path) {
  std::array<char, PATH_MAX> resolved{};
  return realpath(path.c_str(), resolved.data()) == nullptr ? "" : resolved.data();
}

std::string LinkName(const std::string& path) {
  const std::string target = RealPath(path);
  return target.substr(target.rfind('/') + 1);
}

std::vector<std::string> ListDirectory(const std::string& path) {
  std::vector<std::string> names;
  DIR* const directory = opendir(path.c_str());
  if (directory == nullptr) return names;
  // NOLINTNEXTLINE(concurrency-mt-unsafe): no other thread has this stream.
  while (const dirent* entry = readdir(directory)) {
    if (entry->d_name[0] != '.') names.emplace_back(entry->d_name);
  }
  closedir(directory);
  std::sort(names.begin(), names.end());
  return names;
}

bool Exists(const std::string& path) { return access(path.c_str(), F_OK) == 0; }

std::string PciAddress(uint32_t domain, uint32_t bus, uint32_t device, uint32_t function) {
  return absl::StrFormat("%04x:%02x:%02x.%x", domain, bus, device, function);
}

std::optional<std::string> CanonicalPciAddress(std::string_view text) {
  std::vector<uint32_t> n;
  for (const absl::string_view part :
       absl::StrSplit(absl::string_view(text.data(), text.size()), absl::ByAnyChar(":."))) {
    if (!std::all_of(part.begin(), part.end(), absl::ascii_isxdigit) ||
        !absl::SimpleHexAtoi(part, &n.emplace_back())) {
      return std::nullopt;
    }
  }
  if (n.size() == 3) n.insert(n.begin(), 0);
  if (n.size() != 4 || n[1] > 0xff || n[2] > 0x1f || n[3] > 7) return std::nullopt;
  return PciAddress(n[0], n[1], n[2], n[3]);
}

}  // namespace rdmareg
