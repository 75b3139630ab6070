// The devices that the daemon uses, kept current by a thread that sleeps until something happens.
#ifndef RDMAREG_DAEMON_DEVICE_DEVICE_SET_H_
#define RDMAREG_DAEMON_DEVICE_DEVICE_SET_H_

#include <functional>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "daemon/device/device.h"
#include "daemon/device/event_fd.h"
#include "daemon/device/source.h"

namespace rdmareg {

// Thread-safe. The accessors touch only memory.
class DeviceSet {
 public:
  // Runs on the set's thread, one event at a time, with no lock held and after the set and the
  // device show the change. All devices wait for it, so it should not enter the driver.
  using Listener = std::function<void(const DeviceEvent&)>;
  using Sources = std::vector<std::unique_ptr<DeviceSource>>;

  // `names` are the values of --device: a NIC's name, "soft" or "soft:OPTIONS". None means every
  // NIC, present or future. Unless it `may_be_empty`, it fails if none is usable, saying why and
  // what to do.
  static absl::StatusOr<std::unique_ptr<DeviceSet>> Open(const std::vector<std::string>& names,
                                                         bool may_be_empty = false);

  // Takes what the sources have, even if that is nothing.
  static absl::StatusOr<std::unique_ptr<DeviceSet>> Create(Sources sources);
  ~DeviceSet();

  // Starts the thread. Events since construction are delivered too. Call it once.
  void Start(Listener listener);
  // When it returns, the listener is not running and never will. The destructor does this too.
  void Stop();

  // In the order found. A removed device is not among them.
  DeviceList devices() const;
  std::vector<SkippedDevice> skipped() const;

  // OK if there is a device; else the cause and the remedy.
  absl::Status CheckUsable() const;

 private:
  DeviceSet(Sources sources, EventFd stop);

  bool Sleep() const;
  void Run(const Listener& listener);
  std::vector<DeviceEvent> Rescan();

  const Sources sources_;
  const EventFd stop_;
  mutable absl::Mutex mu_;
  DeviceList devices_ ABSL_GUARDED_BY(mu_);
  std::vector<SkippedDevice> skipped_ ABSL_GUARDED_BY(mu_);
  std::thread thread_;
};

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_DEVICE_DEVICE_SET_H_
