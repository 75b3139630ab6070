// Sizes and durations as people write them. Case, and space before a unit, do not matter.
#ifndef RDMAREG_DAEMON_SUPPORT_UNITS_H_
#define RDMAREG_DAEMON_SUPPORT_UNITS_H_

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace rdmareg {

// "4096", "16GiB", "16 gib", "1.5T". As in Kubernetes, Ki and KiB are 1,024 bytes, and KB is 1,000.
// A bare K is 1,024, as in systemd. A fraction of a byte is dropped.
absl::StatusOr<uint64_t> ParseSize(std::string_view text);

// Bytes a second, from "2GB/s", "512 MiB", "25Gbit/s", "25 Gb/s" or "25Gbps". Here the case of the
// B does matter, and what could be bits or bytes, such as "25G" or "25gb", is refused.
absl::StatusOr<uint64_t> ParseRate(std::string_view text);

// "10m", "1.5 hours", "1h30m", "250ms". A bare number is seconds.
absl::StatusOr<absl::Duration> ParseDuration(std::string_view text);

// "512 B", "16 GiB", "1.5 MiB": rounded, for people.
std::string FormatSize(uint64_t bytes);

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_SUPPORT_UNITS_H_
