#include "daemon/tenant/config.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <deque>
#include <filesystem>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "daemon/support/error.h"
#include "daemon/support/file.h"
#include "daemon/tenant/config_schema.h"

namespace rdmareg {
namespace {

std::filesystem::path FolderOf(const std::string& file) {
  return std::filesystem::path(file).replace_filename("conf.d");
}

// In the order of their names. Hidden files, such as an editor's, are left out.
absl::StatusOr<std::vector<std::string>> ListFragments(const std::string& file) {
  const std::filesystem::path folder = FolderOf(file);
  std::vector<std::string> paths;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    const std::string name = entry->path().filename();
    if (name.ends_with(".toml") && !name.starts_with('.')) paths.push_back(entry->path());
  }
  if (error && error != std::errc::no_such_file_or_directory) {
    return SystemError(Reason::kInvalid, error.value(), "cannot read " + folder.string());
  }
  // Beside a file in /tmp, anybody could have made the folder.
  struct stat of_file {};
  struct stat of_folder {};
  if (!paths.empty() &&
      (stat(file.c_str(), &of_file) != 0 || lstat(folder.c_str(), &of_folder) != 0 ||
       (of_folder.st_uid != 0 && of_folder.st_uid != of_file.st_uid))) {
    return Error(Reason::kInvalid, "%s: expected it to belong to root, or to the owner of %s",
                 folder.string(), file);
  }
  if (!paths.empty() && S_ISDIR(of_folder.st_mode) && (of_folder.st_mode & S_IWOTH) != 0) {
    return Error(Reason::kInvalid, "%s: anybody may add files to it; run `chmod o-w` on it",
                 folder.string());
  }
  std::sort(paths.begin(), paths.end());
  return paths;
}

}  // namespace

absl::StatusOr<ListenAddress> ListenAddress::Parse(std::string_view text) {
  const size_t colon = text.rfind(':');
  const bool port_alone = colon == std::string_view::npos;
  std::string_view name = port_alone ? "localhost" : text.substr(0, colon);
  if (name.empty()) name = "0.0.0.0";
  const std::optional<IpAddress> host = ParseIpAddress(name == "localhost" ? "127.0.0.1" : name);
  uint32_t port = 0;
  // Debian builds the HTTP server under prometheus-cpp without IPv6.
  if (!host || !IsIpv4(*host) ||
      !absl::SimpleAtoi(std::string(port_alone ? text : text.substr(colon + 1)), &port) ||
      port > 0xffff) {
    return Error(Reason::kInvalid,
                 R"(expected a port, or an IPv4 address such as "127.0.0.1:9747", not "%s")", text);
  }
  return ListenAddress{*host, static_cast<uint16_t>(port)};
}

std::string ListenAddress::ToString() const {
  return absl::StrFormat("%s:%d", FormatIpAddress(host), port);
}

absl::StatusOr<Config> ParseConfig(std::string_view text, const std::string& file) {
  ASSIGN_OR_RETURN(const toml::table document, ParseToml(text, file));
  return ReadConfig({ConfigValue(document)});
}

absl::StatusOr<Config> LoadConfig(const std::string& path) {
  std::deque<toml::table> tables;
  std::vector<ConfigValue> documents;
  const auto read = [&](const std::string& file) -> absl::Status {
    ASSIGN_OR_RETURN(const std::string text, ReadFile(file));
    ASSIGN_OR_RETURN(toml::table table, ParseToml(text, file));
    documents.emplace_back(tables.emplace_back(std::move(table)));
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(read(path));
  ASSIGN_OR_RETURN(const std::vector<std::string> fragments, ListFragments(path));
  for (const std::string& fragment : fragments) RETURN_IF_ERROR(read(fragment));
  ASSIGN_OR_RETURN(Config config, ReadConfig(documents));
  config.files = {path};
  config.files.insert(config.files.end(), fragments.begin(), fragments.end());
  return config;
}

std::string FindDefaultConfig() {
  // One that is there but cannot be reached must be an error, and not the default policy. So must
  // fragments that have lost their main file.
  if (access(kDefaultConfigPath, F_OK) == 0 || errno != ENOENT) return kDefaultConfigPath;
  const auto fragments = ListFragments(kDefaultConfigPath);
  return fragments.ok() && fragments->empty() ? "" : kDefaultConfigPath;
}

std::vector<std::string> SplitDevices(const std::string& text) {
  if (text.starts_with("soft:")) return {text};
  std::vector<std::string> names;
  for (const absl::string_view word :
       absl::StrSplit(text, absl::ByAnyChar(", \t"), absl::SkipEmpty())) {
    // Within the brackets of a pattern, a comma is one more character of the set.
    if (!names.empty() &&
        std::ranges::count(names.back(), '[') > std::ranges::count(names.back(), ']')) {
      absl::StrAppend(&names.back(), ",", word);
    } else {
      names.emplace_back(word);
    }
  }
  return names;
}

absl::Status CheckTenantName(std::string_view name) {
  const auto plain = [](char c) {
    return absl::ascii_isalnum(c) || c == '_' || c == '-' || c == '.';
  };
  if (!name.empty() && name.size() <= 63 && absl::ascii_isalnum(name.front()) &&
      std::all_of(name.begin(), name.end(), plain)) {
    return absl::OkStatus();
  }
  return Error(Reason::kInvalid,
               "expected a tenant's name of at most 63 letters, digits, '_', '-' and '.', that "
               "starts with a letter or digit");
}

}  // namespace rdmareg
