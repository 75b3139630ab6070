// A NIC made of memcpy, for development, fault injection and timing our own code. It is at least
// as strict as hardware. Soft devices reach each other within one process, and nothing beyond it.
#ifndef RDMAREG_DAEMON_DEVICE_SOFT_SOFT_DEVICE_H_
#define RDMAREG_DAEMON_DEVICE_SOFT_SOFT_DEVICE_H_

#include <atomic>
#include <memory>
#include <string>
#include <vector>

#include "daemon/device/device.h"
#include "daemon/device/event_fd.h"
#include "daemon/device/soft/dma_bufs.h"
#include "daemon/device/soft/fabric.h"
#include "daemon/device/soft/faults.h"
#include "daemon/device/soft/key_table.h"
#include "daemon/device/soft/options.h"

namespace rdmareg {

// Thread-safe. RegisterDmaBuf() takes any file with a size, so that a memfd can stand in.
class SoftDevice final : public Device {
 public:
  static absl::StatusOr<std::shared_ptr<SoftDevice>> Create(const std::string& name,
                                                            const SoftOptions& options = {});

  Faults& faults() { return faults_; }
  // Traffic and ports() follow at once, and TakeEvents() reports it.
  void SetLink(bool up);
  // A fatal error. Queue pairs are flushed at once, and health() follows with TakeEvents().
  void Break();

  KeyTable& keys() { return keys_; }

  PortCounters ReadCounters(const Port& port) const override;
  int event_fd() const override { return event_.fd(); }
  std::vector<DeviceEvent> TakeEvents() override;

  // For the device's own domains and queue pairs.
  Fabric& fabric() const { return *fabric_; }
  DmaBufs& dma_bufs() { return dma_bufs_; }
  bool broken() const { return broken_; }
  bool Reaches(const SoftDevice& other, const Gid& address) const;
  void ReportRefusal(uint64_t tag, std::string what);
  struct Counters {
    std::atomic<uint64_t> sent_bytes, received_bytes, sent_packets, received_packets;
    std::atomic<uint64_t> retransmissions, not_ready;
  };
  Counters& counters() { return counters_; }

 private:
  SoftDevice(const std::string& name, const SoftOptions& options, Port port, EventFd event);

  absl::StatusOr<std::shared_ptr<Domain>> DoCreateDomain(bool exported) override;
  void Report(DeviceEvent event);

  const Port port_;  // As it is while the link is up.
  const EventFd event_;
  const std::shared_ptr<Fabric> fabric_ = Fabric::Get();
  const std::string faults_directory_;
  Faults faults_;
  Counters counters_;
  DmaBufs dma_bufs_;
  KeyTable keys_;
  std::atomic<bool> up_ = true;
  std::atomic<bool> broken_ = false;
  absl::Mutex events_mu_;
  std::vector<DeviceEvent> events_ ABSL_GUARDED_BY(events_mu_);  // Without `device`: no cycle.
};

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_DEVICE_SOFT_SOFT_DEVICE_H_
