#include "daemon/transfer/ring_poller.h"

#include <algorithm>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "daemon/support/error.h"
#include "proto/operation.h"

namespace rdmareg {
namespace {

using proto::Fault;
using proto::Request;

constexpr uint32_t kPollMessages = 64;  // In each direction.

// A work request's id is its number in the tracker, and its direction.
constexpr uint64_t WorkId(uint64_t number, bool receive) { return number << 1 | (receive ? 1 : 0); }

constexpr uint64_t kPaddingId = UINT64_MAX;

bool IsRefusal(WorkStatus status) {
  return status == WorkStatus::kRemoteAccess || status == WorkStatus::kRemoteInvalid;
}

Opcode DeviceOpcode(proto::Opcode opcode) {
  constexpr std::array kOpcodes = {
      Opcode::kWrite,          Opcode::kWriteWithImmediate, Opcode::kRead,
      Opcode::kSend,           Opcode::kSendWithImmediate,  Opcode::kReceive,
      Opcode::kCompareAndSwap, Opcode::kFetchAndAdd};
  return kOpcodes[static_cast<size_t>(opcode) - 1];
}

Fault FaultOf(WorkStatus status) {
  switch (status) {
    case WorkStatus::kOk:
      return Fault::kNone;
    case WorkStatus::kFlushed:
      return Fault::kFlushed;
    case WorkStatus::kLocalLength:
      return Fault::kShortReceive;
    case WorkStatus::kRemoteAccess:
      return Fault::kRemoteAccess;
    case WorkStatus::kRemoteInvalid:
    case WorkStatus::kRemoteOperation:
      return Fault::kRemoteRejected;
    case WorkStatus::kRetryExceeded:
      return Fault::kPeerSilent;
    case WorkStatus::kRnrRetryExceeded:
      return Fault::kPeerNotReady;
    case WorkStatus::kUnmappable:
      return Fault::kUnreachable;
    default:
      return Fault::kDevice;
  }
}

// Room for one poll's work requests. It is too large to set up for each poll.
struct Scratch {
  std::array<std::array<Sge, kMaxGather>, kPollMessages> sges;
  std::array<SendRequest, kPollMessages> sends;
  std::array<ReceiveRequest, kPollMessages> receives;
  std::array<WorkCompletion, kPollMessages> results;
};

Scratch& ThreadScratch() {
  thread_local const auto scratch = std::make_unique<Scratch>();
  return *scratch;
}

MessageRules ForReceives(MessageRules rules) {
  rules.receives = true;
  return rules;
}

}  // namespace

RingPoller::RingPoller(Context context, EndpointRings rings, std::shared_ptr<CompletionRing> queue,
                       State state)
    : context_(std::move(context)),
      rings_(std::move(rings)),
      completion_ring_(std::move(queue)),
      send_{rings_.send(), context_.rules, context_.send_depth},
      receive_{rings_.receive(), ForReceives(context_.rules), context_.receive_depth},
      state_(state) {}

RingPoller::Progress RingPoller::Poll(Grant grant) {
  if (context_.client_ended) return {};
  const uint32_t receives = PostReceives();
  Progress progress = PostSends(grant);
  progress.work += receives;
  if (NeedsPadding()) progress.work += PostPadding();
  if (on_nic()) progress.work += PollCompletions();
  // Looked at again, since the client's teardown may be what has just made an operation fail.
  if (!holding_reports_ && !context_.client_ended) progress.work += Report();

  progress.ready = Waiting(send_) != 0 && CanTake(send_);
  progress.on_nic = send_.tracker.bytes_on_nic();
  context_.queue_depth.store(seen_tail_ - std::min(seen_tail_, send_.ring.retired()),
                             std::memory_order_relaxed);
  if (progress.work > 0) completion_ring_->Notify();
  return progress;
}

std::array<int, 2> RingPoller::descriptors() const {
  return {rings_.doorbell(), context_.completions.fd()};
}

void RingPoller::Sleep() {
  rings_.SetAsleep(true);
  if (!on_nic()) return;
  context_.completions.Acknowledge();
  FailUnless(context_.completions.Arm(/*solicited_only=*/false));
}

void RingPoller::Wake() { rings_.SetAsleep(false); }

template <typename Accept>
RingPoller::Progress RingPoller::TakeMessages(WorkQueue& queue, Grant grant, Accept accept) {
  Progress taken;
  std::shared_ptr<Lease> lease;
  while (taken.work < kPollMessages) {
    const std::optional<uint64_t> waiting = Waiting(queue);
    if (waiting == 0 || !CanTake(queue)) break;
    const uint64_t position = queue.ring.next();
    Message message;
    Fault fault =
        waiting ? ReadMessage(queue.ring, *waiting, queue.rules, message) : Fault::kGarbled;
    if (fault == Fault::kGarbled) {
      framing_ = Framing::kGarbled;
      Fail({fault});
      break;
    }
    fault = Admit(queue, position, fault);
    if (fault == Fault::kNone && taken.cost >= grant.bytes) {
      queue.ring.Rewind(position);
      break;
    }
    const uint64_t start = std::exchange(queue.cut_at, 0);
    if (fault == Fault::kNone && CutMessage(message, start, grant.cut ? grant.bytes : UINT64_MAX)) {
      queue.ring.Rewind(position);
      queue.cut_at = start + message.bytes;
    }

    std::array<Sge, kMaxGather>& sges = ThreadScratch().sges[taken.work++];
    absl::InlinedVector<LeaseUse, kMaxGather> uses;
    for (const Request& piece : message.pieces()) {
      if (fault != Fault::kNone || piece.length == 0) continue;
      Sge& sge = sges[uses.size()];
      fault = Translate(piece, proto::WritesLocally(message.head().opcode), lease,
                        uses.emplace_back(), sge);
    }
    if (fault != Fault::kNone) uses.clear();

    const SteadyTime arrival = queue.rules.receives ? SteadyTime() : ArrivalOf(position);
    const uint64_t number =
        queue.tracker.Add(message, queue.ring.next(), arrival, fault, {uses.data(), uses.size()});
    queue.in_operation = message.has(Request::kMore);
    queue.skipping = queue.in_operation && fault != Fault::kNone;
    if (fault == Fault::kNone) {
      taken.bytes += message.bytes;
      taken.cost += std::max(message.bytes, kLeastMessageCost);
      accept(Accepted{number, message.bytes, message.head(), {sges.data(), uses.size()}});
    } else if (fault != Fault::kCancelled && fault != Fault::kFlushed &&
               position >= queue.flush_until) {
      // As in verbs, so that a send which announces data cannot follow a write that failed.
      Fail({fault});
    }
  }
  return taken;
}

bool RingPoller::CanTake(const WorkQueue& queue) const {
  return framing_ == Framing::kSound && queue.tracker.size() < queue.depth &&
         (queue.rules.receives || !NeedsPadding());
}

std::optional<uint64_t> RingPoller::Waiting(const WorkQueue& queue) {
  const std::optional<uint64_t> waiting = queue.ring.Waiting();
  if (waiting && !queue.rules.receives && queue.ring.next() + *waiting > seen_tail_) {
    seen_tail_ = queue.ring.next() + *waiting;
    arrivals_.push_back({seen_tail_, std::chrono::steady_clock::now()});
  }
  return waiting;
}

// Waiting() has seen the entry at `position`, and no earlier one is asked about again.
SteadyTime RingPoller::ArrivalOf(uint64_t position) {
  while (arrivals_.front().tail <= position) arrivals_.pop_front();
  return arrivals_.front().time;
}

Fault RingPoller::Admit(const WorkQueue& queue, uint64_t position, Fault parsed) {
  if (!queue.rules.receives && padding_fault_ != Fault::kNone) {
    return std::exchange(padding_fault_, Fault::kNone);
  }
  if (state_ == State::kFailed || position < queue.flush_until || queue.skipping) {
    return Fault::kFlushed;
  }
  if (state_ == State::kUnconnected && !queue.rules.receives) return Fault::kNotConnected;
  return parsed;
}

Fault RingPoller::Translate(const Request& piece, bool writes, std::shared_ptr<Lease>& lease,
                            LeaseUse& use, Sge& sge) const {
  if (lease == nullptr || lease->id() != piece.lease) {
    lease = context_.leases.Find(piece.lease).value_or(nullptr);
    if (lease == nullptr) return Fault::kUnknownLease;
  }
  absl::StatusOr<LeaseUse> used = lease->Use();
  if (!used.ok()) {
    return ReasonOf(used.status()) == Reason::kRevoked ? Fault::kRevokedLease
                                                       : Fault::kUnknownLease;
  }
  use = *std::move(used);
  const Region* const region = use->RegionIn(context_.domain);
  if (region == nullptr) return Fault::kOtherDevice;
  if (writes && (use->terms().access & kLocalWrite) == 0) return Fault::kReadOnlyLease;
  if (piece.offset >= use->terms().length) return Fault::kOutOfRange;
  const Segment segment = use->SegmentAt(*region, piece.offset);
  if (piece.length > segment.length) return Fault::kOutOfRange;
  sge = {.address = segment.address, .length = piece.length, .lkey = segment.lkey};
  return Fault::kNone;
}

bool RingPoller::NeedsPadding() const {
  return (padding_on_nic_ || context_.sequence.posted < context_.sequence.padded_to) &&
         state_ == State::kConnected && send_.ring.next() >= send_.flush_until;
}

// It waits for an operation, since until then the peer may have yet to be connected again.
uint32_t RingPoller::PostPadding() {
  if (padding_on_nic_ || send_.ring.Waiting().value_or(0) == 0) return 0;
  SendSequence& sequence = context_.sequence;
  const auto count = static_cast<uint32_t>(
      std::min<uint64_t>({sequence.padded_to - sequence.posted, kPollMessages, send_.depth}));
  const std::span<SendRequest> writes(ThreadScratch().sends.data(), count);
  std::ranges::fill(writes, SendRequest{.id = kPaddingId, .signaled = false});
  writes.back().signaled = true;
  sequence.posted += count;
  padding_on_nic_ = true;
  FailUnless(context_.queue_pair.PostSend(writes).status);
  return count;
}

RingPoller::Progress RingPoller::PostSends(Grant grant) {
  size_t count = 0;
  const Progress taken = TakeMessages(send_, grant, [&](const Accepted& message) {
    context_.sequence.posted += PacketCount(message.bytes, context_.sequence.mtu);
    const Request& head = message.head;
    ThreadScratch().sends[count++] = {
        .id = WorkId(message.number, /*receive=*/false),
        .opcode = DeviceOpcode(head.opcode),
        .signaled = (head.flags & (Request::kSignalled | Request::kMore)) == Request::kSignalled,
        .solicited = (head.flags & Request::kSolicited) != 0,
        .fence = (head.flags & Request::kFence) != 0,
        .local = message.local,
        .remote_address = head.remote_address,
        .rkey = head.rkey,
        .immediate = head.immediate,
        .compare_or_add = head.operand,
        .swap = head.swap};
  });
  if (count == 0) return taken;
  const std::span<SendRequest> sends(ThreadScratch().sends.data(), count);
  sends.back().signaled = true;  // Or we would never learn that the leases are free.
  FailUnless(context_.queue_pair.PostSend(sends).status);
  context_.port_stats.posted_bytes += taken.bytes;
  return taken;
}

uint32_t RingPoller::PostReceives() {
  size_t count = 0;
  const Progress taken = TakeMessages(receive_, {UINT64_MAX}, [&count](const Accepted& message) {
    ThreadScratch().receives[count++] = {WorkId(message.number, /*receive=*/true), message.local};
  });
  if (count > 0) {
    FailUnless(context_.queue_pair.PostReceive({ThreadScratch().receives.data(), count}).status);
  }
  if (taken.work > 0) receive_.ring.MarkPosted();
  return taken.work;
}

uint32_t RingPoller::PollCompletions() {
  const std::span<WorkCompletion> results = ThreadScratch().results;
  const absl::StatusOr<size_t> count = context_.completions.Poll(results);
  if (!count.ok()) {
    FailUnless(count.status());
    return 0;
  }
  for (const WorkCompletion& result : results.first(*count)) {
    const Fault fault = FaultOf(result.status);
    const bool padding = result.id == kPaddingId;
    const bool receive = !padding && (result.id & 1) != 0;
    if (fault != Fault::kNone && state_ != State::kFailed) {
      if (padding) padding_fault_ = fault;
      holding_reports_ = fault == Fault::kFlushed;
      Fail({fault,
            absl::StrFormat("%s, vendor code %#x", NameOf(result.status), result.vendor_error),
            IsRefusal(result.status) || (receive && result.status == WorkStatus::kLocalLength)});
    }
    if (padding) {
      padding_on_nic_ = false;
    } else {
      (receive ? receive_ : send_).tracker.Complete(result.id >> 1, fault, result);
    }
  }
  return static_cast<uint32_t>(*count);
}

uint32_t RingPoller::Report() {
  uint32_t work = 0;
  for (WorkQueue* queue : {&send_, &receive_}) {
    work += queue->tracker.Report(context_.endpoint, queue->ring, *completion_ring_,
                                  context_.tenant_stats, context_.client_stats);
  }
  if (framing_ == Framing::kGarbled && send_.tracker.size() + receive_.tracker.size() == 0 &&
      completion_ring_->Push(
          {.endpoint = context_.endpoint,
           .reason = static_cast<uint32_t>(proto::Describe(Fault::kGarbled).reason),
           .fault = Fault::kGarbled})) {
    framing_ = Framing::kReported;
    ++work;
  }
  return work;
}

void RingPoller::Fail(const Failure& failure) {
  if (std::exchange(state_, State::kFailed) != State::kFailed) context_.on_failure(failure);
}

void RingPoller::FailUnless(const absl::Status& device_status) {
  if (!device_status.ok()) Fail({Fault::kDevice, std::string(device_status.message())});
}

bool RingPoller::UsesRevokedLease() const {
  return send_.tracker.UsesRevokedLease() || receive_.tracker.UsesRevokedLease();
}

void RingPoller::FlushAll() {
  padding_on_nic_ = false;
  for (WorkQueue* queue : {&send_, &receive_}) {
    queue->tracker.FlushAll();
    queue->flush_until = queue->ring.next() + queue->ring.Waiting().value_or(0);
    queue->skipping = queue->in_operation;
  }
}

}  // namespace rdmareg
