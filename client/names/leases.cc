#include "client/names/leases.h"

#include <thread>
#include <utility>
#include <vector>

#include "base/printable.h"
#include "client/cache/claim.h"
#include "client/gpu/sync.h"
#include "client/names/calls.h"

namespace rdmareg::client::names {
namespace {

using Granted = Reply<Rdmareg__V1__NameGrant>;

Result<const Rdmareg__V1__NamePart*> PartOf(const Rdmareg__V1__NameGrant& grant) {
  if (grant.name == nullptr || grant.part >= grant.name->n_parts) return Incomplete();
  return grant.name->parts[grant.part];
}

// Gives back a grant that will not be used.
void Decline(Connection& connection, const Rdmareg__V1__NameGrant& grant) {
  if (grant.descriptor_id != 0) {
    connection.DropDescriptor(grant.descriptor_id);
    const auto part = PartOf(grant);
    if (part.ok() && KindOf(**part) == RDMAREG_PART_GPU) {
      connection.DropDescriptor(grant.descriptor_id + 1);
    }
  }
  if (grant.lease != nullptr) connection.PostRelease({&grant.lease->id, 1});
}

// If the new daemon lacks the version, the holder still has the memory, and gets keys for that.
Result<Keys> Renew(Connection& connection, Buffer& buffer) {
  const Named& named = *Named::Of(buffer);
  const Rdmareg__V1__Name& name = named.name();
  Rdmareg__V1__OpenNameRequest request = RDMAREG__V1__OPEN_NAME_REQUEST__INIT;
  request.name = name.name;
  request.version = name.version;
  request.part = named.part();
  request.writable = !buffer.read_only;
  request.keys_only = true;
  const Result<Granted> grant = connection.Call(kOpen, request.base, {.late = Decline});
  if (grant.ok()) return Keys::Parse((*grant)->lease);
  if (grant.status().reason() != Reason::kStale) return grant.status();

  const uint32_t ordering = name.relaxed_ordering ? RDMAREG_RELAXED_ORDERING : 0;
  const Request plain{.access = name.access & (buffer.read_only ? kRemoteRead : kAllAccess),
                      .flags = RDMAREG_EXACT | ordering,
                      .devices = {name.devices, name.devices + name.n_devices}};
  Claim claim = Claim::On(buffer, 0, name.parts[named.part()]->length, plain);
  Submit(connection, {&claim, 1});
  return std::move(claim.keys);
}

// Makes a lease of a grant and the memory for it, or gives the grant back.
Result<Lease*> Adopt(Client& client, Connection& connection, Granted grant,
                     Result<std::shared_ptr<Buffer>> buffer, bool renewable = true) {
  Result<Keys> keys = Keys::Parse(grant->lease);
  Status sound = buffer.status();
  sound.Update(keys.status());
  sound.Update(PartOf(*grant).status());
  if (sound.ok() && keys->length > (*buffer)->size) sound = Incomplete();
  if (!sound.ok()) {
    if (grant->lease != nullptr) Surrender(connection, {&grant->lease->id, 1}, true);
    return sound;
  }
  const uint32_t flags = RDMAREG_LOCAL_WRITE_IF_POSSIBLE |
                         (grant->name->relaxed_ordering ? RDMAREG_RELAXED_ORDERING : 0);
  Named::Of(**buffer)->Set(std::move(grant));
  const Renewal renew = [memory = *buffer](Connection& next) { return Renew(next, *memory); };
  return client.Adopt(connection, std::move(*keys), *buffer, flags, renewable ? renew : nullptr);
}

// Makes a call that carries a new part in `field`, which is in `request`.
Result<Lease*> Offer(Client& client, Connection& connection,
                     const Method<Rdmareg__V1__NameGrant>& method, const ProtobufCMessage& request,
                     Rdmareg__V1__NewNamePart*& field, NewPart part) {
  std::vector<int> fds = {part.buffer->fd()};
  if (part.shareable) fds.push_back(part.shareable.get());
  Rdmareg__V1__NamePart described = part.Describe();
  Rdmareg__V1__NewNamePart message = RDMAREG__V1__NEW_NAME_PART__INIT;
  message.part = &described;
  message.buffer_id = connection.ReserveIds(fds.size());
  message.shareable_id = part.shareable ? message.buffer_id + 1 : 0;
  field = &message;
  Result<Granted> grant = connection.Call(
      method, request, {.descriptors = fds, .first_id = message.buffer_id, .late = Decline});
  field = nullptr;
  RDMAREG_TRY(grant.status());
  return Adopt(client, connection, std::move(*grant), part.buffer);
}

// Starts a version, with memory that `make` is asked for only if the daemon is likely to take it.
template <typename Make>
Result<Lease*> Begin(Client& client, const char* name, uint64_t length, const char* gpu,
                     const rdmareg_name_options& options, Make make) {
  constexpr uint32_t kKnown = RDMAREG_NAME_REPLACE | RDMAREG_NAME_RELAXED_ORDERING;
  Rdmareg__V1__CreateNameRequest request = RDMAREG__V1__CREATE_NAME_REQUEST__INIT;
  RDMAREG_ASSIGN(request.name, NameField(name));
  if ((options.flags & ~kKnown) != 0) {
    return Fail(Reason::kInvalid, "flags %#x has bits that this library does not know",
                options.flags);
  }
  if (length == 0) return Fail(Reason::kRange, "the length is 0; ask for at least a byte");
  if (std::string fault = proto::FaultOfMetadata(options.metadata_length); !fault.empty()) {
    return Status(Reason::kInvalid, std::move(fault));
  }
  if (options.metadata_length > 0) RDMAREG_TRY(NotNull(options.metadata, "metadata"));
  const rdmareg_register_options keys = {.size = sizeof keys,
                                         .access = options.access,
                                         .devices = options.devices,
                                         .device_count = options.device_count};
  RDMAREG_ASSIGN(const Request checked, Request::Read(&keys));
  std::vector<char*> devices;
  for (const std::string& device : checked.devices) devices.push_back(Text(device));

  request.metadata = {options.metadata_length,
                      static_cast<uint8_t*>(const_cast<void*>(options.metadata))};
  request.ttl_ms = options.ttl_ms;
  request.access = checked.access;
  request.relaxed_ordering = (options.flags & RDMAREG_NAME_RELAXED_ORDERING) != 0;
  request.replace = (options.flags & RDMAREG_NAME_REPLACE) != 0;
  request.devices = devices.data();
  request.n_devices = devices.size();

  const std::string place = Printable(Text(gpu));
  Rdmareg__V1__NamePart intended = RDMAREG__V1__NAME_PART__INIT;
  intended.length = length;
  intended.gpu = Text(place);
  Rdmareg__V1__NewNamePart first = RDMAREG__V1__NEW_NAME_PART__INIT;
  first.part = &intended;
  request.first = &first;
  RDMAREG_ASSIGN(const std::shared_ptr<Connection> connection, client.connection());
  Status admitted = connection->Call(kCheck, request.base).status();
  if (admitted.reason() == Reason::kQuota && client.Flush().ok()) {
    admitted = connection->Call(kCheck, request.base).status();
  }
  RDMAREG_TRY(admitted);

  RDMAREG_ASSIGN(NewPart part, make());
  return Offer(client, *connection, kCreate, request.base, request.first, std::move(part));
}

// The daemon is busy while other threads have yet to take the descriptors that it has sent them.
Result<Granted> AskToOpen(Connection& connection, const Rdmareg__V1__OpenNameRequest& request) {
  const std::chrono::milliseconds wait(request.wait_ms);
  for (const Deadline deadline = connection.NewDeadline() + wait;;) {
    Result<Granted> grant =
        connection.Call(kOpen, request.base, {.extra_time = wait, .late = Decline});
    if (grant.status().reason() != Reason::kBusy || Clock::now() >= deadline) return grant;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

Result<std::shared_ptr<Buffer>> Map(Connection& connection, const Rdmareg__V1__NameGrant& grant,
                                    const rdmareg_open_options& options) {
  // Both are taken before either is judged, so that neither is left behind.
  Result<PrivateFd> buffer = connection.TakeDescriptor(grant.descriptor_id);
  RDMAREG_ASSIGN(const Rdmareg__V1__NamePart* const part, PartOf(grant));
  PrivateFd shareable;
  if (KindOf(*part) == RDMAREG_PART_GPU) {
    RDMAREG_ASSIGN(shareable, connection.TakeDescriptor(grant.descriptor_id + 1));
  }
  RDMAREG_TRY(buffer.status());
  return MapPart(*part, std::move(*buffer), shareable, (options.flags & RDMAREG_OPEN_WRITABLE) != 0,
                 options.gpu);
}

}  // namespace

Result<const Named*> NameOf(const Lease& lease) {
  if (const Named* const named = Named::Of(*lease.buffer())) return named;
  return Fail(Reason::kNotFound, "this lease is not on a named buffer; create or open one");
}

Result<Lease*> Create(Client& client, const char* name, uint64_t length,
                      const rdmareg_name_options& options) {
  return Begin(client, name, length, options.gpu, options,
               [&] { return NewPart::Allocate(length, options.gpu); });
}

Result<Lease*> AddPart(const Lease& draft, uint64_t length, const char* gpu) {
  RDMAREG_ASSIGN(const Named* const named, NameOf(draft));
  RDMAREG_TRY(draft.Check());
  RDMAREG_ASSIGN(const std::shared_ptr<Connection> connection, draft.client().connection());
  Rdmareg__V1__AddNamePartRequest request = RDMAREG__V1__ADD_NAME_PART_REQUEST__INIT;
  request.name = named->name().name;
  request.version = named->name().version;
  RDMAREG_ASSIGN(NewPart part, NewPart::Allocate(length, gpu));
  return Offer(draft.client(), *connection, kAddPart, request.base, request.part, std::move(part));
}

Status Commit(const Lease& draft, const rdmareg_commit_options& options) {
  RDMAREG_ASSIGN(const Named* const named, NameOf(draft));
  RDMAREG_TRY(draft.Check());
  const std::optional<gpu::Context> context = gpu::ContextOf(*draft.buffer());
  gpu::Order order{options.stream, options.event};
  if (order.empty() && context) order.stream = RDMAREG_DEFAULT_STREAM;
  RDMAREG_TRY(order.Await(context, gpu::DeadlineIn(options.timeout_ms)));

  RDMAREG_ASSIGN(const std::shared_ptr<Connection> connection, draft.client().connection());
  Rdmareg__V1__CommitNameRequest request = RDMAREG__V1__COMMIT_NAME_REQUEST__INIT;
  request.name = named->name().name;
  request.version = named->name().version;
  return connection->Call(kCommit, request.base).status();
}

Result<Lease*> Share(Client& client, const char* name, const void* pointer, uint64_t length,
                     const rdmareg_name_options& options) {
  if (options.gpu != nullptr || options.ttl_ms != 0) {
    return Fail(
        Reason::kInvalid,
        "shared memory stays on its GPU and ends with its lease; give no GPU or time limit");
  }
  RDMAREG_ASSIGN(Lease* const lease, Begin(client, name, length, "a GPU", options, [&] {
                   return NewPart::ShareByIpc(client, pointer, length);
                 }));
  if (Status committed = Commit(*lease, {}); !committed.ok()) {
    static_cast<void>(Client::Release(lease, true));
    return committed;
  }
  return lease;
}

Result<Lease*> Open(Client& client, const char* name, const rdmareg_open_options& options) {
  Rdmareg__V1__OpenNameRequest request = RDMAREG__V1__OPEN_NAME_REQUEST__INIT;
  RDMAREG_ASSIGN(request.name, NameField(name));
  if ((options.flags & ~RDMAREG_OPEN_WRITABLE) != 0) {
    return Fail(Reason::kInvalid, "flags %#x has bits that this library does not know",
                options.flags);
  }
  request.version = options.version;
  request.part = options.part;
  request.writable = (options.flags & RDMAREG_OPEN_WRITABLE) != 0;
  request.wait_ms = options.wait_ms;
  RDMAREG_ASSIGN(const std::shared_ptr<Connection> connection, client.connection());
  RDMAREG_ASSIGN(Granted grant, AskToOpen(*connection, request));
  if (grant->lease == nullptr) {
    return Fail(Reason::kTimeout, "nobody committed %s in time; check its writer, or wait longer",
                name);
  }
  Result<std::shared_ptr<Buffer>> buffer = Map(*connection, *grant, options);
  // After a reconnect nothing would tell us when the owner of shared memory lets go.
  const bool renewable = buffer.ok() && KindOf(**PartOf(*grant)) != RDMAREG_PART_IPC;
  return Adopt(client, *connection, std::move(grant), std::move(buffer), renewable);
}

}  // namespace rdmareg::client::names
