#include "daemon/session/client.h"

#include <sys/socket.h>

#include <cerrno>
#include <utility>

#include "absl/time/clock.h"
#include "base/packet.h"
#include "base/printable.h"
#include "daemon/session/host.h"
#include "daemon/support/error.h"
#include "daemon/support/random.h"
#include "proto/frames.h"

namespace rdmareg {
namespace {

std::atomic<uint64_t> next_id = 1;

std::shared_ptr<Quota> NewCallAllowance() {
  Limits limits;
  limits[Resource::kRequests] = Client::kCallAllowance;
  return std::make_shared<Quota>("the client", limits);
}

}  // namespace

Client::Client(Host& host, std::shared_ptr<const PeerSocket> connection, Mapping status_page,
               uint64_t features)
    : host_(host),
      connection_(std::move(connection)),
      id_(next_id++),
      token_(absl::StrFormat("%016x%016x", SecureRandom(), SecureRandom())),
      command_(ReadCommand(peer().pid)),
      since_(absl::Now()),
      features_(features),
      release_calls_(NewCallAllowance()),
      waiting_calls_(NewCallAllowance()),
      domains_(state().domains, direct()),
      inbox_(tenant()),
      events_(std::move(status_page), connection_->socket.get()),
      endpoints_(host.transfers, state().tenant, id_, leases_, [this](const EndpointInfo& failed) {
        events_.Post({.kind = Event::Kind::kEndpointFailed,
                      .id = failed.id,
                      .device = failed.device,
                      .port = failed.port,
                      .message = std::string(failed.failure.message())});
      }) {}

int Client::numa_node() {
  absl::call_once(located_, [this] {
    cpu_set_t cpus;
    if (peer().pid != 0 && sched_getaffinity(peer().pid, sizeof cpus, &cpus) == 0) {
      numa_node_ = host_.topology.NumaNode(cpus);
    }
  });
  return numa_node_;
}

absl::Status Client::Grant(const std::shared_ptr<Lease>& lease) {
  RETURN_IF_ERROR(leases_.Add(lease));
  if (tenant().audit().Admit(AuditLog::Event::kGrant)) {
    const Region& region = *lease->regions().front();
    tenant().audit().Write(AuditLog::Event::kGrant,
                           {{"client", std::to_string(id_)},
                            {"pid", std::to_string(peer().pid)},
                            {"lease", std::to_string(lease->id())},
                            {"region", std::to_string(region.id())},
                            {"device", region.device_name()},
                            {"bytes", std::to_string(lease->terms().length)},
                            {"access", std::to_string(lease->terms().access)},
                            {"label", lease->owner().label}});
  }
  return absl::OkStatus();
}

absl::StatusOr<uint64_t> Client::SendDescriptors(std::span<const int> fds) {
  const auto count = static_cast<uint32_t>(fds.size());
  const proto::Descriptors frame{.count = count, .first_id = next_descriptor_id_.fetch_add(count)};
  const int error = (uncredited_ += count) > proto::kDaemonWindow
                        ? EAGAIN
                        : SendPacket(connection_->socket.get(), proto::Bytes(frame), fds);
  if (error == 0) return frame.first_id;
  uncredited_ -= count;
  if (error == EAGAIN) {
    return Error(Reason::kBusy,
                 "the client has too many descriptors unread; read fd.sock and send credit");
  }
  if (error == ETOOMANYREFS) {
    return Error(Reason::kExhausted,
                 "the daemon has too many descriptors in flight to its clients; try again, or ask "
                 "the operator to raise its limit on open files");
  }
  return SystemError(Reason::kUnavailable, error, "cannot send descriptors to the client");
}

absl::Status Client::AddCredit(uint32_t count) {
  if (count > uncredited_) {
    return Error(Reason::kProtocol, "credit for %d descriptors, more than were sent", count);
  }
  uncredited_ -= count;
  return absl::OkStatus();
}

void Client::QueueRelease(std::span<const LeaseId> ids) {
  {
    absl::MutexLock lock(&mu_);
    for (const LeaseId id : ids) {
      if (leases_.Contains(id)) queued_releases_.insert(id);
    }
    ++release_frames_;
    if (std::exchange(releasing_, true)) return;
  }
  tenant().workers().PostRelease([self = shared_from_this()] { self->ReleaseQueued(); });
}

void Client::ReleaseQueued() {
  absl::flat_hash_set<LeaseId> ids;
  uint32_t frames = 0;
  {
    absl::MutexLock lock(&mu_);
    ids.swap(queued_releases_);
    frames = release_frames_;
  }
  // A region that will not go is logged, and stays visible.
  for (const LeaseId id : ids) leases_.Release(id, /*defer=*/true).IgnoreError();
  // Teardown may have taken the leases out of the table, and not yet deregistered them.
  if (ended_) return;
  events_.MarkReleased(frames);
  {
    absl::MutexLock lock(&mu_);
    releasing_ = release_frames_ != frames;
    if (!releasing_) return;
  }
  tenant().workers().PostRelease([self = shared_from_this()] { self->ReleaseQueued(); });
}

void Client::Disconnect(const absl::Status& why) {
  if (ended_.exchange(true)) return;
  endpoints_.NoteClientEnded();
  events_.MarkEnded(ReasonOf(why));
  SendRefusal(connection_->socket.get(), why);
  shutdown(connection_->socket.get(), SHUT_RDWR);
  tenant().workers().PostRelease([self = shared_from_this()] { self->Teardown(); });
  inbox_.Close();
}

void Client::Teardown() {
  absl::call_once(torn_down_, [this] {
    const std::vector<std::shared_ptr<Lease>> leases = leases_.Close();
    for (const auto& lease : leases) lease->MarkRevoked();
    state().names->EndWaits(id_);
    endpoints_.CloseAll();
    state().names->Forget(id_);
    // A region that will not go is logged, and stays visible.
    for (const auto& lease : leases) lease->Drop().IgnoreError();
  });
  host_.clients.Remove(*this);
  TrimHeapSoon(host_);
}

void Client::NoteRevoked(const Lease& lease, const Revocation& cause) {
  PostRevocation(Event::Kind::kLeaseRevoked, lease, cause);
}

void Client::NotePlacementLost(const Lease& lease, const Region& /*region*/,
                               const Revocation& cause) {
  PostRevocation(Event::Kind::kPlacementLost, lease, cause);
}

void Client::PostRevocation(Event::Kind kind, const Lease& lease, const Revocation& cause) {
  events_.Post({.kind = kind,
                .id = lease.id(),
                .device = cause.lost_device,
                .message = cause.why,
                .charge = tenant().quota().Overdraw(Resource::kLeases)});
}

void Client::EndRevokedOperations() { endpoints_.EndRevokedOperations(); }

void SendRefusal(int socket, const absl::Status& why) {
  const proto::Refusal refusal{.reason = static_cast<uint32_t>(ReasonOf(why))};
  std::string frame(reinterpret_cast<const char*>(&refusal), sizeof refusal);
  frame += Printable(std::string(why.message())).substr(0, proto::kMaxFrameBytes - sizeof refusal);
  SendPacket(socket, std::as_bytes(std::span(frame)));
}

}  // namespace rdmareg
