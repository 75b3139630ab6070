#include "daemon/rpc/socket_directories.h"

#include <sys/socket.h>

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "daemon/io/listener.h"
#include "daemon/rpc/rpc_server.h"
#include "daemon/session/device_choice.h"
#include "daemon/session/fd_socket.h"
#include "daemon/session/peer_socket.h"
#include "daemon/support/error.h"
#include "daemon/tenant/membership.h"

namespace rdmareg {
namespace {

// Refusals of peers that belong to no tenant are counted and audited under this name.
constexpr char kUnlistedTenant[] = "(unlisted)";

// A user who is kept out must not come back in as a job.
bool IsDraining(const Tenants& tenants, const PeerSocket& connection) {
  const Tenant& tenant = *connection.state->tenant;
  if (tenant.draining() || RuleOfJob(tenant.name()).empty()) return tenant.draining();
  const auto own = tenants.Find(absl::StrCat("uid:", connection.peer.uid));
  return own && own->tenant->draining();
}

}  // namespace

absl::Status SocketDirectories::OpenCommon(std::vector<UniqueFd>& activated) {
  ASSIGN_OR_RETURN(common_, Listen(runtime_dir_ + "/client", activated));
  RETURN_IF_ERROR(Serve(common_, "", ""));
  Topology::CopyDescription(runtime_dir_ + "/topology.xml");
  RETURN_IF_ERROR(MakeDirectory(runtime_dir_ + "/operator", 0700));
  std::vector<UniqueFd> none;
  ASSIGN_OR_RETURN(operator_, Listen(runtime_dir_ + "/operator/client", none));
  return Serve(operator_, "", kOperatorTenant);
}

absl::Status SocketDirectories::Open(const std::string& id) {
  if (directories_.contains(id)) {
    return Error(Reason::kExists, "the socket directory %s is in use; choose another name", id);
  }
  RETURN_IF_ERROR(MakeDirectory(runtime_dir_ + "/tenants", 0700));
  std::vector<UniqueFd> none;
  ASSIGN_OR_RETURN(directories_[id], Listen(PathOf(id), none));
  return absl::OkStatus();
}

absl::Status SocketDirectories::Bind(const std::string& id, const std::string& tenant) {
  return Serve(directories_.at(id), id, tenant);
}

void SocketDirectories::Close(const std::string& id) {
  if (directories_.erase(id) > 0) rmdir(PathOf(id).c_str());
}

absl::Status SocketDirectories::FollowPolicy() {
  const std::shared_ptr<const Policy> policy = host_.tenants.policy();
  std::vector<std::string> obsolete = std::exchange(from_policy_, {});
  absl::Status result;
  for (const TenantRule& rule : policy->tenants) {
    if (!rule.directory) continue;
    if (std::erase(obsolete, rule.name) == 0) {
      const absl::Status opened = Open(rule.name);
      result.Update(opened.ok() ? Bind(rule.name, rule.name) : opened);
      if (!opened.ok()) continue;
    }
    from_policy_.push_back(rule.name);
  }
  for (const std::string& id : obsolete) Close(id);
  return result;
}

absl::StatusOr<SocketDirectories::Listeners> SocketDirectories::Listen(
    const std::string& path, std::vector<UniqueFd>& activated) {
  RETURN_IF_ERROR(MakeDirectory(path, 0755));
  Listeners listeners;
  // A client connects to fd.sock first, so that comes last.
  ASSIGN_OR_RETURN(listeners.rpc,
                   Listener::Open(host_.loop, path + "/rpc.sock", SOCK_STREAM, 0666, activated));
  ASSIGN_OR_RETURN(listeners.fd,
                   Listener::Open(host_.loop, path + "/fd.sock", SOCK_SEQPACKET, 0666, activated));
  return listeners;
}

absl::Status SocketDirectories::Serve(Listeners& listeners, const std::string& id,
                                      const std::string& tenant) {
  const auto admit = [&](Resource kind) {
    return
        [this, kind, id, tenant](UniqueFd socket) { Admit(std::move(socket), kind, id, tenant); };
  };
  RETURN_IF_ERROR(listeners.rpc->Serve(admit(Resource::kConnections)));
  return listeners.fd->Serve(admit(Resource::kClients));
}

absl::StatusOr<std::string> SocketDirectories::TenantOfPeer(const PeerSocket& connection) {
  const std::shared_ptr<const Policy> policy = host_.tenants.policy();
  std::string cgroup;
  if (HasJobRules(*policy)) {
    ASSIGN_OR_RETURN(cgroup, ReadPeerCgroup(connection.socket.get(), connection.peer));
  }
  ASSIGN_OR_RETURN(Membership membership, FindMembership(connection.peer, cgroup, *policy));
  if (membership.job) jobs_.Watch(membership.tenant, *membership.job);
  return std::move(membership.tenant);
}

absl::Status SocketDirectories::Identify(Resource kind, std::string tenant,
                                         PeerSocket& connection) {
  ASSIGN_OR_RETURN(connection.peer, ReadPeer(connection.socket.get()));
  if (tenant.empty()) {
    ASSIGN_OR_RETURN(tenant, TenantOfPeer(connection));
  }
  connection.state = host_.tenants.FindOrAdd(tenant);
  if (kind == Resource::kClients && (host_.draining || IsDraining(host_.tenants, connection))) {
    return Error(Reason::kDraining, "the operator is draining %s; connect again afterwards",
                 host_.draining ? "this host" : "tenant " + tenant);
  }
  ASSIGN_OR_RETURN(connection.charge, connection.state->tenant->quota().Reserve(kind));
  return absl::OkStatus();
}

void SocketDirectories::Admit(UniqueFd socket, Resource kind, const std::string& id,
                              const std::string& tenant) {
  auto arrival =
      std::make_unique<PeerSocket>(PeerSocket{.directory = id, .socket = std::move(socket)});
  absl::Status admitted = Identify(kind, tenant, *arrival);
  const std::shared_ptr<TenantState> state =
      arrival->state ? arrival->state : host_.tenants.FindOrAdd(kUnlistedTenant);

  if (admitted.ok()) {
    std::shared_ptr<const PeerSocket> connection =
        DestroyedOnWorker(*state->tenant, std::move(arrival));
    admitted = kind == Resource::kClients ? ServeFdSocket(host_, std::move(connection))
                                          : rpc_.Serve(std::move(connection));
  } else {
    if (kind == Resource::kClients) SendRefusal(arrival->socket.get(), admitted);
    CloseRefused(std::move(arrival->socket));
  }
  if (!admitted.ok()) state->tenant->NoteRefusal(0, "connect", admitted);
}

}  // namespace rdmareg
