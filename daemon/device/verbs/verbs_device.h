#ifndef RDMAREG_DAEMON_DEVICE_VERBS_VERBS_DEVICE_H_
#define RDMAREG_DAEMON_DEVICE_VERBS_VERBS_DEVICE_H_

#include <memory>
#include <vector>

#include "daemon/device/device.h"
#include "daemon/device/verbs/handles.h"

namespace rdmareg {

// A NIC, through libibverbs. All brokered domains share its one context.
class VerbsDevice final : public Device {
 public:
  // The error says why the NIC cannot be used.
  static absl::StatusOr<std::shared_ptr<VerbsDevice>> Open(ibv_device* device);

  // libibverbs lists the same object for as long as the kernel has the same device.
  const ibv_device* listed_as() const { return context_->device; }

  int event_fd() const override { return context_->async_fd; }
  std::vector<DeviceEvent> TakeEvents() override;

  // Has the next TakeEvents() query the ports. Both are for the thread of the DeviceSet.
  void MarkPortsStale() { ports_stale_ = true; }

 private:
  VerbsDevice(Verbs<ibv_context> context, DeviceCaps caps, std::vector<Port> ports);

  absl::StatusOr<std::shared_ptr<Domain>> DoCreateDomain(bool exported) override;
  void Interpret(const ibv_async_event& event, std::vector<DeviceEvent>& events);
  void Update(std::vector<Port> ports, std::vector<DeviceEvent>& events);
  void Fail(std::vector<DeviceEvent>& events);

  const Verbs<ibv_context> context_;
  bool ports_stale_ = false;
};

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_DEVICE_VERBS_VERBS_DEVICE_H_
