// Direct mode: a queue pair of the program's own, connected to itself, writes from heap memory
// that was registered in place to a region that the daemon registered. Link with -libverbs too.
#include <infiniband/verbs.h>

#include <cstring>
#include <iostream>
#include <memory>
#include <rdmareg.hpp>
#include <string>

namespace {

constexpr uint8_t kPort = 1;

void Check(bool succeeded, const std::string& what) {
  if (!succeeded) throw rdmareg::Exception(RDMAREG_DEVICE, "cannot " + what);
}

// The last entry, which on RoCE is usually the routable one.
ibv_gid_entry ChooseGid(ibv_context* context) {
  ibv_gid_entry chosen{};
  ibv_gid_entry entry{};
  for (uint32_t index = 0; index < 16; ++index) {
    if (ibv_query_gid_ex(context, kPort, index, &entry, 0) == 0) chosen = entry;
  }
  return chosen;
}

void ConnectToItself(ibv_qp* qp) {
  ibv_port_attr port{};
  Check(ibv_query_port(qp->context, kPort, &port) == 0, "query the port");
  const ibv_gid_entry gid = ChooseGid(qp->context);
  ibv_qp_attr settings = {.path_mtu = port.active_mtu,
                          .dest_qp_num = qp->qp_num,
                          .qp_access_flags = IBV_ACCESS_REMOTE_WRITE,
                          .ah_attr = {.grh = {.dgid = gid.gid,
                                              .sgid_index = static_cast<uint8_t>(gid.gid_index),
                                              .hop_limit = 1},
                                      .dlid = port.lid,
                                      .is_global = 1,
                                      .port_num = kPort},
                          .port_num = kPort,
                          .timeout = 18,
                          .retry_cnt = 7};
  const auto enter = [&](ibv_qp_state state, int fields) {
    settings.qp_state = state;
    Check(ibv_modify_qp(qp, &settings, IBV_QP_STATE | fields) == 0, "connect the queue pair");
  };
  enter(IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
  enter(IBV_QPS_RTR, IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                         IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
  enter(IBV_QPS_RTS, IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                         IBV_QP_MAX_QP_RD_ATOMIC);
}

void Run() {
  auto client = rdmareg::Client::Connect({.direct = true}).value();
  const auto verbs = rdmareg::DirectVerbs::Of(client).value();

  const std::string text = "written from the heap";
  const auto source = client.Register(text.c_str(), text.size()).value();
  const auto target =
      client.Allocate(text.size() + 1, {.access = RDMAREG_ACCESS_REMOTE_WRITE}).value();

  const std::unique_ptr<ibv_cq, int (*)(ibv_cq*)> cq(
      ibv_create_cq(verbs.context, 1, nullptr, nullptr, 0), ibv_destroy_cq);
  Check(cq != nullptr, "make a completion queue");
  ibv_qp_init_attr shape = {.send_cq = cq.get(),
                            .recv_cq = cq.get(),
                            .cap = {.max_send_wr = 1, .max_send_sge = 1},
                            .qp_type = IBV_QPT_RC,
                            .sq_sig_all = 1};
  const std::unique_ptr<ibv_qp, int (*)(ibv_qp*)> qp(ibv_create_qp(verbs.pd, &shape),
                                                     ibv_destroy_qp);
  Check(qp != nullptr, "make a queue pair");
  ConnectToItself(qp.get());

  const rdmareg_segment from = source.segment().value();
  const rdmareg_segment to = target.segment().value();
  ibv_sge piece = {from.address, static_cast<uint32_t>(from.length), from.lkey};
  ibv_send_wr write = {.sg_list = &piece, .num_sge = 1, .opcode = IBV_WR_RDMA_WRITE};
  write.wr.rdma = {to.address, to.rkey};
  ibv_send_wr* refused = nullptr;
  Check(ibv_post_send(qp.get(), &write, &refused) == 0, "post the write");
  ibv_wc done = {.status = IBV_WC_GENERAL_ERR};
  while (ibv_poll_cq(cq.get(), 1, &done) == 0) continue;
  Check(done.status == IBV_WC_SUCCESS, std::string("write: ") + ibv_wc_status_str(done.status));

  std::cout << "the daemon's region now holds: " << reinterpret_cast<char*>(target.data()) << '\n';
}

}  // namespace

int main() {
  // Else mlx5 would take a lease's address for a pointer, when a short message arrives.
  setenv("MLX5_SCATTER_TO_CQE", "0", 1);
  try {
    Run();
  } catch (const rdmareg::Exception& failure) {
    std::cerr << rdmareg_reason_name(failure.reason()) << ": " << failure.what() << '\n';
    return 1;
  }
}
