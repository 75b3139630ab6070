#include "daemon/support/subnet.h"

#include <arpa/inet.h>

#include <algorithm>

#include "absl/strings/numbers.h"

namespace rdmareg {
namespace {

constexpr std::array<uint8_t, 12> kIpv4Prefix = {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff};
constexpr int kIpv4PrefixBits = 96;
constexpr int kAllBits = 128;

}  // namespace

std::optional<IpAddress> ParseIpAddress(std::string_view text) {
  if (text.find('\0') != std::string_view::npos) return std::nullopt;
  const std::string terminated(text);
  IpAddress address{};
  if (inet_pton(AF_INET6, terminated.c_str(), address.data()) == 1) return address;
  std::copy(kIpv4Prefix.begin(), kIpv4Prefix.end(), address.begin());
  if (inet_pton(AF_INET, terminated.c_str(), &address[kIpv4Prefix.size()]) == 1) return address;
  return std::nullopt;
}

bool IsIpv4(const IpAddress& address) {
  return std::equal(kIpv4Prefix.begin(), kIpv4Prefix.end(), address.begin());
}

std::string FormatIpAddress(const IpAddress& address) {
  char text[INET6_ADDRSTRLEN];
  return IsIpv4(address) ? inet_ntop(AF_INET, &address[kIpv4Prefix.size()], text, sizeof text)
                         : inet_ntop(AF_INET6, address.data(), text, sizeof text);
}

std::optional<Subnet> Subnet::Parse(std::string_view text) {
  const size_t slash = text.find('/');
  const std::string_view address = text.substr(0, slash);
  const std::optional<IpAddress> base = ParseIpAddress(address);
  if (!base) return std::nullopt;
  if (slash == std::string_view::npos) return Subnet{*base, kAllBits};

  const int implied = address.find(':') == std::string_view::npos ? kIpv4PrefixBits : 0;
  int bits = 0;
  if (!absl::SimpleAtoi(std::string(text.substr(slash + 1)), &bits) || bits < 0 ||
      bits > kAllBits - implied) {
    return std::nullopt;
  }
  return Subnet{*base, implied + bits};
}

bool Subnet::Contains(const IpAddress& address) const {
  const int whole = prefix_bits / 8;
  const int rest = prefix_bits % 8;
  return std::equal(base.begin(), base.begin() + whole, address.begin()) &&
         (rest == 0 || (base[whole] ^ address[whole]) >> (8 - rest) == 0);
}

std::string Subnet::ToString() const {
  const int implied = IsIpv4(base) ? kIpv4PrefixBits : 0;
  return FormatIpAddress(base) + "/" + std::to_string(prefix_bits - implied);
}

}  // namespace rdmareg
