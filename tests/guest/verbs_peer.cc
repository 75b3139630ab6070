// The far side of a connection, written with libibverbs alone: none of our library or headers.
// tests/support/peer.py drives it.
//
//   verbs_peer DEVICE PORT GID_INDEX FD
//
// It registers the memfd FD and prints its address and rkey. Then each line of input is a command,
// answered by one line:
//
//   open rc|uc                              a fresh queue pair: GID QPN PSN MTU LID
//   connect GID QPN PSN MTU LID             ok
//   post OPERATION OFFSET LENGTH ADDRESS RKEY A B     STATUS LENGTH IMMEDIATE
//   receive OFFSET LENGTH                   ok
//   received                                STATUS LENGTH IMMEDIATE
//
// A and B are the immediate value or the operands of an atomic. STATUS is an ibv_wc_status.

#include <arpa/inet.h>
#include <err.h>
#include <infiniband/verbs.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cerrno>
#include <cstdint>
#include <iostream>
#include <map>
#include <string>

namespace {

constexpr uint32_t kFirstPsn = 0x1234;
constexpr int kDepth = 64;
constexpr int kAccess = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE |
                        IBV_ACCESS_REMOTE_ATOMIC;

template <typename T>
T* Made(T* object, const char* call) {
  if (object == nullptr) err(1, "%s", call);
  return object;
}

void Check(int error, const char* call) {
  if (error > 0) errno = error;
  if (error != 0) err(1, "%s", call);
}

template <typename T>
T Read() {
  T value{};
  if (!(std::cin >> value)) errx(2, "malformed command");
  return value;
}

ibv_context* OpenDevice(const std::string& name) {
  for (ibv_device** device = Made(ibv_get_device_list(nullptr), "ibv_get_device_list");
       *device != nullptr; ++device) {
    if (name == (*device)->name) return Made(ibv_open_device(*device), "ibv_open_device");
  }
  errx(1, "no device %s", name.c_str());
}

// A completion queue that is waited for asleep, since the guest has few processors to spin on.
class Completions {
 public:
  explicit Completions(ibv_context* context)
      : channel_(Made(ibv_create_comp_channel(context), "ibv_create_comp_channel")),
        cq_(Made(ibv_create_cq(context, kDepth, nullptr, channel_, 0), "ibv_create_cq")) {}

  ibv_cq* cq() const { return cq_; }

  void PrintNext() {
    ibv_wc wc{};
    while (true) {
      Check(ibv_req_notify_cq(cq_, 0), "ibv_req_notify_cq");
      if (ibv_poll_cq(cq_, 1, &wc) != 0) break;
      ibv_cq* cq = nullptr;
      void* unused = nullptr;
      Check(ibv_get_cq_event(channel_, &cq, &unused), "ibv_get_cq_event");
      ibv_ack_cq_events(cq, 1);
    }
    std::cout << wc.status << ' ' << wc.byte_len << ' '
              << ((wc.wc_flags & IBV_WC_WITH_IMM) != 0 ? int64_t{ntohl(wc.imm_data)} : -1);
  }

 private:
  ibv_comp_channel* channel_;
  ibv_cq* cq_;
};

// Its verbs objects last as long as the process.
class Peer {
 public:
  Peer(const std::string& device, int port, int gid_index, int fd)
      : context_(OpenDevice(device)),
        port_(port),
        gid_index_(gid_index),
        pd_(Made(ibv_alloc_pd(context_), "ibv_alloc_pd")),
        sends_(context_),
        receives_(context_) {
    const size_t size = lseek(fd, 0, SEEK_END);
    void* memory = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (memory == MAP_FAILED) err(1, "mmap");
    mr_ = Made(ibv_reg_mr(pd_, memory, size, kAccess), "ibv_reg_mr");
    std::cout << reinterpret_cast<uintptr_t>(memory) << ' ' << mr_->rkey << std::endl;
  }

  void Run(const std::string& command) {
    if (command == "open") {
      Open();
    } else if (qp_ == nullptr) {
      errx(2, "%s before open", command.c_str());
    } else if (command == "connect") {
      Connect();
    } else if (command == "post") {
      Post();
    } else if (command == "receive") {
      Receive();
    } else if (command == "received") {
      receives_.PrintNext();
    } else {
      errx(2, "no command %s", command.c_str());
    }
    std::cout << std::endl;
  }

 private:
  void Open() {
    if (qp_ != nullptr) Check(ibv_destroy_qp(qp_), "ibv_destroy_qp");
    for (ibv_wc flushed{}; ibv_poll_cq(receives_.cq(), 1, &flushed) > 0;) {
    }
    ibv_qp_init_attr init{.send_cq = sends_.cq(),
                          .recv_cq = receives_.cq(),
                          .cap = {kDepth, kDepth, 1, 1, 0},
                          .qp_type = Read<std::string>() == "uc" ? IBV_QPT_UC : IBV_QPT_RC,
                          .sq_sig_all = 1};
    qp_ = Made(ibv_create_qp(pd_, &init), "ibv_create_qp");
    Modify({.qp_state = IBV_QPS_INIT, .qp_access_flags = kAccess, .port_num = port_},
           IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS, 0);

    Check(ibv_query_port(context_, port_, &link_), "ibv_query_port");
    ibv_gid gid{};
    Check(ibv_query_gid(context_, port_, gid_index_, &gid), "ibv_query_gid");
    std::array<char, INET6_ADDRSTRLEN> text{};
    std::cout << inet_ntop(AF_INET6, gid.raw, text.data(), text.size()) << ' ' << qp_->qp_num << ' '
              << kFirstPsn << ' ' << (128 << link_.active_mtu) << ' ' << link_.lid;
  }

