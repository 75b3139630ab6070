// The one seam over a NIC. `verbs` and `soft` implement it.
#ifndef RDMAREG_DAEMON_DEVICE_DEVICE_H_
#define RDMAREG_DAEMON_DEVICE_DEVICE_H_

#include <atomic>
#include <chrono>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "daemon/device/call_watch.h"
#include "daemon/device/domain.h"
#include "daemon/device/port.h"
#include "daemon/device/port_counters.h"

namespace rdmareg {

struct DeviceCaps {
  std::string provider;  // "mlx5", "rxe", "soft"
  std::string firmware;
  std::string pci_address;  // "0000:3b:00.0", or empty.
  uint64_t guid = 0;        // The system image GUID, which all functions of one card share.
  int numa_node = -1;
  bool dmabuf = false;     // It can register a dma-buf.
  bool gpudirect = false;  // It also moves a GPU's bytes, which takes DMA and not a CPU's copy.
  bool direct = false;     // Another process can import its context.
  bool atomics = false;
  bool refusal_events = true;  // A queue pair that refuses a peer's request raises an event.
  uint64_t max_region_bytes = 0;
  uint32_t max_regions = 0;
  uint32_t max_queue_depth = 0;
  uint32_t max_completions = 0;  // In one queue.
  uint32_t max_sges = 0;
  uint32_t max_read_sges = 0;
  uint32_t max_message_bytes = 0;
  uint8_t max_reads_out = 0;  // Reads and atomics in flight on one queue pair.
  uint8_t max_reads_in = 0;
};

enum class Health : uint8_t {
  kHealthy,
  kDown,      // No port is active.
  kDegraded,  // A driver call has been running for longer than Device::kDegradedAfter.
  kFailed,    // It had a fatal error or was removed. It stays so; a new Device may replace it.
};

const char* NameOf(Health health);  // "healthy", "down", "degraded", "failed"

class Device;

struct DeviceEvent {
  enum class Kind : uint8_t {
    kPortUp,
    kPortDown,
    kAddressChange,   // A port's GID table, LID or P_Keys.
    kQueuePairError,  // One that no completion of its own may report, such as a peer's bad key.
    kFatal,
    kAdded,
    kRemoved,
  };

  Kind kind = Kind::kFatal;
  std::shared_ptr<Device> device;
  uint8_t port = 0;  // For the first three kinds.
  // For kQueuePairError. The queue pair may have been connected again, or be gone, by now.
  uint64_t queue_pair_tag = 0;
  bool refusal = false;  // It refused a request, which fails the peer's queue pair too.
  std::string what;      // For a person: "port 1 of mlx5_0 is down".
};

// Thread-safe. The accessors touch only memory.
class Device : public std::enable_shared_from_this<Device> {
 public:
  static constexpr std::chrono::seconds kDegradedAfter{2};

  virtual ~Device() = default;

  const std::string& name() const { return name_; }
  const DeviceCaps& caps() const { return caps_; }
  // Up to date before the event that reports a change is delivered.
  std::vector<Port> ports() const;
  Health health() const;

  // These enter the driver and may block without limit.
  absl::StatusOr<std::shared_ptr<Domain>> CreateDomain();
  // For direct mode: a domain in a context of its own, since whoever holds a context's descriptor
  // controls everything in it. Fails with kUnsupported unless `caps().direct`.
  absl::StatusOr<std::shared_ptr<Domain>> CreateExportedDomain();
  virtual PortCounters ReadCounters(const Port& port) const;

  // For DeviceSet, whose thread sleeps on event_fd(). TakeEvents() does not wait for an event.
  virtual int event_fd() const = 0;
  virtual std::vector<DeviceEvent> TakeEvents() = 0;
  void MarkFailed() { failed_ = true; }

  // For implementations: hold the result across each call into the driver.
  [[nodiscard]] CallWatch::Call Watch() { return CallWatch::Call(watch_); }
  // Fails with kDevice once the device has failed.
  absl::Status CheckAlive() const;

 protected:
  Device(std::string name, DeviceCaps caps, std::vector<Port> ports);

  // Stores `ports`, and returns an event for each difference.
  std::vector<DeviceEvent> UpdatePorts(std::vector<Port> ports);

 private:
  virtual absl::StatusOr<std::shared_ptr<Domain>> DoCreateDomain(bool exported) = 0;

  const std::string name_;
  const DeviceCaps caps_;
  std::atomic<bool> failed_ = false;
  CallWatch watch_;
  mutable absl::Mutex mu_;
  std::vector<Port> ports_ ABSL_GUARDED_BY(mu_);
};

using DeviceList = std::vector<std::shared_ptr<Device>>;

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_DEVICE_DEVICE_H_
