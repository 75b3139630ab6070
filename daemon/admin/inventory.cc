#include "daemon/admin/inventory.h"

#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <map>
#include <numeric>
#include <set>
#include <tuple>

#include "absl/strings/match.h"
#include "absl/time/clock.h"
#include "base/printable.h"
#include "base/version.h"
#include "daemon/api/messages.h"
#include "daemon/session/client.h"

namespace rdmareg {
namespace {

uint64_t SecondsSince(absl::Time since) {
  return std::max<int64_t>(absl::ToInt64Seconds(absl::Now() - since), 0);
}

bool BinaryWasReplaced() {
  constexpr std::string_view kMark = " (deleted)";
  std::error_code error;
  const std::string path = std::filesystem::read_symlink("/proc/self/exe", error);
  return path.ends_with(kMark) &&
         std::filesystem::exists(path.substr(0, path.size() - kMark.size()), error);
}

std::string LettersOf(Access access) {
  return std::string((access & kRemoteRead) != 0 ? "r" : "") +
         ((access & kRemoteWrite) != 0 ? "w" : "") + ((access & kRemoteAtomic) != 0 ? "a" : "");
}

// An empty or zero part of a filter matches all.
template <typename T>
bool Matches(const T& wanted, const T& value) {
  return wanted == T{} || wanted == value;
}

std::vector<std::shared_ptr<TenantState>> TenantsMatching(Host& host, const v1::Filter& filter) {
  std::vector<std::shared_ptr<TenantState>> tenants = host.tenants.All();
  std::erase_if(
      tenants, [&](const auto& state) { return !Matches(filter.tenant(), state->tenant->name()); });
  return tenants;
}

// The processes behind client ids, as they were when this was made.
class Processes {
 public:
  explicit Processes(const Host& host) {
    for (const auto& client : host.clients.All()) {
      by_client_[client->id()] = {client->peer().pid, client->command()};
    }
  }

  // Fills in the fields that say who holds something, and returns whether the filter wants it.
  template <typename Info>
  bool Attribute(uint64_t client, const std::string& label, const v1::Filter& filter,
                 Info& info) const {
    info.set_client(client);
    info.set_label(Printable(label));
    if (const auto process = by_client_.find(client); process != by_client_.end()) {
      info.set_pid(process->second.first);
      info.set_command(process->second.second);
    }
    return Matches(filter.client(), client) && Matches(filter.pid(), info.pid()) &&
           absl::StrContains(info.label(), filter.label());
  }

 private:
  std::map<uint64_t, std::pair<pid_t, std::string>> by_client_;
};

struct RegionUse {
  RegionId region;
  uint64_t client;
  std::string label;

