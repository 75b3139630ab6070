#include "daemon/transfer/work_tracker.h"

#include <algorithm>
#include <utility>

#include "proto/operation.h"

namespace rdmareg {

using proto::Completion;
using proto::Fault;
using proto::Request;

uint64_t WorkTracker::Add(const Message& message, uint64_t position, SteadyTime arrival,
                          Fault fault, std::span<LeaseUse> uses) {
  const auto staged = [](const LeaseUse& use) { return use->owner().staged; };
  records_.push_back({.tag = message.head().tag,
                      .position = position,
                      .arrival = arrival,
                      .bytes = static_cast<uint32_t>(message.bytes),
                      .request_flags = message.head().flags,
                      .fault = fault,
                      .opcode = message.head().opcode,
                      .uses = static_cast<uint8_t>(uses.size()),
                      .staged = std::ranges::any_of(uses, staged)});
  bytes_on_nic_ += records_.back().bytes;
  for (LeaseUse& use : uses) uses_.push_back(std::move(use));
  CompleteRejected();
  return first_number_ + records_.size() - 1;
}

void WorkTracker::Complete(uint64_t number, Fault fault, const WorkCompletion& result) {
  const uint64_t index = number - first_number_;
  if (index < completed_ || index >= records_.size()) return;
  while (completed_ < index) CompleteNext(Fault::kNone);
  Record& record = CompleteNext(fault);
  if (fault == Fault::kNone && record.opcode == proto::Opcode::kReceive) {
    record.bytes = result.length;
    if (result.has_immediate) {
      record.immediate = result.immediate;
      record.completion_flags |= Completion::kHasImmediate;
    }
    if (result.opcode == Opcode::kReceiveWrite) record.completion_flags |= Completion::kByWrite;
  }
  CompleteRejected();
}

void WorkTracker::FlushAll() {
  while (on_nic()) CompleteNext(Fault::kFlushed);
}

WorkTracker::Record& WorkTracker::CompleteNext(Fault fault) {
  Record& record = records_[completed_++];
  bytes_on_nic_ -= record.bytes;
  if (record.fault == Fault::kNone) record.fault = fault;
  for (uint8_t i = 0; i < record.uses; ++i) {
    if (record.fault == Fault::kFlushed && uses_.front()->revoked()) {
      record.fault = Fault::kRevokedLease;
    }
    uses_.pop_front();
  }
  return record;
}

void WorkTracker::CompleteRejected() {
  while (on_nic() && records_[completed_].fault != Fault::kNone) CompleteNext(Fault::kNone);
}

uint32_t WorkTracker::Report(uint64_t endpoint, RequestRing& ring, CompletionRing& queue,
                             TenantStats& tenant, TrafficStats& client) {
  uint32_t reported = 0;
  uint64_t position = 0;
  uint64_t operations = 0;
  uint64_t failures = 0;
  uint64_t moved = 0;
  uint64_t staged = 0;
  SteadyTime now;
  for (; completed_ > 0; --completed_, ++first_number_, ++reported) {
    const Record& record = records_.front();
    const Fault fault = operation_fault_ != Fault::kNone ? operation_fault_ : record.fault;
    const uint64_t own_bytes = record.fault == Fault::kNone ? record.bytes : 0;
    const uint64_t bytes = operation_bytes_ + own_bytes;
    const bool last = (record.request_flags & Request::kMore) == 0;
    const bool wanted = (record.request_flags & Request::kSignalled) != 0 ||
                        record.opcode == proto::Opcode::kReceive || fault != Fault::kNone;
    if (last && wanted &&
        !queue.Push({.tag = record.tag,
                     .endpoint = endpoint,
                     .bytes = bytes,
                     .position = record.position,
                     .immediate = record.immediate,
                     .reason = static_cast<uint32_t>(proto::Describe(fault).reason),
                     .fault = fault,
                     .opcode = record.opcode,
                     .flags = record.completion_flags})) {
      break;
    }
    moved += own_bytes;
    if (record.staged) staged += own_bytes;
    if (last) ++operations;
    if (last && fault != Fault::kNone) ++failures;
    if (last && fault == Fault::kNone && record.opcode != proto::Opcode::kReceive) {
      if (now == SteadyTime()) now = std::chrono::steady_clock::now();
      tenant.CountLatency(std::chrono::nanoseconds(now - record.arrival).count());
    }
    operation_fault_ = last ? Fault::kNone : fault;
    operation_bytes_ = last ? 0 : bytes;
    position = record.position;
    records_.pop_front();
  }
  if (reported == 0) return 0;
  for (TrafficStats* stats : {static_cast<TrafficStats*>(&tenant), &client}) {
    stats->operations += operations;
    stats->transferred_bytes += moved;
    if (failures > 0) stats->failed_operations += failures;
    if (staged > 0) stats->staged_bytes += staged;
  }
  ring.Retire(position);
  return reported;
}

bool WorkTracker::UsesRevokedLease() const {
  return std::any_of(uses_.begin(), uses_.end(), [](const auto& use) { return use->revoked(); });
}

}  // namespace rdmareg
