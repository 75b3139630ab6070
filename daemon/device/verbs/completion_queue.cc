#include "daemon/device/verbs/completion_queue.h"

#include <endian.h>

#include <algorithm>
#include <array>
#include <cerrno>

#include "daemon/support/error.h"

namespace rdmareg {
namespace {

WorkStatus StatusOf(ibv_wc_status status) {
  switch (status) {
    case IBV_WC_SUCCESS:
      return WorkStatus::kOk;
    case IBV_WC_WR_FLUSH_ERR:
      return WorkStatus::kFlushed;
    case IBV_WC_LOC_LEN_ERR:
      return WorkStatus::kLocalLength;
    case IBV_WC_LOC_PROT_ERR:
    case IBV_WC_LOC_ACCESS_ERR:
      return WorkStatus::kLocalProtection;
    case IBV_WC_LOC_QP_OP_ERR:
      return WorkStatus::kLocalOperation;
    case IBV_WC_REM_ACCESS_ERR:
      return WorkStatus::kRemoteAccess;
    case IBV_WC_REM_INV_REQ_ERR:
      return WorkStatus::kRemoteInvalid;
    case IBV_WC_REM_OP_ERR:
    case IBV_WC_REM_ABORT_ERR:
    case IBV_WC_BAD_RESP_ERR:
      return WorkStatus::kRemoteOperation;
    case IBV_WC_RETRY_EXC_ERR:
    case IBV_WC_RESP_TIMEOUT_ERR:
      return WorkStatus::kRetryExceeded;
    case IBV_WC_RNR_RETRY_EXC_ERR:
      return WorkStatus::kRnrRetryExceeded;
    default:
      return WorkStatus::kFatal;
  }
}

Opcode OpcodeOf(ibv_wc_opcode opcode) {
  switch (opcode) {
    case IBV_WC_SEND:
      return Opcode::kSend;
    case IBV_WC_RDMA_READ:
      return Opcode::kRead;
    case IBV_WC_COMP_SWAP:
      return Opcode::kCompareAndSwap;
    case IBV_WC_FETCH_ADD:
      return Opcode::kFetchAndAdd;
    case IBV_WC_RECV:
      return Opcode::kReceive;
    case IBV_WC_RECV_RDMA_WITH_IMM:
      return Opcode::kReceiveWrite;
    default:
      return Opcode::kWrite;
  }
}

WorkCompletion Convert(const ibv_wc& wc) {
  WorkCompletion completion{wc.wr_id, wc.qp_num, StatusOf(wc.status)};
  if (wc.status != IBV_WC_SUCCESS) {
    completion.vendor_error = wc.vendor_err;
    return completion;
  }
  completion.opcode = OpcodeOf(wc.opcode);
  if ((wc.opcode & IBV_WC_RECV) != 0) {
    completion.length = wc.byte_len;
    completion.has_immediate = (wc.wc_flags & IBV_WC_WITH_IMM) != 0;
    if (completion.has_immediate) completion.immediate = be32toh(wc.imm_data);
  }
  return completion;
}

}  // namespace

absl::StatusOr<std::shared_ptr<CompletionQueue>> VerbsCompletionQueue::Create(
    std::shared_ptr<Domain> domain, ibv_context* context, uint32_t entries) {
  const auto failure = [&](int error) {
    return SystemError(Reason::kDevice, error,
                       absl::StrFormat("%s cannot create a completion queue of %d entries",
                                       domain->device().name(), entries));
  };
  Verbs<ibv_comp_channel> channel(ibv_create_comp_channel(context));
  if (!channel) return failure(errno);
  if (const int error = SetNonBlocking(channel->fd); error != 0) return failure(error);
  // Descriptor numbers differ, which spreads the queues over the NIC's interrupts.
  const int vector = channel->fd % std::max(context->num_comp_vectors, 1);
  Verbs<ibv_cq> cq(
      ibv_create_cq(context, static_cast<int>(entries), nullptr, channel.get(), vector));
  if (!cq) return failure(errno);
  return std::shared_ptr<CompletionQueue>(
      new VerbsCompletionQueue(std::move(domain), std::move(channel), std::move(cq)));
}

VerbsCompletionQueue::~VerbsCompletionQueue() {
  const auto call = domain_->device().Watch();
  cq_.reset();
}

absl::StatusOr<size_t> VerbsCompletionQueue::Poll(std::span<WorkCompletion> out) {
  std::array<ibv_wc, 32> batch;  // NOLINT(cppcoreguidelines-pro-type-member-init): a hot path.
  size_t count = 0;
  while (count < out.size()) {
    const auto wanted = static_cast<int>(std::min(batch.size(), out.size() - count));
    const int got = ibv_poll_cq(cq_.get(), wanted, batch.data());
    if (got < 0 && count == 0) {
      return Error(Reason::kDevice, "%s cannot poll a completion queue", domain_->device().name());
    }
    for (int i = 0; i < got; ++i) out[count++] = Convert(batch[i]);
    if (got < wanted) break;
  }
  return count;
}

absl::Status VerbsCompletionQueue::Arm(bool solicited_only) {
  const int error = ErrnoOf(ibv_req_notify_cq(cq_.get(), solicited_only ? 1 : 0));
  if (error == 0) return absl::OkStatus();
  return SystemError(Reason::kDevice, error,
                     domain_->device().name() + " cannot arm a completion queue");
}

void VerbsCompletionQueue::Acknowledge() {
  ibv_cq* cq = nullptr;
  void* unused = nullptr;
  while (ibv_get_cq_event(channel_.get(), &cq, &unused) == 0) ibv_ack_cq_events(cq, 1);
}

}  // namespace rdmareg
