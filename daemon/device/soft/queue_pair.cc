#include "daemon/device/soft/queue_pair.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/container/inlined_vector.h"
#include "absl/time/clock.h"
#include "daemon/device/soft/bus_error.h"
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

using Pins = std::span<const KeyTable::Pin>;

uint64_t LengthOf(std::span<const Sge> ranges) {
  uint64_t length = 0;
  for (const Sge& range : ranges) length += range.length;
  return length;
}

void AdvancePsn(uint32_t& psn, uint64_t bytes, uint32_t mtu) {
  psn = (psn + PacketCount(bytes, mtu)) & kPsnMask;
}

struct Move {
  std::span<const std::byte> from;
  std::byte* to;
  size_t request;
};
using Moves = absl::InlinedVector<Move, 64>;

// `to` is at least as long as `from`.
void Plan(Pins from, Pins to, size_t request, Moves& moves) {
  auto next = to.begin();
  std::span<std::byte> room;
  for (const KeyTable::Pin& pin : from) {
    for (std::span<std::byte> left = pin.bytes(); !left.empty();) {
      if (room.empty()) room = (next++)->bytes();
      const size_t size = std::min(left.size(), room.size());
      moves.push_back({left.first(size), room.data(), request});
      left = left.subspan(size);
      room = room.subspan(size);
    }
  }
}

// Returns the move for which a page could not be had, or null.
const Move* Run(std::span<const Move> moves) {
  const Move* volatile current = nullptr;
  const bool finished = CatchBusError([&] {
    for (const Move& move : moves) {
      current = &move;
      std::memmove(move.to, move.from.data(), move.from.size());
    }
  });
  return finished ? nullptr : current;
}

[[nodiscard]] bool Copy(Pins from, Pins to) {
  Moves moves;
  Plan(from, to, 0, moves);
  return Run(moves) == nullptr;
}

// Whether the pins of one serve the other too.
bool SameRegions(const SendRequest& one, const SendRequest& other) {
  return one.rkey == other.rkey && one.local.size() == 1 && other.local.size() == 1 &&
         one.local[0].lkey == other.local[0].lkey && other.local[0].length > 0;
}

[[nodiscard]] bool Store(uint64_t word, Pins to) {
  return CatchBusError([&] { std::memcpy(to[0].bytes().data(), &word, sizeof word); });
}

// Returns the word's earlier value.
uint64_t Apply(const SendRequest& request, std::byte* bytes) {
  const std::atomic_ref<uint64_t> word(*reinterpret_cast<uint64_t*>(bytes));
  if (request.opcode == Opcode::kFetchAndAdd) return word.fetch_add(request.compare_or_add);
  uint64_t found = request.compare_or_add;
  word.compare_exchange_strong(found, request.swap);
  return found;
}

struct Traffic {
  uint64_t bytes = 0;
  uint64_t packets = 0;
};

void Count(Traffic traffic, SoftDevice& from, SoftDevice& to) {
  if (traffic.packets == 0) return;
  from.counters().sent_bytes += traffic.bytes;
  from.counters().sent_packets += traffic.packets;
  to.counters().received_bytes += traffic.bytes;
  to.counters().received_packets += traffic.packets;
}

Access RemoteAccessFor(Opcode opcode) {
  if (IsAtomic(opcode)) return kRemoteAtomic;
  return opcode == Opcode::kRead ? kRemoteRead : kRemoteWrite;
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
  const auto call = device_.Watch();
  RETURN_IF_ERROR(device_.faults().Enter(DriverCall::kReset));
  const absl::MutexLock lock(&Fabric::mu);
  Flush();
  return absl::OkStatus();
}

absl::Status SoftQueuePair::Reset() {
  const auto call = device_.Watch();
  RETURN_IF_ERROR(device_.faults().Enter(DriverCall::kReset));
  const absl::MutexLock lock(&Fabric::mu);
  Clear();
  return absl::OkStatus();
}

