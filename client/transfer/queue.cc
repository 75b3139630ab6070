#include "client/transfer/queue.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cerrno>
#include <cinttypes>
#include <optional>
#include <utility>

#include "client/wire/endpoints.h"
#include "proto/operation.h"

namespace rdmareg::client {
namespace {

static_assert(uint32_t{proto::Completion::kHasImmediate} == RDMAREG_COMPLETION_IMMEDIATE &&
              uint32_t{proto::Completion::kByWrite} == RDMAREG_COMPLETION_BY_WRITE);

// The record of a longer operation is not reused, since it would hold on to much memory.
constexpr size_t kMaxReusedEntries = 64;

constexpr proto::FaultInfo kGarbled = proto::Describe(proto::Fault::kGarbled);

Status Garbled() { return {kGarbled.reason, kGarbled.message}; }

PrivateFd NewEventFd() {
  return PrivateFd::Open([] { return eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK); });
}

void Clear(const PrivateFd& event) {
  eventfd_t ignored = 0;
  eventfd_read(event.get(), &ignored);
}

Result<std::shared_ptr<Queue>> Open(const std::shared_ptr<Connection>& connection,
                                    const wire::NewQueue& created) {
  RDMAREG_ASSIGN(SharedRing shared, SharedRing::Take(*connection, created.descriptor_id));
  const auto& header = *shared.memory.As<proto::QueueHeader>();
  const uint32_t entries = header.entries;
  if (header.version != proto::kRingVersion || !std::has_single_bit(entries) ||
      shared.memory.size() < proto::QueueRingBytes(entries)) {
    return SharedRing::UnknownFormat();
  }
  PrivateFd wakeup = NewEventFd();
  if (!wakeup) return FailErrno(errno, "cannot make a queue's eventfd");
  return std::make_shared<Queue>(connection, created.id, std::move(shared), entries,
                                 std::move(wakeup));
}

}  // namespace

Result<std::shared_ptr<Queue>> Queue::Create(std::shared_ptr<Connection> connection,
                                             uint32_t entries) {
  RDMAREG_ASSIGN(const wire::NewQueue created, wire::CreateQueue(*connection, entries));
  Result<std::shared_ptr<Queue>> queue = Open(connection, created);
  if (!queue.ok()) static_cast<void>(wire::CloseQueue(*connection, created.id));
  return queue;
}

Queue::Queue(std::shared_ptr<Connection> connection, uint64_t id, SharedRing shared,
             uint32_t entries, PrivateFd wakeup)
    : connection_(std::move(connection)),
      id_(id),
      shared_(std::move(shared)),
      entries_(entries),
      wakeup_(std::move(wakeup)) {}

Queue::~Queue() { static_cast<void>(wire::CloseQueue(*connection_, id_)); }

Deadline Queue::DeadlineIn(uint32_t milliseconds) const {
  return milliseconds == 0 ? connection_->NewDeadline()
                           : Clock::now() + std::chrono::milliseconds(milliseconds);
}

// Handing completions to the program

template <typename Done>
Status Queue::CopyInUntil(Rings* rings, WaitLimit& limit, Done done) {
  for (bool finished = false;;) {
    RDMAREG_TRY(WaitUntil(rings, limit, [&]() RDMAREG_UNCHECKED {
      finished = done();
      return finished || CopiesDue();
    }));
    if (finished) return {};
    RDMAREG_TRY(CopyIn(Blocking::kAllowed));
  }
}

Result<size_t> Queue::Poll(std::span<rdmareg_completion> out, Blocking blocking) {
  const Lock lock(*this, blocking);
  Collect(nullptr);
  if (epoll_ && !HasNews()) {
    // The program is about to wait for the descriptor.
    if (std::exchange(news_set_, false)) Clear(news_);
    Arm();
    CollectUnsignalled();
  }
  if (Status copied = CopyIn(blocking); !copied.ok()) {
    if (completions_.empty() || copied.reason() == Reason::kCancelled) return copied;
  }
  return Take(out);
}

Result<size_t> Queue::Wait(std::span<rdmareg_completion> out, Deadline deadline) {
  WaitLimit limit{deadline};
  const Lock lock(*this);
  RDMAREG_TRY(CopyInUntil(
      nullptr, limit, [this]() RDMAREG_UNCHECKED { return !completions_.empty() || Drained(); }));
  return Take(out);
}

