#include "daemon/ctl/doctor/pci.h"

#include <endian.h>
#include <fcntl.h>
#include <linux/pci_regs.h>

#include <algorithm>
#include <array>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "base/unique_fd.h"
#include "daemon/device/sysfs.h"
#include "daemon/device/topology.h"

namespace rdmareg::ctl {
namespace {

uint64_t Hex(absl::string_view text) {
  uint64_t value = 0;
  return absl::SimpleHexAtoi(text, &value) ? value : 0;
}

std::optional<PciDevice::Kind> KindOf(const std::string& directory) {
  constexpr uint64_t kDisplay = 0x03;
  constexpr uint64_t kAccelerator = 0x12;
  constexpr uint64_t kNvidia = 0x10de;
  constexpr uint64_t kAmd = 0x1002;
  if (Exists(directory + "/infiniband")) return PciDevice::Kind::kNic;
  const uint64_t base_class = Hex(ReadAttribute(directory + "/class").value_or("")) >> 16;
  if (base_class != kDisplay && base_class != kAccelerator) return std::nullopt;
  const uint64_t vendor = Hex(ReadAttribute(directory + "/vendor").value_or(""));
  if (vendor == kNvidia) return PciDevice::Kind::kNvidiaGpu;
  if (vendor == kAmd) return PciDevice::Kind::kAmdGpu;
  return std::nullopt;
}

}  // namespace

uint64_t PciDevice::LargestBar() const {
  uint64_t largest = 0;
  const std::string lines = ReadAttribute(directory + "/resource").value_or("");
  for (const absl::string_view line : absl::StrSplit(lines, '\n')) {
    const std::pair<absl::string_view, absl::string_view> range = absl::StrSplit(line, ' ');
    const uint64_t first = Hex(range.first);
    const uint64_t last = Hex(range.second);
    if (last > first) largest = std::max(largest, last - first + 1);
  }
  return largest;
}

std::vector<std::string> PciDevice::SwitchPorts() const {
  std::vector<std::string> bridges;
  for (std::string above = directory;;) {
    above.resize(above.rfind('/'));
    if (!CanonicalPciAddress(LinkName(above))) break;
    bridges.push_back(above);
  }
  if (!bridges.empty()) bridges.pop_back();
  return bridges;
}

std::vector<PciDevice> ListPciDevices(const std::string& root) {
  std::vector<PciDevice> devices;
  const std::string bus = root + "/sys/bus/pci/devices/";
  for (const std::string& address : ListDirectory(bus)) {
    const std::string directory = RealPath(bus + address);
    if (directory.empty()) continue;
    if (const auto kind = KindOf(directory)) devices.push_back({*kind, address, directory});
  }
  return devices;
}

std::optional<bool> RedirectsPeerTraffic(const std::string& directory) {
  std::array<uint32_t, PCI_CFG_SPACE_EXP_SIZE / 4> words{};
  const UniqueFd config(open((directory + "/config").c_str(), O_RDONLY | O_CLOEXEC));
  // Other users get the header alone.
  if (read(config.get(), words.data(), sizeof words) < PCI_CFG_SPACE_SIZE) return std::nullopt;

  // The extended capabilities are a list, which a broken device can make into a ring.
  size_t at = PCI_CFG_SPACE_SIZE / 4;
  for (size_t steps = 0; at != 0 && at + 1 < words.size() && steps < words.size(); ++steps) {
    const uint32_t header = le32toh(words[at]);
    if (PCI_EXT_CAP_ID(header) == PCI_EXT_CAP_ID_ACS) {
      const uint32_t control = le32toh(words[at + 1]) >> 16;
      return (control & (PCI_ACS_RR | PCI_ACS_CR)) != 0;
    }
    at = PCI_EXT_CAP_NEXT(header) / 4;
  }
  return false;
}

}  // namespace rdmareg::ctl
