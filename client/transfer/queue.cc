// A queue's life, and the calls that hand completions to the program.
#include "client/transfer/queue.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cerrno>
#include <cinttypes>
#include <utility>

#include "client/transfer/calls.h"

namespace rdmareg::client {
namespace {

// Lets a release find out that the operations on its lease have ended, though nobody has polled.
class ClientQueues : public Extension {
 public:
  explicit ClientQueues(Client&) {}

  void Add(const std::shared_ptr<Queue>& queue) {
    const std::lock_guard lock(mu_);
    std::erase_if(queues_, [](const auto& known) { return known.expired(); });
    queues_.push_back(queue);
  }

  void OnBusy() override {
    std::unique_lock lock(mu_);
    const std::vector<std::weak_ptr<Queue>> queues = queues_;
    lock.unlock();
    for (const auto& known : queues) {
      if (const std::shared_ptr<Queue> queue = known.lock()) queue->Reap();
    }
  }

 private:
  std::mutex mu_;
  std::vector<std::weak_ptr<Queue>> queues_;
};

Rdmareg__V1__CloseQueueRequest CloseRequest(uint64_t id) {
  Rdmareg__V1__CloseQueueRequest request = RDMAREG__V1__CLOSE_QUEUE_REQUEST__INIT;
  request.id = id;
  return request;
}

PrivateFd NewEventFd() {
  return PrivateFd::Open([] { return eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK); });
}

void Clear(const PrivateFd& event) {
  eventfd_t ignored = 0;
  eventfd_read(event.get(), &ignored);
}

}  // namespace

Result<std::shared_ptr<Queue>> Queue::Create(Client& client, uint32_t entries) {
  RDMAREG_ASSIGN(const std::shared_ptr<Connection> connection, client.connection());
  Rdmareg__V1__CreateQueueRequest request = RDMAREG__V1__CREATE_QUEUE_REQUEST__INIT;
  request.entries = entries;
  const auto undo = [](Connection& late, const Rdmareg__V1__CreateQueueResponse& reply) {
    late.DropDescriptor(reply.descriptor_id);
    late.DropDescriptor(reply.descriptor_id + 1);
    late.Post(kCloseQueue.path, CloseRequest(reply.id).base);
  };
  RDMAREG_ASSIGN(const auto reply, connection->Call(kCreateQueue, request.base, {.late = undo}));
  auto queue = std::make_shared<Queue>(connection, reply->id);
  RDMAREG_TRY(queue->Open(reply->descriptor_id));
  client.extension<ClientQueues>().Add(queue);
  return queue;
}

Queue::Queue(std::shared_ptr<Connection> connection, uint64_t id)
    : connection_(std::move(connection)), id_(id) {}

Queue::~Queue() { static_cast<void>(connection_->Call(kCloseQueue, CloseRequest(id_).base)); }

Status Queue::Open(uint64_t descriptor_id) {
  RDMAREG_ASSIGN(shared_, SharedRing::Take(*connection_, descriptor_id));
  const uint32_t entries = header().entries;
  if (header().version != proto::kRingVersion || !std::has_single_bit(entries) ||
      shared_.memory.size() < proto::QueueRingBytes(entries)) {
    return BadRing();
  }
  entries_ = entries;
  poke_ = NewEventFd();
  return poke_ ? Status() : FailErrno(errno, "cannot make a queue's eventfd");
}

Deadline Queue::DeadlineIn(uint32_t milliseconds) const {
  return milliseconds == 0 ? connection_->NewDeadline()
                           : Clock::now() + std::chrono::milliseconds(milliseconds);
}

void Queue::Lock::Unlock() {
  if (!lock_.owns_lock()) return;
  const std::vector<Lease*> releases = std::exchange(queue_.releases_, {});
  lock_.unlock();
  for (Lease* lease : releases) lease->Unpin();
}

Result<size_t> Queue::Poll(std::span<rdmareg_completion> out) {
  Lock lock(*this);
  Collect(nullptr);
  if (ready_.empty() && watched_) {
    Clear(has_ready_);
    if (!sleeper_) Arm();
    Sweep();
  }
  return Hand(lock, out);
}

Result<size_t> Queue::Wait(std::span<rdmareg_completion> out, Deadline deadline) {
  Lock lock(*this);
  if (!WaitUntil(lock, nullptr, deadline, [this] { return !ready_.empty() || !ended_.ok(); })) {
    return Fail(Reason::kTimeout, "no operation completed in time; they are still under way");
  }
  return Hand(lock, out);
}

