#include "client/peer/scheduler.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "client/peer/peer.h"

namespace rdmareg::client::peer {
namespace {

using Stage = Slice::Stage;

// What may be under way at once. A rail's share is small, so that a slow rail takes less.
constexpr uint64_t kRailBytes = 4 << 20;
constexpr size_t kRailRanges = 512;
constexpr uint64_t kTcpBytes = 8 << 20;
constexpr size_t kTcpSlices = 256;
constexpr size_t kMaxPreparing = 16;

// A smaller transfer is not worth registering its memory on further NICs.
constexpr uint64_t kBytesToStripe = 128 << 10;
// How long a transfer waits for a path, which is enough for a daemon to restart.
constexpr std::chrono::seconds kPatience{10};
// A slice gets one strike when its rail fails, and more when it is itself the cause.
constexpr uint32_t kMaxStrikes = 24;
constexpr uint32_t kStrikesForCause = 8;

bool HasRoom(const Rail& rail) {
  return rail.bytes_in_flight < kRailBytes && rail.ranges_in_flight < kRailRanges &&
         rail.slices_in_flight < kMaxSlicesOnRail;
}

// In proportion to when the rail would have finished the slice. A NIC far from the memory counts as
// slower.
double Cost(const Rail& rail, uint64_t bytes, int far_ends) {
  const uint32_t speed = std::max(std::min(rail.local.speed_mbps, rail.remote.speed_mbps), 1000U);
  return static_cast<double>(rail.bytes_in_flight + bytes) * (2 + far_ends) / speed;
}

// Whether the operation failed for its own sake, and not with its rail.
bool IsOwnFault(const Status& status) {
  const Reason reason = status.reason();
  return !status.ok() && reason != Reason::kFlushed && reason != Reason::kPeer &&
         reason != Reason::kDevice && reason != Reason::kUnavailable;
}

}  // namespace

// Transfers

void Scheduler::Add(std::shared_ptr<Transfer> added) {
  Transfer& transfer = *added;
  transfer.id = peer_.NewId();
  transfers_[transfer.id] = std::move(added);
  unannounced_[transfer.id] = &transfer;
  for (const RangeList& list : transfer.lists) list.lease->Pin();
  transfer.Cut(rails_.Count(Rail::State::kUp));
  if (!transfer.waiting.empty()) ready_[transfer.id] = &transfer;
  Review(transfer);
}

void Scheduler::Cancel(Transfer& transfer, const Status& why) {
  if (transfer.ended) return;
  // Only the peer knows whether its queue has taken the notice.
  transfer.notifying ? peer_.Send(Retract{transfer.id}) : Fail(transfer, why);
}

void Scheduler::CancelAll(const Status& why) {
  for (const auto& [id, transfer] : std::unordered_map(transfers_)) Cancel(*transfer, why);
}

void Scheduler::Advance() {
  for (auto next = ready_.begin(); next != ready_.end();) {
    if (!Dispatch(*next++->second)) break;
  }
  SendNotices();
}

// Returns false if the rails are full.
bool Scheduler::Dispatch(Transfer& transfer) {
  while (!transfer.waiting.empty()) {
    Slice& slice = transfer.waiting.front();
    if (slice.id == 0) slice.id = peer_.NewId();
    const Outcome outcome = Start(slice);
    if (outcome.kind != Outcome::kStarted) {
      slice.arrival = nullptr;
      if (outcome.kind == Outcome::kNoPath) Stall(transfer, outcome.why);
      if (outcome.kind == Outcome::kFailed) Fail(transfer, outcome.why);
      return outcome.kind != Outcome::kNoRoom;
    }
    ++transfer.in_flight;
    in_flight_.emplace(slice.id, std::move(slice));
    transfer.waiting.pop_front();
  }
  ready_.erase(transfer.id);
  return true;
}

// With no `why`, it is waiting for a job, which has a time limit of its own.
void Scheduler::Stall(Transfer& transfer, const Status& why) {
  if (!why.ok()) {
    const Deadline now = Clock::now();
    if (now >= transfer.give_up_at) return Fail(transfer, why);
    transfer.give_up_at = std::min(transfer.give_up_at, now + kPatience);
  }
  stalled_.insert(ready_.extract(transfer.id));
}

void Scheduler::Fail(Transfer& transfer, const Status& why) {
  transfer.status.Update(why);
  for (Slice& slice : transfer.waiting) Unprepare(slice);
  transfer.waiting.clear();
  ready_.erase(transfer.id);
  stalled_.erase(transfer.id);
  Review(transfer);
}

void Scheduler::Review(Transfer& transfer) {
  if (transfer.landed() && (!transfer.status.ok() || !transfer.notice)) Finish(transfer);
}

// A notice waits for all that was posted before it, so notices arrive in order.
void Scheduler::SendNotices() {
  while (!unannounced_.empty() && notifying_ < kMaxNotices) {
    Transfer& transfer = *unannounced_.begin()->second;
    if (!transfer.landed()) return;
    unannounced_.erase(unannounced_.begin());
    transfer.notifying = true;
    ++notifying_;
    ++awaiting_peer_;
    peer_.Send(Notify{transfer.id, std::move(*transfer.notice)});
  }
}

void Scheduler::Finish(Transfer& transfer) {
  if (std::exchange(transfer.notifying, false)) {
    --notifying_;
    --awaiting_peer_;
  }
  for (const RangeList& list : std::exchange(transfer.lists, {})) service_.Unpin(*list.lease);
  transfer.ended = true;
  unannounced_.erase(transfer.id);
  // It lasts until the lock is let go, so whoever called this can go on using it.
  service_.Discard(std::move(transfers_.extract(transfer.id).mapped()));
  peer_.OnTransferEnded();
}

void Scheduler::Disconnect(const Status& why) {
  std::vector<uint64_t> off_rails;
  for (auto& [id, slice] : in_flight_) {
    if (slice.stage != Stage::kRdma) off_rails.push_back(id);
  }
  for (const uint64_t id : off_rails) Take(id);
  for (const auto& [id, transfer] : std::unordered_map(transfers_)) Fail(*transfer, why);
}

// Starting a slice

Scheduler::Outcome Scheduler::Start(Slice& slice) {
  const auto blocked = [](const Status& why) {
    return Outcome{IsRefusal(why) ? Outcome::kFailed : Outcome::kNoPath, why};
  };
  const RangeList& list = *slice.list;
  if (!list.part.offer->ended.ok()) return {Outcome::kFailed, list.part.offer->ended};
  Memory& memory = Memory::Of(*list.lease);
  if (const Status usable = memory.regions.Check(service_, *list.lease); !usable.ok()) {
    return blocked(usable);
  }
  if (memory.regions.has_failures()) memory.regions.ExpireFailures(Clock::now());

  const Choice choice = Choose(slice, memory);
  if (choice.unregistered && (!choice.usable || slice.transfer->bytes >= kBytesToStripe)) {
    Register(*slice.transfer, *list.lease);
    // A NIC that comes back holds nothing up.
    if (!choice.usable || !memory.regions.tried()) return {Outcome::kNoPath};
  }
  if (choice.best.rail != nullptr) {
    return list.part.state().staged && !slice.prepared ? Prepare(slice)
                                                       : StartRdma(slice, choice.best, memory);
  }
  if (choice.usable) return {Outcome::kNoRoom};
  if (!choice.obstacle.ok()) return blocked(choice.obstacle);
  const Status fallback = rails_.CheckFallback();
  return fallback.ok() ? StartTcp(slice, memory) : blocked(fallback);
}

Scheduler::Choice Scheduler::Choose(const Slice& slice, const Memory& memory) {
  Lease& lease = *slice.list->lease;
  const RemotePart& part = slice.list->part;
  Choice choice;
  const auto note = [&](const Status& failure) {
    if (IsRefusal(failure)) choice.obstacle = failure;
  };
  double lowest = 0;
  for (Rail& rail : rails_.all()) {
    if (rail.state != Rail::State::kUp && (rail.wanted || rail.local_index < 0)) continue;
    const RemoteOffer::Keys* const keys = part.offer->KeysOn(part.index, rail.remote.device);
    const bool near_there = keys != nullptr && keys->near;
    if (rail.state != Rail::State::kUp) {
      rail.wanted = near_there && HasKeysOn(lease, rail.device);
      continue;
    }
    if (keys == nullptr || (keys->remote.ok() && keys->remote->memory.epoch != rail.peer_epoch)) {
      choice.obstacle.Update(
          client::Fail(Reason::kPeer, "the peer has not registered the offer again in time"));
      continue;
    }
    const bool near_here = HasKeysOn(lease, rail.device);
    const Result<Lease*> local = near_here ? &lease : memory.regions.On(rail.device);
    note(keys->remote.status());
    note(local.status());
    if (!keys->remote.ok() || !local.ok()) continue;
    (*local == nullptr ? choice.unregistered : choice.usable) = true;
    if (*local == nullptr || !HasRoom(rail)) continue;
    const double cost = Cost(rail, slice.bytes, !near_here + !near_there);
    if (choice.best.rail == nullptr || cost < lowest ||
        (cost == lowest && rail.bytes < choice.best.rail->bytes)) {
      choice.best = {&rail, *local, &*keys->remote};
      lowest = cost;
    }
  }
  return choice;
}

void Scheduler::Register(Transfer& transfer, Lease& lease) {
  Memory& memory = Memory::Of(lease);
  const bool first = memory.waiters.empty();
  memory.waiters.insert(peer_.shared_from_this());
  if (!first) return;
  service_.Run([&memory, &lease, &service = service_, state = lease.peer_state(),
                transfer = transfers_.at(transfer.id)] {
    const Regions::Of regions{&memory.regions, &lease};
    if (!transfer->ended) Regions::Register(service, {&regions, 1});
    for (const std::shared_ptr<Peer>& peer : std::exchange(memory.waiters, {})) {
      peer->scheduler().Retry();
      peer->Advance();
    }
  });
}

Scheduler::Outcome Scheduler::Prepare(Slice& slice) {
  if (preparing_ >= kMaxPreparing) return {Outcome::kNoRoom};
  peer_.Send(peer::Prepare{slice.id, slice.transfer->write, slice.extent()});
  slice.stage = Stage::kPreparing;
  ++preparing_;
  AwaitPeer(slice, true);
  return {Outcome::kStarted};
}

Scheduler::Outcome Scheduler::StartRdma(Slice& slice, const Route& route, const Memory& memory) {
  const Transfer& transfer = *slice.transfer;
  const RangeList& list = *slice.list;
  Rail& rail = *route.rail;
  if (!transfer.write) {
    slice.arrival = std::make_unique<Arrival>(*list.lease, slice.local);
  } else if (const Status ready = PrepareToSend(*list.lease, slice.local); !ready.ok()) {
    return {Outcome::kFailed, ready};
  }

  const bool confirm = transfer.write && (transfer.notice || list.part.state().confirm);
  const uint64_t shift =
      route.lease == list.lease ? 0 : list.lease->buffer_offset() - memory.regions.offset();
  const auto describe = [&](size_t, OperationBuilder& builder) -> Status {
    const uint32_t write = confirm ? RDMAREG_OP_WRITE_IMMEDIATE : RDMAREG_OP_WRITE;
    RDMAREG_TRY(builder.Begin({.opcode = transfer.write ? write : uint32_t{RDMAREG_OP_READ},
                               .tag = slice.id,
                               .immediate = static_cast<uint32_t>(slice.id)}));
    builder.LeaveCopiesToCaller();
    for (size_t i = 0; i < slice.local.size(); ++i) {
      RDMAREG_TRY(builder.Add(*route.lease, shift + slice.local[i].offset, slice.local[i].length,
                              *route.remote, slice.remote[i].offset));
    }
    return {};
  };
  const Result<bool> posted =
      rail.endpoint->Post(1, Endpoint::PostMode::kNeverBlock, std::ref(describe));
  if (!posted.ok()) {
    // The daemon or the NIC may have gone since the checks, and the survey that follows will tell.
    const Reason reason = posted.status().reason();
    const bool final = reason == Reason::kRange || reason == Reason::kDenied;
    return {final ? Outcome::kFailed : Outcome::kNoPath, posted.status()};
  }
  if (!*posted) return {Outcome::kNoRoom};

  if (confirm) peer_.Send(Confirm{slice.id, rail.id, {list.part.offer->id, list.part.index}});
  slice.stage = Stage::kRdma;
  slice.rail = &rail;
  slice.awaits_nic = true;
  AwaitPeer(slice, confirm);
  rail.bytes_in_flight += slice.bytes;
  rail.ranges_in_flight += slice.local.size();
  ++rail.slices_in_flight;
  return {Outcome::kStarted};
}

Scheduler::Outcome Scheduler::StartTcp(Slice& slice, Memory& memory) {
  if (tcp_bytes_in_flight_ >= kTcpBytes || tcp_slices_ >= kTcpSlices) return {Outcome::kNoRoom};
  const bool write = slice.transfer->write;
  const Lease& lease = *slice.list->lease;
  if (!write) slice.arrival = std::make_unique<Arrival>(lease, slice.local);
  Result<Payload> payload = write ? memory.Source(lease, slice.local) : memory.Sink(*slice.arrival);
  if (!payload.ok()) return {Outcome::kFailed, payload.status()};

  Unprepare(slice);
  if (!write) slice.sink = std::exchange(*payload, {});
  peer_.Send(Move{slice.id, write, slice.extent()}, std::move(*payload));
  slice.stream_end = peer_.stream().queued();
  slice.stage = Stage::kTcp;
  AwaitPeer(slice, true);
  tcp_bytes_in_flight_ += slice.bytes;
  ++tcp_slices_;
  return {Outcome::kStarted};
}

// The end of a slice

void Scheduler::AwaitPeer(Slice& slice, bool awaits) {
  awaiting_peer_ += static_cast<int>(awaits) - static_cast<int>(slice.awaits_peer);
  slice.awaits_peer = awaits;
}

void Scheduler::OnCompletion(uint64_t id, const Status& status) {
  const auto found = in_flight_.find(id);
  if (found == in_flight_.end()) return;
  Slice& slice = found->second;
  // After a failure it stays on its rail, which is about to be closed.
  if (!status.ok()) return slice.status.Update(status);
  slice.awaits_nic = false;
  if (!slice.awaits_peer) Land(id);
}

Status Scheduler::On(const Done& done) {
  if (const auto notified = transfers_.find(done.request);
      notified != transfers_.end() && notified->second->notifying) {
    notified->second->status = done.status;
    Finish(*notified->second);
    return {};
  }
  const auto found = in_flight_.find(done.request);
  if (found == in_flight_.end() || !found->second.awaits_peer) {
    return Violation("answered a request that was not made");
  }
  Slice& slice = found->second;
  if (slice.stage == Stage::kTcp &&
      (peer_.stream().sent() < slice.stream_end || (done.status.ok() && !slice.transfer->write))) {
    return Violation("answered a request without its bytes");
  }
  AwaitPeer(slice, false);
  slice.status.Update(done.status);
  if (!slice.awaits_nic) Land(done.request);
  return {};
}

Status Scheduler::On(const Data& data) {
  const auto found = in_flight_.find(data.request);
  if (found == in_flight_.end() || found->second.sink.parts.empty()) {
    return Violation("sent bytes that were not asked for");
  }
  receiving_ = data.request;
  peer_.stream().Expect(std::exchange(found->second.sink, {}));
  return {};
}

void Scheduler::OnPayload() { Land(receiving_); }

// Ends an attempt, and frees the room that it took.
Slice Scheduler::Take(uint64_t id) {
  Slice slice = std::move(in_flight_.extract(id).mapped());
  AwaitPeer(slice, false);
  --slice.transfer->in_flight;
  if (slice.stage == Stage::kPreparing) {
    --preparing_;
  } else if (slice.stage == Stage::kTcp) {
    tcp_bytes_in_flight_ -= slice.bytes;
    --tcp_slices_;
  } else {
    slice.rail->bytes_in_flight -= slice.bytes;
    slice.rail->ranges_in_flight -= slice.local.size();
    --slice.rail->slices_in_flight;
  }
  return slice;
}

void Scheduler::Land(uint64_t id) {
  Slice slice = Take(id);
  Transfer& transfer = *slice.transfer;
  Status status = slice.status;
  if (slice.stage == Stage::kPreparing && status.ok()) {
    slice.prepared = true;
    return Requeue(std::move(slice));
  }
  slice.prepared = false;
  if (IsTransient(status)) {
    Requeue(std::move(slice));
    if (transfer.status.ok()) Stall(transfer, status);
    return;
  }
  if (status.ok() && slice.arrival != nullptr) status = slice.arrival->Finish();
  slice.arrival = nullptr;
  if (!status.ok()) return Fail(transfer, status);

  transfer.moved += slice.bytes;
  transfer.give_up_at = Deadline::max();
  if (slice.stage == Stage::kTcp) {
    tcp_bytes_ += slice.bytes;
    peer_.OnFallback();
  } else {
    slice.rail->bytes += slice.bytes;
    if (slice.rail->state == Rail::State::kUp) slice.rail->strikes = 0;
  }
  Review(transfer);
}

void Scheduler::Reclaim(const Rail& rail) {
  std::vector<uint64_t> ids;
  for (const auto& [id, slice] : in_flight_) {
    if (slice.rail == &rail) ids.push_back(id);
  }
  for (const uint64_t id : ids) {
    Slice slice = Take(id);
    Transfer& transfer = *slice.transfer;
    const bool cause = IsOwnFault(slice.status);
    slice.strikes += cause ? kStrikesForCause : 1;
    if (slice.strikes >= kMaxStrikes) transfer.status.Update(cause ? slice.status : rail.failure);
    Unprepare(slice);
    Requeue(std::move(slice));
  }
}

void Scheduler::Unprepare(Slice& slice) {
  if (std::exchange(slice.prepared, false) && slice.transfer->write) peer_.Send(Retract{slice.id});
}

void Scheduler::Requeue(Slice slice) {
  Transfer& transfer = *slice.transfer;
  slice.arrival = nullptr;
  transfer.waiting.push_front({&transfer, slice.list, slice.local, slice.remote, slice.bytes,
                               slice.id, Stage::kWaiting, slice.prepared, slice.strikes});
  if (!transfer.status.ok()) return Fail(transfer, transfer.status);
  stalled_.erase(transfer.id);
  ready_[transfer.id] = &transfer;
}

}  // namespace rdmareg::client::peer
