// Sizes, durations, subnets, and the escaping of users' text.
#include <algorithm>

#include "base/printable.h"
#include "daemon/support/subnet.h"
#include "daemon/support/units.h"
#include "tests/fuzz/fuzz.h"

using namespace rdmareg;  // NOLINT(google-build-using-namespace)

void Fuzz(FuzzedDataProvider& input) {
  const std::string text = input.ConsumeRemainingBytesAsString();

  if (const auto size = ParseSize(text); size.ok()) {
    REQUIRE(ParseSize(std::to_string(*size)).value_or(~*size) == *size);
    REQUIRE(!FormatSize(*size).empty());
  }
  if (const auto duration = ParseDuration(text); duration.ok()) {
    REQUIRE(*duration >= absl::ZeroDuration() && *duration < absl::InfiniteDuration());
  }
  if (const auto subnet = Subnet::Parse(text)) {
    REQUIRE(subnet->Contains(subnet->base));
    REQUIRE(Subnet::Parse(subnet->ToString()) == subnet);
  }

  const std::string printable = Printable(text);
  REQUIRE(Printable(printable) == printable);
  REQUIRE(
      std::none_of(printable.begin(), printable.end(), [](unsigned char c) { return c < ' '; }));
}
