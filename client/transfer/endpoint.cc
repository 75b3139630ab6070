#include "client/transfer/endpoint.h"

#include <algorithm>
#include <cinttypes>
#include <optional>
#include <utility>

#include "client/gpu/stream.h"
#include "client/session/registrar.h"
#include "client/transfer/transfers.h"
#include "proto/operation.h"

namespace rdmareg::client {
namespace {

using Entry = proto::Request;

constexpr uint32_t kNoticeSlots = 64;

template <typename Body>
class ScopeExit {
 public:
  explicit ScopeExit(Body body) : body_(std::move(body)) {}
  ScopeExit(const ScopeExit&) = delete;
  ScopeExit& operator=(const ScopeExit&) = delete;
  ~ScopeExit() { body_(); }

 private:
  Body body_;
};

// How many of `entries` make whole messages within `room`.
size_t WholeMessages(std::span<const Entry> entries, size_t room) {
  size_t count = std::min(entries.size(), room);
  while (count > 0 && (entries[count - 1].flags & Entry::kGather) != 0) --count;
  return count;
}

// Whole messages of a long operation that are copied together.
struct Part {
  std::span<Entry> entries;
  size_t last_message = 0;  // The index of its first entry.
  uint64_t bytes = 0;
};

// At least one message, and as many more as fit in `max_bytes`.
Part FirstPart(std::span<Entry> entries, uint64_t max_bytes) {
  Part part;
  uint64_t bytes = 0;
  for (size_t i = 0; i < entries.size(); ++i) {
    bytes += entries[i].length;
    if (bytes > max_bytes && !part.entries.empty()) break;
    if ((entries[i].flags & Entry::kGather) != 0) continue;
    part = {entries.first(i + 1), part.entries.size(), bytes};
  }
  return part;
}

}  // namespace

// One call of Post.
struct Endpoint::Posting {
  Operation& first() { return operations.front(); }

