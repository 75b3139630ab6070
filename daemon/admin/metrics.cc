#include "daemon/admin/metrics.h"

#include <prometheus/collectable.h>
#include <prometheus/exposer.h>

#include <exception>
#include <utility>

#include "base/version.h"
#include "daemon/admin/figures.h"
#include "daemon/admin/scrape.h"
#include "daemon/admin/tenant_metrics.h"
#include "daemon/support/error.h"

namespace rdmareg {
namespace {

void AddHost(Host& host, Scrape& scrape) {
  scrape.Gauge("build_info", "Always 1.", {{"release", RDMAREG_RELEASE}}, 1);
  scrape.Gauge("start_time_seconds", "When the daemon started, which ended all earlier keys.", {},
               absl::ToUnixSeconds(host.since));
  scrape.Counter("log_dropped_total", "Log entries lost because the log was not being read.", {},
                 DroppedLogEntries());
  const Quota& budget = host.tenants.host_budget();
  for (const Resource resource : kResources) {
    const Scrape::Labels labels = {{"resource", ResourceName(resource)}};
    scrape.Gauge("host_used", "Use of a host-wide budget.", labels, budget.used(resource));
    if (budget.limit(resource) == kUnlimited) continue;
    scrape.Gauge("host_limit", "A host-wide budget; absent if unlimited.", labels,
                 budget.limit(resource));
  }
}

void AddDevices(const Host& host, Scrape& scrape) {
  const DeviceList devices = host.devices.devices();
  scrape.Gauge("devices", "NICs in use.", {}, devices.size());
  scrape.Gauge("skipped_devices", "NICs that were found and cannot be used.", {},
               host.devices.skipped().size());
  for (const auto& device : devices) {
    const std::string& name = device->name();
    const Health health = device->health();
    for (const Health state :
         {Health::kHealthy, Health::kDown, Health::kDegraded, Health::kFailed}) {
      scrape.Gauge("device_health", "1 for the state that the device is in, else 0.",
                   {{"device", name}, {"state", NameOf(state)}}, state == health ? 1 : 0);
    }
    scrape.Gauge("device_draining", "1 while the operator drains the device.", {{"device", name}},
                 host.drained.Contains(name) ? 1 : 0);
    for (const Port& port : device->ports()) {
      scrape.Gauge("port_up", "1 while the port is active.",
                   {{"device", name}, {"port", std::to_string(port.number)}}, port.active ? 1 : 0);
    }
  }
}

void AddPort(const v1::PortInfo& info, Scrape& scrape) {
  const Scrape::Labels port = {{"device", info.device()}, {"port", std::to_string(info.port())}};
  const v1::PortInfo::Counters& counters = info.counters();
  scrape.Gauge("port_speed_bytes", "What the port can send in a second; 0 if unknown.", port,
               uint64_t{info.speed_mbps()} * 1'000'000 / 8);
  scrape.Counter("port_sent_bytes_total", "Bytes sent, whoever caused it.", port,
                 counters.sent_bytes());
  scrape.Counter("port_received_bytes_total", "Bytes received, whoever caused it.", port,
                 counters.received_bytes());
  scrape.Counter("port_packets_total", "Packets sent and received.", port,
                 counters.sent_packets() + counters.received_packets());
  scrape.Counter("port_errors_total", "Errors of the link.", port, counters.errors());
  scrape.Counter("port_retransmissions_total", "Signs of lost packets.", port,
                 counters.retransmissions());
  scrape.Counter("port_not_ready_total", "Sends that found no receive posted.", port,
                 counters.not_ready());
  scrape.Counter("port_congestion_total", "ECN marks and congestion notifications.", port,
                 counters.congestion());
  scrape.Counter("port_transmit_wait_total", "Ticks with data to send and no credit.", port,
                 counters.transmit_wait());
}

class Collector : public prometheus::Collectable {
 public:
  Collector(Host& host, std::function<bool()> config_is_good)
      : host_(host), config_is_good_(std::move(config_is_good)) {}

  std::vector<prometheus::MetricFamily> Collect() const override {
    Scrape scrape = tenants_.Collect(host_);
    AddHost(host_, scrape);
    scrape.Gauge("config_ok", "0 if the last reload failed, else 1.", {},
                 config_is_good_() ? 1 : 0);
    AddDevices(host_, scrape);
    ListPorts(host_, "", [&](const v1::PortInfo& port) { AddPort(port, scrape); });
    return std::move(scrape).Families();
  }

 private:
  Host& host_;
  const std::function<bool()> config_is_good_;
  mutable TenantMetrics tenants_;
};

class HttpServer : public MetricsServer {
 public:
  // Throws if it cannot listen.
  HttpServer(ListenAddress address, std::shared_ptr<Collector> collector)
      : collector_(std::move(collector)),
        exposer_(std::vector<std::string>{"listening_ports", address.ToString(), "num_threads", "2",
                                          "request_timeout_ms", "5000"}),
        address_{address.host, static_cast<uint16_t>(exposer_.GetListeningPorts().at(0))} {
    exposer_.RegisterCollectable(collector_);
  }

  const ListenAddress& address() const override { return address_; }

 private:
  const std::shared_ptr<Collector> collector_;
  prometheus::Exposer exposer_;
  const ListenAddress address_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<MetricsServer>> MetricsServer::Start(
    Host& host, ListenAddress address, std::function<bool()> config_is_good) {
  try {
    auto server = std::make_unique<HttpServer>(
        address, std::make_shared<Collector>(host, std::move(config_is_good)));
    Log(Severity::kInfo, "serving metrics at http://%s/metrics", server->address().ToString());
    return server;
  } catch (const std::exception&) {
    // The library's message names no cause.
    return Error(
        Reason::kUnavailable,
        "cannot serve metrics on %s; choose a free port above 1023, and an address of this host",
        address.ToString());
  }
}

}  // namespace rdmareg
