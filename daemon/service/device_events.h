#ifndef RDMAREG_DAEMON_SERVICE_DEVICE_EVENTS_H_
#define RDMAREG_DAEMON_SERVICE_DEVICE_EVENTS_H_

#include "daemon/device/device.h"
#include "daemon/service/host.h"

namespace rdmareg {

// Logs the event and tells the clients that may use its device. If the device is lost, each
// tenant's workers revoke its regions there. Never blocks.
void HandleDeviceEvent(Host& host, const DeviceEvent& event);

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_SERVICE_DEVICE_EVENTS_H_
