#ifndef RDMAREG_DAEMON_DEVICE_VERBS_VERBS_SOURCE_H_
#define RDMAREG_DAEMON_DEVICE_VERBS_VERBS_SOURCE_H_

#include <memory>
#include <string>
#include <vector>

#include "daemon/device/source.h"
#include "daemon/device/verbs/host_watch.h"

namespace rdmareg {

class VerbsDevice;

// The host's NICs. Each scan tries again those that were skipped or have failed.
class VerbsSource final : public DeviceSource {
 public:
  // No `names` means all, and "^NAME" leaves one out. `root` is the directory that has "dev" and
  // "sys".
  explicit VerbsSource(std::vector<std::string> names, const std::string& root = "");

  Found Scan() override;
  std::vector<int> fds() const override { return watch_.fds(); }
  bool Changed() override;

 private:
  bool Wants(const std::string& name) const;
  void AwaitUdev() const;
  void ExplainMissing(int list_error, Found& found) const;

  const std::vector<std::string> names_;
  const std::string sysfs_;
  const std::string udev_;
  HostWatch watch_;
  bool changed_ = false;  // Since the last scan.
  std::vector<std::shared_ptr<VerbsDevice>> open_;
};

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_DEVICE_VERBS_VERBS_SOURCE_H_
