#include "daemon/session/host.h"

#include <malloc.h>

#include <optional>
#include <vector>

#include "absl/time/clock.h"
#include "daemon/session/client.h"
#include "daemon/support/log.h"

namespace rdmareg {
namespace {

// Nothing for an event that concerns one endpoint.
std::optional<Event::Kind> KindForClients(DeviceEvent::Kind kind) {
  switch (kind) {
    case DeviceEvent::Kind::kPortUp:
      return Event::Kind::kPortUp;
    case DeviceEvent::Kind::kPortDown:
      return Event::Kind::kPortDown;
    case DeviceEvent::Kind::kAddressChange:
      return Event::Kind::kGidChanged;
    case DeviceEvent::Kind::kFatal:
      return Event::Kind::kDeviceFailed;
    case DeviceEvent::Kind::kAdded:
      return Event::Kind::kDeviceAdded;
    case DeviceEvent::Kind::kRemoved:
      return Event::Kind::kDeviceRemoved;
    case DeviceEvent::Kind::kQueuePairError:
      break;
  }
  return std::nullopt;
}

}  // namespace

void HandleDeviceEvent(Host& host, const DeviceEvent& event) {
  host.transfers.OnDeviceEvent(event);
  const std::optional<Event::Kind> kind = KindForClients(event.kind);
  if (!kind) return;
  const bool lost = kind == Event::Kind::kDeviceFailed || kind == Event::Kind::kDeviceRemoved;
  LogText(lost || kind == Event::Kind::kPortDown ? Severity::kWarning : Severity::kInfo,
          event.what);

  for (const std::shared_ptr<Client>& client : host.clients.All()) {
    if (lost) client->tenant().workers().PostRelease([client] { client->domains().DropFailed(); });
    if (!client->tenant().policy()->AllowsDevice(event.device->name())) continue;
    client->events().Post(
        {.kind = *kind, .device = event.device->name(), .port = event.port, .message = event.what});
  }
  if (!lost) return;
  for (const std::shared_ptr<TenantState>& state : host.tenants.All()) {
    state->tenant->workers().PostRelease(
        [state, event] { state->regions->LoseDevice(*event.device, event.what); });
  }
}

void TrimHeapSoon(Host& host) {
  if (host.trim_pending.exchange(true)) return;
  host.loop.Post([&host] {
    host.loop.After(std::chrono::milliseconds(500), [&host] {
      Workers().Post([&host] {
        host.trim_pending = false;
        malloc_trim(0);
      });
    });
  });
}

}  // namespace rdmareg
