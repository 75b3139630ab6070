// The C ABI: devices, quota and what the host can do.
#include <fcntl.h>
#include <sys/mman.h>

#include <deque>
#include <memory>
#include <span>
#include <vector>

#include "base/printable.h"
#include "client/abi/guard.h"
#include "client/client.h"
#include "client/wire/dial.h"
#include "client/wire/registry.h"

namespace rdmareg::client {
namespace {

// An array of pointers to C structs, and the structs.
template <typename Struct>
class List {
 public:
  void Add(Struct item) { pointers_.push_back(&items_.emplace_back(item)); }
  const Struct* const* data() const { return pointers_.data(); }

 private:
  std::deque<Struct> items_;
  std::vector<const Struct*> pointers_;
};

// Its strings are those of the reply.
class Description : public rdmareg_description {
 public:
  static Result<std::unique_ptr<Description>> Fetch(Connection& connection, const char* near) {
    const std::string address = Printable(near == nullptr ? "" : near);
    Rdmareg__V1__DescribeRequest request = RDMAREG__V1__DESCRIBE_REQUEST__INIT;
    request.near = Text(address);
    RDMAREG_ASSIGN(auto reply, connection.Call(kDescribe, request.base));
    return std::make_unique<Description>(std::move(reply), connection.epoch());
  }

  Description(Reply<Rdmareg__V1__DescribeResponse> reply, uint64_t daemon_epoch)
      : reply_(std::move(reply)) {
    for (const auto* device : std::span(reply_->devices, reply_->n_devices)) AddDevice(*device);
    for (const auto* device : std::span(reply_->skipped, reply_->n_skipped)) {
      skipped_.Add({device->name, device->why});
    }
    for (const auto* use : std::span(reply_->usage, reply_->n_usage)) {
      usage_.Add({use->resource, use->used, use->limit});
    }
    static_cast<rdmareg_description&>(*this) = {.release = reply_->release,
                                                .tenant = reply_->tenant,
                                                .epoch = daemon_epoch,
                                                .devices = devices_.data(),
                                                .device_count = reply_->n_devices,
                                                .skipped = skipped_.data(),
                                                .skipped_count = reply_->n_skipped,
                                                .usage = usage_.data(),
                                                .usage_count = reply_->n_usage,
                                                .direct_allowed = reply_->direct_allowed != 0};
  }

 private:
  void AddDevice(const Rdmareg__V1__Device& device) {
    List<rdmareg_port>& ports = ports_.emplace_back();
    for (const auto* port : std::span(device.ports, device.n_ports)) {
      ports.Add({.number = port->number,
                 .active = port->active != 0,
                 .mtu = port->mtu,
                 .link_layer = port->link_layer,
                 .interface = port->interface,
                 .addresses = port->addresses,
                 .address_count = port->n_addresses,
                 .speed_mbps = port->speed_mbps});
    }
    devices_.Add({.name = device.name,
                  .provider = device.provider,
                  .health = device.health,
                  .pci_address = device.pci_address,
                  .max_region_bytes = device.max_region_bytes,
                  .numa_node = device.numa_node,
                  .draining = device.draining != 0,
                  .dmabuf = device.dmabuf != 0,
                  .direct = device.direct != 0,
                  .ports = ports.data(),
                  .port_count = device.n_ports,
                  .guid = device.guid,
                  .gpudirect = device.gpudirect != 0});
  }

  Reply<Rdmareg__V1__DescribeResponse> reply_;
  std::deque<List<rdmareg_port>> ports_;
  List<rdmareg_device> devices_;
  List<rdmareg_skipped_device> skipped_;
  List<rdmareg_usage> usage_;
};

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
    RDMAREG_ASSIGN(const auto connection, Connection::Open(settings, std::make_shared<Doorbell>()));
    return Description::Fetch(*connection, nullptr);
  }

  std::string directory_;
  Result<std::unique_ptr<Description>> daemon_;
};

}  // namespace

extern "C" {

rdmareg_reason rdmareg_describe(rdmareg_client* client, const char* near,
                                const rdmareg_description** description) {
  return Guard([&]() -> Status {
    RDMAREG_TRY(NotNull(description, "description"));
    *description = nullptr;
    RDMAREG_ASSIGN(Client* const self, Unwrap(client));
    RDMAREG_ASSIGN(const auto connection, self->connection());
    RDMAREG_ASSIGN(auto fetched, Description::Fetch(*connection, near));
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
    RDMAREG_ASSIGN(const Client::Settings settings, Client::Settings::Read(options));
    *host = new Host(settings.connection);
    return {};
  });
}

void rdmareg_host_free(const rdmareg_host* host) { delete static_cast<const Host*>(host); }

}  // extern "C"
}  // namespace rdmareg::client
