#ifndef RDMAREG_DAEMON_TENANT_STATS_H_
#define RDMAREG_DAEMON_TENANT_STATS_H_

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <map>
#include <string>
#include <utility>

#include "absl/synchronization/mutex.h"
#include "proto/reason.h"

namespace rdmareg {

// What a tenant, or one of its clients, has posted through rings. Counters only rise, and are read
// when someone asks for status or metrics.
struct TrafficStats {
  using Counter = std::atomic<uint64_t>;

  Counter operations;
  Counter failed_operations;
  Counter transferred_bytes;
  Counter staged_bytes;  // Those that went to or from a staging copy.
  // The time for which it had sends to post, summed over the NICs, and was held back:
  Counter limited_nanoseconds;  // by the tenant's bandwidth limit,
  Counter yielded_nanoseconds;  // or by other tenants' turns.
};

// The traffic on one port that is known to be a tenant's.
struct PortTraffic {
  TrafficStats::Counter posted_bytes;  // Of its reads, writes, sends and atomics.
  TrafficStats::Counter peer_packets;  // Of those that its peers started.
  TrafficStats::Counter peer_bytes;    // As if all of those packets were full.
};

class TenantStats : public TrafficStats {
 public:
  // Upper bounds, in microseconds. One more bucket takes the rest.
  static constexpr auto kLatencyBounds =
      std::to_array<int64_t>({10, 30, 100, 300, 1'000, 3'000, 10'000, 100'000, 1'000'000});
  using Buckets = std::array<Counter, kLatencyBounds.size() + 1>;
  using PortName = std::pair<std::string, uint32_t>;  // A device and a port's number.

  void CountRegistration(int64_t microseconds) {
    ++registration_latency[BucketOf(microseconds)];
    registration_microseconds += microseconds;
  }
  void CountLatency(int64_t nanoseconds) {
    ++operation_latency[BucketOf((nanoseconds + 999) / 1000)];
    operation_nanoseconds += nanoseconds;
  }

  // The counters last as long as this object.
  PortTraffic& OnPort(const PortName& port) {
    const absl::MutexLock lock(&mu_);
    return ports_[port];
  }
  std::map<PortName, const PortTraffic*> ports() const {
    std::map<PortName, const PortTraffic*> all;
    const absl::MutexLock lock(&mu_);
    for (const auto& [name, traffic] : ports_) all[name] = &traffic;
    return all;
  }

  Counter cache_hits;
  Counter cache_misses;
  Buckets registration_latency;  // In the driver.
  Counter registration_microseconds;
  std::array<Counter, kReasonNames.size()> refusals;  // By Reason.
  Counter revocations;

  // From when the daemon sees an operation in its ring until it completes. Receives are left out.
  Buckets operation_latency;
  Counter operation_nanoseconds;

 private:
  static size_t BucketOf(int64_t microseconds) {
    return std::ranges::lower_bound(kLatencyBounds, microseconds) - kLatencyBounds.begin();
  }

  mutable absl::Mutex mu_;
  std::map<PortName, PortTraffic> ports_ ABSL_GUARDED_BY(mu_);
};

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_TENANT_STATS_H_
