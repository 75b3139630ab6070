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

// One poll's budget. Bytes count because a software device moves them during the post.
constexpr uint32_t kPollMessages = 64;
constexpr uint64_t kPollBytes = 4 << 20;
constexpr uint64_t kBytesPerWork = 4096;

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

uint32_t RingPoller::Poll() {
  if (context_.client_ended) return 0;
  uint32_t work = PostReceives();
  work += PostSends();
  if (NeedsPadding()) work += PostPadding();
  if (on_nic()) work += PollCompletions();
  // Looked at again, since the client's teardown may be what has just made an operation fail.
  if (!holding_reports_ && !context_.client_ended) work += Report();
  if (work > 0) completion_ring_->Notify();
  return work;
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
uint32_t RingPoller::TakeMessages(WorkQueue& queue, Accept accept) {
  uint32_t taken = 0;
  uint64_t bytes = 0;
  while (framing_ == Framing::kSound && queue.tracker.size() < queue.depth &&
         taken < kPollMessages && bytes < kPollBytes) {
    const std::optional<uint64_t> waiting = queue.ring.Waiting();
    if (waiting == 0 || (waiting && !queue.rules.receives && NeedsPadding())) break;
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

    std::array<Sge, kMaxGather>& sges = ThreadScratch().sges[taken++];
    absl::InlinedVector<LeaseUse, kMaxGather> uses;
    for (const Request& piece : message.pieces()) {
      if (fault != Fault::kNone || piece.length == 0) continue;
      Sge& sge = sges[uses.size()];
      fault =
          Translate(piece, proto::WritesLocally(message.head().opcode), uses.emplace_back(), sge);
    }
    if (fault != Fault::kNone) uses.clear();

    const uint64_t number =
        queue.tracker.Add(message, queue.ring.next(), fault, {uses.data(), uses.size()});
    queue.in_operation = message.has(Request::kMore);
    queue.skipping = queue.in_operation && fault != Fault::kNone;
    if (fault == Fault::kNone) {
      bytes += message.bytes;
      accept(Accepted{number, message.bytes, message.head(), {sges.data(), uses.size()}});
    } else if (fault != Fault::kCancelled && fault != Fault::kFlushed &&
               position >= queue.flush_until) {
      // As in verbs, so that a send which announces data cannot follow a write that failed.
      Fail({fault});
    }
  }
  return taken + static_cast<uint32_t>(bytes / kBytesPerWork);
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

Fault RingPoller::Translate(const Request& piece, bool writes, LeaseUse& use, Sge& sge) const {
  const absl::StatusOr<std::shared_ptr<Lease>> found = context_.leases.Find(piece.lease);
  absl::StatusOr<LeaseUse> used = found.ok() ? (*found)->Use() : found.status();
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

uint32_t RingPoller::PostSends() {
  size_t count = 0;
  const uint32_t work = TakeMessages(send_, [&](const Accepted& message) {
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
  if (count == 0) return work;
  const std::span<SendRequest> sends(ThreadScratch().sends.data(), count);
  sends.back().signaled = true;  // Or we would never learn that the leases are free.
  FailUnless(context_.queue_pair.PostSend(sends).status);
  return work;
}

uint32_t RingPoller::PostReceives() {
  size_t count = 0;
  const uint32_t work = TakeMessages(receive_, [&count](const Accepted& message) {
    ThreadScratch().receives[count++] = {WorkId(message.number, /*receive=*/true), message.local};
  });
  if (count > 0) {
    FailUnless(context_.queue_pair.PostReceive({ThreadScratch().receives.data(), count}).status);
  }
  if (work > 0) receive_.ring.MarkPosted();
  return work;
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
    work +=
        queue->tracker.Report(context_.endpoint, queue->ring, *completion_ring_, context_.stats);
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
