// The C ABI: connections, events, devices, and what the host can do.
#include <fcntl.h>

#include <memory>
#include <vector>

#include "base/printable.h"
#include "client/abi/handles.h"
#include "client/wire/dial.h"

namespace rdmareg::client {
namespace {

constexpr uint32_t kDefaultTimeoutMs = 30'000;
constexpr uint64_t kDefaultKeepCount = 4096;
constexpr uint64_t kDefaultKeepBytes = uint64_t{16} << 30;

Result<Client::Settings> ReadSettings(const rdmareg_connect_options* options) {
  RDMAREG_ASSIGN(const rdmareg_connect_options given, ReadSized(options));
  if ((given.flags & ~uint32_t{RDMAREG_CONNECT_DIRECT}) != 0) {
    return Fail(Reason::kInvalid, "flags %#x has bits that this library does not know",
                given.flags);
  }
  const auto or_else = [](auto value, auto fallback) { return value != 0 ? value : fallback; };
  return Client::Settings{.connection = {.directory = ChooseDirectory(given.directory),
                                         .timeout = std::chrono::milliseconds(
                                             or_else(given.timeout_ms, kDefaultTimeoutMs)),
                                         .direct = (given.flags & RDMAREG_CONNECT_DIRECT) != 0},
                          .keep_count = or_else(given.keep_count, kDefaultKeepCount),
                          .keep_bytes = or_else(given.keep_bytes, kDefaultKeepBytes)};
}

bool MayOpen(const char* path) { return faccessat(AT_FDCWD, path, R_OK | W_OK, AT_EACCESS) == 0; }

class Host : public rdmareg_host {
 public:
  explicit Host(const Connection::Settings& settings)
      : rdmareg_host{}, directory_(SocketDirectory(settings.directory)), daemon_(Ask(settings)) {
    directory = directory_.c_str();
    daemon = daemon_.ok() ? daemon_->get() : nullptr;
    message = daemon_.status().message().c_str();
    reason = static_cast<rdmareg_reason>(daemon_.status().reason());
    memfd = SharedMemory::Allocate(1).ok();
    udmabuf = MayOpen("/dev/udmabuf");
    // Loading a GPU runtime takes seconds and makes forking unsafe, which a question should not.
    cuda = MayOpen("/dev/nvidiactl");
    hip = MayOpen("/dev/kfd");
  }

 private:
  static Result<std::unique_ptr<Description>> Ask(const Connection::Settings& settings) {
    RDMAREG_ASSIGN(const auto connection,
                   Connection::Open(settings, std::make_shared<EventNotifier>()));
    return Describe(*connection, nullptr);
  }

  std::string directory_;
  Result<std::unique_ptr<Description>> daemon_;
};

}  // namespace

extern "C" {

rdmareg_reason rdmareg_connect(const rdmareg_connect_options* options, rdmareg_client** client) {
  return Guard([&]() -> Status {
    RDMAREG_TRY(NotNull(client, "client"));
    *client = nullptr;
    RDMAREG_ASSIGN(const Client::Settings settings, ReadSettings(options));
    WatchForks();
    const auto made = std::make_shared<rdmareg_client>(settings);
    RDMAREG_TRY(made->Connect());
    *client = (made->self = made).get();
    return {};
  });
}

rdmareg_reason rdmareg_shut_down(rdmareg_client* client) {
  return With(client, [](rdmareg_client& self) { return self.Close(); });
}

void rdmareg_disconnect(rdmareg_client* client) {
  if (client != nullptr) rdmareg_shut_down(client);
}

void rdmareg_close(rdmareg_client* client) {
  if (client == nullptr) return;
  With(client, [](rdmareg_client& handle) {
    const std::shared_ptr<rdmareg_client> last = std::move(handle.self);
    return handle.Close();
  });
}

rdmareg_reason rdmareg_reconnect(rdmareg_client* client) {
  return With(client, [](Client& self) { return self.Reconnect(); });
}

rdmareg_reason rdmareg_client_epoch(rdmareg_client* client, uint64_t* epoch) {
  return With(client, [&](Client& self) -> Status {
    self.RunReleaseCallbacks();
    RDMAREG_ASSIGN(const auto connection, self.connection());
    if (epoch != nullptr) *epoch = connection->epoch();
    return {};
  });
}

rdmareg_reason rdmareg_get_statistics(rdmareg_client* client, rdmareg_statistics* statistics) {
  return With(client,
              [&](Client& self) { return WriteSized(self.cache().statistics(), statistics); });
}

rdmareg_reason rdmareg_flush(rdmareg_client* client) {
  return With(client, [](rdmareg_client& self) { return self.transfers.Collect(), self.Flush(); });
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

rdmareg_reason rdmareg_describe(rdmareg_client* client, const char* near,
                                const rdmareg_description** description) {
  if (description != nullptr) *description = nullptr;
  return WithConnection(client, [&](Connection& connection) -> Status {
    RDMAREG_TRY(NotNull(description, "description"));
    RDMAREG_ASSIGN(auto fetched, Describe(connection, near));
    *description = fetched.release();
    return {};
  });
}

void rdmareg_description_free(const rdmareg_description* description) {
  delete static_cast<const Description*>(description);
}

rdmareg_reason rdmareg_probe(const rdmareg_connect_options* options, const rdmareg_host** host) {
  return Guard([&]() -> Status {
    RDMAREG_TRY(NotNull(host, "host"));
    *host = nullptr;
    RDMAREG_ASSIGN(const Client::Settings settings, ReadSettings(options));
    *host = new Host(settings.connection);
    return {};
  });
}

void rdmareg_host_free(const rdmareg_host* host) { delete static_cast<const Host*>(host); }

rdmareg_reason rdmareg_direct_verbs(rdmareg_client* client, const char* device,
                                    ibv_context** context, ibv_pd** pd) {
  return WithConnection(client, [&](Connection& connection) -> Status {
    RDMAREG_TRY(NotNull(context, "context"));
    RDMAREG_TRY(NotNull(pd, "pd"));
    RDMAREG_ASSIGN(
        const auto imported,
        client->resolver().verbs().On(connection, Printable(device == nullptr ? "" : device)));
    *context = imported->context;
    *pd = imported->pd;
    return {};
  });
}

}  // extern "C"

}  // namespace rdmareg::client