  void Connect() {
    ibv_qp_attr ready{.qp_state = IBV_QPS_RTR, .max_dest_rd_atomic = 16, .min_rnr_timer = 12};
    ready.ah_attr = {
        .grh = {.sgid_index = gid_index_, .hop_limit = 64}, .is_global = 1, .port_num = port_};
    if (inet_pton(AF_INET6, Read<std::string>().c_str(), ready.ah_attr.grh.dgid.raw) != 1) {
      errx(2, "malformed GID");
    }
    ready.dest_qp_num = Read<uint32_t>();
    ready.rq_psn = Read<uint32_t>();
    const auto mtu = static_cast<ibv_mtu>(std::countr_zero(Read<uint32_t>() / 128));
    ready.path_mtu = std::min(mtu, link_.active_mtu);
    ready.ah_attr.dlid = Read<uint16_t>();
    Modify(ready, IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN,
           IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
    Modify({.qp_state = IBV_QPS_RTS,
            .sq_psn = kFirstPsn,
            .max_rd_atomic = 1,
            .timeout = 18,   // About a second a try.
            .retry_cnt = 6,  // To Soft-RoCE, 7 means for ever.
            .rnr_retry = 7},
           IBV_QP_SQ_PSN,
           IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC);
    std::cout << "ok";
  }

  void Post() {
    static const std::map<std::string, ibv_wr_opcode> kOperations = {
        {"write", IBV_WR_RDMA_WRITE},
        {"write_immediate", IBV_WR_RDMA_WRITE_WITH_IMM},
        {"read", IBV_WR_RDMA_READ},
        {"send", IBV_WR_SEND},
        {"send_immediate", IBV_WR_SEND_WITH_IMM},
        {"fetch_add", IBV_WR_ATOMIC_FETCH_AND_ADD},
        {"compare_swap", IBV_WR_ATOMIC_CMP_AND_SWP}};
    const ibv_wr_opcode opcode = kOperations.at(Read<std::string>());
    ibv_sge range = ReadRange();
    ibv_send_wr work{.sg_list = &range, .num_sge = range.length > 0 ? 1 : 0, .opcode = opcode};
    const auto address = Read<uint64_t>();
    const auto rkey = Read<uint32_t>();
    const auto a = Read<uint64_t>();
    const auto b = Read<uint64_t>();
    if (opcode == IBV_WR_ATOMIC_FETCH_AND_ADD || opcode == IBV_WR_ATOMIC_CMP_AND_SWP) {
      work.wr.atomic = {.remote_addr = address, .compare_add = a, .swap = b, .rkey = rkey};
    } else {
      work.wr.rdma = {.remote_addr = address, .rkey = rkey};
      work.imm_data = htonl(a);
    }
    ibv_send_wr* refused = nullptr;
    Check(ibv_post_send(qp_, &work, &refused), "ibv_post_send");
    sends_.PrintNext();
  }

  void Receive() {
    ibv_sge range = ReadRange();
    ibv_recv_wr work{.sg_list = &range, .num_sge = 1};
    ibv_recv_wr* refused = nullptr;
    Check(ibv_post_recv(qp_, &work, &refused), "ibv_post_recv");
    std::cout << "ok";
  }

  ibv_sge ReadRange() const {
    return {.addr = reinterpret_cast<uintptr_t>(mr_->addr) + Read<uint64_t>(),
            .length = Read<uint32_t>(),
            .lkey = mr_->lkey};
  }

  void Modify(ibv_qp_attr attributes, int mask, int rc_mask) {
    if (qp_->qp_type == IBV_QPT_RC) mask |= rc_mask;
    Check(ibv_modify_qp(qp_, &attributes, IBV_QP_STATE | mask), "ibv_modify_qp");
  }

  ibv_context* context_;
  uint8_t port_;
  uint8_t gid_index_;
  ibv_pd* pd_;
  Completions sends_;
  Completions receives_;
  ibv_mr* mr_ = nullptr;
  ibv_qp* qp_ = nullptr;
  ibv_port_attr link_{};
};

}  // namespace

int main(int argc, char** argv) {
  if (argc != 5) errx(2, "usage: verbs_peer DEVICE PORT GID_INDEX FD");
  Peer peer(argv[1], std::stoi(argv[2]), std::stoi(argv[3]), std::stoi(argv[4]));
  for (std::string command; std::cin >> command;) peer.Run(command);
  _exit(0);  // The kernel frees it all, which a leak checker cannot know.
}
