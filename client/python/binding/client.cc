#include "client/python/binding/client.h"

#include <cstring>
#include <map>

namespace rdmareg::python {
namespace {

constexpr uint32_t kDefaultTimeoutMs = 30'000;

// Never destroyed, since a client may outlive the static destructors.
auto& clients = *new std::map<const Client*, PyObject*>();

// A path is the one text that need not be UTF-8.
struct Directory {
  bool Load(PyObject* object) {
    if (object == Py_None) return true;
    path = Ref::Steal(PyOS_FSPath(object));
    if (path && PyUnicode_Check(path.get())) {
      path = Ref::Steal(PyUnicode_EncodeFSDefault(path.get()));
    }
    return path && (std::strlen(**this) == static_cast<size_t>(PyBytes_Size(path.get())) ||
                    Fail(RDMAREG_INVALID, "the socket directory contains a NUL character"));
  }
  const char* operator*() const { return path ? PyBytes_AsString(path.get()) : nullptr; }

  Ref path;
};

struct CallTimeout : Timeout {
  bool Load(PyObject* object) {
    return Timeout::Load(object) &&
           (!zero() ||
            Fail(RDMAREG_INVALID, "timeout is 0; it must be a positive number of seconds"));
  }
};

template <What kWhat>
struct Bound : Optional<Unsigned<uint64_t, kWhat, RDMAREG_INVALID>> {
  bool Load(PyObject* object) {
    return Bound::Optional::Load(object) &&
           (!this->given || **this > 0 ||
            Fail(RDMAREG_INVALID, "%s is 0; it must be at least 1", kWhat.text));
  }
};

Ref Version() { return Value(rdmareg_version()); }

Ref Connect(Directory& directory, CallTimeout& timeout, Flag& direct,
            Bound<"keep_count">& keep_count, Bound<"keep_bytes">& keep_bytes) {
  const rdmareg_connect_options options = {.size = sizeof options,
                                           .directory = *directory,
                                           .flags = direct.As(RDMAREG_CONNECT_DIRECT),
                                           .timeout_ms = *timeout,
                                           .keep_count = *keep_count,
                                           .keep_bytes = *keep_bytes};
  auto client = Handle<Client>::New();
  if (!client || !Call(rdmareg_connect, &options, &client->raw)) return Raised();
  client->timeout_ms = *timeout != 0 ? *timeout : kDefaultTimeoutMs;
  clients[client.operator->()] = client.get();
  return client;
}

bool ShutDown(Handle<Client>& client) {
  const rdmareg_reason reason = Try(rdmareg_shut_down, *client);
  // Closing a parent's client does nothing.
  return Check(reason == RDMAREG_FORKED ? RDMAREG_OK : reason);
}

bool Disconnect(Handle<Client>& client) {
  {
    const Interruptible scope;
    rdmareg_disconnect(*client);
  }
  return !PyErr_Occurred();
}

bool DisconnectAtExit() {
  Client::exiting = true;
  std::vector<Handle<Client>> all = Client::All();
  return std::all_of(all.begin(), all.end(), Disconnect);
}

Ref Epoch(Handle<Client>& client) {
  uint64_t epoch = 0;
  if (!Call(rdmareg_client_epoch, *client, &epoch)) return Raised();
  return Value(epoch);
}

Ref Statistics(Handle<Client>& client) {
  auto counts = Sized<rdmareg_statistics>();
  if (!Call(rdmareg_get_statistics, *client, &counts)) return Raised();
  return Make("Statistics", {{"hits", counts.hits},
                             {"misses", counts.misses},
                             {"evictions", counts.evictions},
                             {"registrations", counts.registrations},
                             {"kept_count", counts.kept_count},
                             {"kept_bytes", counts.kept_bytes}});
}

Ref Verbs(Handle<Client>& client, DeviceName& device) {
  ibv_context* context = nullptr;
  ibv_pd* pd = nullptr;
  if (!Call(rdmareg_direct_verbs, *client, *device, &context, &pd)) return Raised();
  return Make("Verbs", {{"context", static_cast<void*>(context)}, {"pd", static_cast<void*>(pd)}});
}

// Events

Ref EventFd(Handle<Client>& client) {
  int fd = -1;
  if (!Call(rdmareg_event_fd, *client, &fd)) return Raised();
  return Value(fd);
}

Ref EventOf(const Client::Event& event) {
  const char* const kind = NameOf(event.kind, {{RDMAREG_EVENT_LEASE_REVOKED, "lease_revoked"},
                                               {RDMAREG_EVENT_PORT_DOWN, "port_down"},
                                               {RDMAREG_EVENT_PORT_UP, "port_up"},
                                               {RDMAREG_EVENT_GID_CHANGED, "gid_changed"},
                                               {RDMAREG_EVENT_DEVICE_ADDED, "device_added"},
                                               {RDMAREG_EVENT_DEVICE_REMOVED, "device_removed"},
                                               {RDMAREG_EVENT_DEVICE_FAILED, "device_failed"},
                                               {RDMAREG_EVENT_ENDPOINT_FAILED, "endpoint_failed"},
                                               {RDMAREG_EVENT_EVENTS_LOST, "events_lost"},
                                               {RDMAREG_EVENT_PLACEMENT_LOST, "placement_lost"},
                                               {RDMAREG_EVENT_NAME_CHANGED, "name_changed"},
                                               {RDMAREG_EVENT_DISCONNECTED, "disconnected"},
                                               {RDMAREG_EVENT_RECONNECTED, "reconnected"},
                                               {RDMAREG_EVENT_PEER_LOST, "peer_lost"},
                                               {RDMAREG_EVENT_PEER_CONNECTED, "peer_connected"},
                                               {RDMAREG_EVENT_RAIL_DOWN, "rail_down"},
                                               {RDMAREG_EVENT_RAIL_UP, "rail_up"},
                                               {RDMAREG_EVENT_TCP_FALLBACK, "tcp_fallback"}});
  return Make("Event", {{"kind", kind},
                        {"id", event.id},
                        {"device", event.device.c_str()},
                        {"port", event.port},
                        {"message", event.message.c_str()}});
}

Ref ProcessEvents(Handle<Client>& client) {
  using Events = std::vector<Client::Event>;
  const rdmareg_event_handler collect = [](const rdmareg_event* event, void* events) {
    static_cast<Events*>(events)->push_back({event->kind, event->port, event->id,
                                             event->device != nullptr ? event->device : "",
                                             event->message != nullptr ? event->message : ""});
  };
  Events events = std::exchange(client->events, {});
  const rdmareg_reason reason = Try(rdmareg_process_events, *client, collect, &events);
  Ref list = Check(events.empty() ? reason : RDMAREG_OK) ? List(events, EventOf) : Raised();
  if (!list) client->events.insert(client->events.begin(), events.begin(), events.end());
  return list;
}

// Devices, quota and what the host can do

Ref PortOf(const rdmareg_port* port) {
  return Make("Port", {{"number", port->number},
                       {"active", port->active != 0},
                       {"mtu", port->mtu},
                       {"link_layer", port->link_layer},
                       {"interface", port->interface},
                       {"addresses", List(std::span(port->addresses, port->address_count))},
                       {"speed_mbps", ValueIf(port->speed_mbps != 0, port->speed_mbps)}});
}

Ref DeviceOf(const rdmareg_device* device) {
  return Make("Device", {{"name", device->name},
                         {"provider", device->provider},
                         {"health", device->health},
                         {"pci_address", device->pci_address},
                         {"max_region_bytes", device->max_region_bytes},
                         {"numa_node", ValueIf(device->numa_node >= 0, device->numa_node)},
                         {"draining", device->draining != 0},
                         {"dmabuf", device->dmabuf != 0},
                         {"direct", device->direct != 0},
                         {"ports", List(std::span(device->ports, device->port_count), PortOf)},
                         {"guid", device->guid},
                         {"gpudirect", device->gpudirect != 0}});
}

Ref DescriptionOf(const rdmareg_description& daemon) {
  const auto skipped = [](const rdmareg_skipped_device* device) {
    return Tuple({device->name, device->why});
  };
  const auto usage = [](const rdmareg_usage* of) {
    return Tuple({of->resource, Make("Usage", {{"used", of->used}, {"limit", of->limit}})});
  };
  return Make("Description",
              {{"release", daemon.release},
               {"tenant", daemon.tenant},
               {"epoch", daemon.epoch},
               {"devices", List(std::span(daemon.devices, daemon.device_count), DeviceOf)},
               {"skipped", DictOf(List(std::span(daemon.skipped, daemon.skipped_count), skipped))},
               {"quota", DictOf(List(std::span(daemon.usage, daemon.usage_count), usage))},
               {"direct_allowed", daemon.direct_allowed != 0}});
}

Ref Describe(Handle<Client>& client, Text<"the PCI address">& near) {
  Owned<const rdmareg_description, rdmareg_description_free> description;
  if (!Call(rdmareg_describe, *client, *near, &description.raw)) return Raised();
  return DescriptionOf(*description.raw);
}

Ref Probe(Directory& directory, CallTimeout& timeout) {
  const rdmareg_connect_options options = {
      .size = sizeof options, .directory = *directory, .timeout_ms = *timeout};
  Owned<const rdmareg_host, rdmareg_host_free> found;
  if (!Call(rdmareg_probe, &options, &found.raw)) return Raised();
  const rdmareg_host& host = *found.raw;
  return Make("Host", {{"directory", Ref::Steal(PyUnicode_DecodeFSDefault(host.directory))},
                       {"daemon", host.daemon != nullptr ? DescriptionOf(*host.daemon) : None()},
                       {"error", ErrorOf(host.reason, host.message)},
                       {"memfd", host.memfd != 0},
                       {"udmabuf", host.udmabuf != 0},
                       {"cuda", host.cuda != 0},
                       {"hip", host.hip != 0}});
}

}  // namespace

Client::~Client() {
  clients.erase(this);
  {
    const WithoutGil scope;
    rdmareg_close(raw);
  }
  DropReleasedOwners();
}

std::vector<Handle<Client>> Client::All() {
  std::vector<Handle<Client>> all;
  for (const auto& [state, object] : clients) all.push_back(Handle<Client>::Of(object));
  return all;
}

bool AddClients(PyObject* module) {
  static PyMethodDef functions[] = {Bind<Version>("version"),
                                    Bind<Connect>("connect"),
                                    Bind<ShutDown>("disconnect"),
                                    Bind<DisconnectAtExit>("disconnect_at_exit"),
                                    Bind<Forward<rdmareg_reconnect, Handle<Client>>>("reconnect"),
                                    Bind<Forward<rdmareg_flush, Handle<Client>>>("flush"),
                                    Bind<Epoch>("epoch"),
                                    Bind<Statistics>("statistics"),
                                    Bind<Verbs>("verbs"),
                                    Bind<EventFd>("event_fd"),
                                    Bind<ProcessEvents>("process_events"),
                                    Bind<Describe>("describe"),
                                    Bind<Probe>("probe"),
                                    {}};
  return Handle<Client>::Define() && PyModule_AddFunctions(module, functions) == 0;
}

}  // namespace rdmareg::python
