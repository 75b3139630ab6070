#include "client/transfer/plan.h"

#include <algorithm>
#include <cinttypes>
#include <span>
#include <utility>

#include "client/abi/guard.h"
#include "proto/operation.h"

rdmareg_remote::rdmareg_remote(rdmareg::proto::RemoteMemory described)
    : memory(std::move(described)) {
  uint64_t end = 0;
  for (const auto& segment : memory.segments) {
    segments.push_back(
        {.address = segment.address, .length = segment.length, .rkey = segment.rkey});
    ends.push_back(end += segment.length);
  }
}

namespace rdmareg::client {
namespace {

using proto::Opcode;

constexpr uint32_t kKnownFlags = (RDMAREG_POST_LAZY << 1) - 1;

template <typename Asked>
Result<Plan> Begin(const Asked& asked) {
  const auto opcode = static_cast<Opcode>(asked.opcode);
  if (asked.opcode > UINT8_MAX || !proto::IsKnown(opcode)) {
    return Fail(Reason::kInvalid, "opcode %u is not an RDMAREG_OP_ value", asked.opcode);
  }
  if ((asked.flags & ~kKnownFlags) != 0) {
    return Fail(Reason::kVersion, "this library does not know the flags %#x; upgrade it",
                asked.flags & ~kKnownFlags);
  }
  return Plan{.opcode = opcode,
              .flags = asked.flags,
              .tag = asked.tag,
              .stream = asked.stream,
              .event = asked.event};
}

Status CheckRange(const char* what, uint64_t offset, uint64_t length, uint64_t size) {
  if (offset <= size && length <= size - offset) return {};
  return Fail(Reason::kRange,
              "%" PRIu64 " bytes at offset %" PRIu64 " leave the %s, which has %" PRIu64 " bytes",
              length, offset, what, size);
}

// The peer's NIC would refuse these too, but at the price of the connection.
Status CheckRemote(const rdmareg_remote* remote, Opcode opcode, uint64_t peer_epoch) {
  RDMAREG_TRY(NotNull(remote, "remote"));
  const uint64_t epoch = remote->memory.epoch;
  if (epoch != 0 && peer_epoch != 0 && epoch != peer_epoch) {
    return Fail(Reason::kStale,
                "the remote descriptor is from another daemon than the endpoint's peer, or from "
                "before its restart; get a new one from the peer");
  }
  const Access needed = proto::IsAtomic(opcode)   ? kRemoteAtomic
                        : opcode == Opcode::kRead ? kRemoteRead
                                                  : kRemoteWrite;
  if ((remote->memory.access & needed) != 0) return {};
  return Fail(Reason::kDenied, "the remote memory does not allow a %s; the peer must grant that",
              proto::OpcodeName(opcode));
}

// Adds a range, cut where the remote memory's segments end. `remote` may be null.
Status AddPieces(Plan& plan, Lease& lease, uint64_t offset, uint64_t length,
                 const rdmareg_remote* remote, uint64_t remote_offset) {
  RDMAREG_TRY(CheckRange("lease", offset, length, lease.length()));
  if (remote == nullptr) {
    if (length > 0) plan.pieces.push_back({&lease, offset, length});
    return {};
  }
  RDMAREG_TRY(CheckRange("remote memory", remote_offset, length, remote->ends.back()));
  for (auto end = std::ranges::upper_bound(remote->ends, remote_offset); length > 0; ++end) {
    const rdmareg_segment& segment = remote->segments[end - remote->ends.begin()];
    const uint64_t left = *end - remote_offset;
    const uint64_t part = std::min(length, left);
    plan.pieces.push_back(
        {&lease, offset, part, segment.address + segment.length - left, segment.rkey});
    offset += part;
    remote_offset += part;
    length -= part;
  }
  return {};
}

Status AddPages(Plan& plan, const rdmareg_pages& pages, uint64_t peer_epoch) {
  if (pages.count == 0) return {};
  RDMAREG_ASSIGN(Lease* const lease, Unwrap(pages.lease));
  RDMAREG_TRY(CheckRemote(pages.remote, plan.opcode, peer_epoch));
  RDMAREG_TRY(NotNull(pages.local_offsets, "local_offsets"));
  RDMAREG_TRY(NotNull(pages.remote_offsets, "remote_offsets"));
  if (pages.lengths == nullptr && pages.page_bytes == 0) {
    return Fail(Reason::kInvalid, "the pages have no size; give `page_bytes` or `lengths`");
  }
  for (size_t i = 0; i < pages.count; ++i) {
    const uint64_t length = pages.lengths != nullptr ? pages.lengths[i] : pages.page_bytes;
    const Status status = AddPieces(plan, *lease, pages.local_offsets[i], length, pages.remote,
                                    pages.remote_offsets[i]);
    if (!status.ok()) return Fail(status.reason(), "page %zu: %s", i, status.message().c_str());
  }
  return {};
}

}  // namespace

Result<Plan> Plan::Of(const rdmareg_operation& operation, uint64_t peer_epoch) {
  RDMAREG_ASSIGN(Plan plan, Begin(operation));
  plan.immediate = operation.immediate;
  plan.operand = operation.operand;
  plan.swap = operation.swap;
  if (operation.local_count == 0) return plan;

  RDMAREG_TRY(NotNull(operation.local, "local"));
  const bool one_sided = proto::NamesRemoteMemory(plan.opcode);
  if (one_sided) RDMAREG_TRY(CheckRemote(operation.remote, plan.opcode, peer_epoch));
  uint64_t remote_offset = operation.remote_offset;
  for (const rdmareg_slice& slice : std::span(operation.local, operation.local_count)) {
    RDMAREG_ASSIGN(Lease* const lease, Unwrap(slice.lease));
    RDMAREG_TRY(AddPieces(plan, *lease, slice.offset, slice.length,
                          one_sided ? operation.remote : nullptr, remote_offset));
    remote_offset += slice.length;
  }
  return plan;
}

Result<Plan> Plan::Of(const rdmareg_transfer& transfer, uint64_t peer_epoch) {
  RDMAREG_ASSIGN(Plan plan, Begin(transfer));
  plan.flags |= RDMAREG_POST_WAIT;
  if (plan.opcode != Opcode::kWrite && plan.opcode != Opcode::kRead) {
    return Fail(Reason::kInvalid, "a transfer is a write or a read, not a %s",
                proto::OpcodeName(plan.opcode));
  }
  if (transfer.notice_length > RDMAREG_MAX_NOTICE) {
    return Fail(Reason::kRange, "the notice has %zu bytes; give at most %d, and send the rest",
                transfer.notice_length, RDMAREG_MAX_NOTICE);
  }
  if (transfer.notice_length > 0) RDMAREG_TRY(NotNull(transfer.notice, "notice"));
  if (transfer.notice != nullptr) {
    plan.notice.emplace(static_cast<const char*>(transfer.notice), transfer.notice_length);
  }

  if (transfer.list_count > 0) RDMAREG_TRY(NotNull(transfer.lists, "lists"));
  for (size_t i = 0; i < transfer.list_count; ++i) {
    const Status status = AddPages(plan, transfer.lists[i], peer_epoch);
    if (!status.ok()) return Fail(status.reason(), "list %zu: %s", i, status.message().c_str());
  }
  return plan;
}

}  // namespace rdmareg::client
