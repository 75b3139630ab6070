#include "daemon/device/soft/soft_device.h"

#include <utility>

#include "absl/algorithm/container.h"
#include "absl/strings/numbers.h"
#include "daemon/device/soft/completion_queue.h"
#include "daemon/device/soft/queue_pair.h"
#include "daemon/support/error.h"

namespace rdmareg {
namespace {

class SoftDomain final : public Domain {
 public:
  explicit SoftDomain(SoftDevice& device) : Domain(device.shared_from_this()), soft_(device) {}

 private:
  absl::StatusOr<Registration> DoRegister(const RegisterArgs& request) override {
    RETURN_IF_ERROR(soft_.faults().Enter(DriverCall::kRegister));
    KeyTable::Region region{{this, static_cast<std::byte*>(request.pointer), request.iova,
                             request.length, request.access}};
    if (request.fd >= 0) {
      ASSIGN_OR_RETURN(const auto buffer, soft_.dma_bufs().Hold(request.fd));
      if (request.offset + request.length > buffer->size) {
        return Error(Reason::kRange, "%d bytes at offset %d leave a dma-buf of %d bytes",
                     request.length, request.offset, buffer->size);
      }
      if (buffer->mapping && (buffer->writable || (request.access & kLocalWrite) == 0)) {
        region.window.data = buffer->mapping.data() + request.offset;
      }
      region.buffer = buffer;
    }
    const std::optional<uint32_t> key = soft_.keys().Add(region);
    if (!key) {
      return Error(Reason::kExhausted, "%s has no key left for a region: all %d are in use",
                   soft_.name(), soft_.caps().max_regions);
    }
    return Registration{nullptr, *key, *key};
  }

  absl::Status DoDeregister(const Registration& registration) override {
    RETURN_IF_ERROR(soft_.faults().Enter(DriverCall::kDeregister));
    soft_.keys().Remove(registration.lkey);
    return absl::OkStatus();
  }

  absl::StatusOr<std::shared_ptr<CompletionQueue>> DoCreateCompletionQueue(
      uint32_t entries) override {
    RETURN_IF_ERROR(soft_.faults().Enter(DriverCall::kCreate));
    ASSIGN_OR_RETURN(EventFd event, EventFd::Create());
    return std::make_shared<SoftCompletionQueue>(entries, std::move(event));
  }

  absl::StatusOr<std::unique_ptr<QueuePair>> DoCreateQueuePair(
      const QueuePairOptions& options) override {
    RETURN_IF_ERROR(soft_.faults().Enter(DriverCall::kCreate));
    return std::make_unique<SoftQueuePair>(shared_from_this(), options);
  }

  SoftDevice& soft_;
};

// 1 for soft0, 2 for soft1, and so on.
uint8_t NumberOf(const std::string& name) {
  uint32_t unit = 0;
  if (!absl::SimpleAtoi(name.substr(name.find_last_not_of("0123456789") + 1), &unit)) unit = 0;
  return static_cast<uint8_t>(unit + 1);
}

DeviceCaps CapsOf(const std::string& name, const SoftOptions& options) {
  constexpr uint64_t kLocallyAdministered = uint64_t{2} << 56;
  return {.provider = "soft",
          .pci_address = options.pci,
          .guid = kLocallyAdministered | NumberOf(name),
          .numa_node = options.numa,
          .dmabuf = options.dmabuf,
          .gpudirect = options.dmabuf && options.gpudirect,
          .atomics = options.atomics,
          .max_region_bytes = options.max_region,
          .max_regions = options.max_regions,
          .max_queue_depth = 1 << 15,
          .max_completions = (1 << 22) - 1,
          .max_sges = options.max_sges,
          .max_read_sges = options.max_sges,
          .max_message_bytes = options.max_message,
          .max_reads_out = 16,
          .max_reads_in = 16};
}

// A table like that of RoCE, with addresses from the block that is reserved for documentation.
Port PortOf(const std::string& name, const SoftOptions& options) {
  const uint8_t host = NumberOf(name);
  const Gid link_local{{0xfe, 0x80, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, host}};
  const Gid routable{{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, 192, 0, 2, host}};
  return {.active = true,
          .mtu = options.mtu,
          .speed_mbps = options.speed_mbps,
          .pkeys = {0xffff},
          .interface = name,
          .gids = {{0, link_local, GidType::kRoceV2, name},
                   {1, options.address.value_or(routable), GidType::kRoceV2, name}}};
}

}  // namespace

absl::StatusOr<std::shared_ptr<SoftDevice>> SoftDevice::Create(const std::string& name,
                                                               const SoftOptions& options) {
  ASSIGN_OR_RETURN(EventFd event, EventFd::Create());
  return std::shared_ptr<SoftDevice>(
      new SoftDevice(name, options, PortOf(name, options), std::move(event)));
}

SoftDevice::SoftDevice(const std::string& name, const SoftOptions& options, Port port,
                       EventFd event)
    : Device(name, CapsOf(name, options), {port}),
      port_(std::move(port)),
      event_(std::move(event)),
      faults_directory_(options.faults),
      faults_(options.faults),
      keys_(options.max_regions) {}

absl::StatusOr<std::shared_ptr<Domain>> SoftDevice::DoCreateDomain(bool exported) {
  RETURN_IF_ERROR(faults_.Enter(DriverCall::kCreate));
  return std::make_shared<SoftDomain>(*this);
}

PortCounters SoftDevice::ReadCounters(const Port& /*port*/) const {
  // What cannot happen to a memcpy, such as congestion, can be put there as it would be in /sys.
  PortCounters all;
  if (!faults_directory_.empty()) all = ReadPortCounters(faults_directory_, faults_directory_);
  all.sent_bytes += counters_.sent_bytes;
  all.received_bytes += counters_.received_bytes;
  all.sent_packets += counters_.sent_packets;
  all.received_packets += counters_.received_packets;
  all.retransmissions += counters_.retransmissions;
  all.not_ready += counters_.not_ready;
  return all;
}

void SoftDevice::SetLink(bool up) {
  const absl::MutexLock lock(&Fabric::mu);
  if (up_.exchange(up) == up) return;
  Port port = port_;
  port.active = up;
  for (DeviceEvent& event : UpdatePorts({port})) Report(std::move(event));
  fabric_->AdvanceAll();
}

void SoftDevice::Break() {
  const absl::MutexLock lock(&Fabric::mu);
  if (broken_.exchange(true)) return;
  Report({.kind = DeviceEvent::Kind::kFatal, .what = name() + " has had a fatal error"});
  fabric_->AdvanceAll();
}

bool SoftDevice::Reaches(const SoftDevice& other, const Gid& address) const {
  return up_ && other.up_ && !other.broken_ &&
         absl::c_any_of(other.port_.gids, [&](const GidEntry& e) { return e.gid == address; });
}

void SoftDevice::ReportRefusal(uint64_t tag, std::string what) {
  Report({.kind = DeviceEvent::Kind::kQueuePairError,
          .queue_pair_tag = tag,
          .refusal = true,
          .what = std::move(what)});
}

void SoftDevice::Report(DeviceEvent event) {
  event.device = nullptr;
  {
    const absl::MutexLock lock(&events_mu_);
    events_.push_back(std::move(event));
  }
  event_.Signal();
}

std::vector<DeviceEvent> SoftDevice::TakeEvents() {
  event_.Clear();
  const absl::MutexLock lock(&events_mu_);
  for (DeviceEvent& event : events_) {
    event.device = shared_from_this();
    if (event.kind == DeviceEvent::Kind::kFatal) MarkFailed();
  }
  return std::exchange(events_, {});
}

}  // namespace rdmareg
