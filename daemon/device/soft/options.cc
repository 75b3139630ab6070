#include "daemon/device/soft/options.h"

#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "daemon/device/topology.h"
#include "daemon/support/error.h"

namespace rdmareg {
namespace {

template <typename T>
absl::Status SetNumber(const std::string& text, uint64_t least, uint64_t most, T& out) {
  uint64_t value = 0;
  if (!absl::SimpleAtoi(text, &value) || value < least || value > most) {
    return Error(Reason::kInvalid, "expected a number from %d to %d", least, most);
  }
  out = static_cast<T>(value);
  return absl::OkStatus();
}

absl::Status Set(const std::string& key, const std::string& value, SoftOptions& o) {
  if (key == "max_region") return SetNumber(value, 1, UINT64_MAX, o.max_region);
  if (key == "max_regions") return SetNumber(value, 1, SoftOptions::kMostRegions, o.max_regions);
  if (key == "max_message") return SetNumber(value, 8, 1U << 31, o.max_message);
  if (key == "max_sges") return SetNumber(value, 1, 64, o.max_sges);
  if (key == "dmabuf") return SetNumber(value, 0, 1, o.dmabuf);
  if (key == "gpudirect") return SetNumber(value, 0, 1, o.gpudirect);
  if (key == "speed_mbps") return SetNumber(value, 0, UINT32_MAX, o.speed_mbps);
  if (key == "atomics") return SetNumber(value, 0, 1, o.atomics);
  if (key == "numa") return SetNumber(value, 0, 1023, o.numa);
  if (key == "mtu") {
    RETURN_IF_ERROR(SetNumber(value, 256, kMaxMtu, o.mtu));
    if (!IsMtu(o.mtu)) return Error(Reason::kInvalid, "expected a power of two");
  } else if (key == "address") {
    ASSIGN_OR_RETURN(o.address, Gid::Parse(value));
  } else if (key == "pci") {
    o.pci = CanonicalPciAddress(value).value_or("");
    if (o.pci.empty()) return Error(Reason::kInvalid, "expected an address like 0000:3b:00.0");
  } else if (key == "faults") {
    o.faults = value;
    if (value.empty()) return Error(Reason::kInvalid, "expected a directory");
  } else {
    return Error(Reason::kInvalid,
                 "there is no such option; there are max_region, max_regions, max_message, "
                 "max_sges, mtu, speed_mbps, dmabuf, gpudirect, atomics, pci, numa, address and "
                 "faults");
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<SoftOptions> SoftOptions::Parse(const std::string& spec) {
  SoftOptions options;
  const absl::string_view list = absl::StripPrefix(absl::StripPrefix(spec, "soft"), ":");
  for (const absl::string_view item : absl::StrSplit(list, ',', absl::SkipEmpty())) {
    const std::pair<std::string, std::string> pair = absl::StrSplit(item, absl::MaxSplits('=', 1));
    RETURN_IF_ERROR(WithContext(Set(pair.first, pair.second, options),
                                absl::StrFormat("option \"%s\" of the soft device", item)));
  }
  return options;
}

}  // namespace rdmareg
