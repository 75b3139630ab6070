#include <algorithm>
#include <map>
#include <vector>

#include "absl/time/clock.h"
#include "base/printable.h"
#include "base/version.h"
#include "daemon/api/messages.h"
#include "daemon/api/services.h"
#include "daemon/memory/locality.h"
#include "daemon/session/device_choice.h"
#include "proto/frames.h"
#include "proto/registry.pb.h"

namespace rdmareg {
namespace {

absl::Status CheckBatch(size_t items) {
  if (items <= proto::kMaxBatch) return absl::OkStatus();
  return Error(Reason::kInvalid, "a batch of %d is over the limit of %d; split it", items,
               proto::kMaxBatch);
}

absl::Status Describe(Client& client, const v1::DescribeRequest& request,
                      v1::DescribeResponse& response) {
  const std::shared_ptr<const TenantPolicy> policy = client.tenant().policy();
  response.set_release(RDMAREG_RELEASE);
  response.set_tenant(client.tenant().name());
  response.set_direct_allowed(policy->allow_direct);
  for (const auto& device : AllowedDevices(client, request.near())) {
    Fill(client.host(), *device, *response.add_devices());
  }
  for (const SkippedDevice& device : client.host().devices.skipped()) {
    if (policy->AllowsDevice(device.name)) Fill(device, *response.add_skipped());
  }
  Fill(client.tenant().quota(), *response.mutable_usage());
  return absl::OkStatus();
}

// One page stands for a range of host memory.
bool IsFar(const Host& host, const v1::Range& range, const Source& source,
           std::span<const std::shared_ptr<Domain>> domains) {
  const auto any_on = [&](int node) {
    return std::ranges::any_of(
        domains, [node](const auto& domain) { return domain->device().caps().numa_node == node; });
  };
  if (any_on(-1)) return false;
  int node = -1;
  if (source.kind == BufferKind::kMemfd) {
    node = NumaNodeOfPage(source, range.offset() + range.length() / 2);
  } else if (!range.near().empty()) {
    node = host.topology.NumaNode(range.near());
  }
  return node >= 0 && !any_on(node);
}

absl::StatusOr<std::shared_ptr<Lease>> RegisterRange(Client& client, const v1::Range& range,
                                                     const Source& source) {
  if (!v1::Range::Sharing_IsValid(range.sharing())) {
    return Error(Reason::kUnsupported, "sharing mode %d is unknown; upgrade the daemon",
                 range.sharing());
  }
  if (range.label().size() > proto::kMaxLabelBytes) {
    return Error(Reason::kInvalid, "the label has %d bytes; shorten it to %d", range.label().size(),
                 proto::kMaxLabelBytes);
  }
  RETURN_IF_ERROR(CheckDeviceCount(range.devices_size()));
  const std::vector<std::string> selectors(range.devices().begin(), range.devices().end());
  ASSIGN_OR_RETURN(const auto domains, ChooseDomains(client, selectors, range.near(), source.kind));

  const bool add_write = range.local_write_if_possible() && source.writable;
  const LeaseRequest request{.offset = range.offset(),
                             .length = range.length(),
                             .access = range.access() | (add_write ? kLocalWrite : 0),
                             .sharing = static_cast<Sharing>(range.sharing()),
                             .relaxed = range.relaxed_ordering()};
  LeaseOwner owner = client.AsOwner(Printable(range.label()));
  owner.staged = range.staged();
  owner.far = IsFar(client.host(), range, source, domains);
  ASSIGN_OR_RETURN(std::shared_ptr<Lease> lease,
                   client.state().regions->Acquire(source, request, domains, std::move(owner)));
  RETURN_IF_ERROR(client.Grant(lease));
  return lease;
}

absl::Status Register(Client& client, const v1::RegisterRequest& request,
                      v1::RegisterResponse& response) {
  RETURN_IF_ERROR(CheckBatch(request.ranges_size()));
  const absl::Time due = absl::Now() + absl::Milliseconds(request.answer_after_ms());
  std::vector<uint64_t> ids;
  for (const v1::Range& range : request.ranges()) ids.push_back(range.descriptor_id());
  const Inbox::Taken taken = client.inbox().Take(ids);
  std::map<uint64_t, absl::StatusOr<Source>> sources;
  for (const auto& [id, sent] : taken) {
    sources.emplace(id, sent.ok() ? Examine(sent->fd.get()) : sent.status());
  }

  response.set_epoch(client.host().epoch);
  for (const v1::Range& range : request.ranges()) {
    if (request.answer_after_ms() != 0 && response.results_size() > 0 && absl::Now() >= due) break;
    if (client.ended()) return Error(Reason::kUnavailable, "the client has disconnected");
    const absl::StatusOr<Source>& source = sources.at(range.descriptor_id());
    const auto lease = source.ok() ? RegisterRange(client, range, *source) : source.status();
    v1::RegisterResponse::Result& result = *response.add_results();
    if (lease.ok()) {
      Fill(**lease, *result.mutable_lease());
    } else {
      Fill(lease.status(), *result.mutable_error());
      client.tenant().NoteRefusal(client.id(), "Register", lease.status());
    }
  }
  return absl::OkStatus();
}

absl::Status Release(Client& client, const v1::ReleaseRequest& request,
                     v1::ReleaseResponse& response) {
  RETURN_IF_ERROR(CheckBatch(request.leases_size()));
  for (const LeaseId id : request.leases()) {
    const absl::Status released = client.leases().Release(id, request.defer());
    Fill(released, *response.add_results());
    if (!released.ok()) client.tenant().NoteRefusal(client.id(), "Release", released);
  }
  return absl::OkStatus();
}

absl::Status TakeEvents(Client& client, const v1::TakeEventsRequest& /*request*/,
                        v1::TakeEventsResponse& response) {
  const EventQueue::Taken taken = client.events().Take(proto::kMaxBatch);
  for (const Event& event : taken.events) {
    v1::Event& added = *response.add_events();
    added.set_kind(static_cast<v1::Event::Kind>(event.kind));
    added.set_id(event.id);
    added.set_device(event.device);
    added.set_port(event.port);
    added.set_message(Printable(event.message));
    if (event.kind == Event::Kind::kLeaseRevoked) client.leases().Forget(event.id);
  }
  response.set_more(taken.more);
  response.set_generation(taken.generation);
  return absl::OkStatus();
}

absl::Status OpenDirect(Client& client, const v1::OpenDirectRequest& request,
                        v1::OpenDirectResponse& response) {
  if (!client.direct()) {
    return Error(Reason::kDenied, "this client is brokered; ask for direct mode when connecting");
  }
  const std::span selector(&request.device(), request.device().empty() ? 0 : 1);
  ASSIGN_OR_RETURN(const auto domains, ChooseDomains(client, selector, "", BufferKind::kMemfd));
  const Domain& domain = *domains.front();
  const DomainExport handles = domain.exported().value_or(DomainExport{});
  ASSIGN_OR_RETURN(const uint64_t id, client.SendDescriptors({&handles.context_fd, 1}));
  response.set_device(domain.device().name());
  response.set_descriptor_id(id);
  response.set_pd_handle(handles.pd_handle);
  return absl::OkStatus();
}

}  // namespace

void AddRegistryService(const Host& host, Router& router) {
  const auto get_version = [epoch = host.epoch](std::unique_ptr<Call> call) {
    v1::GetVersionResponse response;
    response.set_release(RDMAREG_RELEASE);
    response.set_min_protocol(proto::kMinProtocol);
    response.set_max_protocol(proto::kMaxProtocol);
    response.set_epoch(epoch);
    call->Answer(absl::OkStatus(), response);
  };
  router.Add("Registry.GetVersion", {Router::Kind::kPublic, get_version});
  router.Add("Registry.Describe", Describe);
  router.Add("Registry.Register", Register);
  router.Add("Registry.Release", Release, Router::Kind::kRelease);
  router.Add("Registry.TakeEvents", TakeEvents, Router::Kind::kRelease);
  router.Add("Registry.OpenDirect", OpenDirect);
}

}  // namespace rdmareg
