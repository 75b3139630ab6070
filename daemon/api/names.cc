#include <algorithm>
#include <utility>

#include "daemon/api/messages.h"
#include "daemon/api/services.h"
#include "daemon/names/messages.h"
#include "daemon/session/device_choice.h"
#include "daemon/support/log.h"

namespace rdmareg {
namespace {

constexpr absl::Duration kDefaultTtl = absl::Hours(1);
constexpr int kNamesPerReply = 64;

NameTable& TableOf(const Client& client) { return *client.state().names; }

absl::StatusOr<NameTerms> ReadTerms(const Client& client, const v1::CreateNameRequest& request) {
  RETURN_IF_ERROR(CheckName(request.name()));
  RETURN_IF_ERROR(CheckMetadata(request.metadata()));
  RETURN_IF_ERROR(CheckRevision(request.revision()));
  RETURN_IF_ERROR(CheckDeviceCount(request.devices_size()));
  const absl::Duration asked = request.ttl_ms() == 0
                                   ? kDefaultTtl
                                   : absl::Milliseconds(static_cast<double>(request.ttl_ms()));
  return NameTerms{.name = request.name(),
                   .version = NewVersionId(),
                   .revision = request.revision(),
                   .metadata = request.metadata(),
                   .ttl = TimeLimit(std::min(asked, client.tenant().policy()->max_name_ttl)),
                   .access = request.access() | kLocalWrite,
                   .relaxed = request.relaxed_ordering(),
                   .origin = client.directory(),
                   .ipc = !request.first().part().ipc_handle().empty()};
}

// Comes first in a handler, so that a refusal leaves no descriptor in the inbox.
absl::StatusOr<std::unique_ptr<NamePart>> TakePart(Client& client, const v1::NewNamePart& sent) {
  std::vector<uint64_t> ids = {sent.buffer_id()};
  if (sent.shareable_id() != 0) ids.push_back(sent.shareable_id());
  Inbox::Taken taken = client.inbox().Take(ids);
  ASSIGN_OR_RETURN(PartTerms terms, ReadPart(sent.part()));
  if (taken.size() != (terms.vmm() ? 2 : 1)) {
    return Error(Reason::kInvalid, "a VMM allocation takes two descriptors, and other memory one");
  }
  ASSIGN_OR_RETURN(TenantFd buffer, std::move(taken.at(sent.buffer_id())));
  TenantFd shareable;
  if (terms.vmm()) {
    ASSIGN_OR_RETURN(shareable, std::move(taken.at(sent.shareable_id())));
  }
  return NamePart::Accept(client.state().tenant, std::move(terms), std::move(buffer),
                          std::move(shareable));
}

// The client's domains on the version's devices, if it may have new work there.
absl::StatusOr<NameVersion::Domains> DomainsFor(Client& client, const NameVersion& version) {
  std::vector<std::string> devices;
  for (const auto& domain : version.domains()) devices.push_back(domain->device().name());
  return ChooseDomains(client, devices, "", BufferKind::kMemfd);
}

// Gives the client a lease on a part, which takes a share of the hold.
absl::Status GrantPart(Client& client, const NameTable::Hold& hold, uint32_t index, bool writable,
                       v1::NameGrant& grant) {
  const NameVersion& version = hold->version();
  const NamePart& part = *version.parts()[index];
  ASSIGN_OR_RETURN(const NameVersion::Domains domains, DomainsFor(client, version));
  const Access access = version.terms().access & (writable ? kAllAccess : kRemoteRead);
  LeaseOwner owner = client.AsOwner(version.terms().name);
  owner.attachment = hold;

  // The name's keys are of no use in the domain of a client in direct mode.
  RegionCache& regions = *client.state().regions;
  const LeaseRequest own = {part.terms().offset, part.terms().length, access, Sharing::kExclusive,
                            part.terms().Relaxed(access, version.terms().relaxed)};
  ASSIGN_OR_RETURN(const std::shared_ptr<Lease> lease,
                   client.direct() ? regions.Acquire(part.source(), own, domains, std::move(owner))
                                   : regions.Share(part.lease(), access, std::move(owner)));
  RETURN_IF_ERROR(client.Grant(lease));
  Fill(TableOf(client).Describe(version), *grant.mutable_name());
  Fill(*lease, *grant.mutable_lease());
  grant.set_part(index);
  return absl::OkStatus();
}

absl::Status Check(Client& client, const v1::CreateNameRequest& request, v1::NameDone& /*done*/) {
  RETURN_IF_ERROR(ReadTerms(client, request).status());
  RETURN_IF_ERROR(TableOf(client).CheckFree(request.name(), request.replace()));
  const v1::NamePart& part = request.first().part();
  Quota& quota = client.tenant().quota();
  RETURN_IF_ERROR(quota.Reserve(Resource::kBytes, part.length()).status());
  return quota.Reserve(Resource::kHostBytes, part.gpu().empty() ? part.length() : 0).status();
}

absl::Status Create(Client& client, const v1::CreateNameRequest& request, v1::NameGrant& grant) {
  ASSIGN_OR_RETURN(std::unique_ptr<NamePart> part, TakePart(client, request.first()));
  ASSIGN_OR_RETURN(NameTerms terms, ReadTerms(client, request));
  const std::vector<std::string> selectors(request.devices().begin(), request.devices().end());
  ASSIGN_OR_RETURN(
      NameVersion::Domains domains,
      ChooseDomains(client, selectors, part->terms().pci_address, part->source().kind));
  // A name lives in the tenant's domains, even if its creator has domains of its own.
  for (std::shared_ptr<Domain>& domain : domains) {
    ASSIGN_OR_RETURN(domain, client.state().domains.On(domain->device()));
  }
  ASSIGN_OR_RETURN(
      const NameTable::Hold hold,
      TableOf(client).Begin(std::move(terms), std::move(domains), client.id(), request.replace()));
  ASSIGN_OR_RETURN(const uint32_t index, hold->version().Add(std::move(part)));
  return GrantPart(client, hold, index, /*writable=*/true, grant);
}

absl::Status AddPart(Client& client, const v1::AddNamePartRequest& request, v1::NameGrant& grant) {
  ASSIGN_OR_RETURN(std::unique_ptr<NamePart> part, TakePart(client, request.part()));
  RETURN_IF_ERROR(CheckName(request.name()));
  ASSIGN_OR_RETURN(const NameTable::Hold hold,
                   TableOf(client).Find(request.name(), request.version(), client.id()));
  if (hold->version().terms().ipc || part->terms().ipc()) {
    return Error(Reason::kInvalid, "an IPC handle must be its name's only part; use another name");
  }
  RETURN_IF_ERROR(DomainsFor(client, hold->version()).status());
  ASSIGN_OR_RETURN(const uint32_t index, hold->version().Add(std::move(part)));
  return GrantPart(client, hold, index, /*writable=*/true, grant);
}

absl::Status Commit(Client& client, const v1::CommitNameRequest& request, v1::NameDone& /*done*/) {
  RETURN_IF_ERROR(CheckName(request.name()));
  if (request.version() == 0) return Error(Reason::kInvalid, "give the version of the draft");
  return TableOf(client).Commit(request.name(), request.version(), client.id());
}

absl::StatusOr<uint64_t> SendMemory(Client& client, const NamePart& part, bool writable) {
  std::vector<int> fds = {part.source().fd};
  UniqueFd read_only;
  if (part.terms().vmm()) fds.push_back(part.shareable());
  if (part.terms().host() && !writable) {
    ASSIGN_OR_RETURN(read_only, part.ReopenReadOnly());
    fds = {read_only.get()};
  }
  return client.SendDescriptors(fds);
}

absl::Status OpenHeld(Client& client, const NameTable::Hold& hold,
                      const v1::OpenNameRequest& request, v1::NameGrant& grant) {
  const std::vector<const NamePart*> parts = hold->version().parts();
  if (request.part() >= parts.size()) {
    return Error(Reason::kRange, "%s has no part %d; its %d are numbered from 0", request.name(),
                 request.part(), parts.size());
  }
  // A writer must be able to open it, to make it whole again.
  if (hold->version().condition() == NameCondition::kIncomplete && !request.writable() &&
      !request.keys_only()) {
    return hold->version().Incomplete();
  }
  RETURN_IF_ERROR(GrantPart(client, hold, request.part(), request.writable(), grant));
  if (request.keys_only()) return absl::OkStatus();
  const absl::StatusOr<uint64_t> sent =
      SendMemory(client, *parts[request.part()], request.writable());
  if (sent.ok()) {
    grant.set_descriptor_id(*sent);
  } else {
    client.leases().Release(grant.lease().id(), /*defer=*/true).IgnoreError();
  }
  return sent.status();
}

void EndWaits(Client& client) { TableOf(client).EndWaits(client.id()); }

// Runs again each time that the wait ends: the name may have gone before this gets its turn.
void OpenBy(NameClock::time_point deadline, const v1::OpenNameRequest& request,
            std::unique_ptr<Call> call) {
  const std::shared_ptr<Client> client = call->client().shared_from_this();
  NameTable& table = TableOf(*client);
  v1::NameGrant grant;
  // Nobody would learn the id of a lease that was granted now, and so nobody could release it.
  const std::stop_token cancellation = call->cancellation();
  if (cancellation.stop_requested()) {
    return call->Answer(Error(Reason::kCancelled, "the caller gave up"), grant);
  }
  const VersionId version =
      request.or_revision() ? table.Resolve(request.name(), request.version()) : request.version();
  auto hold = table.Find(request.name(), version, client->id());
  if (hold.ok()) {
    const absl::Status opened = OpenHeld(*client, *hold, request, grant);
    hold->reset();  // Before the answer, or the client's next call could find it still held.
    return call->Answer(opened, grant);
  }
  if (request.wait_ms() == 0 || request.version() != 0 || client->ended()) {
    return call->Answer(hold.status(), grant);
  }
  if (NameClock::now() >= deadline) return call->Answer(absl::OkStatus(), grant);

  Log(Severity::kDebug, "client %d waits for the name %s", client->id(), request.name());
  table.Await(request.name(), std::nullopt, client->id(), deadline,
              [deadline, request, call = std::move(call)]() mutable {
                OpenBy(deadline, request, std::move(call));
              });
  // Either may have come and gone since the checks above.
  if (client->ended() || cancellation.stop_requested()) EndWaits(*client);
}

void Open(std::unique_ptr<Call> call) {
  v1::OpenNameRequest request;
  absl::Status read = call->Parse(request);
  if (read.ok()) read = CheckName(request.name());
  if (!read.ok()) return call->Answer(read, v1::NameGrant());
  OpenBy(NameClock::now() + std::chrono::milliseconds(request.wait_ms()), request, std::move(call));
}

absl::Status List(Client& client, const v1::ListNamesRequest& request,
                  v1::ListNamesResponse& response) {
  for (const NameInfo& info : TableOf(client).List()) {
    const std::string& name = info.terms.name;
    if (!info.committed || name <= request.after() || !name.starts_with(request.prefix())) continue;
    response.set_more(response.names_size() == kNamesPerReply);
    if (response.more()) break;
    Fill(info, *response.add_names());
  }
  return absl::OkStatus();
}

absl::Status Remove(Client& client, const v1::NameRequest& request, v1::NameDone& /*done*/) {
  RETURN_IF_ERROR(CheckName(request.name()));
  return TableOf(client).Remove(request.name(), absl::OkStatus());
}

absl::Status Export(Client& client, const v1::NameRequest& request,
                    v1::ExportNameResponse& response) {
  RETURN_IF_ERROR(CheckName(request.name()));
  ASSIGN_OR_RETURN(const auto version, TableOf(client).Peek(request.name()));
  if ((version->terms().access & kRemoteRead) == 0) {
    return Error(Reason::kDenied, "peers may not read %s; create it with remote read access",
                 request.name());
  }
  RETURN_IF_ERROR(DomainsFor(client, *version).status());
  ASSIGN_OR_RETURN(const auto stamp, version->Stamp(client.host().epoch));
  const NameInfo info = TableOf(client).Describe(*version);
  if (info.condition == NameCondition::kIncomplete) return version->Incomplete();
  if (info.condition == NameCondition::kUpdating) {
    return Error(Reason::kBusy, "%s is being updated; wait for its next version", request.name());
  }
  Fill(*stamp, *response.mutable_stamp());
  for (const NamePart* part : version->parts()) Fill(part->lease(), *response.add_parts());
  Fill(info, *response.mutable_name());
  response.mutable_name()->set_version(info.contents.revision);
  return absl::OkStatus();
}

absl::Status KeepEndpoint(Client& client, const v1::KeptEndpointRequest& request,
                          v1::NameDone& /*done*/) {
  RETURN_IF_ERROR(CheckName(request.name()));
  ASSIGN_OR_RETURN(const EndpointHold endpoint, client.endpoints().Find(request.endpoint()));
  ASSIGN_OR_RETURN(const auto version, TableOf(client).Peek(request.name()));
  const NameVersion::Domains& domains = version->domains();
  if (std::none_of(domains.begin(), domains.end(),
                   [&](const auto& domain) { return &domain->device() == &endpoint->device(); })) {
    return Error(Reason::kMismatch, "the endpoint is on %s and %s is on %s; make one there",
                 endpoint->device().name(), request.name(), domains.front()->device().name());
  }
  return TableOf(client).KeepEndpoint(request.name(), endpoint->id(), endpoint);
}

absl::Status DropEndpoint(Client& client, const v1::KeptEndpointRequest& request,
                          v1::NameDone& /*done*/) {
  RETURN_IF_ERROR(CheckName(request.name()));
  return TableOf(client).FindEndpoint(request.name(), request.endpoint(), /*drop=*/true).status();
}

absl::Status ResumeEndpoint(Client& client, const v1::KeptEndpointRequest& request,
                            v1::CreateEndpointResponse& response) {
  RETURN_IF_ERROR(CheckName(request.name()));
  if (client.direct()) {
    return Error(Reason::kUnsupported, "a client in direct mode has no endpoints; connect another");
  }
  ASSIGN_OR_RETURN(const EndpointHold kept,
                   TableOf(client).FindEndpoint(request.name(), request.endpoint(), false));
  return GiveEndpoint(client, kept, request.queue(), response);
}

}  // namespace

void AddNamesService(Router& router) {
  router.Add("Names.CheckName", Check);
  router.Add("Names.CreateName", Create);
  router.Add("Names.AddNamePart", AddPart);
  router.Add("Names.CommitName", Commit);
  router.Add("Names.OpenName", {Router::Kind::kWait, Open, EndWaits});
  router.Add("Names.ListNames", List);
  router.Add("Names.RemoveName", Remove, Router::Kind::kRelease);
  router.Add("Names.ExportName", Export);
  router.Add("Names.KeepEndpoint", KeepEndpoint);
  router.Add("Names.DropEndpoint", DropEndpoint, Router::Kind::kRelease);
  router.Add("Names.ResumeEndpoint", ResumeEndpoint);
  AddNameUpdates(router);
}

}  // namespace rdmareg
