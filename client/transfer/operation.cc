#include "client/transfer/operation.h"

#include <algorithm>
#include <cinttypes>
#include <string>
#include <utility>

namespace rdmareg::client {
namespace {

using proto::Opcode;
using proto::OpcodeName;
using Entry = proto::Request;

constexpr uint32_t kPostFlags = (RDMAREG_POST_RAW_REMOTE << 1) - 1;

}  // namespace

Status CheckRange(const char* what, uint64_t offset, uint64_t length, uint64_t size) {
  if (offset <= size && length <= size - offset) return {};
  return Fail(Reason::kRange,
              "%" PRIu64 " bytes at offset %" PRIu64 " leave the %s, which has %" PRIu64 " bytes",
              length, offset, what, size);
}

Status AwaitGpuWork(const gpu::PendingWork& work, std::span<Lease* const> leases,
                    Deadline deadline) {
  if (work.empty()) return {};
  // Each GPU has a default stream of its own.
  std::optional<gpu::Gpu> awaited;
  for (const Lease* lease : leases) {
    const std::optional<gpu::Context> context = lease->buffer()->context;
    if (!context || context->gpu == awaited) continue;
    RDMAREG_TRY(work.Await(context, deadline));
    awaited = context->gpu;
  }
  return awaited ? Status() : work.Await(std::nullopt, deadline);
}

Status Remote::CheckHasKeys() const {
  if (offered == nullptr) return {};
  return Fail(Reason::kMismatch,
              "a remote from a lookup works only with the peer that looked it up");
}

Remote::Remote(proto::RemoteMemory described) : memory(std::move(described)) {
  uint64_t end = 0;
  for (const auto& segment : memory.segments) {
    segments.push_back(
        {.address = segment.address, .length = segment.length, .rkey = segment.rkey});
    ends.push_back(end += segment.length);
  }
}

Result<const Placement*> PlacementOn(const Keys& keys, const char* device) {
  const auto found = std::ranges::find(keys.placements, device, &Placement::device);
  if (found != keys.placements.end()) return &*found;
  RDMAREG_TRY(keys.CheckNotLost(device));
  std::string names;
  for (const Placement& placement : keys.placements) {
    names += (names.empty() ? "" : ", ") + std::string(placement.device);
  }
  return Fail(Reason::kMismatch,
              "the lease has keys on %s and the endpoint is on %s; register the memory there too, "
              "or make the endpoint near the lease",
              names.c_str(), device);
}

void Operation::RecordResult(const proto::FaultInfo& outcome, uint64_t moved) {
  if (completion.reason != RDMAREG_OK) return;
  const proto::FaultInfo& cause =
      outcome.reason == Reason::kCancelled && cut_short ? *cut_short : outcome;
  completion.reason = static_cast<rdmareg_reason>(cause.reason);
  completion.message = cause.message;
  completion.bytes += moved;
  // The daemon counts a notice's bytes too.
  if (notice) completion.bytes = std::min(completion.bytes, bytes);
}

Status Operation::CopyAfterCompletion() {
  // A peer's write with immediate uses up a receive and puts its bytes elsewhere.
  if ((completion.flags & RDMAREG_COMPLETION_BY_WRITE) != 0) return {};
  Status status = copies.CopyAfterCompletion(completion.bytes, gpu::DeadlineIn(0));
  if (status.ok() || status.reason() == Reason::kCancelled) return status;
  completion.bytes = copies.copied();
  RecordResult({status.reason(),
                status.reason() == Reason::kStale
                    ? "the staged lease was released, or its memory freed, before the bytes were "
                      "copied into it; take the completion first"
                    : "the GPU did not finish with the operation's memory; rdmareg_sync on the "
                      "lease says why"},
               0);
  return {};
}

Status OperationBuilder::Begin(const rdmareg_operation& description) {
  const auto opcode = static_cast<Opcode>(description.opcode);
  if (description.opcode > UINT8_MAX || !proto::IsKnown(opcode)) {
    return Fail(Reason::kInvalid, "opcode %u is not an RDMAREG_OP_ value", description.opcode);
  }
  if ((description.flags & ~kPostFlags) != 0) {
    return Fail(Reason::kVersion, "this library does not know the flags %#x; upgrade it",
                description.flags & ~kPostFlags);
  }
  if (!endpoint_.reliable && proto::NeedsRc(opcode)) {
    return Fail(Reason::kUnsupported, "UC has no %s; use an RC endpoint", OpcodeName(opcode));
  }
  if (!endpoint_.atomics && proto::IsAtomic(opcode)) {
    return Fail(Reason::kUnsupported, "%s has no %s; use another NIC, or a send", endpoint_.device,
                OpcodeName(opcode));
  }
  operation_ = {.opcode = opcode,
                .flags = description.flags,
                .timeout_ms = description.timeout_ms,
                .order = {description.stream, description.event},
                .entries = std::move(operation_.entries),
                .leases = std::move(operation_.leases),
                .copies = std::move(operation_.copies),
                .completion = {.tag = description.tag,
                               .endpoint = endpoint_.id,
                               .message = "",
                               .opcode = description.opcode}};
  operation_.entries.clear();
  operation_.leases.clear();
  operation_.copies.Reset(proto::WritesLocally(opcode));
  blank_ = {.opcode = opcode,
            .tag = description.tag,
            .immediate = description.immediate,
            .operand = description.operand,
            .swap = description.swap};
  return {};
}

Status OperationBuilder::Add(Lease& lease, uint64_t offset, uint64_t length,
                             uint64_t remote_address, uint32_t rkey) {
  RDMAREG_TRY(CheckRange("lease", offset, length, lease.length()));
  if (length == 0) return {};
  if (length - 1 > UINT64_MAX - remote_address) {
    return Fail(Reason::kRange, "%" PRIu64 " bytes at the remote address %#" PRIx64 " wrap around",
                length, remote_address);
  }
  if (operation_.leases.empty() || operation_.leases.back() != &lease) RDMAREG_TRY(SwitchTo(lease));
  RDMAREG_TRY(lease.CheckMapped(offset, length));
  if (copies_) operation_.copies.Add(operation_.bytes, lease, offset, length);
  operation_.bytes += length;
  // The peer learns only the length of the message that has the immediate.
  if (operation_.copies.staged() && one_sided() && operation_.opcode != Opcode::kWriteImmediate) {
    max_message_ = std::min<uint64_t>(max_message_, kStagedPartBytes);
  }

  offset += reference_.offset;
  uint64_t start = 0;
  for (const rdmareg_segment& segment : segments_) {
    const uint64_t end = start + segment.length;
    while (length > 0 && offset < end) {
      const uint32_t taken = AddToMessage(offset, std::min(length, end - offset), remote_address,
                                          rkey, offset == start);
      offset += taken;
      length -= taken;
      if (one_sided()) remote_address += taken;
    }
    start = end;
  }
  return {};
}

Status OperationBuilder::Add(Lease& lease, uint64_t offset, uint64_t length, const Remote& remote,
                             uint64_t remote_offset) {
  RDMAREG_TRY(CheckAccess(remote));
  RDMAREG_TRY(CheckRange("lease", offset, length, lease.length()));
  RDMAREG_TRY(CheckRange("remote memory", remote_offset, length, remote.ends.back()));
  for (auto end = std::ranges::upper_bound(remote.ends, remote_offset); length > 0; ++end) {
    const rdmareg_segment& segment = remote.segments[end - remote.ends.begin()];
    const uint64_t left = *end - remote_offset;
    const uint64_t part = std::min(length, left);
    RDMAREG_TRY(Add(lease, offset, part, segment.address + segment.length - left, segment.rkey));
    offset += part;
    remote_offset += part;
    length -= part;
  }
  return {};
}

Status OperationBuilder::Finish() {
  const Opcode opcode = operation_.opcode;
  if (messages_ == 0) BeginMessage(0, 0);
  if (messages_ > 1 && !one_sided()) {
    return Fail(Reason::kRange,
                "a %s takes at most %u bytes in %u slices, and this has %" PRIu64
                " in %zu; split it",
                OpcodeName(opcode), endpoint_.max_message, endpoint_.max_gather, operation_.bytes,
                operation_.entries.size());
  }
  if (proto::IsAtomic(opcode) &&
      (operation_.entries.size() != 1 || head().length != proto::kAtomicBytes ||
       head().remote_address % proto::kAtomicBytes != 0)) {
    return Fail(Reason::kInvalid, "%s", proto::Describe(proto::Fault::kBadAtomic).message);
  }
  const StagingCopies& copies = operation_.copies;
  if (copies.staged() && copies.inbound() && !operation_.signalled()) {
    return Fail(Reason::kInvalid,
                "staged bytes are copied in at their completion; post this operation signalled");
  }
  if (blocking_ == Blocking::kNever &&
      (operation_.has(RDMAREG_POST_WAIT) || !operation_.order.empty() || copies.copied_by_gpu())) {
    return Fail(Reason::kUnsupported,
                "RDMAREG_POST_WAIT, a stream, an event and staged GPU memory all need a call that "
                "may block; use rdmareg_post");
  }
  if (operation_.receives()) return {};

  if (operation_.has(RDMAREG_POST_FENCE)) operation_.entries.front().flags |= Entry::kFence;
  if (operation_.notice) {
    BeginMessage(0, 0);
    head().opcode = Opcode::kSend;
    head().length = operation_.notice->size();
    // A send stays behind earlier writes by itself, but could overtake a read's response.
    if (opcode == Opcode::kRead) head().flags |= Entry::kFence;
  }
  if (operation_.has(RDMAREG_POST_SOLICITED)) head().flags |= Entry::kSolicited;
  if (operation_.signalled()) head().flags |= Entry::kSignalled;
  return {};
}

Status OperationBuilder::CheckAccess(const Remote& remote) const {
  RDMAREG_TRY(remote.CheckHasKeys());
  const uint64_t epoch = remote.memory.epoch;
  if (epoch != 0 && peer_epoch_ != 0 && epoch != peer_epoch_) {
    return Fail(Reason::kStale,
                "the remote descriptor is from another daemon than the endpoint's peer, or from "
                "before its restart; get a new one from the peer");
  }
  const Opcode opcode = operation_.opcode;
  const Access needed = proto::IsAtomic(opcode)   ? kRemoteAtomic
                        : opcode == Opcode::kRead ? kRemoteRead
                                                  : kRemoteWrite;
  if ((remote.memory.access & needed) != 0) return {};
  return Fail(Reason::kDenied, "the remote memory does not allow a %s; the peer must grant that",
              OpcodeName(opcode));
}

Status OperationBuilder::SwitchTo(Lease& lease) {
  RDMAREG_ASSIGN(reference_, lease.Resolve(&keys_, blocking_ == Blocking::kAllowed));
  if (reference_.connection != endpoint_.connection) {
    return Fail(Reason::kMismatch,
                "the lease belongs to another client than the endpoint; register the memory with "
                "the endpoint's");
  }
  RDMAREG_ASSIGN(const Placement* const placement, PlacementOn(*keys_, endpoint_.device));
  if (operation_.copies.inbound() && (keys_->access & kLocalWrite) == 0) {
    return Fail(Reason::kDenied, "a %s writes to its lease, and this one has no local write access",
                OpcodeName(operation_.opcode));
  }
  segments_ = placement->segments;
  operation_.leases.push_back(&lease);
  return {};
}

// Adds as much of `length` bytes as one message takes, and returns how many that is.
uint32_t OperationBuilder::AddToMessage(uint64_t offset, uint64_t length, uint64_t remote_address,
                                        uint32_t rkey, bool starts_segment) {
  std::vector<Entry>& entries = operation_.entries;
  const bool follows = messages_ > 0 && message_bytes_ < max_message_ &&
                       (!one_sided() || (head().rkey == rkey &&
                                         head().remote_address + message_bytes_ == remote_address));
  const bool merges = follows && !starts_segment && entries.back().lease == reference_.id &&
                      entries.back().offset + entries.back().length == offset;
  if (!merges) {
    if (follows && entries.size() - head_ < endpoint_.max_gather) {
      entries.back().flags |= Entry::kGather;
      entries.push_back({.opcode = operation_.opcode});
    } else {
      BeginMessage(remote_address, rkey);
    }
    entries.back().lease = reference_.id;
    entries.back().offset = offset;
  }
  const auto taken =
      static_cast<uint32_t>(std::min<uint64_t>(length, max_message_ - message_bytes_));
  entries.back().length += taken;
  message_bytes_ += taken;
  return taken;
}

void OperationBuilder::BeginMessage(uint64_t remote_address, uint32_t rkey) {
  if (messages_++ > 0) {
    head().flags |= Entry::kMore;
    // The peer is to hear of the write once, when all of it is there.
    if (head().opcode == Opcode::kWriteImmediate) head().opcode = Opcode::kWrite;
  }
  head_ = operation_.entries.size();
  message_bytes_ = 0;
  operation_.entries.push_back(blank_);
  head().remote_address = remote_address;
  head().rkey = rkey;
}

}  // namespace rdmareg::client
