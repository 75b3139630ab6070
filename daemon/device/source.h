#ifndef RDMAREG_DAEMON_DEVICE_SOURCE_H_
#define RDMAREG_DAEMON_DEVICE_SOURCE_H_

#include <string>
#include <vector>

#include "daemon/device/device.h"

namespace rdmareg {

struct SkippedDevice {
  std::string name;
  std::string why;
};

// Where a DeviceSet gets devices of one kind. One thread calls it at a time.
class DeviceSource {
 public:
  struct Found {
    DeviceList devices;
    std::vector<SkippedDevice> skipped;
  };

  virtual ~DeviceSource() = default;

  // All that there is now. A device that is still there is the same object as last time.
  virtual Found Scan() = 0;

  // When one of fds() is readable, Changed() drains them and says whether a scan is due.
  virtual std::vector<int> fds() const = 0;
  virtual bool Changed() = 0;
};

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_DEVICE_SOURCE_H_
