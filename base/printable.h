#ifndef RDMAREG_BASE_PRINTABLE_H_
#define RDMAREG_BASE_PRINTABLE_H_

#include <string>
#include <string_view>

namespace rdmareg {

// Returns `text` as valid UTF-8 that is safe in a log line, a terminal and a protobuf string.
// Control characters, direction overrides and malformed bytes become \xNN. Idempotent.
std::string Printable(std::string_view text);

}  // namespace rdmareg

#endif  // RDMAREG_BASE_PRINTABLE_H_
