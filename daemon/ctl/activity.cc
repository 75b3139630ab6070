#include "daemon/ctl/activity.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "absl/time/time.h"

namespace rdmareg::ctl {
namespace {

// A counter falls when its tenant or the daemon starts anew.
uint64_t Gain(uint64_t before, uint64_t now) { return now >= before ? now - before : now; }

// `now`, with each counter replaced by its rise in a second.
template <typename Counters>
Counters PerSecond(const Counters& before, Counters now, double seconds) {
  const google::protobuf::Reflection& reflection = *Counters::GetReflection();
  for (int i = 0; i < Counters::descriptor()->field_count(); ++i) {
    const google::protobuf::FieldDescriptor* const field = Counters::descriptor()->field(i);
    if (field->type() != google::protobuf::FieldDescriptor::TYPE_UINT64) continue;
    const auto gain = static_cast<double>(
        Gain(reflection.GetUInt64(before, field), reflection.GetUInt64(now, field)));
    reflection.SetUInt64(&now, field,
                         seconds > 0 ? static_cast<uint64_t>(std::ceil(gain / seconds)) : 0);
  }
  return now;
}

template <typename Info, typename Key>
auto IndexBy(const google::protobuf::RepeatedPtrField<Info>& all, Key key) {
  std::map<std::decay_t<std::invoke_result_t<Key, const Info&>>, Info> index;
  for (const Info& info : all) index[key(info)] = info;
  return index;
}

// The upper bound of the bucket that holds that part of the new operations, or 0 if there are none.
uint64_t Quantile(const v1::Histogram& before, const v1::Histogram& now, double part) {
  std::vector<uint64_t> so_far(now.counts().begin(), now.counts().end());
  for (int i = 0; i < std::min(before.counts_size(), now.counts_size()); ++i) {
    so_far[i] = Gain(before.counts(i), so_far[i]);
  }
  std::partial_sum(so_far.begin(), so_far.end(), so_far.begin());
  if (so_far.empty() || so_far.back() == 0) return 0;
  const auto rank = static_cast<uint64_t>(std::ceil(part * static_cast<double>(so_far.back())));
  const auto bucket = static_cast<int>(std::ranges::lower_bound(so_far, rank) - so_far.begin());
  return bucket < now.bounds_microseconds_size() ? now.bounds_microseconds(bucket) : UINT64_MAX;
}

v1::Activity::PortRates RatesOf(const v1::PortInfo& before, const v1::PortInfo& now,
                                double seconds) {
  v1::Activity::PortRates rates;
  rates.set_device(now.device());
  rates.set_port(now.port());
  *rates.mutable_per_second() = PerSecond(before.counters(), now.counters(), seconds);
  uint64_t rest = rates.per_second().sent_bytes() + rates.per_second().received_bytes();
  auto earlier = IndexBy(before.tenants(), [](const auto& use) { return use.tenant(); });
  for (const v1::PortInfo::Use& use : now.tenants()) {
    const auto& rate = *rates.add_tenants() = PerSecond(earlier[use.tenant()], use, seconds);
    rest -= std::min(rest, rate.posted_bytes() + rate.peer_bytes());
  }
  rates.set_unattributed_bytes(rest);
  return rates;
}

}  // namespace

v1::Activity ActivityBetween(const v1::Figures& before, const v1::Figures& now) {
  const absl::Time time = absl::FromUnixMicros(now.unix_microseconds());
  const double seconds =
      absl::ToDoubleSeconds(time - absl::FromUnixMicros(before.unix_microseconds()));
  v1::Activity activity;
  activity.set_time(absl::FormatTime("%Y-%m-%dT%H:%M:%E3SZ", time, absl::UTCTimeZone()));
  activity.set_interval_seconds(seconds);
  *activity.mutable_tenants() = now.tenants();
  *activity.mutable_clients() = now.clients();
  *activity.mutable_ports() = now.ports();

  auto tenants = IndexBy(before.tenants(), [](const auto& tenant) { return tenant.name(); });
  for (const v1::TenantInfo& tenant : now.tenants()) {
    const v1::TenantInfo& earlier = tenants[tenant.name()];
    v1::Activity::TenantRates& rates = *activity.add_tenant_rates();
    rates.set_tenant(tenant.name());
    *rates.mutable_per_second() = PerSecond(earlier.counters(), tenant.counters(), seconds);
    rates.set_median_microseconds(Quantile(earlier.latency(), tenant.latency(), 0.5));
    rates.set_p99_microseconds(Quantile(earlier.latency(), tenant.latency(), 0.99));
  }
  auto clients = IndexBy(before.clients(), [](const auto& client) { return client.id(); });
  for (const v1::ClientInfo& client : now.clients()) {
    v1::Activity::ClientRates& rates = *activity.add_client_rates();
    rates.set_client(client.id());
    *rates.mutable_per_second() =
        PerSecond(clients[client.id()].counters(), client.counters(), seconds);
  }
  const auto name_of = [](const auto& port) { return std::pair(port.device(), port.port()); };
  const auto ports = IndexBy(before.ports(), name_of);
  for (const v1::PortInfo& port : now.ports()) {
    // A port's counters do not start at 0 when it appears.
    const auto earlier = ports.find(name_of(port));
    *activity.add_port_rates() =
        RatesOf(earlier != ports.end() ? earlier->second : port, port, seconds);
  }
  return activity;
}

double PartOfTime(uint64_t microseconds) {
  return std::min(static_cast<double>(microseconds) / 1e6, 1.0);
}

std::string FormatLatency(uint64_t bound_microseconds) {
  if (bound_microseconds == 0) return "";
  if (bound_microseconds == UINT64_MAX) return ">1s";
  return "<" + absl::FormatDuration(absl::Microseconds(bound_microseconds));
}

}  // namespace rdmareg::ctl