Result<rdmareg_completion> Queue::Await(Rings& rings, uint64_t tag, Deadline deadline) {
  WaitLimit limit{deadline};
  std::optional<rdmareg_completion> found;
  std::optional<uint64_t> expected_at;  // The value of `finished_` when it was last seen pending.
  RDMAREG_TRY(CopyInUntil(&rings, limit, [&]() RDMAREG_UNCHECKED {
    found = hidden_.Take(rings.endpoint, tag);
    if (!found) found = completions_.Take(rings.endpoint, tag);
    if (found) return true;
    if (expected_at == finished_) return false;
    if (!rings.send.Expects(tag) && !rings.receive.Expects(tag)) return uncopied_.empty();
    expected_at = finished_;
    return false;
  }));
  if (found) return *found;
  return Fail(Reason::kNotFound,
              "no completion with tag %" PRIu64
              " is to come; it has been taken, or the operation was unsignalled",
              tag);
}

Result<bool> Queue::AwaitStagedReads(Rings& rings, Blocking blocking, WaitLimit& limit) {
  const auto staged_read = [&](const Operation& operation) {
    return operation.copies.staged() && operation.copies.inbound() && !operation.receives() &&
           operation.completion.endpoint == rings.endpoint;
  };
  const auto done = [&]() RDMAREG_UNCHECKED {
    return std::ranges::none_of(rings.send.pending, staged_read) &&
           std::ranges::none_of(uncopied_, staged_read);
  };
  if (blocking == Blocking::kNever) return done();
  RDMAREG_TRY(CopyInUntil(nullptr, limit, done));
  return true;
}

Status Queue::CopyIn(Blocking blocking) {
  if (!CopiesDue()) return {};
  Status status;
  copying_ = true;
  while (!uncopied_.empty()) {
    Operation& operation = uncopied_.front();
    if (operation.copies.needed_after_completion()) {
      status = blocking == Blocking::kNever && operation.copies.copied_by_gpu()
                   ? Fail(Reason::kBusy,
                          "the next completion needs a copy to a GPU; use rdmareg_queue_poll")
                   : WithoutLock(mutex_, [&] { return operation.CopyAfterCompletion(); });
      if (!status.ok()) break;
    }
    Report(operation);
    RecycleOldest(uncopied_);
    WakeWaiters();
  }
  copying_ = false;
  WakeWaiters();
  return status;
}

// Whether a poll would have something to do, or to say.
bool Queue::HasNews() const { return !completions_.empty() || CopiesDue() || Drained(); }

Result<size_t> Queue::Take(std::span<rdmareg_completion> out) {
  if (completions_.empty() && Drained()) return ended_;
  size_t count = 0;
  while (count < out.size() && !completions_.empty()) out[count++] = completions_.TakeOldest();
  return count;
}

Result<int> Queue::Descriptor() {
  const Lock lock(*this);
  if (epoll_) return epoll_.get();
  news_ = NewEventFd();
  PrivateFd epoll = PrivateFd::Open([] { return epoll_create1(EPOLL_CLOEXEC); });
  for (const int fd : {news_.get(), shared_.signal.get()}) {
    epoll_event event = {.events = EPOLLIN};
    if (!epoll || fd < 0 || epoll_ctl(epoll.get(), EPOLL_CTL_ADD, fd, &event) != 0) {
      return FailErrno(errno, "cannot make the queue's descriptor");
    }
  }
  epoll_ = std::move(epoll);
  Arm();
  Collect(nullptr);
  UpdateDescriptor();
  return epoll_.get();
}

// From the daemon's completions to the end of each operation

void Queue::CollectAll() {
  const Lock lock(*this);
  CollectUnsignalled();
}

// Operations that end without a completion are noticed only by looking at their rings.
void Queue::CollectUnsignalled() {
  Collect(nullptr);
  for (auto member = members_.begin(); member != members_.end();) {
    Rings& rings = *member->second;
    const size_t before = members_.size();
    if (!rings.send.pending.empty()) Collect(&rings);
    // Collecting may end any of the members.
    member = members_.size() == before ? std::next(member) : members_.begin();
  }
}

