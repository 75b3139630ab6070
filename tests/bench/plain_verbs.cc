#include "tests/bench/plain_verbs.h"

#include <vector>

#include "tests/bench/measure.h"

namespace rdmareg::bench {
namespace {

constexpr uint8_t kPort = 1;
constexpr uint8_t kGidIndex = 1;  // The guest's IPv4 address.

template <typename T>
T* Made(T* object) {
  Require(object != nullptr, "a verbs call failed");
  return object;
}

}  // namespace

PlainVerbs::PlainVerbs()
    : context_(Made(ibv_open_device(Made(*Made(ibv_get_device_list(nullptr)))))),
      pd_(Made(ibv_alloc_pd(context_))),
      channel_(Made(ibv_create_comp_channel(context_))),
      queue_(Made(ibv_create_cq(context_, kDepth, nullptr, channel_, 0))) {
  for (ibv_qp*& pair : pairs_) {
    ibv_qp_init_attr settings{
        .send_cq = queue_, .recv_cq = queue_, .cap = {kDepth, 1, 1, 1, 0}, .qp_type = IBV_QPT_RC};
    pair = Made(ibv_create_qp(pd_, &settings));
  }
  Connect(pairs_[0], pairs_[1]);
  Connect(pairs_[1], pairs_[0]);
}

void PlainVerbs::Connect(ibv_qp* pair, const ibv_qp* other) {
  ibv_port_attr port{};
  Require(ibv_query_port(context_, kPort, &port) == 0, "cannot query the port");
  ibv_qp_attr settings{.path_mtu = port.active_mtu,
                       .dest_qp_num = other->qp_num,
                       .qp_access_flags = IBV_ACCESS_REMOTE_WRITE,
                       .ah_attr = {.grh = {.sgid_index = kGidIndex, .hop_limit = 64},
                                   .is_global = 1,
                                   .port_num = kPort},
                       .port_num = kPort,
                       .timeout = 16,
                       .retry_cnt = 7};
  Require(ibv_query_gid(context_, kPort, kGidIndex, &settings.ah_attr.grh.dgid) == 0, "no GID");
  const auto enter = [&](ibv_qp_state state, int fields) {
    settings.qp_state = state;
    Require(ibv_modify_qp(pair, &settings, IBV_QP_STATE | fields) == 0, "cannot connect");
  };
  enter(IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
  enter(IBV_QPS_RTR, IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                         IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
  enter(IBV_QPS_RTS, IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
                         IBV_QP_MAX_QP_RD_ATOMIC);
}

const ibv_mr* PlainVerbs::Register(void* memory, size_t bytes) const {
  return Made(ibv_reg_mr(pd_, memory, bytes, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE));
}

// It sleeps, since a spinning thread would take a processor from Soft-RoCE.
void PlainVerbs::Write(const ibv_mr& source, const ibv_mr& target, const Scatter& scatter) {
  std::vector<ibv_sge> pieces(scatter.from.size());
  std::vector<ibv_send_wr> requests(pieces.size());
  for (size_t i = 0; i < pieces.size(); ++i) {
    pieces[i] = {reinterpret_cast<uintptr_t>(source.addr) + scatter.from[i],
                 static_cast<uint32_t>(scatter.page_bytes), source.lkey};
    requests[i] = {.sg_list = &pieces[i], .num_sge = 1, .opcode = IBV_WR_RDMA_WRITE};
    requests[i].wr.rdma = {reinterpret_cast<uintptr_t>(target.addr) + scatter.to[i], target.rkey};
    if (i > 0) requests[i - 1].next = &requests[i];
  }
  requests.back().send_flags = IBV_SEND_SIGNALED;
  ibv_send_wr* refused = nullptr;
  ibv_cq* woken = nullptr;
  void* unused = nullptr;
  ibv_wc completion{};
  Require(ibv_req_notify_cq(queue_, 0) == 0 &&
              ibv_post_send(pairs_[0], requests.data(), &refused) == 0 &&
              ibv_get_cq_event(channel_, &woken, &unused) == 0 &&
              ibv_poll_cq(queue_, 1, &completion) == 1 && completion.status == IBV_WC_SUCCESS,
          "the plain transfer failed");
  ibv_ack_cq_events(queue_, 1);
}

}  // namespace rdmareg::bench