absl::Status SoftQueuePair::Recreate() {
  const auto call = device_.Watch();
  RETURN_IF_ERROR(device_.faults().Enter(DriverCall::kCreate));
  const absl::MutexLock lock(&Fabric::mu);
  Clear();
  device_.fabric().Detach(std::exchange(number_, device_.fabric().Attach(this)));
  return absl::OkStatus();
}

absl::StatusOr<QueuePairStatus> SoftQueuePair::Query() {
  const absl::MutexLock lock(&Fabric::mu);
  return QueuePairStatus{state_ == State::kError, connection_.remote_psn};
}

Posted SoftQueuePair::PostSend(std::span<const SendRequest> requests) {
  Posted posted;
  while (const size_t count = CopyAtOnce(requests.subspan(posted.count))) {
    if ((posted.count += count) == requests.size()) return posted;
  }
  const absl::MutexLock lock(&Fabric::mu);
  if (state_ == State::kNew) return {posted.count, NotConnectedError()};
  for (const SendRequest& request : requests.subspan(posted.count)) {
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

size_t SoftQueuePair::CopyAtOnce(std::span<const SendRequest> requests) {
  const absl::MutexLock copying(&copying_);
  const absl::ReaderMutexLock lock(&Fabric::mu);
  SoftQueuePair* const peer = Peer();
  if (state_ != State::kConnected || options_.transport != Transport::kRc || device_.broken() ||
      !sends_.waiting.empty() || peer == nullptr || !peer->ReceivesFrom(*this) ||
      peer->connection_.remote_psn != connection_.local_psn ||
      peer->connection_.mtu != connection_.mtu) {
    return 0;
  }
  // The copies run back to back, since any other store would wait for the last one's to drain.
  Bytes ours;
  Bytes theirs;
  Moves moves;
  size_t count = 0;
  for (const SendRequest& request : requests) {
    const bool read = request.opcode == Opcode::kRead;
    const uint64_t length = LengthOf(request.local);
    const Sge range{request.remote_address, static_cast<uint32_t>(length), request.rkey};
    const Access needed = RemoteAccessFor(request.opcode);
    if ((count > 0 && !SameRegions(requests[0], request)) ||
        (!read && request.opcode != Opcode::kWrite) ||
        sends_.slots_used() + count >= options_.send_depth || !Validate(request, options_).ok() ||
        length > device_.caps().max_message_bytes || (peer->options_.remote_access & needed) == 0 ||
        Pin(request.local, read ? kLocalWrite : 0, WorkStatus::kFatal, ours) != WorkStatus::kOk ||
        peer->Pin({&range, 1}, needed, WorkStatus::kFatal, theirs) != WorkStatus::kOk) {
      break;
    }
    Plan(read ? theirs : ours, read ? ours : theirs, count++, moves);
  }
  if (const Move* const failed = Run(moves)) count = failed->request;

  Traffic written;
  Traffic fetched;
  for (const SendRequest& request : requests.first(count)) {
    const uint64_t length = LengthOf(request.local);
    AdvancePsn(connection_.local_psn, length, connection_.mtu);
    Traffic& traffic = request.opcode == Opcode::kRead ? fetched : written;
    traffic.bytes += length;
    traffic.packets += PacketCount(length, connection_.mtu);
    sends_.waiting.push_back({request});
    CompleteSend(WorkStatus::kOk);
  }
  peer->connection_.remote_psn = connection_.local_psn;
  Count(written, device_, peer->device_);
  Count(fetched, peer->device_, device_);
  return count;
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
    ++(silent ? device_.counters().retransmissions : device_.counters().not_ready);
    const Connection& c = connection_;
    if (silent ? c.timeout == 0 : c.rnr_retries == 7) {
      deadline_ = absl::InfiniteFuture();
    } else if (silent) {
      deadline_ = now + absl::Nanoseconds(int64_t{4096} << c.timeout) * (c.retries + 1);
    } else {
      deadline_ = now + absl::Microseconds(RnrDelay(Peer()->connection_.rnr_timer)) * c.rnr_retries;
    }
  }
  return now < deadline_ && device_.fabric().AdvanceAt(deadline_, this);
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
  atomic_results_.clear();
  Soft(options_.send_completions).Purge(number_);
  Soft(options_.receive_completions).Purge(number_);
  sends_.retired = sends_.done;
  receives_.retired = receives_.done;
}

WorkStatus SoftQueuePair::Pin(std::span<const Sge> ranges, Access needed, WorkStatus refusal,
                              Bytes& out) const {
  size_t count = 0;
  for (const Sge& range : ranges) {
    if (range.length == 0) continue;  // The key of an empty range is not looked at.
    if (count == out.size()) out.emplace_back();
    const WorkStatus status =
        device_.keys().Resolve(domain_.get(), range, needed, refusal, out[count++]);
    if (status != WorkStatus::kOk) return status;
  }
  while (out.size() > count) out.pop_back();
  return WorkStatus::kOk;
}

SoftQueuePair* SoftQueuePair::Peer() const {
  return static_cast<SoftQueuePair*>(device_.fabric().Find(connection_.remote_queue_pair));
}

bool SoftQueuePair::ReceivesFrom(const SoftQueuePair& requester) const {
  const Connection& theirs = requester.connection_;
  if (state_ != State::kConnected || options_.transport != requester.options_.transport ||
      !requester.device_.Reaches(device_, theirs.remote_gid)) {
    return false;
  }
  // UC needs no way back.
  return options_.transport == Transport::kUc ||
         (connection_.remote_queue_pair == requester.number_ &&
          device_.Reaches(requester.device_, connection_.remote_gid));
}

WorkStatus SoftQueuePair::Deliver(const Send& send) {
  const SendRequest& request = send.request;
  const uint64_t length = LengthOf(send.local);
  if (length > device_.caps().max_message_bytes) return WorkStatus::kLocalLength;
  const bool inbound = request.opcode == Opcode::kRead || IsAtomic(request.opcode);
  Bytes ours;
  WorkStatus status =
      Pin(send.local, inbound ? kLocalWrite : 0, WorkStatus::kLocalProtection, ours);
  if (status != WorkStatus::kOk) return status;

  SoftQueuePair* const peer = Peer();
  status = peer != nullptr && peer->ReceivesFrom(*this)
               ? peer->Respond(request, connection_.local_psn, ours, length)
               : WorkStatus::kRetryExceeded;
  if (status == WorkStatus::kOk) {
    const bool read = request.opcode == Opcode::kRead;
    Count({length, PacketCount(length, connection_.mtu)}, (read ? peer : this)->device_,
          (read ? this : peer)->device_);
  }
  if (options_.transport == Transport::kUc) {
    if (status == WorkStatus::kUnmappable) return status;
    if (peer != nullptr && peer != this && peer->state_ == State::kError) peer->Flush();
    return WorkStatus::kOk;  // Nothing comes back.
  }
  if (status == WorkStatus::kOk) AdvancePsn(connection_.local_psn, length, connection_.mtu);
  return status;
}

WorkStatus SoftQueuePair::Respond(const SendRequest& request, uint32_t psn, const Bytes& theirs,
                                  uint32_t length) {
  // UC takes up any PSN at the start of a message.
  if (options_.transport == Transport::kUc) return Execute(request, theirs, length);
  // The half of all PSNs that come before the expected one are duplicates. The others are out of
  // order, and the requester repeats them until it gives up.
  const uint32_t behind = (connection_.remote_psn - psn) & kPsnMask;
  if (behind > kPsnMask / 2 + 1) return WorkStatus::kRetryExceeded;
  if (behind >= PacketCount(length, connection_.mtu)) {
    return AnswerDuplicate(request, psn, theirs, length);
  }
  // The expected packet is in the middle of the message, and has had no first one.
  if (behind > 0) return Refuse(request, WorkStatus::kRemoteInvalid);

  const WorkStatus status = Execute(request, theirs, length);
  if (status == WorkStatus::kOk) AdvancePsn(connection_.remote_psn, length, connection_.mtu);
  return status;
}

// A read is carried out again, an atomic gets its saved result, and the rest only an ACK.
WorkStatus SoftQueuePair::AnswerDuplicate(const SendRequest& request, uint32_t psn,
                                          const Bytes& theirs, uint32_t length) {
  if (request.opcode == Opcode::kRead) return Execute(request, theirs, length);
  if (!IsAtomic(request.opcode)) return WorkStatus::kOk;
  const auto saved = std::ranges::find(atomic_results_, psn, &AtomicResult::psn);
  if (saved == atomic_results_.end()) return WorkStatus::kRetryExceeded;
  return Store(saved->found, theirs) ? WorkStatus::kOk : WorkStatus::kUnmappable;
}

WorkStatus SoftQueuePair::Execute(const SendRequest& request, const Bytes& theirs,
                                  uint32_t length) {
  const Opcode opcode = request.opcode;
  if (opcode == Opcode::kSend || opcode == Opcode::kSendWithImmediate) {
    return TakeMessage(request, theirs, length);
  }
  const Access needed = RemoteAccessFor(opcode);
  if ((options_.remote_access & needed) == 0) return Refuse(request, WorkStatus::kRemoteInvalid);
  if (opcode == Opcode::kWriteWithImmediate && receives_.waiting.empty()) {
    return WorkStatus::kRnrRetryExceeded;
  }
  const Sge range{request.remote_address, length, request.rkey};
  Bytes ours;
  const WorkStatus status = Pin({&range, 1}, needed, WorkStatus::kRemoteAccess, ours);
  if (status != WorkStatus::kOk) return Refuse(request, status);

  bool moved = false;
  if (IsAtomic(opcode)) {
    uint64_t found = 0;
    moved = CatchBusError([&] { found = Apply(request, ours[0].bytes().data()); }) &&
            Store(found, theirs);
    atomic_results_.push_back({connection_.remote_psn, found});
    if (atomic_results_.size() > connection_.reads_in) atomic_results_.pop_front();
  } else {
    moved = opcode == Opcode::kRead ? Copy(ours, theirs) : Copy(theirs, ours);
  }
  if (!moved) return Refuse(request, WorkStatus::kUnmappable);
  if (opcode == Opcode::kWriteWithImmediate) {
    CompleteReceive({.opcode = Opcode::kReceiveWrite,
                     .has_immediate = true,
                     .immediate = request.immediate,
                     .length = length},
                    request.solicited);
  }
  return WorkStatus::kOk;
}

WorkStatus SoftQueuePair::TakeMessage(const SendRequest& request, const Bytes& theirs,
                                      uint32_t length) {
  if (receives_.waiting.empty()) return WorkStatus::kRnrRetryExceeded;
  const Sges& room = receives_.waiting.front().local;
  Bytes ours;
  WorkStatus status = length > LengthOf(room)
                          ? WorkStatus::kLocalLength
                          : Pin(room, kLocalWrite, WorkStatus::kLocalProtection, ours);
  if (status == WorkStatus::kOk && !Copy(theirs, ours)) status = WorkStatus::kUnmappable;
  if (status != WorkStatus::kOk) {
    CompleteReceive({.status = status});
    state_ = State::kError;
    if (status == WorkStatus::kUnmappable) return status;
    return status == WorkStatus::kLocalLength ? WorkStatus::kRemoteInvalid
                                              : WorkStatus::kRemoteOperation;
  }
  const bool has_immediate = request.opcode == Opcode::kSendWithImmediate;
  CompleteReceive({.opcode = Opcode::kReceive,
                   .has_immediate = has_immediate,
                   .immediate = has_immediate ? request.immediate : 0,
                   .length = length},
                  request.solicited);
  return WorkStatus::kOk;
}

// UC drops the request and carries on. RC fails, with no completion to say why.
WorkStatus SoftQueuePair::Refuse(const SendRequest& request, WorkStatus status) {
  if (options_.transport == Transport::kUc) return status;
  state_ = State::kError;
  device_.ReportRefusal(options_.tag,
                        absl::StrFormat("%s refused a peer's %s, which ends the connection",
                                        device_.name(), NameOf(request.opcode)));
  return status;
}

}  // namespace rdmareg