Result<size_t> Queue::Hand(Lock& lock, std::span<rdmareg_completion> out) {
  if (ready_.empty() && !ended_.ok()) return ended_;
  const size_t count = std::min(out.size(), ready_.size());
  std::vector<std::pair<size_t, Finisher>> finishers;
  for (size_t i = 0; i < count; ++i, ready_.pop_front()) {
    out[i] = ready_.front().completion;
    if (ready_.front().finisher) finishers.emplace_back(i, std::move(ready_.front().finisher));
  }
  lock.Unlock();
  for (const auto& [index, finisher] : finishers) finisher(out[index]);
  return count;
}

Result<rdmareg_completion> Queue::Await(Rings& rings, uint64_t tag, Deadline deadline) {
  const auto coming = [tag](const Lane& lane) {
    return std::ranges::any_of(
        lane.pending, [tag](const Pending& next) { return next.tag == tag && !next.outcome; });
  };
  Lock lock(*this);
  auto found = ready_.end();
  if (!WaitUntil(lock, &rings, deadline, [&] {
        found = std::ranges::find_if(ready_, [&](const Ready& ready) {
          return ready.completion.tag == tag && ready.completion.endpoint == rings.endpoint;
        });
        return found != ready_.end() || !(coming(rings.send) || coming(rings.receive));
      })) {
    return Fail(Reason::kTimeout, "the operation did not complete in time; it is still under way");
  }
  if (found == ready_.end()) {
    return Fail(Reason::kNotFound,
                "no completion with tag %" PRIu64
                " is to come; it has been taken, or the operation was unsignalled",
                tag);
  }
  Ready ready = std::move(*found);
  ready_.erase(found);
  lock.Unlock();
  if (ready.finisher) ready.finisher(ready.completion);
  return ready.completion;
}

Result<int> Queue::Descriptor() {
  const Lock lock(*this);
  if (watched_) return watched_.get();
  has_ready_ = NewEventFd();
  PrivateFd epoll = PrivateFd::Open([] { return epoll_create1(EPOLL_CLOEXEC); });
  for (const int fd : {has_ready_.get(), shared_.signal.get()}) {
    epoll_event event = {.events = EPOLLIN};
    if (!epoll || fd < 0 || epoll_ctl(epoll.get(), EPOLL_CTL_ADD, fd, &event) != 0) {
      return FailErrno(errno, "cannot make the queue's descriptor");
    }
  }
  watched_ = std::move(epoll);
  if (!sleeper_) Arm();
  Collect(nullptr);
  if (!ready_.empty()) eventfd_write(has_ready_.get(), 1);
  return watched_.get();
}

void Queue::Reap() {
  const Lock lock(*this);
  Sweep();
}

Status Queue::Join(Rings& rings) {
  RDMAREG_TRY(ended_);
  members_[rings.endpoint] = &rings;
  return {};
}

void Queue::Deliver(const rdmareg_completion& completion, Finisher finisher) {
  if (watched_ && ready_.empty()) eventfd_write(has_ready_.get(), 1);
  ready_.push_back({completion, std::move(finisher)});
}

void Queue::Poke() {
  if (sleeper_) eventfd_write(poke_.get(), 1);
}

// From here on, whatever the daemon does makes the socket readable.
void Queue::Arm() {
  std::array<char, 64> bytes;
  if (recv(shared_.signal.get(), bytes.data(), bytes.size(), MSG_DONTWAIT) == 0) {
    // The kernel may close a dead daemon's sockets before it marks the status page.
    Status why = connection_->Check();
    why.Update(Fail(Reason::kUnavailable, "the daemon has gone; reconnect and make new endpoints"));
    EndAll(why);
  }
  header().waiting.store(1, std::memory_order_relaxed);
  std::atomic_thread_fence(std::memory_order_seq_cst);
}

void Queue::Sleep(Lock& lock, Deadline deadline) {
  if (sleeper_) {
    woken_.wait_until(lock.lock_, deadline);
    return;
  }
  sleeper_ = true;
  lock.lock_.unlock();
  std::array<pollfd, 2> fds = {{{shared_.signal.get(), POLLIN}, {poke_.get(), POLLIN}}};
  const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now());
  poll(fds.data(), fds.size(), static_cast<int>(std::clamp<int64_t>(left.count(), 0, INT32_MAX)));
  lock.lock_.lock();
  if (fds[1].revents != 0) Clear(poke_);
  sleeper_ = false;
  woken_.notify_all();
}

}  // namespace rdmareg::client
