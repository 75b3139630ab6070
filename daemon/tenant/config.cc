#include "daemon/tenant/config.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "daemon/support/error.h"
#include "daemon/support/file.h"
#include "daemon/tenant/config_schema.h"

namespace rdmareg {

absl::StatusOr<ListenAddress> ListenAddress::Parse(std::string_view text) {
  const size_t colon = text.rfind(':');
  const bool port_alone = colon == std::string_view::npos;
  const std::string_view name = port_alone ? "localhost" : text.substr(0, colon);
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
  return ReadConfig(ConfigValue(document));
}

absl::StatusOr<Config> LoadConfig(const std::string& path) {
  ASSIGN_OR_RETURN(const std::string text, ReadFile(path));
  return ParseConfig(text, path);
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
