#include "client/names/names.h"

#include <cinttypes>
#include <utility>

#include "base/printable.h"
#include "client/session/registrar.h"

namespace rdmareg::client::names {
namespace {

uint32_t OrderingOf(const NameInfo& name) {
  return name.relaxed_ordering ? RDMAREG_RELAXED_ORDERING : 0;
}

// If the new daemon lacks the version, the holder still has the memory, and gets keys for that.
Result<Keys> Renew(Connection& connection, Buffer& buffer) {
  const Named& named = *Named::Of(buffer);
  const NameInfo& name = named.view->info();
  Result<NameLease> opened = OpenName(connection, name.name,
                                      {.version = name.version,
                                       .part = named.part,
                                       .writable = !buffer.read_only,
                                       .keys_only = true});
  if (opened.ok()) return std::move(opened->keys);
  if (opened.status().reason() != Reason::kStale) return opened.status();

  const RegisterOptions plain{.access = name.access & (buffer.read_only ? kRemoteRead : kAllAccess),
                              .flags = RDMAREG_EXACT | OrderingOf(name),
                              .devices = name.devices};
  RegisterItem item = buffer.ItemFor(buffer.fd(), 0, name.parts[named.part].length, plain);
  RegisterItems(connection, {&item, 1});
  return std::move(item.keys);
}

// Makes the program's lease of the daemon's and the memory for it, or gives the daemon's back.
Result<Lease*> Adopt(Client& client, Connection& connection, NameLease lease,
                     Result<std::shared_ptr<Buffer>> buffer, Renewal renew = Renew) {
  if (buffer.ok() && lease.keys.length > (*buffer)->size) {
    buffer = Fail(Reason::kProtocol, "the daemon's keys cover more than the name's memory");
  }
  if (!buffer.ok()) {
    ReleaseLeases(connection, {&lease.keys.id, 1}, true);
    return buffer.status();
  }
  const uint32_t flags = RDMAREG_LOCAL_WRITE_IF_POSSIBLE | OrderingOf(lease.info);
  Named& named = *Named::Of(**buffer);
  named.part = lease.part_number;
  named.view.emplace(std::move(lease.info));
  return AdoptNamed(client, std::move(lease.keys), std::move(*buffer), flags, renew);
}

// Starts a version, with memory that `make` is asked for only if the daemon is likely to take it.
template <typename Make>
Result<Lease*> Begin(Client& client, const std::string& name, uint64_t length, const char* gpu,
                     const NameOptions& options, Make make) {
  if (length == 0) return Fail(Reason::kRange, "the length is 0; ask for at least a byte");
  RDMAREG_ASSIGN(const std::shared_ptr<Connection> connection, client.connection());
  const NamePart intended{.length = length, .gpu = Printable(gpu == nullptr ? "" : gpu)};
  RDMAREG_TRY(client.WithRoom([&] { return CheckName(*connection, name, options, intended); }));
  RDMAREG_ASSIGN(const NewPart part, make());
  RDMAREG_ASSIGN(NameLease lease,
                 CreateName(*connection, name, options, part.description, part.fds()));
  if (lease.info.ttl_ms < std::min<uint64_t>(options.ttl_ms, RDMAREG_NO_TIME_LIMIT)) {
    RDMAREG_LOG("max_name_ttl cuts the time limit of %s to %" PRIu64 " ms", name.c_str(),
                lease.info.ttl_ms);
  }
  return Adopt(client, *connection, std::move(lease), part.buffer);
}

}  // namespace

Result<const Named*> NameOf(const Lease& lease) {
  if (const Named* const named = Named::Of(*lease.buffer())) return named;
  return Fail(Reason::kNotFound, "this lease is not on a named buffer; create or open one");
}

Result<Lease*> Create(Client& client, const std::string& name, uint64_t length, const char* gpu,
                      const NameOptions& options) {
  return Begin(client, name, length, gpu, options, [&] { return NewPart::Allocate(length, gpu); });
}

Result<Lease*> AddPart(const Lease& draft, uint64_t length, const char* gpu) {
  RDMAREG_ASSIGN(const Named* const named, NameOf(draft));
  RDMAREG_TRY(draft.Check());
  Client& client = Client::Of(draft);
  RDMAREG_ASSIGN(const std::shared_ptr<Connection> connection, client.connection());
  RDMAREG_ASSIGN(const NewPart part, NewPart::Allocate(length, gpu));
  RDMAREG_ASSIGN(NameLease lease,
                 AddNamePart(*connection, named->view->info(), part.description, part.fds()));
  return Adopt(client, *connection, std::move(lease), part.buffer);
}

Status Commit(const Lease& draft, gpu::PendingWork work, Deadline deadline) {
  RDMAREG_ASSIGN(const Named* const named, NameOf(draft));
  RDMAREG_TRY(draft.Check());
  const std::optional<gpu::Context>& context = draft.buffer()->context;
  if (work.empty() && context) work.stream = RDMAREG_DEFAULT_STREAM;
  RDMAREG_TRY(work.Await(context, deadline));
  RDMAREG_ASSIGN(const std::shared_ptr<Connection> connection, Client::Of(draft).connection());
  return CommitName(*connection, named->view->info());
}

Result<Lease*> Share(Client& client, const std::string& name, const void* pointer, uint64_t length,
                     const NameOptions& options) {
  RDMAREG_ASSIGN(Lease* const lease, Begin(client, name, length, "a GPU", options, [&] {
                   return NewPart::ShareByIpc(client, pointer, length);
                 }));
  if (Status committed = Commit(*lease, {}, gpu::DeadlineIn(0)); !committed.ok()) {
    client.ReleaseDeferred(*lease);
    return committed;
  }
  return lease;
}

Result<Lease*> Open(Client& client, const std::string& name, const char* gpu,
                    const OpenOptions& options) {
  RDMAREG_ASSIGN(const std::shared_ptr<Connection> connection, client.connection());
  RDMAREG_ASSIGN(NameLease lease, OpenName(*connection, name, options));
  Result<std::shared_ptr<Buffer>> buffer = MapPart(lease, options.writable, gpu);
  // After a reconnect nothing would tell us when the owner of shared memory lets go.
  const Renewal renew = lease.part().kind() == RDMAREG_PART_IPC ? nullptr : Renew;
  return Adopt(client, *connection, std::move(lease), std::move(buffer), renew);
}

Status OpenAll(Client& client, const std::string& name, OpenOptions options, Leases& parts) {
  RDMAREG_ASSIGN(const Lease* const first, parts.Add(Open(client, name, nullptr, options)));
  const NameInfo& info = Named::Of(*first->buffer())->view->info();
  options.version = info.version;
  for (options.part = 1; options.part < info.parts.size(); ++options.part) {
    RDMAREG_TRY(parts.Add(Open(client, name, nullptr, options)).status());
  }
  return {};
}

}  // namespace rdmareg::client::names
