#include "daemon/admin/tenant_metrics.h"

#include <algorithm>
#include <utility>

#include "daemon/admin/inventory.h"

namespace rdmareg {
namespace {

constexpr char kOthers[] = "(other)";

// Shown from zero on, since Prometheus sees no increase in a series' first sample.
constexpr Reason kWatchedReasons[] = {Reason::kQuota, Reason::kDenied, Reason::kExhausted,
                                      Reason::kDevice};

void AddTraffic(const std::string& label, const TenantStats& stats, Scrape& scrape) {
  const Scrape::Labels tenant = {{"tenant", label}};
  scrape.Counter("staged_bytes_total", "Bytes that operations moved through a staging copy.",
                 tenant, stats.staged_bytes);
  for (const auto& [cause, time] : {std::pair("limit", &stats.limited_nanoseconds),
                                    std::pair("tenants", &stats.yielded_nanoseconds)}) {
    scrape.Seconds("throttled_seconds_total", "Time for which sends were held back, on each NIC.",
                   {{"tenant", label}, {"cause", cause}}, *time);
  }
  const std::vector<uint64_t> counts(stats.operation_latency.begin(),
                                     stats.operation_latency.end());
  scrape.Durations("operation_seconds", "The time from seeing an operation to its success.", tenant,
                   TenantStats::kLatencyBounds, counts, stats.operation_nanoseconds / 1000);

  for (const auto& [port, traffic] : stats.ports()) {
    const Scrape::Labels labels = {
        {"tenant", label}, {"device", port.first}, {"port", std::to_string(port.second)}};
    scrape.Counter("posted_bytes_total", "Bytes of the operations that the tenant started.", labels,
                   traffic->posted_bytes);
    scrape.Counter("peer_bytes_total", "An upper estimate of those that its peers started.", labels,
                   traffic->peer_bytes);
  }
}

void AddCounters(const std::string& label, const TenantStats& stats, Scrape& scrape) {
  const Scrape::Labels tenant = {{"tenant", label}};
  scrape.Counter("cache_hits_total", "Requests that an existing region served.", tenant,
                 stats.cache_hits);
  scrape.Counter("cache_misses_total", "Requests that needed a new region.", tenant,
                 stats.cache_misses);
  scrape.Counter("revocations_total", "Regions ended by force.", tenant, stats.revocations);
  scrape.Counter("operations_total", "Operations that the tenant's clients posted.", tenant,
                 stats.operations);
  scrape.Counter("failed_operations_total", "Those of them that failed.", tenant,
                 stats.failed_operations);
  scrape.Counter("transferred_bytes_total", "Bytes that those operations moved.", tenant,
                 stats.transferred_bytes);
  AddTraffic(label, stats, scrape);

  for (size_t i = 0; i < stats.refusals.size(); ++i) {
    const auto reason = static_cast<Reason>(i);
    if (stats.refusals[i] == 0 &&
        std::count(std::begin(kWatchedReasons), std::end(kWatchedReasons), reason) == 0)
      continue;
    scrape.Counter("refusals_total", "Requests that were refused or failed.",
                   {{"tenant", label}, {"reason", ReasonName(reason)}}, stats.refusals[i]);
  }

  const std::vector<uint64_t> counts(stats.registration_latency.begin(),
                                     stats.registration_latency.end());
  scrape.Durations("registration_seconds", "The time taken to register a new region.", tenant,
                   TenantStats::kLatencyBounds, counts, stats.registration_microseconds);
}

void AddGauges(const std::string& label, const v1::TenantInfo& info, Scrape& scrape) {
  const Scrape::Labels tenant = {{"tenant", label}};
  scrape.Gauge("queue_depth", "Entries of send rings that have yet to complete.", tenant,
               info.queue_depth());
  scrape.Gauge("far_bytes", "Leased memory whose NICs are all on other NUMA nodes.", tenant,
               info.far_bytes());
  if (info.bandwidth_limit() != kUnlimited && label != kOthers) {
    scrape.Gauge("bandwidth_limit_bytes", "A tenant's limit for a second; absent if unlimited.",
                 tenant, info.bandwidth_limit());
  }
  for (const v1::Usage& usage : info.usage()) {
    const Scrape::Labels labels = {{"tenant", label}, {"resource", usage.resource()}};
    scrape.Gauge("quota_used", "A tenant's use of a resource.", labels, usage.used());
    if (usage.limit() == kUnlimited || label == kOthers) continue;
    scrape.Gauge("quota_limit", "A tenant's quota; absent if unlimited.", labels, usage.limit());
  }
  for (const v1::TenantInfo::OnDevice& use : info.devices()) {
    const Scrape::Labels labels = {{"tenant", label}, {"device", use.device()}};
    scrape.Gauge("regions", "Regions on a device.", labels, use.regions());
    scrape.Gauge("region_bytes", "The sum of their lengths.", labels, use.bytes());
    scrape.Gauge("stuck_regions", "Regions that the driver refused to deregister.", labels,
                 use.stuck_regions());
    scrape.Gauge("endpoints", "Endpoints on a device.", labels, use.endpoints());
  }
}

}  // namespace

Scrape TenantMetrics::Collect(Host& host) {
  absl::MutexLock lock(&mu_);
  Update(host);
  Scrape scrape = departed_;
  ListTenants(host, {}, [&](const v1::TenantInfo& info) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) {
    const auto known = known_.find(info.name());
    if (known != known_.end())
      AddGauges(known->second.labelled ? info.name() : kOthers, info, scrape);
  });
  for (const auto& [name, known] : known_) {
    AddCounters(known.labelled ? name : kOthers, known.tenant->stats(), scrape);
  }
  return scrape;
}

void TenantMetrics::Update(Host& host) {
  std::map<std::string, Known> before = std::exchange(known_, {});
  std::map<std::string, std::shared_ptr<Tenant>> fresh;
  size_t labelled = 0;
  for (const auto& state : host.tenants.All()) {
    const auto entry = before.find(state->tenant->name());
    if (entry == before.end() || entry->second.tenant != state->tenant) {
      fresh[state->tenant->name()] = state->tenant;
      continue;
    }
    if (entry->second.labelled) ++labelled;
    known_.insert(before.extract(entry));
  }
  for (const auto& [name, gone] : before) {
    if (!gone.labelled) AddCounters(kOthers, gone.tenant->stats(), departed_);
  }

  const std::shared_ptr<const Policy> policy = host.tenants.policy();
  for (const TenantRule& rule : policy->tenants) {
    if (auto entry = fresh.extract(rule.name)) {
      known_[rule.name] = {std::move(entry.mapped()), labelled++ < kMostLabelled};
    }
  }
  for (auto& [name, tenant] : fresh) known_[name] = {std::move(tenant), labelled++ < kMostLabelled};
}

}  // namespace rdmareg
