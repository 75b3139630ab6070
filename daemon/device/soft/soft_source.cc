#include "daemon/device/soft/soft_source.h"

#include <sys/inotify.h>

#include <array>
#include <cerrno>

#include "absl/strings/str_cat.h"
#include "daemon/device/sysfs.h"
#include "daemon/support/error.h"

namespace rdmareg {

absl::StatusOr<std::unique_ptr<SoftSource>> SoftSource::Create(
    const std::vector<SoftOptions>& options) {
  std::unique_ptr<SoftSource> source(new SoftSource);
  UniqueFd& inotify = source->inotify_;
  for (const SoftOptions& each : options) {
    source->slots_.push_back({absl::StrCat("soft", source->slots_.size()), each});
    if (each.faults.empty()) continue;
    if (!inotify) inotify.Reset(inotify_init1(IN_CLOEXEC | IN_NONBLOCK));
    if (!inotify || inotify_add_watch(inotify.get(), each.faults.c_str(),
                                      IN_ONLYDIR | IN_CREATE | IN_DELETE | IN_MOVE) < 0) {
      const int error = errno;
      return SystemError(Reason::kInvalid, error,
                         "cannot watch the soft device's faults directory " + each.faults);
    }
  }
  return source;
}

bool SoftSource::Slot::Has(const char* fault) const {
  return !options.faults.empty() && Exists(absl::StrCat(options.faults, "/", fault));
}

DeviceSource::Found SoftSource::Scan() {
  Found found;
  for (Slot& slot : slots_) {
    if (slot.Has("removed")) {
      if (slot.device) slot.device->Break();
      slot.device = nullptr;
      found.skipped.push_back({slot.name, "its faults directory has the file \"removed\""});
      continue;
    }
    if (!slot.device) {
      auto made = SoftDevice::Create(slot.name, slot.options);
      if (!made.ok()) {
        found.skipped.push_back({slot.name, std::string(made.status().message())});
        continue;
      }
      slot.device = *std::move(made);
    }
    if (!slot.options.faults.empty()) slot.device->SetLink(!slot.Has("link_down"));
    if (slot.Has("fatal")) slot.device->Break();
    found.devices.push_back(slot.device);
  }
  return found;
}

bool SoftSource::Changed() {
  std::array<char, 4096> events{};
  bool changed = false;
  while (inotify_ && read(inotify_.get(), events.data(), events.size()) > 0) changed = true;
  return changed;
}

}  // namespace rdmareg
