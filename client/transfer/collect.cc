// Queue::Collect and its steps: from the daemon's completions to the end of each operation.
#include <utility>

#include "client/transfer/queue.h"
#include "proto/operation.h"

namespace rdmareg::client {
namespace {

using proto::Fault;

static_assert(uint32_t{proto::Completion::kHasImmediate} == RDMAREG_COMPLETION_IMMEDIATE &&
              uint32_t{proto::Completion::kByWrite} == RDMAREG_COMPLETION_BY_WRITE);

constexpr proto::FaultInfo kGarbled = proto::Describe(Fault::kGarbled);

}  // namespace

void Queue::Collect(Rings* rings) {
  if (!ended_.ok()) return;
  if (rings != nullptr && (!rings->ended.ok() || !rings->shared.memory)) rings = nullptr;
  // Each of these is read before the completions, so that it is true of all that they show.
  const bool alive = connection_->alive();
  const uint64_t sent = rings != nullptr ? rings->send.LoadRetired() : 0;
  const uint64_t received = rings != nullptr ? rings->receive.LoadRetired() : 0;
  if (!ReadRing()) return EndAll({kGarbled.reason, kGarbled.message});
  if (!alive) return EndAll(connection_->Check());
  if (rings != nullptr && rings->ended.ok() &&
      !(Retire(*rings, rings->send, sent) && Retire(*rings, rings->receive, received))) {
    // The NIC may still have some of its operations, but the daemon holds their memory.
    End(*rings, kGarbled.reason, kGarbled.message);
  }
}

// Operations that end without a completion are noticed only by looking at their rings.
void Queue::Sweep() {
  std::vector<Rings*> busy;
  for (const auto& [id, rings] : members_) {
    if (!rings->send.pending.empty()) busy.push_back(rings);
  }
  Collect(nullptr);
  for (Rings* rings : busy) Collect(rings);
}

bool Queue::ReadRing() {
  const proto::Slot<proto::Completion>* const slots =
      proto::SlotsAfter<proto::Completion>(&header());
  __builtin_prefetch(&slots[head_ & (entries_ - 1)]);
  const uint64_t tail = header().tail.load(std::memory_order_acquire);
  if (tail == head_) return true;
  if (tail - head_ > entries_) return false;
  while (head_ != tail) Accept(slots[head_++ & (entries_ - 1)].Load());
  header().head.store(head_, std::memory_order_seq_cst);
  if (header().full.load(std::memory_order_seq_cst) != 0 && header().full.exchange(0) != 0) {
    for (const auto& [id, rings] : members_) rings->Ring();
  }
  return true;
}

void Queue::Accept(const proto::Completion& completion) {
  const auto member = members_.find(completion.endpoint);
  if (member == members_.end()) return;
  Rings& rings = *member->second;
  Lane& lane = rings.lane(completion.opcode);
  if (completion.fault == Fault::kGarbled || !Retire(rings, lane, completion.position - 1) ||
      !lane.Retire(completion.position) || lane.pending.empty() ||
      lane.pending.front().end != completion.position) {
    return End(rings, kGarbled.reason, kGarbled.message);
  }
  Finish(rings, lane,
         {.bytes = completion.bytes,
          .message = proto::Describe(completion.fault).message,
          .reason = static_cast<rdmareg_reason>(completion.reason),
          .flags = completion.flags,
          .immediate = completion.immediate});
}

// What ends before `position` and has had no completion has succeeded, and was unsignalled.
bool Queue::Retire(Rings& rings, Lane& lane, uint64_t position) {
  if (!lane.Retire(position)) return false;
  while (!lane.pending.empty() && lane.pending.front().end <= position) {
    if (lane.pending.front().signalled) return false;
    Finish(rings, lane, {.message = ""});
  }
  return true;
}

// Ends the lane's first operation.
void Queue::Finish(Rings& rings, Lane& lane, rdmareg_completion completion) {
  Pending& operation = lane.pending.front();
  completion.tag = operation.tag;
  completion.endpoint = rings.endpoint;
  completion.opcode = static_cast<uint32_t>(operation.opcode);
  if (operation.notice) ++rings.notices_done;
  if (operation.notice && completion.reason == RDMAREG_OK) completion.bytes = operation.bytes;
  if (operation.timed_out && completion.reason == RDMAREG_CANCELLED) {
    completion.reason = RDMAREG_TIMEOUT;
    completion.message = "time ran out with only part of the transfer queued; give it longer";
  }
  // Before the completion can be seen, so that whoever sees it can release the leases.
  for (Lease* lease : operation.leases) {
    if (!lease->TryUnpin()) releases_.push_back(lease);
  }
  if (operation.outcome) {
    *operation.outcome = completion;
  } else if (operation.signalled || completion.reason != RDMAREG_OK) {
    Deliver(completion, std::move(operation.finisher));
  }
  lane.pending.pop_front();
}

void Queue::End(Rings& rings, Reason reason, const char* message) {
  rings.ended.Update({reason, message});
  for (Lane* lane : {&rings.send, &rings.receive}) {
    while (!lane->pending.empty()) {
      Finish(rings, *lane, {.message = message, .reason = static_cast<rdmareg_reason>(reason)});
    }
  }
  members_.erase(rings.endpoint);
  Poke();
}

void Queue::EndAll(const Status& why) {
  if (!ended_.ok()) return;
  ended_ = why;
  const char* const message =
      why.reason() == kGarbled.reason
          ? kGarbled.message
          : "the connection to the daemon has ended; reconnect and make a new endpoint";
  while (!members_.empty()) {
    Rings& rings = *members_.begin()->second;
    rings.ended.Update(why);
    End(rings, why.reason(), message);
  }
  Poke();
}

}  // namespace rdmareg::client
