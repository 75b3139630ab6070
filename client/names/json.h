// JSON from other hosts. The readers of manifests and model indexes throw on whatever is not as
// they expect, and ReadJson makes a failure of that.
#ifndef RDMAREG_CLIENT_NAMES_JSON_H_
#define RDMAREG_CLIENT_NAMES_JSON_H_

#include <cstdint>
#include <nlohmann/json.hpp>
#include <stdexcept>
#include <string_view>

#include "base/printable.h"
#include "client/support/status.h"

namespace rdmareg::client::names {

using Json = nlohmann::json;

inline void Expect(bool truth, const char* otherwise) {
  if (!truth) throw std::invalid_argument(otherwise);
}

// The library's own conversion would wrap a negative number, and truncate a fraction.
inline uint64_t Unsigned(const Json& value) {
  Expect(value.is_number_unsigned(), "a number is negative or is not whole");
  return value.get<uint64_t>();
}

// The library copies and prints by recursion, so depth could overflow the stack.
inline void ExpectShallow(const Json& value, int levels = 32) {
  if (!value.is_structured()) return;
  Expect(levels > 0, "it is nested too deeply");
  for (const Json& inner : value) ExpectShallow(inner, levels - 1);
}

// `read` takes the parsed text. `what` and `remedy` are for the message.
template <typename Read>
auto ReadJson(std::string_view text, const char* what, const char* remedy, Read read)
    -> decltype(read(Json())) {
  const auto damaged = [&](const std::exception& error) {
    return Fail(Reason::kInvalid, "%s is damaged (%.200s); %s", what,
                Printable(error.what()).c_str(), remedy);
  };
  try {
    Json parsed = Json::parse(text);
    ExpectShallow(parsed);
    return read(std::move(parsed));
  } catch (const Json::exception& error) {
    return damaged(error);
  } catch (const std::logic_error& error) {
    return damaged(error);
  }
}

}  // namespace rdmareg::client::names

#endif  // RDMAREG_CLIENT_NAMES_JSON_H_
