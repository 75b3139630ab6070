#include "daemon/device/verbs/queue_pair.h"

#include <endian.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cerrno>
#include <cstddef>
#include <cstdlib>
#include <cstring>
#include <tuple>

#include "absl/algorithm/container.h"
#include "daemon/device/verbs/completion_queue.h"
#include "daemon/support/error.h"

namespace rdmareg {
namespace {

// By default mlx5 delivers a short message inside its completion, and ibv_poll_cq copies it to the
// receive's address. Ours are a region's, and no pointers, so any peer could crash the daemon. The
// provider reads this for each queue pair; setting it is safe only before there are threads.
[[gnu::constructor]] void ForbidScatterToCompletions() { setenv("MLX5_SCATTER_TO_CQE", "0", 1); }

ibv_cq* CqOf(const std::shared_ptr<CompletionQueue>& queue) {
  return static_cast<VerbsCompletionQueue&>(*queue).get();
}

// Providers only read the list, so it need not be copied.
ibv_sge* SgesOf(std::span<const Sge> sges) {
  static_assert(sizeof(Sge) == sizeof(ibv_sge) &&
                offsetof(Sge, length) == offsetof(ibv_sge, length) &&
                offsetof(Sge, lkey) == offsetof(ibv_sge, lkey));
  return reinterpret_cast<ibv_sge*>(const_cast<Sge*>(sges.data()));
}

ibv_send_wr Convert(const SendRequest& request) {
  constexpr std::array kOpcodes = {
      IBV_WR_RDMA_WRITE,    IBV_WR_RDMA_WRITE_WITH_IMM, IBV_WR_RDMA_READ,           IBV_WR_SEND,
      IBV_WR_SEND_WITH_IMM, IBV_WR_ATOMIC_CMP_AND_SWP,  IBV_WR_ATOMIC_FETCH_AND_ADD};
  ibv_send_wr wr{.wr_id = request.id,
                 .sg_list = SgesOf(request.local),
                 .num_sge = static_cast<int>(request.local.size()),
                 .opcode = kOpcodes[static_cast<size_t>(request.opcode)]};
  if (request.signaled) wr.send_flags |= IBV_SEND_SIGNALED;
  if (request.solicited) wr.send_flags |= IBV_SEND_SOLICITED;
  if (request.fence) wr.send_flags |= IBV_SEND_FENCE;
  wr.imm_data = htobe32(request.immediate);
  if (IsAtomic(request.opcode)) {
    wr.wr.atomic = {request.remote_address, request.compare_or_add, request.swap, request.rkey};
  } else {
    wr.wr.rdma = {request.remote_address, request.rkey};
  }
  return wr;
}

ibv_recv_wr Convert(const ReceiveRequest& request) {
  return {request.id, nullptr, SgesOf(request.local), static_cast<int>(request.local.size())};
}

// Hands `requests` to `post` in chains, so that one doorbell serves many. With `empty_leads`, a
// request of no bytes starts a chain.
template <typename Request, typename Post>
Posted PostChains(std::span<const Request> requests, const QueuePairOptions& options,
                  bool empty_leads, Post post) {
  using Wr = decltype(Convert(requests.front()));
  std::array<Wr, 64> chain;  // NOLINT(cppcoreguidelines-pro-type-member-init): a hot path.
  Posted posted;
  while (posted.count < requests.size() && posted.status.ok()) {
    size_t size = 0;
    for (const Request& request : requests.subspan(posted.count)) {
      if (size == chain.size() || (empty_leads && size > 0 && request.local.empty())) break;
      posted.status = Validate(request, options);
      if (!posted.status.ok()) break;
      chain[size] = Convert(request);
      if (size > 0) chain[size - 1].next = &chain[size];
      ++size;
    }
    if (size == 0) break;
    Wr* refused = nullptr;
    if (absl::Status status = post(chain.data(), &refused); !status.ok()) {
      // With no culprit, all were queued and the doorbell failed.
      if (refused != nullptr) size = refused - chain.data();
      posted.status = std::move(status);
    }
    posted.count += size;
  }
  return posted;
}

// Within an InfiniBand subnet a LID is enough. Everything else goes by GID.
bool NeedsGrh(const Port& port, const Gid& local, const Connection& c) {
  if (port.link_layer == LinkLayer::kEthernet || port.needs_grh || c.remote_lid == 0) return true;
  return !c.remote_gid.IsZero() &&
         std::memcmp(local.bytes.data(), c.remote_gid.bytes.data(), 8) != 0;
}

absl::StatusOr<ibv_ah_attr> PathOf(const Device& device, const Port& port, const Connection& c) {
  const auto local =
      absl::c_find_if(port.gids, [&](const GidEntry& e) { return e.index == c.gid_index; });
  if (local == port.gids.end()) {
    return Error(Reason::kInvalid, "port %d of %s has no GID at index %d", port.number,
                 device.name(), c.gid_index);
  }
  ibv_ah_attr path{.dlid = c.remote_lid, .sl = c.service_level, .port_num = port.number};
  if (!NeedsGrh(port, local->gid, c)) return path;
  if (c.remote_gid.IsZero()) {
    return Error(Reason::kInvalid, "port %d of %s needs the peer's GID; a LID is not enough",
                 port.number, device.name());
  }
  if (local->gid.IsIpv4() != c.remote_gid.IsIpv4()) {
    return Error(Reason::kMismatch, "%s cannot reach %s; choose GIDs of one IP version",
                 local->gid.ToString(), c.remote_gid.ToString());
  }
  path.is_global = 1;
  path.grh = {.sgid_index = static_cast<uint8_t>(c.gid_index),
              .hop_limit = c.hop_limit,
              .traffic_class = c.traffic_class};
  std::memcpy(path.grh.dgid.raw, c.remote_gid.bytes.data(), sizeof(path.grh.dgid.raw));
  return path;
}

absl::StatusOr<Verbs<ibv_qp>> NewQp(const Device& device, ibv_pd* pd,
                                    const QueuePairOptions& options) {
  ibv_qp_init_attr attributes{
      // NOLINTNEXTLINE(performance-no-int-to-ptr): it comes back in events and is never followed.
      .qp_context = reinterpret_cast<void*>(static_cast<uintptr_t>(options.tag)),
      .send_cq = CqOf(options.send_completions),
      .recv_cq = CqOf(options.receive_completions),
      .cap = {options.send_depth, options.receive_depth, options.send_sges, options.receive_sges},
      .qp_type = options.transport == Transport::kRc ? IBV_QPT_RC : IBV_QPT_UC,
  };
  Verbs<ibv_qp> qp(ibv_create_qp(pd, &attributes));
  if (!qp) {
    const int error = errno;
    return SystemError(
        error == EOPNOTSUPP ? Reason::kUnsupported : Reason::kDevice, error,
        absl::StrFormat("%s cannot create a queue pair for %s with %d sends and %d receives",
                        device.name(), NameOf(options.transport), options.send_depth,
                        options.receive_depth));
  }
  return qp;
}

}  // namespace

absl::StatusOr<std::unique_ptr<QueuePair>> VerbsQueuePair::Create(std::shared_ptr<Domain> domain,
                                                                  ibv_pd* pd,
                                                                  const QueuePairOptions& options) {
  ASSIGN_OR_RETURN(Verbs<ibv_qp> qp, NewQp(domain->device(), pd, options));
  std::unique_ptr<VerbsQueuePair> made(
      new VerbsQueuePair(std::move(domain), options, std::move(qp)));
  RETURN_IF_ERROR(made->Initialize());
  return made;
}

VerbsQueuePair::~VerbsQueuePair() {
  const auto call = domain_->device().Watch();
  qp_.reset();
}

absl::Status VerbsQueuePair::Modify(ibv_qp_attr attributes, int mask, const char* step) {
  Device& device = domain_->device();
  const auto call = device.Watch();
  // The kernel gives the next hop a second to answer, which a busy fabric can miss.
  constexpr int kAttempts = 4;
  int error = 0;
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    error = ErrnoOf(ibv_modify_qp(qp_.get(), &attributes, mask | IBV_QP_STATE));
    if (error != ETIMEDOUT || attributes.qp_state != IBV_QPS_RTR) break;
  }
  if (error == 0) return absl::OkStatus();
  // On RoCE the kernel finds a route and the next hop's MAC address on the way.
  if (attributes.qp_state == IBV_QPS_RTR &&
      (error == ETIMEDOUT || error == ENETUNREACH || error == EHOSTUNREACH)) {
    Gid peer;
    std::memcpy(peer.bytes.data(), attributes.ah_attr.grh.dgid.raw, peer.bytes.size());
    return SystemError(Reason::kPeer, error,
                       absl::StrFormat("%s cannot reach %s (check the address and the route)",
                                       device.name(), peer.ToString()));
  }
  return SystemError(Reason::kDevice, error,
                     absl::StrFormat("%s cannot %s a queue pair", device.name(), step));
}

