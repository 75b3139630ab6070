#include "client/wire/names.h"

#include <algorithm>
#include <thread>
#include <utility>

#include "client/support/interrupt.h"
#include "client/wire/message.h"
#include "proto/names.pb-c.h"

namespace rdmareg::client {
namespace {

constexpr Method<Rdmareg__V1__NameDone> kCheck{"/rdmareg.v1.Names/CheckName",
                                               &rdmareg__v1__name_done__descriptor};
constexpr Method<Rdmareg__V1__NameGrant> kCreate{"/rdmareg.v1.Names/CreateName",
                                                 &rdmareg__v1__name_grant__descriptor};
constexpr Method<Rdmareg__V1__NameGrant> kAddPart{"/rdmareg.v1.Names/AddNamePart",
                                                  &rdmareg__v1__name_grant__descriptor};
constexpr Method<Rdmareg__V1__NameDone> kCommit{"/rdmareg.v1.Names/CommitName",
                                                &rdmareg__v1__name_done__descriptor};
constexpr Method<Rdmareg__V1__NameGrant> kOpen{"/rdmareg.v1.Names/OpenName",
                                               &rdmareg__v1__name_grant__descriptor};
constexpr Method<Rdmareg__V1__ListNamesResponse> kList{
    "/rdmareg.v1.Names/ListNames", &rdmareg__v1__list_names_response__descriptor};
constexpr Method<Rdmareg__V1__NameDone> kRemove{"/rdmareg.v1.Names/RemoveName",
                                                &rdmareg__v1__name_done__descriptor};
constexpr Method<Rdmareg__V1__ExportNameResponse> kExport{
    "/rdmareg.v1.Names/ExportName", &rdmareg__v1__export_name_response__descriptor};
constexpr Method<Rdmareg__V1__AwaitNameResponse> kAwait{
    "/rdmareg.v1.Names/AwaitName", &rdmareg__v1__await_name_response__descriptor};
constexpr Method<Rdmareg__V1__NameDone> kWatch{"/rdmareg.v1.Names/WatchName",
                                               &rdmareg__v1__name_done__descriptor};
constexpr Method<Rdmareg__V1__OpenNameStateResponse> kOpenState{
    "/rdmareg.v1.Names/OpenNameState", &rdmareg__v1__open_name_state_response__descriptor};
constexpr Method<Rdmareg__V1__BeginUpdateResponse> kBeginUpdate{
    "/rdmareg.v1.Names/BeginUpdate", &rdmareg__v1__begin_update_response__descriptor};
constexpr Method<Rdmareg__V1__EndUpdateResponse> kEndUpdate{
    "/rdmareg.v1.Names/EndUpdate", &rdmareg__v1__end_update_response__descriptor};
constexpr Method<Rdmareg__V1__NameDone> kKeepEndpoint{"/rdmareg.v1.Names/KeepEndpoint",
                                                      &rdmareg__v1__name_done__descriptor};
constexpr Method<Rdmareg__V1__NameDone> kDropEndpoint{"/rdmareg.v1.Names/DropEndpoint",
                                                      &rdmareg__v1__name_done__descriptor};

// A long wait for a name is made of short ones, between which the program can interrupt it. Only
// some of a connection's calls may be such waits, and further threads ask again after each period.
constexpr std::chrono::milliseconds kWaitPeriod{250};
constexpr uint32_t kMaxWaitingCalls = proto::kMaxConcurrentCalls / 2;

Status Incomplete() { return Fail(Reason::kProtocol, "the daemon's reply is incomplete"); }

std::string Bytes(const ProtobufCBinaryData& bytes) { return {bytes.data, bytes.data + bytes.len}; }
ProtobufCBinaryData Bytes(const std::string& bytes) {
  return {bytes.size(), reinterpret_cast<uint8_t*>(Text(bytes))};
}

NameInfo InfoOf(const Rdmareg__V1__Name& name) {
  NameInfo info{.name = name.name,
                .version = name.version,
                .metadata = Bytes(name.metadata),
                .ttl_ms = name.ttl_ms,
                .access = name.access,
                .relaxed_ordering = name.relaxed_ordering != 0,
                .devices = {name.devices, name.devices + name.n_devices},
                .age_ms = name.age_ms,
                .leases = name.leases,
                .expires_in_ms = name.expires_in_ms,
                .stored = name.stored != 0,
                .endpoints = {name.endpoints, name.endpoints + name.n_endpoints},
                .revision = name.revision != 0 ? name.revision : name.version,
                .state = NumberOf(name.state),
                .held = name.held != 0};
  for (const Rdmareg__V1__NamePart* part : std::span(name.parts, name.n_parts)) {
    info.parts.push_back({part->length, part->gpu, part->pci_address, part->allocation_bytes,
                          part->offset, Bytes(part->ipc_handle), part->ipc_offset});
  }
  return info;
}

// Takes the reply's descriptors whatever else is wrong with it, so that none is left behind.
Result<NameLease> Unpack(Connection& connection, const Rdmareg__V1__NameGrant& reply) {
  NameLease lease{.info = reply.name != nullptr ? InfoOf(*reply.name) : NameInfo(),
                  .part_number = reply.part};
  const bool complete = lease.part_number < lease.info.parts.size();
  if (reply.descriptor_id != 0) {
    Result<PrivateFd> buffer = connection.TakeDescriptor(reply.descriptor_id);
    if (complete && lease.part().kind() == RDMAREG_PART_GPU) {
      RDMAREG_ASSIGN(lease.shareable, connection.TakeDescriptor(reply.descriptor_id + 1));
    }
    RDMAREG_ASSIGN(lease.buffer, std::move(buffer));
  }
  if (!complete) return Incomplete();
  RDMAREG_ASSIGN(lease.keys, ParseKeys(reply.lease, connection));
  return lease;
}

void ReleaseUnwanted(Connection& connection, const Rdmareg__V1__NameGrant& reply) {
  static_cast<void>(Unpack(connection, reply));
  if (reply.lease != nullptr) PostRelease(connection, {&reply.lease->id, 1});
}

Result<NameLease> LeaseOf(Connection& connection, const Rdmareg__V1__NameGrant& reply) {
  Result<NameLease> lease = Unpack(connection, reply);
  if (!lease.ok() && reply.lease != nullptr) ReleaseLeases(connection, {&reply.lease->id, 1}, true);
  return lease;
}

// The message for a new part, and the options that send its descriptors. It points into itself.
struct NewPartMessage {
  NewPartMessage(Connection& connection, const NamePart& given, std::span<const int> fds)
      : options{.descriptors = fds,
                .first_id = fds.empty() ? 0 : connection.ReserveIds(fds.size())} {
    part.length = given.length;
    part.gpu = Text(given.gpu);
    part.pci_address = Text(given.pci_address);
    part.allocation_bytes = given.allocation_bytes;
    part.offset = given.offset;
    part.ipc_handle = Bytes(given.ipc_handle);
    part.ipc_offset = given.ipc_offset;
    message.part = &part;
    message.buffer_id = options.first_id;
    message.shareable_id = fds.size() > 1 ? options.first_id + 1 : 0;
  }
  NewPartMessage(const NewPartMessage&) = delete;
  NewPartMessage& operator=(const NewPartMessage&) = delete;

