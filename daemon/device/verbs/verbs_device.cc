#include "daemon/device/verbs/verbs_device.h"

#include <cerrno>
#include <utility>

#include "absl/strings/str_cat.h"
#include "daemon/device/verbs/query.h"
#include "daemon/device/verbs/verbs_domain.h"
#include "daemon/support/error.h"

namespace rdmareg {
namespace {

const char* QueuePairErrorText(ibv_event_type type) {
  switch (type) {
    case IBV_EVENT_QP_ACCESS_ERR:
      return " refused a peer's key, range or access, which ends the connection";
    case IBV_EVENT_QP_REQ_ERR:
      return " refused a peer's invalid request, which ends the connection";
    case IBV_EVENT_QP_FATAL:
      return " reports a fatal error of the queue pair";
    default:
      return nullptr;
  }
}

}  // namespace

absl::StatusOr<std::shared_ptr<VerbsDevice>> VerbsDevice::Open(ibv_device* device) {
  if (device->transport_type == IBV_TRANSPORT_IWARP) {
    return Error(Reason::kUnsupported,
                 "iWARP connects only through its connection manager; use RoCE or InfiniBand");
  }
  if (device->transport_type != IBV_TRANSPORT_IB) {
    return Error(Reason::kUnsupported, "it has no RC queue pairs; use RoCE or InfiniBand");
  }
  ASSIGN_OR_RETURN(Verbs<ibv_context> context, OpenContext(device));
  if (const int error = SetNonBlocking(context->async_fd); error != 0) {
    return SystemError(Reason::kDevice, error, "cannot follow the device's events");
  }
  ASSIGN_OR_RETURN(DeviceCaps caps, QueryCaps(context.get()));
  ASSIGN_OR_RETURN(std::vector<Port> ports, QueryPorts(context.get()));
  return std::shared_ptr<VerbsDevice>(
      new VerbsDevice(std::move(context), std::move(caps), std::move(ports)));
}

VerbsDevice::VerbsDevice(Verbs<ibv_context> context, DeviceCaps caps, std::vector<Port> ports)
    : Device(context->device->name, std::move(caps), std::move(ports)),
      context_(std::move(context)) {}

absl::StatusOr<std::shared_ptr<Domain>> VerbsDevice::DoCreateDomain(bool exported) {
  Verbs<ibv_context> own;
  if (exported) {
    ASSIGN_OR_RETURN(own, OpenContext(context_->device));
  }
  ASSIGN_OR_RETURN(Verbs<ibv_pd> pd, AllocatePd(exported ? own.get() : context_.get()));
  return std::make_shared<VerbsDomain>(shared_from_this(), std::move(own), std::move(pd));
}

std::vector<DeviceEvent> VerbsDevice::TakeEvents() {
  std::vector<DeviceEvent> events;
  while (CheckAlive().ok()) {
    ibv_async_event event{};
    if (ibv_get_async_event(context_.get(), &event) != 0) {
      if (errno != EAGAIN && errno != EINTR) Fail(events);
      break;
    }
    Interpret(event, events);
    // Destroying a queue pair waits for this, which is what makes it safe to look at above.
    ibv_ack_async_event(&event);
  }
  if (ports_stale_) {
    const auto call = Watch();
    // We can hear of a new MTU before rxe does. It then gives the old one, but not until the
    // interface has finished changing, so a second answer is right.
    QueryPorts(context_.get()).IgnoreError();
    // A failure leaves them stale. If the device is going away, an event will say so.
    if (auto now = QueryPorts(context_.get()); now.ok()) {
      ports_stale_ = false;
      Update(*std::move(now), events);
    }
  }
  return events;
}

void VerbsDevice::Interpret(const ibv_async_event& event, std::vector<DeviceEvent>& events) {
  if (const char* text = QueuePairErrorText(event.event_type)) {
    events.push_back({.kind = DeviceEvent::Kind::kQueuePairError,
                      .device = shared_from_this(),
                      .queue_pair_tag = reinterpret_cast<uintptr_t>(event.element.qp->qp_context),
                      .refusal = event.event_type != IBV_EVENT_QP_FATAL,
                      .what = name() + text});
    return;
  }
  switch (event.event_type) {
    case IBV_EVENT_DEVICE_FATAL:
      Fail(events);
      break;
    case IBV_EVENT_PORT_ERR: {
      // A link that is up again by the time we look has still been down.
      std::vector<Port> then = ports();
      for (Port& port : then) port.active &= port.number != event.element.port_num;
      Update(std::move(then), events);
      MarkPortsStale();
      break;
    }
    case IBV_EVENT_PORT_ACTIVE:
    case IBV_EVENT_GID_CHANGE:
    case IBV_EVENT_LID_CHANGE:
    case IBV_EVENT_PKEY_CHANGE:
    case IBV_EVENT_SM_CHANGE:
    case IBV_EVENT_CLIENT_REREGISTER:
      MarkPortsStale();
      break;
    default:
      break;
  }
}

void VerbsDevice::Update(std::vector<Port> ports, std::vector<DeviceEvent>& events) {
  for (DeviceEvent& event : UpdatePorts(std::move(ports))) events.push_back(std::move(event));
}

void VerbsDevice::Fail(std::vector<DeviceEvent>& events) {
  MarkFailed();
  events.push_back({.kind = DeviceEvent::Kind::kFatal,
                    .device = shared_from_this(),
                    .what = name() + " has had a fatal error or is being removed"});
}

}  // namespace rdmareg