absl::Status VerbsQueuePair::Initialize() {
  return Modify({.qp_state = IBV_QPS_INIT,
                 .qp_access_flags = AccessFlags(options_.remote_access & ~kLocalWrite),
                 .pkey_index = options_.pkey_index,
                 .port_num = options_.port},
                IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX | IBV_QP_PORT, "initialize");
}

absl::Status VerbsQueuePair::Connect(const Connection& c) {
  const Device& device = domain_->device();
  RETURN_IF_ERROR(Validate(c));
  RETURN_IF_ERROR(device.CheckAlive());
  if (!is_new_) return NotResetError();
  ASSIGN_OR_RETURN(const ibv_ah_attr path, PathOf(device, device.ports()[options_.port - 1], c));

  ibv_qp_attr attributes{
      .qp_state = IBV_QPS_RTR,
      .path_mtu = static_cast<ibv_mtu>(std::countr_zero(c.mtu / 128)),
      .rq_psn = c.remote_psn,
      .sq_psn = c.local_psn,
      .dest_qp_num = c.remote_queue_pair,
      .ah_attr = path,
      .pkey_index = c.pkey_index.value_or(options_.pkey_index),
      .max_rd_atomic = std::min(c.reads_out, device.caps().max_reads_out),
      .max_dest_rd_atomic = std::min(c.reads_in, device.caps().max_reads_in),
      .min_rnr_timer = c.rnr_timer,
      .timeout = c.timeout,
      // rxe takes 7 to mean for ever, as the specification does only for the other count.
      .retry_cnt = std::min<uint8_t>(c.retries, device.caps().provider == "rxe" ? 6 : 7),
      .rnr_retry = c.rnr_retries,
  };
  int to_receive = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
  if (attributes.pkey_index != options_.pkey_index) to_receive |= IBV_QP_PKEY_INDEX;
  int to_send = IBV_QP_SQ_PSN;
  if (options_.transport == Transport::kRc) {
    to_receive |= IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
    to_send |= IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
  }
  RETURN_IF_ERROR(Modify(attributes, to_receive, "connect"));
  attributes.qp_state = IBV_QPS_RTS;
  RETURN_IF_ERROR(Modify(attributes, to_send, "start"));
  is_new_ = false;
  return absl::OkStatus();
}

