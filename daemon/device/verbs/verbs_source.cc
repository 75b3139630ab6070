#include "daemon/device/verbs/verbs_source.h"

#include <unistd.h>

#include <cerrno>
#include <string_view>
#include <system_error>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/time/clock.h"
#include "daemon/device/sysfs.h"
#include "daemon/device/verbs/verbs_device.h"
#include "daemon/support/pattern.h"

namespace rdmareg {
namespace {

bool IsExclusion(const std::string& name) { return name.starts_with('^'); }

bool Matches(const std::string& pattern, const std::string& name) {
  return MatchesPattern(IsExclusion(pattern) ? pattern.substr(1) : pattern, name);
}

}  // namespace

VerbsSource::VerbsSource(std::vector<std::string> names, const std::string& root)
    : names_(std::move(names)),
      sysfs_(root + "/sys/class/infiniband"),
      udev_(root + "/run/udev"),
      watch_(root + "/dev") {}

bool VerbsSource::Wants(const std::string& name) const { return Selects(names_, name); }

DeviceSource::Found VerbsSource::Scan() {
  if (std::exchange(changed_, false)) AwaitUdev();
  int count = 0;
  const Verbs<ibv_device*> list(ibv_get_device_list(&count));
  const int list_error = list ? 0 : errno;
  Found found;
  if (list_error != 0 && !open_.empty()) {
    // A shortage of descriptors must not look like the removal of every NIC.
    found.devices.assign(open_.begin(), open_.end());
    return found;
  }

  std::vector<ibv_device*> listed(list.get(), list.get() + (list ? count : 0));
  // Shorter names first, so that mlx5_10 follows mlx5_9.
  absl::c_sort(listed, [](const ibv_device* a, const ibv_device* b) {
    const std::string_view first = a->name;
    const std::string_view second = b->name;
    return std::pair(first.size(), first) < std::pair(second.size(), second);
  });
  std::vector<std::shared_ptr<VerbsDevice>> open;
  for (ibv_device* const nic : listed) {
    const auto known = absl::c_find_if(open_, [&](const auto& device) {
      return device->listed_as() == nic && device->CheckAlive().ok();
    });
    if (known != open_.end()) {
      open.push_back(*known);
    } else if (!Wants(nic->name)) {
      continue;
    } else if (auto device = VerbsDevice::Open(nic); device.ok()) {
      open.push_back(*std::move(device));
    } else {
      found.skipped.push_back({nic->name, std::string(device.status().message())});
    }
  }
  open_ = std::move(open);
  found.devices.assign(open_.begin(), open_.end());
  ExplainMissing(list_error, found);
  return found;
}

// libibverbs leaves out, without a word, a NIC that has no device node or no provider.
void VerbsSource::ExplainMissing(int list_error, Found& found) const {
  const auto explain = [&](const std::string& name, const std::string& why) {
    if (absl::c_none_of(found.devices, [&](const auto& d) { return Matches(name, d->name()); }) &&
        absl::c_none_of(found.skipped, [&](const auto& s) { return Matches(name, s.name); })) {
      found.skipped.push_back({name, why});
    }
  };
  for (const std::string& name : ListDirectory(sysfs_)) {
    if (!Wants(name)) continue;
    explain(name, list_error != 0
                      ? "libibverbs cannot list devices (is the module ib_uverbs loaded?): " +
                            std::generic_category().message(list_error)
                      : "the kernel has it but libibverbs does not; install its provider "
                        "(ibverbs-providers), and check that /dev/infiniband has its node");
  }
  for (const std::string& name : names_) {
    if (!IsExclusion(name)) explain(name, "there is no such NIC; `rdma link` lists them");
  }
}

bool VerbsSource::Changed() {
  for (const std::string& name : watch_.ChangedInterfaces()) {
    const auto uses_it = [&](const Port& port) { return name.empty() || port.interface == name; };
    for (const auto& device : open_) {
      if (absl::c_any_of(device->ports(), uses_it)) device->MarkPortsStale();
    }
  }
  changed_ = watch_.DevicesChanged();
  return changed_;
}

// udev may rename a new NIC, and libibverbs keeps for good the name that it first saw.
void VerbsSource::AwaitUdev() const {
  const auto is_open = [&](const std::string& name) {
    return absl::c_any_of(open_, [&](const auto& device) { return device->name() == name; });
  };
  if (absl::c_all_of(ListDirectory(sysfs_), is_open) || access(udev_.c_str(), F_OK) != 0) return;
  const absl::Time deadline = absl::Now() + absl::Seconds(3);
  do {
    absl::SleepFor(absl::Milliseconds(100));  // It has the event no sooner than we do.
  } while (access((udev_ + "/queue").c_str(), F_OK) == 0 && absl::Now() < deadline);
}

}  // namespace rdmareg
