#include "daemon/transfer/arbiter.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace rdmareg {
namespace {

using std::chrono::milliseconds;
using std::chrono::nanoseconds;

// The window holds what the port sends in this time, which is several round trips.
constexpr uint64_t kWindowMicroseconds = 40;
constexpr uint64_t kLeastWindow = 128 << 10;
constexpr uint64_t kTurnsInWindow = 8;
// A tenant that pauses, as one does whose process waits for a core, may make up this much.
constexpr uint64_t kWindowsOfCredit = 16;
// The turn of a tenant that is alone. It has a bound since `soft` copies during the post.
constexpr uint64_t kLoneTurn = 4 << 20;
// A tenant with a limit gets at least this many turns in a second.
constexpr uint64_t kLimitedTurnsPerSecond = 100;

constexpr milliseconds kContentionMemory{1000};
// An endpoint that has posted nothing for this long no longer takes up the window.
constexpr milliseconds kPatience{100};
// Waits are published, and a full window is looked at again, this often.
constexpr milliseconds kTick{1};

// Virtual time for each byte.
uint64_t StepOf(const Tenant& tenant) { return (uint32_t{1} << 30) / tenant.weight(); }

// The one that has just had its turn is at the back.
template <typename Queue, typename T>
void EraseFromBack(Queue& queue, T* element) {
  queue.erase(std::prev(std::find(queue.rbegin(), queue.rend(), element).base()));
}

template <typename T>
T& TakeTurn(std::deque<T*>& queue) {
  queue.push_back(queue.front());
  queue.pop_front();
  return *queue.back();
}

}  // namespace

Arbiter::Arbiter(uint32_t speed_mbps, bool paced)
    : window_(std::bit_ceil(std::max(speed_mbps * kWindowMicroseconds / 8, kLeastWindow))),
      least_rate_(paced ? uint64_t{speed_mbps} * 1'000'000 / 8 * 2 / 3 : 0) {}

void Arbiter::Add(Flow& flow, Tenant& tenant, TrafficStats& client) {
  Share& share = shares_.try_emplace(&tenant, Share{&tenant}).first->second;
  flow.member_ = &share.members.try_emplace(&client, Member{&share, &client}).first->second;
  ++flow.member_->flows;
  flows_.insert(&flow);
}

void Arbiter::Remove(Flow& flow) {
  Update(flow, /*ready=*/false, /*on_nic=*/0);
  flows_.erase(&flow);
  if (--flow.member_->flows > 0) return;
  Share& share = *flow.member_->share;
  share.members.erase(share.members.find(flow.member_->stats));
  if (!share.members.empty()) return;
  if (last_poster_ == &share) last_poster_ = nullptr;
  shares_.erase(shares_.find(share.tenant));
}

void Arbiter::Update(Flow& flow, bool ready, uint64_t on_nic) {
  if (on_nic < flow.counted_) Count(flow, on_nic);
  // Or an endpoint whose peer is silent would use up its tenant's turns.
  if (contended_ && on_nic >= window_) ready = false;
  if (std::exchange(flow.ready_, ready) == ready) return;

  Member& member = *flow.member_;
  Share& share = *member.share;
  if (ready) {
    if (share.ready.empty()) ready_.push_back(&share);
    if (member.ready.empty()) share.ready.push_back(&member);
    member.ready.push_back(&flow);
    return;
  }
  EraseFromBack(member.ready, &flow);
  if (member.ready.empty()) EraseFromBack(share.ready, &member);
  if (!share.ready.empty()) return;
  EraseFromBack(ready_, &share);
  share.waiting = nullptr;
}