absl::Status VerbsQueuePair::ToError() {
  RETURN_IF_ERROR(Modify({.qp_state = IBV_QPS_ERR}, 0, "stop"));
  is_new_ = false;
  return absl::OkStatus();
}

absl::Status VerbsQueuePair::Reset() {
  if (quirks_.stale_after_reset || abandoned_) return Recreate();
  RETURN_IF_ERROR(Modify({.qp_state = IBV_QPS_RESET}, 0, "reset"));
  is_new_ = true;
  // irdma takes a reset for a move to the error state, from which there is no way back.
  return Initialize().ok() ? absl::OkStatus() : Recreate();
}

absl::Status VerbsQueuePair::Recreate() {
  Device& device = domain_->device();
  const auto call = device.Watch();
  const auto refused = [&](int error) {
    return SystemError(Reason::kDevice, error, device.name() + " cannot destroy a queue pair");
  };
  if (abandoned_) return refused(EIO);
  // Made first, so that it cannot be given the old one's number.
  ASSIGN_OR_RETURN(Verbs<ibv_qp> made, NewQp(device, qp_->pd, options_));
  const auto [error, freed] = CallDestroy(ibv_destroy_qp, qp_.get());
  if (!freed) return refused(error);
  std::ignore = qp_.release();
  qp_ = std::move(made);
  is_new_ = true;
  abandoned_ = error != 0;
  return abandoned_ ? refused(error) : Initialize();
}

absl::StatusOr<QueuePairStatus> VerbsQueuePair::Query() {
  Device& device = domain_->device();
  const auto call = device.Watch();
  ibv_qp_attr attributes{};
  ibv_qp_init_attr unused{};
  const int error =
      ErrnoOf(ibv_query_qp(qp_.get(), &attributes, IBV_QP_STATE | IBV_QP_RQ_PSN, &unused));
  if (error != 0) {
    return SystemError(Reason::kDevice, error, device.name() + " cannot query a queue pair");
  }
  return QueuePairStatus{
      .in_error = attributes.qp_state == IBV_QPS_ERR || attributes.qp_state == IBV_QPS_SQE,
      .expected_psn = attributes.rq_psn & kPsnMask};
}

absl::Status VerbsQueuePair::PostError(int error, const char* queue, uint32_t depth) const {
  if (error == 0) return absl::OkStatus();
  if (error == ENOMEM) return QueueFullError(queue, depth);
  return SystemError(
      Reason::kDevice, error,
      absl::StrFormat("%s refused a request for the %s queue", domain_->device().name(), queue));
}

Posted VerbsQueuePair::PostSend(std::span<const SendRequest> requests) {
  if (is_new_) return {0, NotConnectedError()};
  return PostChains(requests, options_, quirks_.empty_takes_length,
                    [this](ibv_send_wr* chain, ibv_send_wr** refused) {
                      return PostError(ErrnoOf(ibv_post_send(qp_.get(), chain, refused)), "send",
                                       options_.send_depth);
                    });
}

Posted VerbsQueuePair::PostReceive(std::span<const ReceiveRequest> requests) {
  if (quirks_.copies_receives &&
      absl::c_any_of(requests, [](const ReceiveRequest& each) { return !each.local.empty(); })) {
    return {0, Error(Reason::kUnsupported,
                     "%s cannot receive into memory here, since its provider would copy a short "
                     "message to a region's address; use writes with an immediate",
                     domain_->device().name())};
  }
  return PostChains(requests, options_, /*empty_leads=*/false,
                    [this](ibv_recv_wr* chain, ibv_recv_wr** refused) {
                      return PostError(ErrnoOf(ibv_post_recv(qp_.get(), chain, refused)), "receive",
                                       options_.receive_depth);
                    });
}

}  // namespace rdmareg