  Operations operations;  // Those that are not yet in the rings.
  Blocking blocking;
  bool single;
  bool waits;  // For room.
  WaitLimit limit;
  std::shared_ptr<Lease> notice_memory;
  // The entries that must be free before it starts.
  size_t sends = 0;
  size_t receives = 0;
  bool in_parts = false;
  bool cancelled = false;
};

Result<std::shared_ptr<Endpoint>> Endpoint::Open(std::shared_ptr<Client> client,
                                                 Transfers& transfers, std::shared_ptr<Queue> queue,
                                                 const wire::NewEndpoint& created) {
  Result<Rings> rings = Rings::Open(queue->connection(), created.state.id, created.descriptor_id);
  if (!rings.ok()) {
    static_cast<void>(wire::CloseEndpoint(queue->connection(), created.state.id));
    return rings.status();
  }
  auto endpoint = std::make_shared<Endpoint>(std::move(client), transfers, std::move(queue),
                                             created.state, std::move(*rings));
  endpoint->Update(created.state);
  const Queue::Lock lock(*endpoint->queue_);
  RDMAREG_TRY(endpoint->queue_->Join(endpoint->rings_));
  return endpoint;
}

Endpoint::Endpoint(std::shared_ptr<Client> client, Transfers& transfers,
                   std::shared_ptr<Queue> queue, const wire::EndpointState& state, Rings rings)
    : client_(std::move(client)),
      transfers_(transfers),
      queue_(std::move(queue)),
      traits_{.id = state.id,
              .connection = queue_->connection().serial(),
              .device = InternDevice(state.device),
              .reliable = state.address.transport == RDMAREG_RC,
              .atomics = state.atomics,
              .max_gather = state.max_gather,
              .max_message = state.max_message},
      send_entries_(rings.send.entries()),
      receive_entries_(rings.receive.entries()),
      rings_(std::move(rings)) {}

Endpoint::~Endpoint() { Close(); }

// Calls to the daemon

Result<rdmareg_address> Endpoint::Address() {
  RDMAREG_TRY(queue_->connection().Check());
  const MutexLock lock(queue_->mutex());
  RDMAREG_TRY(rings_.ended);
  return address_;
}

Status Endpoint::Connect(const rdmareg_address& peer) {
  return Control([&] { return wire::ConnectEndpoint(queue_->connection(), traits_.id, peer); })
      .status();
}

Status Endpoint::Reset() {
  return Control([&] { return wire::ResetEndpoint(queue_->connection(), traits_.id); }).status();
}

Result<rdmareg_endpoint_info> Endpoint::Query(std::string& failure) {
  RDMAREG_ASSIGN(const wire::EndpointState state,
                 Control([&] { return wire::QueryEndpoint(queue_->connection(), traits_.id); }));
  failure = state.failure.message();
  return rdmareg_endpoint_info{
      .size = sizeof(rdmareg_endpoint_info),
      .id = traits_.id,
      .device = traits_.device,
      .failure = failure.c_str(),
      .failure_reason = static_cast<rdmareg_reason>(state.failure.reason()),
      .state = state.state,
      .port = state.port,
      .gid_index = state.gid_index,
      .path_mtu = state.path_mtu,
      .max_gather = traits_.max_gather,
      .max_message = traits_.max_message,
      .send_entries = send_entries_,
      .receive_entries = receive_entries_};
}

Result<wire::EndpointState> Endpoint::Control(
    const std::function<Result<wire::EndpointState>()>& call) {
  const TimedLock turn(control_, queue_->DeadlineIn(0),
                       "another thread's call on this endpoint is still waiting for the daemon");
  RDMAREG_TRY(turn.status());
  RDMAREG_TRY(Address().status());
  Result<wire::EndpointState> state = call();
  if (state.ok()) Update(*state);
  // The daemon no longer knows an endpoint that another thread has just closed.
  if (state.status().reason() == Reason::kNotFound) RDMAREG_TRY(Address().status());
  return state;
}

void Endpoint::Update(const wire::EndpointState& state) {
  // One that has failed takes operations too, and flushes them.
  connected_ = state.state != RDMAREG_ENDPOINT_UNCONNECTED;
  peer_epoch_ = state.peer_epoch;
  const MutexLock lock(queue_->mutex());
  address_ = state.address;
}

Status Endpoint::ShutDown(const Closing& closing) {
  if (closed_) return {};
  // Of two threads' calls the daemon would refuse one, and the operator would see that.
  const TimedLock turn(closing_, queue_->DeadlineIn(0),
                       "another thread is still waiting for the daemon to close this endpoint");
  if (closed_) return {};
  RDMAREG_TRY(turn.status());
  Connection& connection = queue_->connection();
  Status status = wire::CloseEndpoint(connection, traits_.id);
  // Not found means that an earlier call has closed it, and the NIC has let go.
  if (!status.ok() && status.reason() != Reason::kNotFound && connection.alive()) return status;
  EndOperations(closing.why, closing.outcome);
  return {};
}

void Endpoint::Abandon(const Closing& closing) {
  EndOperations(closing.why, {Reason::kTimeout,
                              "the daemon did not confirm the endpoint's end, so the NIC may still "
                              "use the operation's memory"});
}

void Endpoint::Close() {
  if (const Closing closing; !closed_ && !ShutDown(closing).ok()) Abandon(closing);
}

void Endpoint::EndOperations(const Status& why, const proto::FaultInfo& outcome) {
  std::shared_ptr<Lease> notice_memory;  // Its release must not run under the lock.
  const Queue::Lock lock(*queue_);
  queue_->Collect(&rings_);
  queue_->End(rings_, why, outcome);
  rings_.ended = why;
  notice_memory.swap(notice_memory_);
  closed_ = true;
}

// Operations

Result<bool> Endpoint::Post(size_t count, PostMode mode, const Describe& describe) {
  if (count == 0) return true;
  if (count > size_t{send_entries_} + receive_entries_) {
    return Fail(Reason::kRange, "%zu operations do not fit the endpoint's queues; post fewer",
                count);
  }
  const Blocking blocking = mode == PostMode::kNeverBlock ? Blocking::kNever : Blocking::kAllowed;
  Posting posting{.blocking = blocking, .single = mode == PostMode::kSingle};
  {
    const MutexLock lock(queue_->mutex());
    posting.operations = queue_->NewOperations(count);
  }
  for (size_t index = 0; Operation & operation : posting.operations) {
    OperationBuilder builder(operation, traits_, peer_epoch_, blocking);
    Status status = describe(index, builder);
    if (status.ok()) status = builder.Finish();
    if (!status.ok()) {
      if (count == 1) return status;
      return Fail(status.reason(), "operation %zu: %s", index, status.message().c_str());
    }
    (operation.receives() ? posting.receives : posting.sends) += operation.entries.size();
    ++index;
  }
  RDMAREG_TRY(Schedule(posting));
  // The reads and receives that have completed on any queue have the newer bytes.
  if (std::any_of(posting.operations.begin(), posting.operations.end(),
                  [](Operation& operation) { return operation.copies.MeetsIncoming(); })) {
    transfers_.Collect();
  }
  if (posting.first().notice) RDMAREG_TRY(PrepareNotice(posting));

  const Queue::Lock lock(*queue_, blocking);
  postings_.push_back(&posting);
  for (const Operation& operation : posting.operations) {
    for (Lease* lease : operation.leases) lease->Pin();
  }
  const ScopeExit finish([&]() RDMAREG_UNCHECKED {
    std::erase(postings_, &posting);
    queue_->Discard(posting.operations);
  });
  return Submit(posting);
}

// Decides whether it goes into the rings at once or in parts, and refuses what can do neither.
Status Endpoint::Schedule(Posting& posting) {
  if (posting.sends > 0 && !connected_) {
    RDMAREG_TRY(Address().status());
    return Fail(Reason::kInvalid, "%s", proto::Describe(proto::Fault::kNotConnected).message);
  }
  const Operation& first = posting.first();
  posting.waits = first.has(RDMAREG_POST_WAIT);
  if (posting.blocking == Blocking::kAllowed) {
    posting.limit.deadline = queue_->DeadlineIn(first.timeout_ms);
  }

  const bool too_long = posting.sends > send_entries_;
  if ((too_long && !(posting.single && posting.waits)) || posting.receives > receive_entries_) {
    return Fail(Reason::kRange, "the %s needs %zu entries and the %s queue has %u; make it larger",
                posting.single ? "operation" : "batch", too_long ? posting.sends : posting.receives,
                too_long ? "send" : "receive", too_long ? send_entries_ : receive_entries_);
  }
  posting.in_parts =
      too_long || (posting.single && first.copies.staged() && first.bytes > kStagedPartBytes &&
                   proto::NamesRemoteMemory(first.opcode));
  // A message has at most half as many pieces as the ring has entries.
  if (posting.in_parts) posting.sends = std::min<size_t>(posting.sends, send_entries_ / 2 + 1);
  return {};
}

Result<bool> Endpoint::Submit(Posting& posting) {
  if (std::ranges::any_of(posting.operations, [](const Operation& operation) {
        return operation.copies.staged() || !operation.order.empty();
      })) {
    // Room comes first, so that a post which is tried again and again does not copy each time.
    if (Result<bool> room = AwaitRoom(posting); !room.ok() || !*room) return room;
    if (Result<bool> ready = PrepareMemory(posting); !ready.ok() || !*ready) return ready;
  }
  if (Result<bool> room = AwaitRoom(posting); !room.ok() || !*room) return room;

  if (posting.first().notice) WriteNotice(posting);
  if (posting.in_parts) {
    PostInParts(posting);
    return true;
  }
  const bool confirm =
      posting.single && posting.first().receives() && !posting.first().has(RDMAREG_POST_LAZY);
  while (!posting.operations.empty()) {
    Operation& operation = posting.first();
    WorkQueue& work = rings_.For(operation.opcode);
    operation.begin = work.tail();
    work.Append(operation.entries);
    operation.end = work.tail();
    work.pending.splice(work.pending.end(), posting.operations, posting.operations.begin());
  }
  if (posting.receives > 0) rings_.receive.Publish();
  if (posting.sends > 0) rings_.send.Publish();
  rings_.RingDoorbell();
  if (confirm) RDMAREG_TRY(AwaitReceivePosted(posting));
  return true;
}

// Waits for `done()`, and fails if meanwhile the endpoint ends or the post is cancelled.
template <typename Done>
Status Endpoint::WaitToPost(Posting& posting, Done done) {
  const Status& ended = rings_.ended;
  const auto over = [&] { return !ended.ok() || posting.cancelled || done(); };
  if (!over()) RDMAREG_TRY(queue_->WaitUntil(&rings_, posting.limit, over));
  RDMAREG_TRY(ended);
  return posting.cancelled ? Fail(Reason::kCancelled, "cancelled before any of it was posted")
                           : Status();
}

Result<bool> Endpoint::AwaitRoom(Posting& posting) {
  const bool notice = posting.first().notice.has_value();
  const auto receives_fit = [&]() RDMAREG_UNCHECKED {
    return rings_.receive.room() >= posting.receives;
  };
  const auto sends_fit = [&]() RDMAREG_UNCHECKED {
    return rings_.send.room() >= posting.sends &&
           (!notice || rings_.notices_in_flight < kNoticeSlots);
  };
  const auto has_room = [&]() RDMAREG_UNCHECKED {
    return receives_fit() &&
           (posting.sends == 0 || (sends_fit() && rings_.send.partial == nullptr));
  };
  // A queue that has room is not full merely because another thread is copying its parts.
  const auto waits = [&]() RDMAREG_UNCHECKED {
    return posting.waits ||
           (posting.blocking == Blocking::kAllowed && rings_.send.partial != nullptr &&
            rings_.send.partial->copies.staged() && sends_fit() && receives_fit());
  };
  if (!has_room() || !queue_->connection().alive()) queue_->Collect(&rings_);
  const Status status = WaitToPost(posting, [&] { return has_room() || !waits(); });
  if (status.ok() && has_room()) return true;
  if (status.ok() && posting.blocking == Blocking::kNever) return false;
  if (!status.ok() && status.reason() != Reason::kTimeout) return status;

  const WorkQueue& full = receives_fit() ? rings_.send : rings_.receive;
  return Fail(status.ok() ? Reason::kBusy : Reason::kTimeout,
              "the %s queue is full, with %" PRIu64
              " of %u entries in flight; wait for completions or make it larger",
              receives_fit() ? "send" : "receive", full.entries() - full.room(), full.entries());
}

Result<bool> Endpoint::PrepareMemory(Posting& posting) {
  // A fenced operation may send what an earlier read fetches, which must be copied in by then.
  bool fenced = false;
  for (bool after_read = false; const Operation& operation : posting.operations) {
    if (!operation.copies.staged() || operation.receives()) continue;
    after_read |= operation.copies.inbound();
    if (operation.copies.inbound() || !operation.has(RDMAREG_POST_FENCE)) continue;
    if (after_read) {
      return Fail(Reason::kUnsupported,
                  "a fence cannot order staged operations within a batch; post them one by one");
    }
    fenced = true;
  }
  if (fenced) {
    RDMAREG_ASSIGN(const bool arrived,
                   queue_->AwaitStagedReads(rings_, posting.blocking, posting.limit));
    if (!arrived) return false;
  }

  return WithoutLock(queue_->mutex(), [&]() -> Result<bool> {
    for (Operation& operation : posting.operations) {
      RDMAREG_TRY(AwaitGpuWork(operation.order, operation.leases, posting.limit.deadline));
      const uint64_t bytes =
          posting.in_parts ? FirstPart(operation.entries, kStagedPartBytes).bytes : operation.bytes;
      RDMAREG_TRY(operation.copies.CopyBeforePost(bytes, posting.limit.deadline));
      operation.copies.MarkIncoming(operation.bytes, operation.receives()
                                                         ? IncomingRanges::State::kReceivePosted
                                                         : IncomingRanges::State::kReading);
    }
    return true;
  });
}

// The caller may tell its peer to send as soon as the post returns.
Status Endpoint::AwaitReceivePosted(Posting& posting) {
  WorkQueue& receives = rings_.receive;
  const uint64_t end = receives.tail();
  const auto posted = [&]() RDMAREG_UNCHECKED {
    return receives.LoadPosted() >= end || !rings_.ended.ok();
  };
  Status status = queue_->WaitUntil(nullptr, posting.limit, posted);
  const auto receive =
      std::ranges::find(receives.pending.rbegin(), receives.pending.rend(), end, &Operation::end);
  // An interrupt runs the program's code, during which the receive may have got there after all.
  if (status.ok() || posted() || receive == receives.pending.rend()) return {};
  receives.Withdraw(*receive);
  receive->withdrawn = true;
  if (status.reason() != Reason::kTimeout) return status;
  return Fail(Reason::kTimeout,
              "the daemon did not give the receive to the NIC in time, so it is withdrawn; the "
              "daemon may be stopped or overloaded: see `rdmaregctl status`");
}

// Posts an operation that is longer than the ring, or whose bytes are staged part by part. Since
// its first entries are in the ring at once, any failure is reported by its completion.
void Endpoint::PostInParts(Posting& posting) {
  Operation& operation = posting.first();
  WorkQueue& sends = rings_.send;
  operation.begin = sends.tail();
  operation.end = UINT64_MAX;
  sends.partial = &operation;
  bool whole = false;
  const ScopeExit finish([&]() RDMAREG_UNCHECKED {
    if (!whole) {
      const Entry last = {.opcode = proto::Opcode::kWrite, .flags = Entry::kCancelled};
      sends.Withdraw(operation);
      sends.Append({&last, 1});
      sends.Publish();
      rings_.RingDoorbell();
    }
    operation.end = sends.tail();
    sends.partial = nullptr;
    sends.pending.splice(sends.pending.end(), posting.operations);
    if (!rings_.ended.ok()) queue_->End(rings_, rings_.ended, rings_.ending);
    queue_->WakeWaiters();
  });

  const Status status = AppendParts(posting);
  whole = status.ok();
  if (whole || status.reason() == Reason::kCancelled) return;
  operation.cut_short = {
      status.reason(),
      operation.copies.staged()
          ? "the staged transfer ended part way, when it could not post or copy more"
          : "time ran out with only part of the transfer queued; give it longer"};
}

Status Endpoint::AppendParts(Posting& posting) {
  Operation& operation = posting.first();
  StagingCopies& copies = operation.copies;
  const rdmareg_completion& progress = operation.completion;
  WorkQueue& sends = rings_.send;
  const Deadline deadline = posting.limit.deadline;
  // Each part of a staged read is signalled, so that it can be copied while the next one arrives.
  const bool staged_read = copies.staged() && copies.inbound();
  uint64_t previous_part = 0;  // Where it began, in the operation's bytes.
  uint64_t posted = 0;

  for (std::span<Entry> rest = operation.entries;;) {
    const Part part = FirstPart(rest, copies.staged() ? kStagedPartBytes : UINT64_MAX);
    const bool last = part.entries.size() == rest.size();
    if (staged_read) {
      // The endpoint outlives a cancelled part, so the notice must wait until all have arrived.
      const uint64_t needed = last && operation.notice ? posted : previous_part;
      RDMAREG_TRY(WaitToPost(
          posting, [&] { return progress.bytes >= needed || progress.reason != RDMAREG_OK; }));
      if (progress.reason != RDMAREG_OK) return Fail(Reason::kCancelled, "a part has failed");
      uint16_t& flags = part.entries[part.last_message].flags;
      flags = (flags & ~Entry::kMore) | Entry::kSignalled;
    }

    for (std::span<const Entry> entries = part.entries; !entries.empty();) {
      // Until the end, one slot stays free for the entry that would cut the operation short.
      const auto fitting = [&]() RDMAREG_UNCHECKED {
        return last && entries.size() <= sends.room()
                   ? entries.size()
                   : WholeMessages(entries, std::max<uint64_t>(sends.room(), 1) - 1);
      };
      RDMAREG_TRY(WaitToPost(posting, [&] { return fitting() > 0; }));
      const size_t count = fitting();
      sends.Append(entries.first(count));
      sends.Publish();
      rings_.RingDoorbell();
      entries = entries.subspan(count);
    }
    if (last) return {};
    rest = rest.subspan(part.entries.size());
    previous_part = std::exchange(posted, posted + part.bytes);

    const uint64_t arrived = progress.bytes;
    RDMAREG_TRY(WithoutLock(queue_->mutex(), [&] {
      RDMAREG_TRY(posting.limit.interrupt.Check());
      return staged_read ? copies.CopyAfterCompletion(arrived, deadline)
                         : copies.CopyBeforePost(posted + FirstPart(rest, kStagedPartBytes).bytes,
                                                 deadline);
    }));
  }
}

Status Endpoint::PrepareNotice(Posting& posting) {
  Operation& operation = posting.first();
  if (operation.notice->empty()) return {};
  RDMAREG_ASSIGN(posting.notice_memory, NoticeMemory());
  RDMAREG_ASSIGN(const Lease::Reference reference, posting.notice_memory->Resolve());
  operation.entries.back().lease = reference.id;
  operation.entries.back().offset = reference.offset;
  operation.leases.push_back(posting.notice_memory.get());
  return {};
}

void Endpoint::WriteNotice(Posting& posting) {
  Operation& operation = posting.first();
  const uint64_t offset = notices_posted_++ % kNoticeSlots * RDMAREG_MAX_NOTICE;
  ++rings_.notices_in_flight;
  if (operation.notice->empty()) return;
  operation.entries.back().offset += offset;
  std::ranges::copy(*operation.notice,
                    static_cast<char*>(posting.notice_memory->pointer()) + offset);
}

Result<std::shared_ptr<Lease>> Endpoint::NoticeMemory() {
  std::shared_ptr<Lease> memory;
  {
    const MutexLock lock(queue_->mutex());
    RDMAREG_TRY(rings_.ended);
    memory = notice_memory_;
  }
  if (memory != nullptr && memory->Check().ok()) return memory;

  // Threads that race here each make their own, and the last one's is kept.
  constexpr size_t kBytes = size_t{kNoticeSlots} * RDMAREG_MAX_NOTICE;
  RDMAREG_ASSIGN(Lease* const lease,
                 Allocate(*client_, kBytes, {.devices = {traits_.device}, .label = "notices"}));
  memory.reset(lease, [](Lease* own) { Client::Of(*own).ReleaseDeferred(*own); });
  std::shared_ptr<Lease> replaced;  // Its release must not run under the lock.
  const MutexLock lock(queue_->mutex());
  RDMAREG_TRY(rings_.ended);
  replaced = std::exchange(notice_memory_, memory);
  return memory;
}

void Endpoint::Cancel(uint64_t tag) {
  const auto tagged = [tag](const Operation& operation) { return operation.completion.tag == tag; };
  const Queue::Lock lock(*queue_);
  for (Posting* posting : postings_) {
    posting->cancelled |= std::ranges::any_of(posting->operations, tagged);
  }
  WorkQueue& sends = rings_.send;
  if (sends.partial != nullptr && tagged(*sends.partial)) sends.Withdraw(*sends.partial);
  for (const Operation& operation : sends.pending) {
    if (tagged(operation)) sends.Withdraw(operation);
  }
  queue_->WakeWaiters();
}

Result<rdmareg_completion> Endpoint::Await(uint64_t tag, Deadline deadline) {
  const Queue::Lock lock(*queue_);
  return queue_->Await(rings_, tag, deadline);
}

}  // namespace rdmareg::client
