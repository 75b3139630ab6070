// What subcommands print: text for people, or JSON for programs.
#ifndef RDMAREG_DAEMON_CTL_OUTPUT_H_
#define RDMAREG_DAEMON_CTL_OUTPUT_H_

#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "daemon/ctl/command.h"
#include "google/protobuf/message.h"

namespace rdmareg::ctl {

// Rises only if a key is removed or changes its meaning.
inline constexpr int kJsonFormat = 1;

void Print(std::string_view text);

// An object, on one line, with "format" as its first key.
void PrintJson(const nlohmann::ordered_json& object);
// Every field, under its name in the .proto file. Unlike in protobuf's own JSON, 64-bit integers
// are numbers. The exceptions are fixed64, which is hexadecimal text, and "no limit", which is
// null.
void PrintJson(const google::protobuf::Message& message);

// An object with "ok": false and the `error`, unless a report with its own "ok" has been printed.
void PrintJsonFailure(const absl::Status& failure);

// Prints an answer as JSON if that was asked for, and else as the text that `render` makes of it.
template <typename Response, typename Render>
absl::Status Show(const Context& context, const absl::StatusOr<Response>& answer, Render render) {
  if (!answer.ok()) return answer.status();
  context.json ? PrintJson(*answer) : Print(render(*answer));
  return absl::OkStatus();
}

std::string FormatAge(uint64_t seconds);                     // "42s", "3h07m"
std::string Count(uint64_t count, const std::string& noun);  // "1 region", "2 regions"
// An amount of one of the resources that quotas count: "1.5 GiB", "12" or "unlimited".
std::string FormatAmount(std::string_view resource, uint64_t amount);

}  // namespace rdmareg::ctl

#endif  // RDMAREG_DAEMON_CTL_OUTPUT_H_
