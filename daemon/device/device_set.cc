#include "daemon/device/device_set.h"

#include <poll.h>
#include <pthread.h>

#include <utility>

#include "absl/algorithm/container.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "daemon/device/soft/soft_source.h"
#include "daemon/device/topology.h"
#include "daemon/device/verbs/verbs_source.h"
#include "daemon/support/error.h"

namespace rdmareg {

absl::StatusOr<std::unique_ptr<DeviceSet>> DeviceSet::Open(const std::vector<std::string>& names,
                                                           bool may_be_empty) {
  RETURN_IF_ERROR(Topology::CheckEnvironment());
  std::vector<std::string> nics;
  std::vector<SoftOptions> softs;
  for (const std::string& name : names) {
    if (name == "soft" || absl::StartsWith(name, "soft:")) {
      ASSIGN_OR_RETURN(SoftOptions options, SoftOptions::Parse(name));
      softs.push_back(std::move(options));
    } else if (!absl::c_linear_search(nics, name)) {
      nics.push_back(name);
    }
  }

  Sources sources;
  if (names.empty() || !nics.empty()) sources.push_back(std::make_unique<VerbsSource>(nics));
  if (!softs.empty()) {
    ASSIGN_OR_RETURN(auto source, SoftSource::Create(softs));
    sources.push_back(std::move(source));
  }
  ASSIGN_OR_RETURN(auto set, Create(std::move(sources)));
  if (!may_be_empty) RETURN_IF_ERROR(set->CheckUsable());
  return set;
}

absl::StatusOr<std::unique_ptr<DeviceSet>> DeviceSet::Create(Sources sources) {
  ASSIGN_OR_RETURN(EventFd stop, EventFd::Create());
  return std::unique_ptr<DeviceSet>(new DeviceSet(std::move(sources), std::move(stop)));
}

DeviceSet::DeviceSet(Sources sources, EventFd stop)
    : sources_(std::move(sources)), stop_(std::move(stop)) {
  Rescan();
}

DeviceSet::~DeviceSet() { Stop(); }

void DeviceSet::Start(Listener listener) {
  thread_ = std::thread([this, listener = std::move(listener)] { Run(listener); });
}

void DeviceSet::Stop() {
  stop_.Signal();
  if (thread_.joinable()) thread_.join();
}

DeviceList DeviceSet::devices() const {
  const absl::MutexLock lock(&mu_);
  return devices_;
}

std::vector<SkippedDevice> DeviceSet::skipped() const {
  const absl::MutexLock lock(&mu_);
  return skipped_;
}

absl::Status DeviceSet::CheckUsable() const {
  const absl::MutexLock lock(&mu_);
  if (!devices_.empty()) return absl::OkStatus();
  std::string why;
  for (const SkippedDevice& device : skipped_) {
    absl::StrAppend(&why, why.empty() ? "" : "; ", device.name, ": ", device.why);
  }
  return Error(Reason::kUnavailable,
               "no usable RDMA NIC (%s). Run `rdmaregctl doctor` for the remedy, or use `--device "
               "soft` to develop without one",
               why.empty() ? "the kernel lists none" : why);
}

// Returns false when it is time to stop.
bool DeviceSet::Sleep() const {
  std::vector<pollfd> fds = {{stop_.fd(), POLLIN}};
  for (const auto& source : sources_) {
    for (const int fd : source->fds()) fds.push_back({fd, POLLIN});
  }
  for (const auto& device : devices()) {
    // The descriptor of a device that has gone reports a hang-up for ever.
    if (device->health() != Health::kFailed) fds.push_back({device->event_fd(), POLLIN});
  }
  poll(fds.data(), fds.size(), -1);
  return fds.front().revents == 0;
}

void DeviceSet::Run(const Listener& listener) {
  pthread_setname_np(pthread_self(), "device-events");
  while (Sleep()) {
    bool changed = false;
    for (const auto& source : sources_) changed |= source->Changed();
    for (const auto& device : devices()) {
      if (device->health() == Health::kFailed) continue;
      for (const DeviceEvent& event : device->TakeEvents()) listener(event);
    }
    if (!changed) continue;
    for (const DeviceEvent& event : Rescan()) listener(event);
  }
}

std::vector<DeviceEvent> DeviceSet::Rescan() {
  DeviceSource::Found now;
  for (const auto& source : sources_) {
    const DeviceSource::Found found = source->Scan();
    now.devices.insert(now.devices.end(), found.devices.begin(), found.devices.end());
    now.skipped.insert(now.skipped.end(), found.skipped.begin(), found.skipped.end());
  }

  // The events keep removed devices alive, so that none is closed under the lock.
  std::vector<DeviceEvent> events;
  const auto report = [&](DeviceEvent::Kind kind, const auto& device, const char* what) {
    events.push_back({.kind = kind, .device = device, .what = device->name() + what});
  };
  const absl::MutexLock lock(&mu_);
  for (const auto& device : devices_) {
    if (absl::c_linear_search(now.devices, device)) continue;
    device->MarkFailed();
    report(DeviceEvent::Kind::kRemoved, device, " was removed");
  }
  std::erase_if(devices_, [&](const auto& d) { return !absl::c_linear_search(now.devices, d); });
  for (const auto& device : now.devices) {
    if (absl::c_linear_search(devices_, device)) continue;
    devices_.push_back(device);
    report(DeviceEvent::Kind::kAdded, device, " has appeared");
  }
  skipped_ = std::move(now.skipped);
  return events;
}

}  // namespace rdmareg
