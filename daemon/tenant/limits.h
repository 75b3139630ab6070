#ifndef RDMAREG_DAEMON_TENANT_LIMITS_H_
#define RDMAREG_DAEMON_TENANT_LIMITS_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <limits>

namespace rdmareg {

// What a quota counts.
enum class Resource : uint8_t {
  kBytes,      // Memory held by registrations: whole dma-bufs and the pinned pages of memfds.
  kHostBytes,  // The pages of each memfd region, and the rings that the daemon allocates.
  kMappings,   // Mappings of memfds in the daemon.
  kRegions,    // Keys: a region counts once for each segment.
  kLeases,
  kEndpoints,
  kNames,
  kClients,      // Connections to fd.sock.
  kConnections,  // Connections to rpc.sock.
  kDescriptors,  // Held by the daemon, other than those connections.
  kRequests,     // Calls in progress, except those that give back or wait for a name.
};

// The keys in the configuration file, in the order of Resource.
inline constexpr auto kResourceNames = std::to_array<const char*>({
    "bytes",
    "host_bytes",
    "mappings",
    "regions",
    "leases",
    "endpoints",
    "names",
    "clients",
    "connections",
    "descriptors",
    "requests",
});
inline constexpr size_t kResourceCount = kResourceNames.size();

constexpr const char* ResourceName(Resource resource) {
  return kResourceNames[static_cast<size_t>(resource)];
}

inline constexpr auto kResources = [] {
  std::array<Resource, kResourceCount> all{};
  for (size_t i = 0; i < all.size(); ++i) all[i] = static_cast<Resource>(i);
  return all;
}();

template <typename T>
struct PerResource {
  T& operator[](Resource resource) { return values[static_cast<size_t>(resource)]; }
  const T& operator[](Resource resource) const { return values[static_cast<size_t>(resource)]; }

  std::array<T, kResourceCount> values{};
};

using Limits = PerResource<uint64_t>;
inline constexpr uint64_t kUnlimited = std::numeric_limits<uint64_t>::max();

// Both follow the host's memory and this process's limit on open files. No one tenant can use up
// a default budget.
Limits DefaultHostLimits();
Limits DefaultTenantLimits();

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_TENANT_LIMITS_H_