void Queue::Collect(Rings* rings) {
  if (!ended_.ok()) return;
  if (rings != nullptr && !rings->ended.ok()) rings = nullptr;
  // Each of these is read before the completions, so that it is true of all that they show.
  const bool alive = connection_->alive();
  const uint64_t sent = rings != nullptr ? rings->send.LoadRetired() : 0;
  const uint64_t received = rings != nullptr ? rings->receive.LoadRetired() : 0;
  if (!ReadRing()) return EndAll(Garbled());
  if (!alive) return EndAll(connection_->Check());
  if (rings != nullptr && rings->ended.ok() &&
      !(Retire(*rings, rings->send, sent) && Retire(*rings, rings->receive, received))) {
    // The NIC may still have some of its operations, but the daemon holds their memory.
    End(*rings, Garbled(), kGarbled);
  }
}

bool Queue::ReadRing() {
  const proto::Slot<proto::Completion>* const slots =
      proto::SlotsAfter<proto::Completion>(&header());
  __builtin_prefetch(&slots[head_ & (entries_ - 1)]);
  const uint64_t tail = header().tail.load(std::memory_order_acquire);
  if (tail == head_) return true;
  if (tail - head_ > entries_) return false;
  while (head_ != tail) {
    const proto::Completion completion = slots[head_++ & (entries_ - 1)].Load();
    const auto member = members_.find(completion.endpoint);
    if (member != members_.end() && !Accept(*member->second, completion)) {
      End(*member->second, Garbled(), kGarbled);
    }
  }
  header().head.store(head_, std::memory_order_seq_cst);
  if (header().full.load(std::memory_order_seq_cst) != 0 && header().full.exchange(0) != 0) {
    for (const auto& [id, rings] : members_) rings->RingDoorbell();
  }
  return true;
}

bool Queue::Accept(Rings& rings, const proto::Completion& completion) {
  WorkQueue& work = rings.For(completion.opcode);
  if (completion.fault == proto::Fault::kGarbled || !Retire(rings, work, completion.position - 1) ||
      !work.Retire(completion.position)) {
    return false;
  }
  Operation* const operation = work.pending.empty() ? work.partial : &work.pending.front();
  if (operation == nullptr || completion.position <= operation->begin) return false;
  // Each part of a staged read has a completion of its own.
  const bool last = completion.position == operation->end;
  if (!last && !operation->copies.staged()) return false;

  operation->RecordResult(
      {static_cast<Reason>(completion.reason), proto::Describe(completion.fault).message},
      completion.bytes);
  operation->completion.flags = completion.flags;
  operation->completion.immediate = completion.immediate;
  if (last) FinishOldest(rings, work);
  return true;
}

// What ends before `position` and has had no completion has succeeded, and was unsignalled.
bool Queue::Retire(Rings& rings, WorkQueue& work, uint64_t position) {
  if (!work.Retire(position)) return false;
  while (!work.pending.empty() && work.pending.front().end <= position) {
    if (work.pending.front().signalled()) return false;
    FinishOldest(rings, work);
  }
  return true;
}

void Queue::FinishOldest(Rings& rings, WorkQueue& work) {
  Operation& operation = work.pending.front();
  ++finished_;
  if (operation.notice) --rings.notices_in_flight;
  const bool elsewhere = (operation.completion.flags & RDMAREG_COMPLETION_BY_WRITE) != 0;
  operation.copies.MarkIncoming(elsewhere ? 0 : operation.completion.bytes);
  Unpin(operation);
  const bool reported =
      operation.completion.reason == RDMAREG_OK ? operation.signalled() : !operation.withdrawn;
  if (reported && (operation.copies.needed_after_completion() || !uncopied_.empty())) {
    uncopied_.splice(uncopied_.end(), work.pending, work.pending.begin());
  } else {
    if (reported) Report(operation);
    RecycleOldest(work.pending);
  }
  UpdateDescriptor();
}

void Queue::Unpin(Operation& operation) {
  for (Lease* lease : operation.leases) {
    if (!lease->TryUnpin()) releases_.push_back(lease);
  }
}

void Queue::FinishReleases() {
  const std::vector<Lease*> releases = std::exchange(releases_, {});
  WithoutLock(mutex_, [&] {
    for (Lease* lease : releases) lease->Unpin();
  });
}

Operations Queue::NewOperations(size_t count) {
  Operations operations;
  while (operations.size() < count) {
    if (spare_.empty()) spare_.emplace_back();
    operations.splice(operations.end(), spare_, spare_.begin());
  }
  return operations;
}