std::optional<Arbiter::Turn> Arbiter::Next(SteadyTime now) {
  const nanoseconds elapsed = now - std::exchange(last_call_, now);
  contended_ = ready_.size() > 1 || (shares_.size() > 1 && now < contended_until_);
  retry_time_ = now + kPatience;  // A reload may lift a limit.

  Share* next = nullptr;
  for (Share* share : ready_) {
    if (share->waiting != nullptr) AddWait(*share, elapsed);
    if (OverLimit(*share, now)) {
      share->waiting = &share->for_limit;
      retry_time_ = std::min(retry_time_, share->not_before);
      continue;
    }
    share->waiting = contended_ ? &share->for_others : nullptr;
    const absl::int128 credit = absl::int128(kWindowsOfCredit * window_) * StepOf(*share->tenant);
    share->virtual_time = std::max(share->virtual_time, virtual_time_ - credit);
    if (next == nullptr || share->virtual_time < next->virtual_time) next = share;
  }
  if (next == nullptr) return std::nullopt;
  if (contended_ && !HasRoom(*next, now)) {
    // A tenant that waits for its own bytes to leave is not waiting for the others.
    if (next->counted > counted_ / 2) next->waiting = nullptr;
    retry_time_ = now + kTick;
    return std::nullopt;
  }
  next->waiting = nullptr;
  return Turn{TakeTurn(TakeTurn(next->ready).ready), GrantFor(*next)};
}

void Arbiter::Charge(Flow& flow, uint64_t bytes, uint64_t cost, SteadyTime now) {
  Share& share = *flow.member_->share;
  const absl::int128 start = share.virtual_time;
  share.virtual_time += absl::int128(cost) * StepOf(*share.tenant);
  // What a tenant posts while nobody else wants the NIC is not held against it later.
  virtual_time_ = std::max(virtual_time_, contended_ ? start : share.virtual_time);
  if (share.limit != kUnlimited) share.not_before = share.tenant->bandwidth().Spend(bytes, now);

  if (last_poster_ != nullptr && last_poster_ != &share) contended_until_ = now + kContentionMemory;
  last_poster_ = &share;
  flow.posted_ = now;
  Count(flow, std::min(flow.counted_ + bytes, window_));
  if (contended_ && least_rate_ > 0) {
    // A long message counts in full, but a NIC that is faster than this builds up no debt.
    const nanoseconds slack = TimeToSend(window_, least_rate_);
    const nanoseconds time = std::min<nanoseconds>(TimeToSend(bytes, least_rate_), kPatience);
    paced_until_ =
        std::max(paced_until_, std::clamp(paced_until_, now - slack, now + slack) + time);
  }
}

// Each NIC waits only for what had been spent when it last posted, so none can starve another.
bool Arbiter::OverLimit(Share& share, SteadyTime now) {
  const BandwidthLimit& bandwidth = share.tenant->bandwidth();
  if (const uint64_t limit = bandwidth.rate(); std::exchange(share.limit, limit) != limit) {
    share.not_before = bandwidth.paid_until();
  }
  return share.limit != kUnlimited && now < share.not_before;
}

void Arbiter::AddWait(Share& share, nanoseconds time) {
  Wait& wait = *share.waiting;
  if ((wait.unpublished += time) < kTick) return;
  const auto amount = static_cast<uint64_t>(std::exchange(wait.unpublished, {}).count());
  share.tenant->stats().*wait.counter += amount;
  for (Member* member : share.ready) member->stats->*wait.counter += amount;
}

bool Arbiter::HasRoom(const Share& share, SteadyTime now) {
  if (counted_ >= window_ && now - last_write_off_ >= kPatience / 2) {
    last_write_off_ = now;
    for (Flow* flow : flows_) {
      if (now - flow->posted_ >= kPatience) Count(*flow, 0);
    }
  }
  // This is how a small operation passes bulk traffic.
  const bool modest = share.counted == 0 && share.virtual_time < virtual_time_;
  return counted_ < window_ || modest || (least_rate_ > 0 && now >= paced_until_);
}

Grant Arbiter::GrantFor(const Share& share) const {
  if (shares_.size() == 1 && share.limit == kUnlimited) return {kLoneTurn};
  // Beside an idle tenant, messages are cut only so that its first operation need not wait long.
  const uint64_t turn = contended_ ? window_ / kTurnsInWindow : window_;
  const uint64_t allowed = std::bit_floor(share.limit / kLimitedTurnsPerSecond);
  return {std::clamp(allowed, kLeastMessageCost, turn), /*cut=*/true};
}

void Arbiter::Count(Flow& flow, uint64_t bytes) {
  const uint64_t change = bytes - std::exchange(flow.counted_, bytes);  // It may wrap.
  flow.member_->share->counted += change;
  counted_ += change;
}

}  // namespace rdmareg
