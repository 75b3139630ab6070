#include "daemon/api/messages.h"

#include "base/printable.h"
#include "daemon/support/error.h"

namespace rdmareg {

void Fill(const absl::Status& status, v1::Error& message) {
  // A message may quote the caller, and a batch of them must not outgrow its reply.
  constexpr size_t kMaxBytes = 800;
  message.set_reason(static_cast<v1::Reason>(ReasonOf(status)));
  message.set_message(Printable(std::string(status.message().substr(0, kMaxBytes))));
}

void Fill(const Lease& lease, v1::Lease& message) {
  const LeaseTerms& terms = lease.terms();
  message.set_id(lease.id());
  message.set_length(terms.length);
  message.set_access(terms.access);
  message.set_exact(terms.exact);
  message.set_kind(static_cast<v1::BufferKind>(lease.regions().front()->kind()));
  for (const auto& region : lease.regions()) {
    v1::Placement& placement = *message.add_placements();
    placement.set_device(region->device_name());
    placement.set_region(region->id());
    for (uint64_t offset = 0; offset < terms.length;) {
      const Segment segment = lease.SegmentAt(*region, offset);
      v1::Segment& added = *placement.add_segments();
      added.set_address(segment.address);
      added.set_length(segment.length);
      added.set_lkey(segment.lkey);
      added.set_rkey(segment.rkey);
      offset += segment.length;
    }
  }
}

void Fill(const Host& host, const Device& device, v1::Device& message) {
  const DeviceCaps& caps = device.caps();
  message.set_name(device.name());
  message.set_provider(caps.provider);
  message.set_health(NameOf(device.health()));
  message.set_draining(host.drained.Contains(device.name()));
  message.set_dmabuf(caps.dmabuf);
  message.set_direct(caps.direct);
  message.set_max_region_bytes(caps.max_region_bytes);
  message.set_pci_address(caps.pci_address);
  message.set_numa_node(caps.numa_node);
  message.set_guid(caps.guid);
  message.set_gpudirect(caps.gpudirect);
  for (const Port& port : device.ports()) {
    v1::Port& added = *message.add_ports();
    added.set_number(port.number);
    added.set_active(port.active);
    added.set_link_layer(NameOf(port.link_layer));
    added.set_mtu(port.mtu);
    added.set_speed_mbps(port.speed_mbps);
    added.set_interface(Printable(port.interface));
    for (const std::string& address : AddressesOf(port)) added.add_addresses(address);
  }
}

void Fill(const SkippedDevice& device, v1::SkippedDevice& message) {
  message.set_name(Printable(device.name));
  message.set_why(Printable(device.why));
}

void Fill(const Quota& quota, google::protobuf::RepeatedPtrField<v1::Usage>& usage) {
  for (const Resource resource : kResources) {
    v1::Usage& added = *usage.Add();
    added.set_resource(ResourceName(resource));
    added.set_used(quota.used(resource));
    added.set_limit(quota.limit(resource));
  }
}

}  // namespace rdmareg