void Queue::Discard(Operations& operations) {
  while (!operations.empty()) {
    Unpin(operations.front());
    RecycleOldest(operations);
  }
}

void Queue::RecycleOldest(Operations& operations) {
  operations.front().copies.MarkIncoming(0);
  if (operations.front().entries.size() > kMaxReusedEntries) return operations.pop_front();
  spare_.splice(spare_.begin(), operations, operations.begin());
}

// Endpoints come and go

Status Queue::Join(Rings& rings) {
  RDMAREG_TRY(ended_);
  members_[rings.endpoint] = &rings;
  return {};
}

void Queue::End(Rings& rings, const Status& why, const proto::FaultInfo& outcome) {
  if (rings.ended.ok()) {
    rings.ended = why;
    rings.ending = outcome;
    members_.erase(rings.endpoint);
  }
  for (WorkQueue* work : {&rings.send, &rings.receive}) {
    while (!work->pending.empty()) {
      work->pending.front().RecordResult(rings.ending, 0);
      FinishOldest(rings, *work);
    }
  }
  WakeWaiters();
}

void Queue::Close(const Status& why) {
  const Lock lock(*this);
  Collect(nullptr);
  EndAll(why);
}

void Queue::EndAll(const Status& why) {
  if (!ended_.ok()) return;
  ended_ = why;
  const proto::FaultInfo outcome = {
      why.reason(),
      why.reason() == kGarbled.reason
          ? kGarbled.message
          : "the connection to the daemon has ended; reconnect and make a new endpoint"};
  while (!members_.empty()) End(*members_.begin()->second, why, outcome);
  WakeWaiters();
}

// Sleeping and waking

void Queue::WakeWaiters() {
  if (sleeper_) eventfd_write(wakeup_.get(), 1);
  UpdateDescriptor();
}

// Only a poll that finds nothing makes the descriptor unreadable again.
void Queue::UpdateDescriptor() {
  if (!epoll_ || news_set_ || !HasNews()) return;
  news_set_ = true;
  eventfd_write(news_.get(), 1);
}

// From here on, whatever the daemon does makes its socket readable. Collect next.
void Queue::Arm() {
  // The sleeper has done this, and would miss a byte that was read here.
  if (sleeper_) return;
  std::array<char, 64> bytes;
  if (recv(shared_.signal.get(), bytes.data(), bytes.size(), MSG_DONTWAIT) == 0) {
    // The kernel may close a dead daemon's sockets before it marks the status page.
    Status why = connection_->Check();
    why.Update(Fail(Reason::kUnavailable, "the daemon has gone; reconnect and make new endpoints"));
    Collect(nullptr);
    EndAll(why);
  }
  header().waiting.store(1, std::memory_order_relaxed);
  std::atomic_thread_fence(std::memory_order_seq_cst);
}

Status Queue::Pause(Spinner& spinner, WaitLimit& limit) {
  if (spinner.yielding() && Clock::now() >= limit.deadline) {
    return Fail(Reason::kTimeout, "the operation did not complete in time; it is still under way");
  }
  if (limit.interrupt.due()) return WithoutLock(mutex_, [&] { return limit.interrupt.Check(); });
  if (!releases_.empty()) {
    FinishReleases();
  } else if (spinner.exhausted()) {
    Sleep(limit.interrupt.Slice(limit.deadline));
  } else {
    WithoutLock(mutex_, [&] { spinner.Step(); });
  }
  return {};
}

void Queue::Sleep(Deadline deadline) {
  if (sleeper_) return woken_.WaitUntil(mutex_, deadline);
  std::array<pollfd, 2> fds = {{{shared_.signal.get(), POLLIN}, {wakeup_.get(), POLLIN}}};
  // Once the queue has ended, the socket may be readable for ever.
  if (!ended_.ok()) fds[0].fd = -1;
  sleeper_ = true;
  WithoutLock(mutex_, [&] {
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now());
    poll(fds.data(), fds.size(), static_cast<int>(std::clamp<int64_t>(left.count(), 0, INT32_MAX)));
  });
  if (fds[1].revents != 0) Clear(wakeup_);
  sleeper_ = false;
  woken_.NotifyAll();
}

}  // namespace rdmareg::client
