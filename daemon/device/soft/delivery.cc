// What one request does at its requester and its responder.
#include <algorithm>
#include <cstring>

#include "daemon/device/soft/queue_pair.h"
#include "daemon/support/error.h"

namespace rdmareg {
namespace {

using Pins = std::span<const KeyTable::Pin>;

uint64_t LengthOf(std::span<const Sge> ranges) {
  uint64_t length = 0;
  for (const Sge& range : ranges) length += range.length;
  return length;
}

// `to` is at least as long as `from`.
void Copy(Pins from, Pins to) {
  auto next = to.begin();
  std::span<std::byte> room;
  for (const KeyTable::Pin& pin : from) {
    for (std::span<std::byte> left = pin.bytes(); !left.empty();) {
      if (room.empty()) room = (next++)->bytes();
      const size_t size = std::min(left.size(), room.size());
      std::memmove(room.data(), left.data(), size);
      left = left.subspan(size);
      room = room.subspan(size);
    }
  }
}

// Returns the word's earlier value.
uint64_t Apply(const SendRequest& request, std::byte* bytes) {
  const std::atomic_ref<uint64_t> word(*reinterpret_cast<uint64_t*>(bytes));
  if (request.opcode == Opcode::kFetchAndAdd) return word.fetch_add(request.compare_or_add);
  uint64_t found = request.compare_or_add;
  word.compare_exchange_strong(found, request.swap);
  return found;
}

Access RemoteAccessFor(Opcode opcode) {
  if (IsAtomic(opcode)) return kRemoteAtomic;
  return opcode == Opcode::kRead ? kRemoteRead : kRemoteWrite;
}

}  // namespace

WorkStatus SoftQueuePair::Pin(std::span<const Sge> ranges, Access needed, WorkStatus refusal,
                              Bytes& out) const {
  for (const Sge& range : ranges) {
    if (range.length == 0) continue;  // The key of an empty range is not looked at.
    const WorkStatus status =
        device_.keys().Resolve(domain_.get(), range, needed, refusal, out.emplace_back());
    if (status != WorkStatus::kOk) return status;
  }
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
  // UC needs no way back, and takes up any sequence number.
  return options_.transport == Transport::kUc ||
         (connection_.remote_queue_pair == requester.number_ &&
          connection_.remote_psn == theirs.local_psn &&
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
  status = peer != nullptr && peer->ReceivesFrom(*this) ? peer->Respond(request, ours, length)
                                                        : WorkStatus::kRetryExceeded;
  if (options_.transport == Transport::kUc) {
    if (status == WorkStatus::kUnmappable) return status;
    if (peer != nullptr && peer != this && peer->state_ == State::kError) peer->Flush();
    return WorkStatus::kOk;  // Nothing comes back.
  }
  if (status == WorkStatus::kOk) {
    ++connection_.local_psn;
    ++peer->connection_.remote_psn;
  }
  return status;
}

WorkStatus SoftQueuePair::Respond(const SendRequest& request, const Bytes& theirs,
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

  if (IsAtomic(opcode)) {
    const uint64_t found = Apply(request, ours[0].bytes().data());
    std::memcpy(theirs[0].bytes().data(), &found, sizeof(found));
  } else if (opcode == Opcode::kRead) {
    Copy(ours, theirs);
  } else {
    Copy(theirs, ours);
  }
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
  const WorkStatus status = length > LengthOf(room)
                                ? WorkStatus::kLocalLength
                                : Pin(room, kLocalWrite, WorkStatus::kLocalProtection, ours);
  if (status != WorkStatus::kOk) {
    CompleteReceive({.status = status});
    state_ = State::kError;
    if (status == WorkStatus::kUnmappable) return status;
    return status == WorkStatus::kLocalLength ? WorkStatus::kRemoteInvalid
                                              : WorkStatus::kRemoteOperation;
  }
  Copy(theirs, ours);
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
  device_.ReportQueuePairError(options_.tag,
                               absl::StrFormat("%s refused a peer's %s, which ends the connection",
                                               device_.name(), NameOf(request.opcode)));
  return status;
}

}  // namespace rdmareg
