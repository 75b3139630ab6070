#include "base/printable.h"

#include <bit>
#include <cstddef>

namespace rdmareg {
namespace {

bool IsHarmless(char32_t code) {
  const bool control = code < 0x20 || (code >= 0x7f && code < 0xa0);
  const bool reorders = (code >= 0x2028 && code <= 0x202e) || (code >= 0x2066 && code <= 0x2069);
  const bool surrogate = code >= 0xd800 && code <= 0xdfff;
  return !control && !reorders && !surrogate && code <= 0x10ffff;
}

// The length of the harmless character that starts `text`, or 0.
size_t HarmlessPrefix(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text[0]);
  const size_t length = std::countl_one(lead);
  if (length == 0) return IsHarmless(lead) ? 1 : 0;
  if (length == 1 || length > 4 || length > text.size()) return 0;

  char32_t code = lead & (0x7fU >> length);
  for (const unsigned char next : text.substr(1, length - 1)) {
    if ((next & 0xc0) != 0x80) return 0;
    code = code << 6 | (next & 0x3f);
  }
  constexpr char32_t kShortestForm[] = {0, 0, 0x80, 0x800, 0x10000};
  return code >= kShortestForm[length] && IsHarmless(code) ? length : 0;
}

}  // namespace

std::string Printable(std::string_view text) {
  constexpr std::string_view kHex = "0123456789abcdef";
  std::string result;
  while (!text.empty()) {
    if (const size_t length = HarmlessPrefix(text); length > 0) {
      result += text.substr(0, length);
      text.remove_prefix(length);
    } else {
      const auto byte = static_cast<unsigned char>(text[0]);
      result += {'\\', 'x', kHex[byte >> 4], kHex[byte & 0xf]};
      text.remove_prefix(1);
    }
  }
  return result;
}

}  // namespace rdmareg
