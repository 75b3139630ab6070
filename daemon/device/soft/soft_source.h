#ifndef RDMAREG_DAEMON_DEVICE_SOFT_SOFT_SOURCE_H_
#define RDMAREG_DAEMON_DEVICE_SOFT_SOFT_SOURCE_H_

#include <memory>
#include <string>
#include <vector>

#include "base/unique_fd.h"
#include "daemon/device/soft/soft_device.h"
#include "daemon/device/source.h"

namespace rdmareg {

// Makes soft0, soft1 and so on. It watches each one's `faults` directory for the files "link_down",
// "fatal" and "removed". Deleting "removed" brings a new device of the same name.
class SoftSource final : public DeviceSource {
 public:
  static absl::StatusOr<std::unique_ptr<SoftSource>> Create(
      const std::vector<SoftOptions>& options);

  Found Scan() override;
  std::vector<int> fds() const override { return {inotify_.get()}; }
  bool Changed() override;

 private:
  struct Slot {
    bool Has(const char* fault) const;

    std::string name;
    SoftOptions options;
    std::shared_ptr<SoftDevice> device;
  };

  SoftSource() = default;

  std::vector<Slot> slots_;
  UniqueFd inotify_;  // Only if there is a directory to watch.
};

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_DEVICE_SOFT_SOFT_SOURCE_H_
