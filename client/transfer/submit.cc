// An endpoint's operations: posting, cancelling and awaiting them.
#include <algorithm>
#include <cinttypes>
#include <cstring>
#include <utility>

#include "client/transfer/endpoint.h"
#include "proto/operation.h"

namespace rdmareg::client {
namespace {

using proto::Opcode;

// Notices complete in order, so their memory is a ring too.
constexpr uint64_t kNoticeSlots = 64;

// How many of `entries` make whole messages within `room`.
size_t WholeMessages(std::span<const proto::Request> entries, size_t room) {
  size_t count = std::min(entries.size(), room);
  while (count > 0 && (entries[count - 1].flags & proto::Request::kGather) != 0) --count;
  return count;
}

}  // namespace

// A call of Submit, as Cancel finds it. It lives under the queue's lock.
struct Endpoint::Poster {
  Poster(Endpoint& endpoint, uint64_t tag) : all(endpoint.posters_), tag(tag) {
    all.push_back(this);
  }
  Poster(const Poster&) = delete;
  Poster& operator=(const Poster&) = delete;
  ~Poster() { std::erase(all, this); }

  std::vector<Poster*>& all;
  const uint64_t tag;
  bool cancelled = false;
};

Status Endpoint::Submit(Plan plan, Deadline deadline) {
  RDMAREG_ASSIGN(Program program, Compile(plan, traits_));
  const bool receives = plan.opcode == Opcode::kReceive;
  if (!receives && !connected_) {
    RDMAREG_TRY(Address().status());
    return Fail(Reason::kInvalid, "%s", proto::Describe(proto::Fault::kNotConnected).message);
  }
  std::shared_ptr<Lease> notices;
  if (plan.notice && !plan.notice->empty()) {
    RDMAREG_ASSIGN(notices, NoticeMemory());
    RDMAREG_ASSIGN(const Lease::Reference reference, notices->Resolve());
    program.entries.back().lease = reference.id;
    program.entries.back().offset = reference.offset;
    program.leases.push_back(notices.get());
  }

  Queue::Lock lock(*queue_);
  Poster poster(*this, plan.tag);
  RDMAREG_TRY(AwaitRoom(lock, plan, program.entries.size(), poster, deadline));
  if (plan.notice) {
    const uint64_t offset = rings_.notices_posted++ % kNoticeSlots * RDMAREG_MAX_NOTICE;
    program.entries.back().offset += offset;
    if (notices) std::ranges::copy(*plan.notice, static_cast<char*>(notices->pointer()) + offset);
  }

  Lane& lane = rings_.lane(plan.opcode);
  const uint64_t end = lane.tail() + program.entries.size();
  lane.pending.push_back({.tag = plan.tag,
                          .opcode = plan.opcode,
                          .signalled = receives || !plan.has(RDMAREG_POST_UNSIGNALLED),
                          .notice = plan.notice.has_value(),
                          .begin = lane.tail(),
                          .end = end,
                          .bytes = program.bytes,
                          .leases = std::move(program.leases),
                          .outcome = std::move(plan.outcome),
                          .finisher = std::move(plan.finisher)});
  for (Lease* lease : lane.pending.back().leases) lease->Pin();
  if (program.entries.size() > lane.room()) {
    Feed(lock, program.entries, poster, deadline);
    return {};
  }
  lane.Append(program.entries);
  rings_.Ring();
  // The caller may tell its peer to send as soon as we return.
  if (receives && !plan.has(RDMAREG_POST_LAZY)) {
    queue_->WaitUntil(lock, nullptr, deadline,
                      [&] { return lane.LoadPosted() >= end || !rings_.ended.ok(); });
  }
  return {};
}

Status Endpoint::AwaitRoom(Queue::Lock& lock, const Plan& plan, size_t entries,
                           const Poster& poster, Deadline deadline) {
  const Lane& lane = rings_.lane(plan.opcode);
  const char* const name = plan.opcode == Opcode::kReceive ? "receive" : "send";
  const bool fits = entries <= lane.entries();
  if (!fits && (!plan.has(RDMAREG_POST_WAIT) || plan.opcode == Opcode::kReceive)) {
    return Fail(Reason::kRange,
                "the operation needs %zu entries and the %s queue has %u; make it larger", entries,
                name, lane.entries());
  }
  const size_t needed = fits ? entries : lane.entries() / 2;
  const auto has_room = [&] {
    return !lane.feeding && lane.room() >= needed &&
           (!plan.notice || rings_.notices_posted - rings_.notices_done < kNoticeSlots);
  };
  if (!has_room() || !queue_->connection()->alive()) queue_->Collect(&rings_);
  if (!has_room() && plan.has(RDMAREG_POST_WAIT)) {
    queue_->WaitUntil(lock, &rings_, deadline,
                      [&] { return has_room() || poster.cancelled || !rings_.ended.ok(); });
  }
  RDMAREG_TRY(rings_.ended);
  if (poster.cancelled) return Fail(Reason::kCancelled, "cancelled before any of it was posted");
  if (has_room()) return {};
  return Fail(plan.has(RDMAREG_POST_WAIT) ? Reason::kTimeout : Reason::kBusy,
              "the %s queue is full, with %" PRIu64
              " of %u entries in flight; wait for completions or make it larger",
              name, lane.entries() - lane.room(), lane.entries());
}

// Appends an operation that is longer than the ring, as room appears.
void Endpoint::Feed(Queue::Lock& lock, std::span<const proto::Request> entries,
                    const Poster& poster, Deadline deadline) {
  Lane& lane = rings_.send;
  // One slot stays free for the entry that would cut the operation short.
  const auto fitting = [&] {
    return entries.size() <= lane.room() ? entries.size() : WholeMessages(entries, lane.room() - 1);
  };
  lane.feeding = true;
  while (!entries.empty()) {
    const bool in_time = queue_->WaitUntil(lock, &rings_, deadline, [&] {
      return fitting() > 0 || poster.cancelled || !rings_.ended.ok();
    });
    if (!rings_.ended.ok()) break;
    if (in_time && !poster.cancelled) {
      const size_t count = fitting();
      lane.Append(entries.first(count));
      entries = entries.subspan(count);
    } else {
      Pending& operation = lane.pending.back();
      const proto::Request last = {
          .opcode = Opcode::kWrite, .flags = proto::Request::kCancelled, .tag = operation.tag};
      lane.Withdraw(operation);
      lane.Append({&last, 1});
      operation.end = lane.tail();
      operation.timed_out = !in_time;
      entries = {};
    }
    rings_.Ring();
  }
  lane.feeding = false;
  queue_->Poke();
}

void Endpoint::Cancel(uint64_t tag) {
  const Queue::Lock lock(*queue_);
  for (Poster* poster : posters_) poster->cancelled |= poster->tag == tag;
  for (const Pending& operation : rings_.send.pending) {
    if (operation.tag == tag) rings_.send.Withdraw(operation);
  }
  queue_->Poke();
}

Result<rdmareg_completion> Endpoint::Await(uint64_t tag, Deadline deadline) {
  return queue_->Await(rings_, tag, deadline);
}

Result<rdmareg_completion> Endpoint::Await(const Outcome& outcome, Deadline deadline) {
  Queue::Lock lock(*queue_);
  if (queue_->WaitUntil(lock, nullptr, deadline, [&] { return outcome.has_value(); })) {
    return *outcome;
  }
  return Fail(Reason::kTimeout, "the operation did not complete in time; it is still under way");
}

void Endpoint::Deliver(rdmareg_completion completion) {
  completion.endpoint = traits_.id;
  const Queue::Lock lock(*queue_);
  queue_->Deliver(completion, nullptr);
  queue_->Poke();
}

Result<std::shared_ptr<Lease>> Endpoint::NoticeMemory() {
  const std::lock_guard lock(mu_);
  RDMAREG_TRY(Address().status());
  if (notices_ != nullptr && notices_->Check().ok()) return notices_;
  constexpr size_t kBytes = kNoticeSlots * RDMAREG_MAX_NOTICE;
  RDMAREG_ASSIGN(SharedMemory memory, SharedMemory::Allocate(kBytes));
  RDMAREG_ASSIGN(Lease* const lease,
                 client_->RegisterBuffer(std::make_shared<HostBuffer>(std::move(memory)), kBytes,
                                         {.devices = {traits_.device}, .label = "notices"}));
  notices_.reset(lease,
                 [](Lease* own) { static_cast<void>(Client::Release(own, /*defer=*/true)); });
  return notices_;
}

}  // namespace rdmareg::client
