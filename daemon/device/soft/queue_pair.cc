#include "daemon/device/soft/queue_pair.h"

#include <utility>

#include "absl/algorithm/container.h"
#include "absl/time/clock.h"
#include "daemon/device/soft/completion_queue.h"
#include "daemon/support/error.h"

namespace rdmareg {
namespace {

SoftCompletionQueue& Soft(const std::shared_ptr<CompletionQueue>& queue) {
  return static_cast<SoftCompletionQueue&>(*queue);
}

// No more than a NIC reports, so that nobody comes to rely on more.
Opcode ReportedOpcode(Opcode opcode, WorkStatus status) {
  if (status != WorkStatus::kOk || opcode == Opcode::kWriteWithImmediate) return Opcode::kWrite;
  return opcode == Opcode::kSendWithImmediate ? Opcode::kSend : opcode;
}

}  // namespace

SoftQueuePair::SoftQueuePair(std::shared_ptr<Domain> domain, QueuePairOptions options)
    : domain_(std::move(domain)),
      device_(static_cast<SoftDevice&>(domain_->device())),
      options_(std::move(options)) {
  const absl::MutexLock lock(&Fabric::mu);
  number_ = device_.fabric().Attach(this);
}

SoftQueuePair::~SoftQueuePair() {
  const absl::MutexLock lock(&Fabric::mu);
  Clear();
  device_.fabric().Detach(number_);
}

absl::Status SoftQueuePair::Connect(const Connection& connection) {
  RETURN_IF_ERROR(Validate(connection));
  RETURN_IF_ERROR(device_.CheckAlive());
  const auto at_index = [&](const GidEntry& entry) { return entry.index == connection.gid_index; };
  if (absl::c_none_of(device_.ports().front().gids, at_index)) {
    return Error(Reason::kInvalid, "%s has no GID at index %d", device_.name(),
                 connection.gid_index);
  }
  const auto call = device_.Watch();
  RETURN_IF_ERROR(device_.faults().Enter(DriverCall::kConnect));

  const absl::MutexLock lock(&Fabric::mu);
  if (state_ != State::kNew) return NotResetError();
  connection_ = connection;
  state_ = State::kConnected;
  AdvancePeer();
  return absl::OkStatus();
}

absl::Status SoftQueuePair::ToError() {
  const absl::MutexLock lock(&Fabric::mu);
  Flush();
  return absl::OkStatus();
}

absl::Status SoftQueuePair::Reset() {
  const absl::MutexLock lock(&Fabric::mu);
  Clear();
  return absl::OkStatus();
}

Posted SoftQueuePair::PostSend(std::span<const SendRequest> requests) {
  const absl::MutexLock lock(&Fabric::mu);
  if (state_ == State::kNew) return {0, NotConnectedError()};
  Posted posted;
  for (const SendRequest& request : requests) {
    posted.status = sends_.slots_used() < options_.send_depth
                        ? Validate(request, options_)
                        : QueueFullError("send", options_.send_depth);
    if (!posted.status.ok()) break;
    sends_.waiting.push_back({request, Sges(request.local.begin(), request.local.end())});
    ++posted.count;
  }
  Advance();
  return posted;
}

Posted SoftQueuePair::PostReceive(std::span<const ReceiveRequest> requests) {
  const absl::MutexLock lock(&Fabric::mu);
  Posted posted;
  for (const ReceiveRequest& request : requests) {
    posted.status = receives_.slots_used() < options_.receive_depth
                        ? Validate(request, options_)
                        : QueueFullError("receive", options_.receive_depth);
    if (!posted.status.ok()) break;
    receives_.waiting.push_back({request.id, Sges(request.local.begin(), request.local.end())});
    ++posted.count;
  }
  if (state_ == State::kError) Flush();
  AdvancePeer();
  return posted;
}

void SoftQueuePair::Advance() {
  if (device_.broken() && state_ == State::kConnected) state_ = State::kError;
  while (state_ == State::kConnected && !sends_.waiting.empty()) {
    const WorkStatus status = Deliver(sends_.waiting.front());
    if (Retry(status)) return;
    StopRetrying();
    CompleteSend(status);
    if (status == WorkStatus::kOk) continue;
    state_ = State::kError;
    // A responder that has just failed is flushed only now, since it may be this very queue pair.
    if (SoftQueuePair* peer = Peer(); peer != nullptr && peer->state_ == State::kError) {
      peer->Flush();
    }
  }
  if (state_ == State::kError) Flush();
}

void SoftQueuePair::AdvancePeer() {
  if (SoftQueuePair* const peer = Peer()) peer->Advance();
}

// Stands in for retransmission: a request waits for as long as all of its tries would have taken.
bool SoftQueuePair::Retry(WorkStatus retry_cause) {
  const bool silent = retry_cause == WorkStatus::kRetryExceeded;
  if (!silent && retry_cause != WorkStatus::kRnrRetryExceeded) return false;
  const absl::Time now = absl::Now();
  if (retry_cause != retry_cause_) {
    StopRetrying();
    retry_cause_ = retry_cause;
    const Connection& c = connection_;
    if (silent ? c.timeout == 0 : c.rnr_retries == 7) {
      deadline_ = absl::InfiniteFuture();
    } else if (silent) {
      deadline_ = now + absl::Nanoseconds(int64_t{4096} << c.timeout) * (c.retries + 1);
    } else {
      deadline_ = now + absl::Microseconds(RnrDelay(Peer()->connection_.rnr_timer)) * c.rnr_retries;
    }
  }
  if (now >= deadline_) return false;
  device_.fabric().AdvanceAt(deadline_, this);
  return true;
}

void SoftQueuePair::StopRetrying() {
  if (std::exchange(retry_cause_, WorkStatus::kOk) != WorkStatus::kOk) {
    device_.fabric().Cancel(deadline_, this);
  }
}

void SoftQueuePair::CompleteSend(WorkStatus status) {
  const SendRequest& request = sends_.waiting.front().request;
  ++sends_.done;
  if (request.signaled || status != WorkStatus::kOk) {
    const Opcode opcode = ReportedOpcode(request.opcode, status);
    Soft(options_.send_completions)
        .Push({{request.id, number_, status, opcode}, false, &sends_.retired, sends_.done});
  }
  sends_.waiting.pop_front();
}

void SoftQueuePair::CompleteReceive(WorkCompletion completion, bool solicited) {
  completion.id = receives_.waiting.front().id;
  completion.queue_pair = number_;
  receives_.waiting.pop_front();
  Soft(options_.receive_completions)
      .Push({completion, solicited, &receives_.retired, ++receives_.done});
}

void SoftQueuePair::Flush() {
  state_ = State::kError;
  StopRetrying();
  while (!sends_.waiting.empty()) CompleteSend(WorkStatus::kFlushed);
  while (!receives_.waiting.empty()) CompleteReceive({.status = WorkStatus::kFlushed});
  // A peer that waits for a receive must learn that it now waits for an answer.
  SoftQueuePair* const peer = Peer();
  if (peer != nullptr && peer->retry_cause_ == WorkStatus::kRnrRetryExceeded) peer->Advance();
}

void SoftQueuePair::Clear() {
  state_ = State::kNew;
  StopRetrying();
  sends_.waiting.clear();
  receives_.waiting.clear();
  AdvancePeer();
  connection_ = {};
  Soft(options_.send_completions).Purge(number_);
  Soft(options_.receive_completions).Purge(number_);
  sends_.retired = sends_.done;
  receives_.retired = receives_.done;
}

}  // namespace rdmareg