  auto operator<=>(const RegionUse&) const = default;
};

// With the number of leases of each.
std::map<RegionUse, uint64_t> HoldingsIn(const RegionCache& cache) {
  std::map<RegionUse, uint64_t> holdings;
  for (const auto& lease : cache.ListLeases()) {
    for (const auto& region : lease->regions()) {
      ++holdings[{region->id(), lease->owner().client, lease->owner().label}];
    }
  }
  return holdings;
}

v1::RegionInfo Describe(const Tenant& tenant, const RegionCache::Listing& listing) {
  const Region& region = *listing.region;
  v1::RegionInfo info;
  info.set_id(region.id());
  info.set_tenant(tenant.name());
  info.set_device(region.device_name());
  info.set_kind(region.kind() == BufferKind::kDmaBuf ? "dmabuf" : "memfd");
  info.set_state(NameOf(listing.state));
  info.set_offset(region.spec().offset);
  info.set_bytes(region.spec().length);
  info.set_access(LettersOf(region.spec().group.access));
  info.set_segments(region.segment_count());
  info.set_age_seconds(SecondsSince(region.since()));
  return info;
}

template <typename Counters>
void FillTraffic(const TrafficStats& stats, Counters& counters) {
  counters.set_operations(stats.operations);
  counters.set_failed_operations(stats.failed_operations);
  counters.set_transferred_bytes(stats.transferred_bytes);
  counters.set_staged_bytes(stats.staged_bytes);
  counters.set_limited_microseconds(stats.limited_nanoseconds / 1000);
  counters.set_yielded_microseconds(stats.yielded_nanoseconds / 1000);
}

void Fill(const TenantStats::Buckets& buckets, v1::Histogram& histogram) {
  for (const int64_t bound : TenantStats::kLatencyBounds) histogram.add_bounds_microseconds(bound);
  for (const TenantStats::Counter& count : buckets) histogram.add_counts(count);
}

uint64_t FarBytes(const Lease& lease) { return lease.owner().far ? lease.terms().length : 0; }

void Fill(const TenantStats& stats, v1::TenantInfo::Counters& counters) {
  counters.set_cache_hits(stats.cache_hits);
  counters.set_cache_misses(stats.cache_misses);
  counters.set_refusals(std::accumulate(stats.refusals.begin(), stats.refusals.end(), uint64_t{0}));
  counters.set_revocations(stats.revocations);
  FillTraffic(stats, counters);
  for (const auto& [port, traffic] : stats.ports()) {
    counters.set_peer_packets(counters.peer_packets() + traffic->peer_packets);
    counters.set_peer_bytes(counters.peer_bytes() + traffic->peer_bytes);
  }
}

const char* StateOf(const NameInfo& name) {
  if (!name.committed) return "draft";
  if (name.condition == NameCondition::kUpdating) return "updating";
  if (name.condition == NameCondition::kIncomplete) return "incomplete";
  return name.holds > 0 || name.held_by_lock ? "open" : "idle";
}

v1::NameInfo DescribeName(const Tenant& tenant, const NameInfo& name) {
  v1::NameInfo info;
  info.set_tenant(tenant.name());
  info.set_name(name.terms.name);
  info.set_version(name.contents.revision);
  info.set_state(StateOf(name));
  for (const PartTerms& part : name.parts) {
    v1::NameInfo::Part& added = *info.add_parts();
    added.set_kind(part.host() ? "host" : part.ipc() ? "ipc" : "gpu");
    added.set_gpu(part.gpu);
    added.set_bytes(part.length);
    info.set_bytes(info.bytes() + part.length);
  }
  for (const std::string& device : name.devices) info.add_devices(device);
  for (const uint64_t id : name.endpoints) info.add_endpoints(id);
  info.set_leases(name.holds);
  info.set_age_seconds(absl::ToInt64Seconds(AgeOf(name.terms.version)));
  info.set_ttl_seconds(absl::ToInt64Seconds(name.terms.ttl));
  info.set_expires_in_seconds(absl::ToInt64Seconds(name.expires_in));
  info.set_stored(name.stored);
  return info;
}

}  // namespace

v1::DaemonStatus DescribeHost(Host& host) {
  v1::DaemonStatus status;
  status.set_release(RDMAREG_RELEASE);
  status.set_epoch(host.epoch);
  status.set_pid(getpid());
  status.set_uptime_seconds(SecondsSince(host.since));
  status.set_draining(host.draining);
  status.set_binary_replaced(BinaryWasReplaced());
  for (const auto& device : host.devices.devices()) {
    status.set_devices(status.devices() + 1);
    if (device->health() == Health::kHealthy)
      status.set_healthy_devices(status.healthy_devices() + 1);
  }
  status.set_clients(host.clients.All().size());
  for (const auto& state : host.tenants.All()) {
    status.set_tenants(status.tenants() + 1);
    status.set_regions(status.regions() + state->regions->region_count());
    status.set_leases(status.leases() + state->regions->lease_count());
  }
  const Quota& budget = host.tenants.host_budget();
  status.set_bytes(budget.used(Resource::kBytes));
  status.set_endpoints(budget.used(Resource::kEndpoints));
  status.set_names(budget.used(Resource::kNames));
  Fill(budget, *status.mutable_usage());
  return status;
}

v1::DeviceListing ListDevices(const Host& host) {
  v1::DeviceListing listing;
  for (const auto& device : host.devices.devices()) Fill(host, *device, *listing.add_devices());
  for (const SkippedDevice& device : host.devices.skipped()) Fill(device, *listing.add_skipped());
  listing.set_host_draining(host.draining);
  return listing;
}

void ListTenants(Host& host, const v1::Filter& filter, Emit<v1::TenantInfo> emit) {
  host.transfers.CountPeerTraffic(filter.tenant());
  std::map<std::string, uint64_t> queue_depths;
  std::map<std::string, std::map<std::string, v1::TenantInfo::OnDevice>> uses;
  for (const EndpointInfo& endpoint : host.transfers.List()) {
    v1::TenantInfo::OnDevice& use = uses[endpoint.tenant][endpoint.device];
    use.set_endpoints(use.endpoints() + 1);
    queue_depths[endpoint.tenant] += endpoint.queue_depth;
  }
  std::map<std::string, uint64_t> clients;
  for (const auto& client : host.clients.All()) ++clients[client->tenant().name()];

  for (const auto& state : TenantsMatching(host, filter)) {
    Tenant& tenant = *state->tenant;
    v1::TenantInfo info;
    info.set_name(tenant.name());
    info.set_draining(tenant.draining());
    info.set_clients(clients[tenant.name()]);
    info.set_regions(state->regions->region_count());
    info.set_leases(state->regions->lease_count());
    info.set_bytes(tenant.quota().used(Resource::kBytes));
    info.set_endpoints(tenant.quota().used(Resource::kEndpoints));
    Fill(tenant.quota(), *info.mutable_usage());
    Fill(tenant.stats(), *info.mutable_counters());
    const std::shared_ptr<const TenantPolicy> policy = tenant.policy();
    info.mutable_labels()->insert(policy->labels.begin(), policy->labels.end());
    info.set_weight(policy->weight);
    info.set_bandwidth_limit(policy->bandwidth);
    info.set_queue_depth(queue_depths[tenant.name()]);
    Fill(tenant.stats().operation_latency, *info.mutable_latency());
    for (const auto& lease : state->regions->ListLeases()) {
      info.set_far_bytes(info.far_bytes() + FarBytes(*lease));
    }

    auto& devices = uses[tenant.name()];
    for (const RegionCache::Listing& listing : state->regions->ListRegions()) {
      v1::TenantInfo::OnDevice& use = devices[listing.region->device_name()];
      use.set_regions(use.regions() + 1);
      use.set_bytes(use.bytes() + listing.region->spec().length);
      if (listing.state == RegionState::kStuck) use.set_stuck_regions(use.stuck_regions() + 1);
    }
    for (auto& [name, use] : devices) {
      use.set_device(name);
      *info.add_devices() = std::move(use);
    }
    emit(std::move(info));
  }
}

void ListClients(Host& host, const v1::Filter& filter, Emit<v1::ClientInfo> emit) {
  std::map<std::string, std::map<uint64_t, v1::ClientInfo>> tenants;
  for (const auto& client : host.clients.All()) {
    const auto pid = static_cast<uint32_t>(client->peer().pid);
    if (!Matches(filter.client(), client->id()) || !Matches(filter.pid(), pid)) continue;
    v1::ClientInfo& info = tenants[client->tenant().name()][client->id()];
    info.set_id(client->id());
    info.set_tenant(client->tenant().name());
    info.set_pid(pid);
    info.set_uid(client->peer().uid);
    info.set_command(client->command());
    info.set_age_seconds(SecondsSince(client->since()));
    info.set_direct(client->direct());
    FillTraffic(client->endpoints().stats(), *info.mutable_counters());
  }
  std::map<uint64_t, uint64_t> endpoints;
  std::map<uint64_t, uint64_t> queue_depths;
  for (const EndpointInfo& endpoint : host.transfers.List()) {
    ++endpoints[endpoint.client];
    queue_depths[endpoint.client] += endpoint.queue_depth;
  }

  for (const auto& state : TenantsMatching(host, filter)) {
    auto& clients = tenants[state->tenant->name()];
    std::set<std::pair<uint64_t, RegionId>> counted;
    for (const auto& lease : state->regions->ListLeases()) {
      const auto client = clients.find(lease->owner().client);
      if (client == clients.end()) continue;
      v1::ClientInfo& info = client->second;
      info.set_leases(info.leases() + 1);
      info.set_far_bytes(info.far_bytes() + FarBytes(*lease));
      for (const auto& region : lease->regions()) {
        if (!counted.emplace(info.id(), region->id()).second) continue;
        info.set_regions(info.regions() + 1);
        info.set_bytes(info.bytes() + region->spec().length);
      }
    }
    for (auto& [id, info] : clients) {
      info.set_endpoints(endpoints[id]);
      info.set_queue_depth(queue_depths[id]);
      emit(std::move(info));
    }
  }
}

void ListRegions(Host& host, const v1::Filter& filter, Emit<v1::RegionInfo> emit) {
  const Processes processes(host);
  const bool by_holder = filter.client() != 0 || filter.pid() != 0 || !filter.label().empty();
  for (const auto& state : TenantsMatching(host, filter)) {
    std::vector<RegionCache::Listing> listings = state->regions->ListRegions();
    const std::map<RegionUse, uint64_t> holdings = HoldingsIn(*state->regions);
    std::sort(listings.begin(), listings.end(),
              [](const auto& a, const auto& b) { return a.region->id() < b.region->id(); });

    for (const RegionCache::Listing& listing : listings) {
      v1::RegionInfo info = Describe(*state->tenant, listing);
      // All holders are shown if one matches: revoking the region would hit them all.
      bool wanted = !by_holder;
      for (auto entry = holdings.lower_bound({info.id()});
           entry != holdings.end() && entry->first.region == info.id(); ++entry) {
        v1::RegionInfo::Holder& holder = *info.add_holders();
        holder.set_leases(entry->second);
        if (processes.Attribute(entry->first.client, entry->first.label, filter, holder))
          wanted = true;
      }
      if (wanted && Matches(filter.device(), info.device())) emit(std::move(info));
    }
  }
}

void ListEndpoints(Host& host, const v1::Filter& filter, Emit<v1::EndpointInfo> emit) {
  const Processes processes(host);
  std::vector<EndpointInfo> endpoints = host.transfers.List();
  std::sort(endpoints.begin(), endpoints.end(), [](const auto& a, const auto& b) {
    return std::tie(a.tenant, a.id) < std::tie(b.tenant, b.id);
  });
  for (const EndpointInfo& endpoint : endpoints) {
    v1::EndpointInfo info;
    if (!Matches(filter.tenant(), endpoint.tenant) || !Matches(filter.device(), endpoint.device) ||
        !processes.Attribute(endpoint.client, endpoint.label, filter, info)) {
      continue;
    }
    info.set_id(endpoint.id);
    info.set_tenant(endpoint.tenant);
    info.set_device(endpoint.device);
    info.set_age_seconds(SecondsSince(endpoint.since));
    info.set_state(NameOf(endpoint.state));
    info.set_failure(Printable(std::string(endpoint.failure.message())));
    info.set_qp_number(endpoint.address.qp_number);
    info.set_address(endpoint.address.gid.ToString());
    if (endpoint.peer) {
      info.set_peer(endpoint.peer->gid.ToString());
      info.set_peer_qp_number(endpoint.peer->qp_number);
    }
    emit(std::move(info));
  }
}

void ListNames(Host& host, const v1::Filter& filter, Emit<v1::NameInfo> emit) {
  for (const auto& state : host.tenants.All()) {
    if (!filter.tenant().empty() && filter.tenant() != state->tenant->name()) continue;
    for (const NameInfo& name : state->names->List()) {
      if (name.terms.name.find(filter.label()) == std::string::npos) continue;
      if (filter.device().empty() ||
          std::count(name.devices.begin(), name.devices.end(), filter.device()) > 0) {
        emit(DescribeName(*state->tenant, name));
      }
    }
  }
}

}  // namespace rdmareg
