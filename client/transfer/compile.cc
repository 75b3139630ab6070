#include "client/transfer/compile.h"

#include <algorithm>
#include <cinttypes>
#include <memory>
#include <span>
#include <string>
#include <utility>

#include "proto/operation.h"

namespace rdmareg::client {
namespace {

using proto::Opcode;

class Compiler {
 public:
  Compiler(const Plan& plan, const EndpointTraits& endpoint)
      : plan_(plan), endpoint_(endpoint), one_sided_(proto::NamesRemoteMemory(plan.opcode)) {
    program_.entries.reserve(plan.pieces.size() + 1);
  }

  Status Add(Piece piece) {
    if (program_.leases.empty() || program_.leases.back() != piece.lease) {
      RDMAREG_TRY(Use(*piece.lease));
    }
    program_.bytes += piece.length;
    piece.offset += reference_.offset;
    uint64_t start = 0;
    for (const rdmareg_segment& segment : segments_) {
      const uint64_t end = start + segment.length;
      while (piece.length > 0 && piece.offset < end) {
        const uint32_t taken =
            Place(piece, std::min(piece.length, end - piece.offset), piece.offset == start);
        piece.offset += taken;
        piece.length -= taken;
        if (one_sided_) piece.remote_address += taken;
      }
      start = end;
    }
    return {};
  }

  Result<Program> Finish() && {
    if (messages_ == 0) BeginMessage({});
    if (messages_ > 1 && !one_sided_) {
      return Fail(Reason::kRange,
                  "a %s takes at most %u bytes in %u slices, and this has %" PRIu64
                  " in %zu; split it",
                  proto::OpcodeName(plan_.opcode), endpoint_.max_message, endpoint_.max_gather,
                  program_.bytes, program_.entries.size());
    }
    if (proto::IsAtomic(plan_.opcode) &&
        (program_.entries.size() != 1 || head().length != proto::kAtomicBytes ||
         head().remote_address % proto::kAtomicBytes != 0)) {
      return Fail(Reason::kInvalid, "%s", proto::Describe(proto::Fault::kBadAtomic).message);
    }
    if (plan_.opcode == Opcode::kReceive) return std::move(program_);

    if (plan_.has(RDMAREG_POST_FENCE)) program_.entries.front().flags |= proto::Request::kFence;
    if (plan_.notice) {
      BeginMessage({.length = plan_.notice->size()});
      head().opcode = Opcode::kSend;
      // A send stays behind earlier writes by itself, but could overtake a read's response.
      if (plan_.opcode == Opcode::kRead) head().flags |= proto::Request::kFence;
    }
    if (plan_.has(RDMAREG_POST_SOLICITED)) head().flags |= proto::Request::kSolicited;
    if (!plan_.has(RDMAREG_POST_UNSIGNALLED)) head().flags |= proto::Request::kSignalled;
    return std::move(program_);
  }

 private:
  proto::Request& head() { return program_.entries[head_]; }

  Status Use(Lease& lease) {
    RDMAREG_ASSIGN(reference_, lease.Resolve(&keys_));
    if (reference_.connection != endpoint_.connection) {
      return Fail(Reason::kMismatch,
                  "the lease belongs to another client than the endpoint; register the memory with "
                  "the endpoint's");
    }
    RDMAREG_ASSIGN(const Placement* const placement, PlacementOn(*keys_, endpoint_.device));
    if (proto::WritesLocally(plan_.opcode) && (keys_->access & kLocalWrite) == 0) {
      return Fail(Reason::kDenied,
                  "a %s writes to its lease, and this one has no local write access",
                  proto::OpcodeName(plan_.opcode));
    }
    segments_ = placement->segments;
    program_.leases.push_back(&lease);
    return {};
  }

  // Places as much of `length` bytes as one message takes, and returns how many that is.
  uint32_t Place(const Piece& piece, uint64_t length, bool starts_segment) {
    const bool follows =
        messages_ > 0 && message_bytes_ < endpoint_.max_message &&
        (!one_sided_ || (head().rkey == piece.rkey &&
                         head().remote_address + message_bytes_ == piece.remote_address));
    const proto::Request* const last = follows ? &program_.entries.back() : nullptr;
    const bool merges = follows && !starts_segment && last->lease == reference_.id &&
                        last->offset + last->length == piece.offset;
    if (!merges) {
      if (follows && program_.entries.size() - head_ < endpoint_.max_gather) {
        program_.entries.back().flags |= proto::Request::kGather;
        program_.entries.push_back({.opcode = plan_.opcode});
      } else {
        BeginMessage({.remote_address = piece.remote_address, .rkey = piece.rkey});
      }
      program_.entries.back().lease = reference_.id;
      program_.entries.back().offset = piece.offset;
    }
    const auto taken =
        static_cast<uint32_t>(std::min<uint64_t>(length, endpoint_.max_message - message_bytes_));
    program_.entries.back().length += taken;
    message_bytes_ += taken;
    return taken;
  }

  void BeginMessage(const Piece& first) {
    if (messages_++ > 0) {
      head().flags |= proto::Request::kMore;
      // The peer is to hear of the write once, when all of it is there.
      if (head().opcode == Opcode::kWriteImmediate) head().opcode = Opcode::kWrite;
    }
    head_ = program_.entries.size();
    message_bytes_ = 0;
    program_.entries.push_back({.opcode = plan_.opcode,
                                .length = static_cast<uint32_t>(first.length),
                                .tag = plan_.tag,
                                .remote_address = first.remote_address,
                                .rkey = first.rkey,
                                .immediate = plan_.immediate,
                                .operand = plan_.operand,
                                .swap = plan_.swap});
  }

  const Plan& plan_;
  const EndpointTraits& endpoint_;
  const bool one_sided_;
  Program program_;

  size_t messages_ = 0;
  size_t head_ = 0;  // The first entry of the last message.
  uint32_t message_bytes_ = 0;

  // Of the last lease.
  Lease::Reference reference_{};
  std::shared_ptr<const Keys> keys_;
  std::span<const rdmareg_segment> segments_;
};

}  // namespace

Result<const Placement*> PlacementOn(const Keys& keys, const char* device) {
  std::string names;
  for (const Placement& placement : keys.placements) {
    if (placement.device == device) return &placement;
    names += (names.empty() ? "" : ", ") + std::string(placement.device);
  }
  return Fail(Reason::kMismatch,
              "the lease has keys on %s and the endpoint is on %s; register the memory there too, "
              "or make the endpoint near the lease",
              names.c_str(), device);
}

Result<Program> Compile(const Plan& plan, const EndpointTraits& endpoint) {
  if (!endpoint.reliable && proto::NeedsRc(plan.opcode)) {
    return Fail(Reason::kUnsupported, "UC has no %s; use an RC endpoint",
                proto::OpcodeName(plan.opcode));
  }
  if (!endpoint.atomics && proto::IsAtomic(plan.opcode)) {
    return Fail(Reason::kUnsupported, "%s has no %s; use another NIC, or a send", endpoint.device,
                proto::OpcodeName(plan.opcode));
  }
  Compiler compiler(plan, endpoint);
  for (const Piece& piece : plan.pieces) RDMAREG_TRY(compiler.Add(piece));
  return std::move(compiler).Finish();
}

}  // namespace rdmareg::client