  CallOptions options;
  Rdmareg__V1__NamePart part = RDMAREG__V1__NAME_PART__INIT;
  Rdmareg__V1__NewNamePart message = RDMAREG__V1__NEW_NAME_PART__INIT;
};

Rdmareg__V1__CreateNameRequest CreateRequest(const std::string& name, const NameOptions& options,
                                             std::span<char*> devices, NewPartMessage& first) {
  Rdmareg__V1__CreateNameRequest request = RDMAREG__V1__CREATE_NAME_REQUEST__INIT;
  request.name = Text(name);
  request.first = &first.message;
  request.metadata = Bytes(options.metadata);
  request.ttl_ms = options.ttl_ms;
  request.access = options.keys.access;
  request.relaxed_ordering = options.keys.has(RDMAREG_RELAXED_ORDERING);
  request.replace = options.replace;
  request.revision = options.revision;
  request.devices = devices.data();
  request.n_devices = devices.size();
  return request;
}

Rdmareg__V1__NameRequest NameRequest(const std::string& name) {
  Rdmareg__V1__NameRequest request = RDMAREG__V1__NAME_REQUEST__INIT;
  request.name = Text(name);
  return request;
}

Rdmareg__V1__KeptEndpointRequest EndpointRequest(const std::string& name, uint64_t endpoint) {
  Rdmareg__V1__KeptEndpointRequest request = RDMAREG__V1__KEPT_ENDPOINT_REQUEST__INIT;
  request.name = Text(name);
  request.endpoint = endpoint;
  return request;
}

Rdmareg__V1__EndUpdateRequest EndRequest(const std::string& name, uint64_t version, uint64_t update,
                                         const UpdateEnd& end) {
  Rdmareg__V1__EndUpdateRequest request = RDMAREG__V1__END_UPDATE_REQUEST__INIT;
  request.name = Text(name);
  request.version = version;
  request.update = update;
  request.outcome = static_cast<Rdmareg__V1__EndUpdateRequest__Outcome>(end.outcome);
  request.revision = end.revision;
  request.replace_metadata = end.metadata.has_value();
  if (end.metadata) request.metadata = Bytes(*end.metadata);
  return request;
}

// Calls `ask` with the milliseconds that the daemon may wait, at least 1, until it returns true.
// The result is false if the deadline comes first.
Result<bool> WaitInPeriods(Connection& connection, Deadline deadline,
                           const std::function<Result<bool>(uint32_t wait_ms)>& ask) {
  for (InterruptPoll interrupt;;) {
    const Deadline next = std::min(deadline, Clock::now() + kWaitPeriod);
    const bool may_wait = connection.waiting_calls()++ < kMaxWaitingCalls;
    const int64_t left = std::chrono::ceil<std::chrono::milliseconds>(next - Clock::now()).count();
    if (!may_wait) --connection.waiting_calls();
    Result<bool> done = ask(std::max<int64_t>(1, may_wait ? left : 0));
    if (may_wait) --connection.waiting_calls();
    if (!done.ok() || *done || Clock::now() >= deadline) return done;
    std::this_thread::sleep_until(next);
    RDMAREG_TRY(interrupt.Check());
  }
}

}  // namespace

Status CheckName(Connection& connection, const std::string& name, const NameOptions& options,
                 const NamePart& first) {
  std::vector<char*> devices = Texts(options.keys.devices);
  NewPartMessage part(connection, first, {});
  return Call(connection, kCheck, CreateRequest(name, options, devices, part).base).status();
}

Result<NameLease> CreateName(Connection& connection, const std::string& name,
                             const NameOptions& options, const NamePart& first,
                             std::span<const int> fds) {
  std::vector<char*> devices = Texts(options.keys.devices);
  NewPartMessage part(connection, first, fds);
  const auto request = CreateRequest(name, options, devices, part);
  RDMAREG_ASSIGN(const auto reply,
                 Call(connection, kCreate, request.base, part.options, ReleaseUnwanted));
  return LeaseOf(connection, *reply);
}

Result<NameLease> AddNamePart(Connection& connection, const NameInfo& draft, const NamePart& part,
                              std::span<const int> fds) {
  NewPartMessage added(connection, part, fds);
  Rdmareg__V1__AddNamePartRequest request = RDMAREG__V1__ADD_NAME_PART_REQUEST__INIT;
  request.name = Text(draft.name);
  request.version = draft.version;
  request.part = &added.message;
  RDMAREG_ASSIGN(const auto reply,
                 Call(connection, kAddPart, request.base, added.options, ReleaseUnwanted));
  return LeaseOf(connection, *reply);
}

Status CommitName(Connection& connection, const NameInfo& draft) {
  Rdmareg__V1__CommitNameRequest request = RDMAREG__V1__COMMIT_NAME_REQUEST__INIT;
  request.name = Text(draft.name);
  request.version = draft.version;
  return Call(connection, kCommit, request.base).status();
}

Result<NameLease> OpenName(Connection& connection, const std::string& name,
                           const OpenOptions& options) {
  Rdmareg__V1__OpenNameRequest request = RDMAREG__V1__OPEN_NAME_REQUEST__INIT;
  request.name = Text(name);
  request.version = options.version;
  request.part = options.part;
  request.writable = options.writable;
  request.keys_only = options.keys_only;
  request.or_revision = options.or_revision;
  NameLease lease;
  const auto ask = [&](uint32_t wait_ms) -> Result<bool> {
    // Without any wait, the daemon calls a missing name an error.
    request.wait_ms = options.wait.count() == 0 ? 0 : wait_ms;
    RDMAREG_ASSIGN(const auto reply, Call(connection, kOpen, request.base,
                                          {.extra_time = std::chrono::milliseconds(request.wait_ms),
                                           .repeat_while_busy = connection.timeout()},
                                          ReleaseUnwanted));
    if (reply->lease == nullptr) return false;
    RDMAREG_ASSIGN(lease, LeaseOf(connection, *reply));
    return true;
  };
  RDMAREG_ASSIGN(const bool opened, WaitInPeriods(connection, Clock::now() + options.wait, ask));
  if (opened) return lease;
  return Fail(Reason::kTimeout, "nobody committed %s in time; check its writer, or wait longer",
              name.c_str());
}

Result<std::vector<NameInfo>> ListNames(Connection& connection, const std::string& prefix) {
  std::vector<NameInfo> names;
  Rdmareg__V1__ListNamesRequest request = RDMAREG__V1__LIST_NAMES_REQUEST__INIT;
  request.prefix = Text(prefix);
  for (;;) {
    RDMAREG_ASSIGN(const auto reply, Call(connection, kList, request.base));
    for (const auto* name : std::span(reply->names, reply->n_names)) names.push_back(InfoOf(*name));
    if (!reply->more || reply->n_names == 0) return names;
    request.after = Text(names.back().name);
  }
}

Status RemoveName(Connection& connection, const std::string& name) {
  return Call(connection, kRemove, NameRequest(name).base).status();
}

Result<ExportedName> ExportName(Connection& connection, const std::string& name) {
  RDMAREG_ASSIGN(const auto reply, Call(connection, kExport, NameRequest(name).base));
  if (reply->name == nullptr || reply->name->n_parts != reply->n_parts) return Incomplete();
  ExportedName exported{.info = InfoOf(*reply->name)};
  exported.info.version = 0;  // This reply has the revision in its place.
  for (const Rdmareg__V1__Lease* part : std::span(reply->parts, reply->n_parts)) {
    RDMAREG_ASSIGN(exported.parts.emplace_back(), ParseKeys(part, connection));
  }
  RDMAREG_ASSIGN(exported.stamp, ParseKeys(reply->stamp, connection));
  return exported;
}

Result<NameInfo> AwaitName(Connection& connection, const std::string& name, uint64_t revision,
                           Deadline deadline) {
  Rdmareg__V1__AwaitNameRequest request = RDMAREG__V1__AWAIT_NAME_REQUEST__INIT;
  request.name = Text(name);
  request.revision = revision;
  NameInfo found;
  const auto ask = [&](uint32_t wait_ms) -> Result<bool> {
    request.wait_ms = wait_ms;
    RDMAREG_ASSIGN(const auto reply, Call(connection, kAwait, request.base,
                                          {.extra_time = std::chrono::milliseconds(wait_ms)}));
    if (reply->name != nullptr) found = InfoOf(*reply->name);
    return reply->name != nullptr;
  };
  RDMAREG_ASSIGN(const bool changed, WaitInPeriods(connection, deadline, ask));
  if (changed) return found;
  return Fail(Reason::kTimeout,
              "no new version of %s came in time; check its writer, or wait longer", name.c_str());
}

Status WatchName(Connection& connection, const std::string& name, bool wanted) {
  Rdmareg__V1__WatchNameRequest request = RDMAREG__V1__WATCH_NAME_REQUEST__INIT;
  request.name = Text(name);
  request.stop = !wanted;
  return Call(connection, kWatch, request.base).status();
}

Result<PrivateFd> OpenNameState(Connection& connection, const NameInfo& name) {
  Rdmareg__V1__OpenNameStateRequest request = RDMAREG__V1__OPEN_NAME_STATE_REQUEST__INIT;
  request.name = Text(name.name);
  request.version = name.version;
  RDMAREG_ASSIGN(
      const auto reply,
      Call(connection, kOpenState, request.base, {.repeat_while_busy = connection.timeout()},
           [](Connection& on, const auto& late) { on.DropDescriptor(late.descriptor_id); }));
  return connection.TakeDescriptor(reply->descriptor_id);
}

Result<uint64_t> BeginUpdate(Connection& connection, const NameInfo& name, bool rewrite) {
  Rdmareg__V1__BeginUpdateRequest request = RDMAREG__V1__BEGIN_UPDATE_REQUEST__INIT;
  request.name = Text(name.name);
  request.version = name.version;
  request.rewrite = rewrite;
  const auto undo = [text = name.name, version = name.version](Connection& on, const auto& late) {
    const UpdateEnd unchanged{.outcome = UpdateEnd::Outcome::kUnchanged};
    on.Post(kEndUpdate.path, EncodeRequest(EndRequest(text, version, late.update, unchanged).base));
  };
  RDMAREG_ASSIGN(const auto reply, Call(connection, kBeginUpdate, request.base,
                                        {.repeat_while_busy = connection.timeout()}, undo));
  return reply->update != 0 ? Result<uint64_t>(reply->update) : Incomplete();
}

Result<uint64_t> EndUpdate(Connection& connection, const NameInfo& name, uint64_t update,
                           const UpdateEnd& end) {
  const auto request = EndRequest(name.name, name.version, update, end);
  RDMAREG_ASSIGN(const auto reply, Call(connection, kEndUpdate, request.base));
  return reply->revision;
}

Status KeepEndpoint(Connection& connection, const std::string& name, uint64_t endpoint) {
  return Call(connection, kKeepEndpoint, EndpointRequest(name, endpoint).base).status();
}

Status DropEndpoint(Connection& connection, const std::string& name, uint64_t endpoint) {
  return Call(connection, kDropEndpoint, EndpointRequest(name, endpoint).base).status();
}

}  // namespace rdmareg::client
