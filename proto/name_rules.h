// What a name and its metadata may be. The library checks too, before it allocates anything.
#ifndef RDMAREG_PROTO_NAME_RULES_H_
#define RDMAREG_PROTO_NAME_RULES_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace rdmareg::proto {

inline constexpr size_t kMaxNameBytes = 255;
inline constexpr size_t kMaxNameMetadataBytes = 4096;
inline constexpr size_t kMaxNameParts = 64;
inline constexpr uint64_t kMaxRevision = INT64_MAX;
inline constexpr uint64_t kNoTimeLimitMs = INT64_MAX;

// Each returns the cause and the remedy, or "" if nothing is wrong.

inline std::string FaultOfName(std::string_view name) {
  const auto alphanumeric = [](char c) {
    return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9');
  };
  const auto allowed = [&](char c) {
    return alphanumeric(c) || std::string_view("._-/:@+=").find(c) != std::string_view::npos;
  };
  if (name.empty() || name.size() > kMaxNameBytes) {
    return "the name has " + std::to_string(name.size()) + " bytes; give it 1 to " +
           std::to_string(kMaxNameBytes);
  }
  if (alphanumeric(name.front()) && std::all_of(name.begin(), name.end(), allowed)) return "";
  return "the name is malformed; use ASCII letters, digits and, after the first, any of ._-/:@+=";
}

inline std::string FaultOfMetadata(size_t bytes) {
  if (bytes <= kMaxNameMetadataBytes) return "";
  return "the metadata has " + std::to_string(bytes) + " bytes, over the limit of " +
         std::to_string(kMaxNameMetadataBytes) + "; put more than that in the buffer";
}

inline std::string IncompleteName(const std::string& name) {
  return name +
         " is incomplete: an update did not finish, so it may mix two versions; replace it, pull "
         "into it, or update it with `rewrite` and write all of it";
}

}  // namespace rdmareg::proto

#endif  // RDMAREG_PROTO_NAME_RULES_H_
