// The C ABI: connections, the cache and events.
#include "client/client.h"

#include <vector>

#include "client/abi/guard.h"

namespace rdmareg::client {

extern "C" {

rdmareg_reason rdmareg_connect(const rdmareg_connect_options* options, rdmareg_client** client) {
  return Guard([&]() -> Status {
    RDMAREG_TRY(NotNull(client, "client"));
    *client = nullptr;
    RDMAREG_ASSIGN(const Client::Settings settings, Client::Settings::Read(options));
    RDMAREG_ASSIGN(Client* const connected, Client::Connect(settings));
    *client = reinterpret_cast<rdmareg_client*>(connected);
    return {};
  });
}

void rdmareg_disconnect(rdmareg_client* client) {
  if (client == nullptr) return;
  With(client, [](Client& self) { return self.Disconnect(), Status(); });
}

void rdmareg_close(rdmareg_client* client) {
  if (client == nullptr) return;
  With(client, [](Client& self) { return self.Close(), Status(); });
}

rdmareg_reason rdmareg_reconnect(rdmareg_client* client) {
  return With(client, [](Client& self) { return self.Reconnect(); });
}

rdmareg_reason rdmareg_client_epoch(rdmareg_client* client, uint64_t* epoch) {
  return With(client, [&](Client& self) -> Status {
    RDMAREG_ASSIGN(const auto connection, self.connection());
    if (epoch != nullptr) *epoch = connection->epoch();
    return {};
  });
}

rdmareg_reason rdmareg_get_statistics(rdmareg_client* client, rdmareg_statistics* statistics) {
  return With(client, [&](Client& self) { return WriteSized(self.statistics(), statistics); });
}

rdmareg_reason rdmareg_flush(rdmareg_client* client) {
  return With(client, [](Client& self) { return self.Flush(); });
}

rdmareg_reason rdmareg_event_fd(rdmareg_client* client, int* fd) {
  return With(client, [&](Client& self) -> Status {
    RDMAREG_TRY(NotNull(fd, "fd"));
    RDMAREG_ASSIGN(*fd, self.event_fd());
    return {};
  });
}

rdmareg_reason rdmareg_process_events(rdmareg_client* client, rdmareg_event_handler handler,
                                      void* context) {
  return With(client, [&](Client& self) {
    std::vector<Event> events;
    Status status = self.TakeEvents(events);
    for (const Event& event : events) {
      const rdmareg_event view{event.kind, event.port, event.id, event.device.c_str(),
                               event.message.c_str()};
      if (handler != nullptr) handler(&view, context);
    }
    return status;
  });
}

}  // extern "C"
}  // namespace rdmareg::client
