#include "client/nccl/flusher.h"

#include <array>
#include <span>
#include <utility>

#include "client/nccl/errors.h"

namespace rdmareg::nccl {

Flusher::Flusher(std::shared_ptr<Session> session, const Nic& nic) : session_(std::move(session)) {
  failure_ = Open(nic);
}

Status Flusher::Open(const Nic& nic) {
  Result<HostBuffer> scratch = session_->AllocateLocal(nic, 1, "NCCL flush");
  RETURN_IF_FAILED(scratch.status());
  scratch_ = std::move(*scratch);
  Result<QueuePair> pair = session_->CreateQueuePair(nic, kNoTrafficClass, 256, 2, "NCCL flush");
  RETURN_IF_FAILED(pair.status());
  loopback_ = std::move(*pair);
  return Status::Of(rdmareg_endpoint_connect(loopback_.endpoint.get(), &loopback_.address));
}

Result<bool> Flusher::Advance(Flush& flush) {
  const std::lock_guard lock(mutex_);
  if (failure_.ok() && flush.number == 0) failure_ = Post(flush);
  if (failure_.ok()) failure_ = Poll();
  if (!failure_.ok()) return WithContext(failure_, "cannot flush received bytes to the GPU");
  return flush.number != 0 && flush.number <= completed_;
}

Status Flusher::Post(Flush& flush) {
  const rdmareg_slice slice{scratch_.lease.get(), 0, 1};
  const rdmareg_operation read{.size = sizeof read,
                               .opcode = RDMAREG_OP_READ,
                               .flags = RDMAREG_POST_RAW_REMOTE,
                               .local = &slice,
                               .local_count = 1,
                               .remote_address = flush.memory.address,
                               .rkey = flush.memory.rkey};
  const rdmareg_reason reason = rdmareg_try_post(loopback_.endpoint.get(), &read, 1);
  if (reason == RDMAREG_OK) flush.number = ++posted_;
  return reason == RDMAREG_BUSY ? Status() : Status::Of(reason);
}

Status Flusher::Poll() {
  std::array<rdmareg_completion, 16> taken;
  size_t count = 0;
  RETURN_IF_FAILED(Status::Of(
      rdmareg_queue_try_poll(loopback_.completions.get(), taken.data(), taken.size(), &count)));
  for (const rdmareg_completion& completion : std::span(taken).first(count)) {
    // A queue pair that refuses its own read may report either, and there is no peer to blame.
    if (completion.reason == RDMAREG_REMOTE_ACCESS || completion.reason == RDMAREG_FLUSHED) {
      return Error(RDMAREG_DEVICE,
                   "the NIC would not read the buffer, so either the operator revoked it or the "
                   "NIC failed; see rdmaregd's log");
    }
    if (completion.reason != RDMAREG_OK) return {completion.reason, completion.message};
    ++completed_;
  }
  return {};
}

}  // namespace rdmareg::nccl
