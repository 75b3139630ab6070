#ifndef RDMAREG_DAEMON_TENANT_STATS_H_
#define RDMAREG_DAEMON_TENANT_STATS_H_

#include <array>
#include <atomic>
#include <cstdint>

#include "proto/reason.h"

namespace rdmareg {

// A tenant's counters. They only rise, and are read when someone asks for status or metrics.
struct TenantStats {
  using Counter = std::atomic<uint64_t>;

  // Upper bounds, in microseconds. One more bucket takes the rest.
  static constexpr auto kLatencyBounds =
      std::to_array<int64_t>({10, 30, 100, 300, 1'000, 3'000, 10'000, 100'000, 1'000'000});

  void CountRegistration(int64_t microseconds) {
    size_t bucket = 0;
    while (bucket < kLatencyBounds.size() && microseconds > kLatencyBounds[bucket]) ++bucket;
    ++registration_latency[bucket];
    registration_microseconds += microseconds;
  }

  Counter cache_hits;
  Counter cache_misses;
  std::array<Counter, kLatencyBounds.size() + 1> registration_latency;  // In the driver.
  Counter registration_microseconds;
  std::array<Counter, kReasonNames.size()> refusals;  // By Reason.
  Counter revocations;

  Counter operations;  // Posted through rings.
  Counter failed_operations;
  Counter transferred_bytes;
};

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_TENANT_STATS_H_
