#include "client/wire/channel.h"

#include <sys/socket.h>

#include <cerrno>
#include <utility>

#include "client/wire/dial.h"
#include "proto/frames.h"

namespace rdmareg::client {
namespace {

constexpr size_t kInputBytes = 32 << 10;

// Lets go of a lock for a scope.
class Unlocked {
 public:
  explicit Unlocked(std::unique_lock<std::mutex>& lock) : lock_(lock) { lock_.unlock(); }
  Unlocked(const Unlocked&) = delete;
  Unlocked& operator=(const Unlocked&) = delete;
  ~Unlocked() { lock_.lock(); }

 private:
  std::unique_lock<std::mutex>& lock_;
};

}  // namespace

Channel::Channel(PrivateFd socket, std::string token, size_t window, Doorbell& doorbell)
    : socket_(std::move(socket)),
      doorbell_(doorbell),
      input_(kInputBytes),
      session_(std::move(token)),
      credit_(window) {
  Flush();  // The daemon does not wait long for a connection to say something.
}

Channel::Outcome Channel::Call(Request request, Deadline deadline) {
  const auto call = std::make_shared<Pending>(Pending{.request = std::move(request)});
  const size_t credit = call->request.credit;
  Lock lock(mutex_);
  RDMAREG_TRY(Await(lock, deadline, [&] {
    return health_.ok() && credit_ >= credit &&
           session_.open_calls() + preparing_ < proto::kMaxConcurrentCalls &&
           !(call->request.ordered && abandoned_ordered_ > 0);
  }));
  credit_ -= credit;

  if (call->request.prepare) {
    ++preparing_;
    const Status prepared = (Unlocked(lock), call->request.prepare());
    --preparing_;
    if (!prepared.ok()) {
      credit_ += credit;
      progress_.notify_all();
      return prepared;
    }
  }

  Start(call);
  const Status waited = Await(lock, deadline, [&] { return call->outcome.has_value(); });
  if (waited.ok()) return std::move(*call->outcome);
  Abandon(*call);
  return waited;
}

void Channel::Post(const char* path, std::string body) {
  const auto call =
      std::make_shared<Pending>(Pending{.request = {.path = path, .body = std::move(body)}});
  const Lock lock(mutex_);
  Abandon(*call);
  Start(call);
}

void Channel::Poll() {
  Lock lock(mutex_);
  if (abandoned_ > 0 && !reading_ && health_.ok()) Read(lock, Deadline());
  RunLateHandlers(lock);
}

Status Channel::health() {
  const Lock lock(mutex_);
  return health_;
}

void Channel::Shutdown() {
  const Lock lock(mutex_);
  Break(DaemonClosed());
}

void Channel::Start(const std::shared_ptr<Pending>& call) {
  if (!health_.ok()) return;
  Break(session_.Start(call->request.path, std::move(call->request.body),
                       [this, call](Outcome outcome) { Finish(call, std::move(outcome)); }));
  Flush();
}

void Channel::Finish(const std::shared_ptr<Pending>& call, Outcome outcome) {
  call->outcome.emplace(std::move(outcome));
  credit_ += call->request.credit;
  if (call->abandoned) {
    late_.push_back(call);
    if (--abandoned_ == 0) doorbell_.Unwatch(socket_.get());
  }
}

void Channel::Abandon(Pending& call) {
  if (!health_.ok()) return;
  call.abandoned = true;
  abandoned_ordered_ += call.request.ordered;
  // No thread waits for this reply, so its arrival must bring the program to process_events.
  if (abandoned_++ == 0) doorbell_.Watch(socket_.get());
}

Status Channel::Await(Lock& lock, Deadline deadline, const std::function<bool()>& done) {
  // Room on the socket, and room that another caller hands back, wake no reader.
  constexpr auto kGlance = std::chrono::milliseconds(5);
  for (bool expired = false;; expired = Clock::now() >= deadline) {
    RunLateHandlers(lock);
    if (done()) return {};
    RDMAREG_TRY(health_);
    if (expired) return DeadlinePassed();
    const bool glance = !output_.empty() || preparing_ > 0 || abandoned_ordered_ > 0;
    const Deadline until = glance ? std::min(deadline, Clock::now() + kGlance) : deadline;
    if (reading_) {
      progress_.wait_until(lock, until);
      Flush();
    } else {
      Read(lock, until);
    }
  }
}

void Channel::Read(Lock& lock, Deadline deadline) {
  const int events = POLLIN | (output_.empty() ? 0 : POLLOUT);
  ssize_t size = -1;
  int error = EAGAIN;
  reading_ = true;
  {
    const Unlocked unlocked(lock);
    if ((WaitFor(socket_.get(), events, deadline) & ~POLLOUT) != 0) {
      size = recv(socket_.get(), input_.data(), input_.size(), 0);
      error = errno;
    }
  }
  reading_ = false;
  if (size > 0 && health_.ok()) {
    Break(session_.Receive(std::span(input_).first(size)));
  } else if (size == 0 || error != EAGAIN) {
    Break(DaemonClosed());
  }
  Flush();
  progress_.notify_all();
}

void Channel::RunLateHandlers(Lock& lock) {
  while (!late_.empty()) {
    const std::shared_ptr<Pending> call = std::move(late_.back());
    late_.pop_back();
    if (call->outcome->ok() && call->request.late) {
      const Unlocked unlocked(lock);
      call->request.late(**call->outcome);
    }
    abandoned_ordered_ -= call->request.ordered;
  }
}

void Channel::Flush() {
  if (health_.ok()) Break(session_.Produce(output_));
  if (!health_.ok() || output_.empty()) return;
  const ssize_t sent = send(socket_.get(), output_.data(), output_.size(), MSG_NOSIGNAL);
  if (sent >= 0) {
    output_.erase(0, sent);
  } else if (errno != EAGAIN) {
    Break(DaemonClosed());
  }
}

void Channel::Break(const Status& why) {
  if (why.ok() || !health_.ok()) return;
  health_ = why;
  doorbell_.Unwatch(socket_.get());
  shutdown(socket_.get(), SHUT_RDWR);  // Wakes the reader.
  progress_.notify_all();
}

}  // namespace rdmareg::client
