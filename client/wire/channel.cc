#include "client/wire/channel.h"

#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <utility>

#include "client/wire/dial.h"
#include "proto/frames.h"

namespace rdmareg::client {
namespace {

constexpr size_t kInputBytes = 32 << 10;

// From the first share of its stream ids on, a connection is replaced when it happens to be idle.
// From the second on, new calls wait for the open ones, so that it does become idle.
constexpr double kRedialWhenIdle = 0.5;
constexpr double kRedialNow = 0.75;

// The undoing of an interrupted call has to wait for the program's next call, so a call that the
// daemon is merely working on is left to finish.
constexpr std::chrono::seconds kUninterrupted{1};

// Starts HTTP/2 on a new socket and waits for the daemon's settings, which show that it has
// accepted the connection.
bool Accepted(const PrivateFd& socket, GrpcSession& session, Deadline deadline) {
  std::string preface;
  char first = 0;
  return session.Produce(preface).ok() &&
         send(socket.get(), preface.data(), preface.size(), MSG_NOSIGNAL) == std::ssize(preface) &&
         WaitFor(socket.get(), POLLIN, deadline) == POLLIN &&
         recv(socket.get(), &first, 1, MSG_PEEK) == 1;
}

}  // namespace

Channel::Channel(PrivateFd socket, Settings settings, EventNotifier& notifier)
    : settings_(std::move(settings)),
      notifier_(notifier),
      input_(kInputBytes),
      socket_(std::move(socket)),
      session_(std::make_unique<GrpcSession>(settings_.token, settings_.first_stream_id)),
      credit_(settings_.window) {
  const MutexLock lock(mutex_);
  Flush();  // The daemon does not wait long for a connection to say something.
}

Channel::Outcome Channel::Call(Rpc rpc, Deadline deadline) {
  const auto call = std::make_shared<Pending>(Pending{.rpc = std::move(rpc)});
  const MutexLock lock(mutex_);
  RDMAREG_TRY(Await(deadline, [&] { return mutex_.AssertHeld(), Admits(call->rpc); }));
  if (session_->ids_used() > kRedialWhenIdle && idle()) Redial(deadline);
  credit_ -= call->rpc.credit;

  if (call->rpc.prepare) {
    ++preparing_;
    const Status prepared = WithoutLock(mutex_, call->rpc.prepare);
    --preparing_;
    if (!prepared.ok()) {
      credit_ += call->rpc.credit;
      progress_.NotifyAll();
      return prepared;
    }
  }

  Start(call);
  const Status waited = Await(deadline, [&] { return call->outcome.has_value(); });
  if (waited.ok()) return std::move(*call->outcome);
  Abandon(*call);
  return waited;
}

void Channel::Post(const char* path, std::string body) {
  const auto call =
      std::make_shared<Pending>(Pending{.rpc = {.path = path, .body = std::move(body)}});
  const MutexLock lock(mutex_);
  Abandon(*call);
  Start(call);
}

Status Channel::AwaitAbandonedReleases(Deadline deadline) {
  const MutexLock lock(mutex_);
  return Await(deadline, [&] { return mutex_.AssertHeld(), abandoned_releases_ == 0; });
}

void Channel::Poll() {
  const MutexLock lock(mutex_);
  if (abandoned_ > 0 && !reading_ && health_.ok()) Read(Deadline());
  RunLateHandlers();
}

Status Channel::health() {
  const MutexLock lock(mutex_);
  return health_;
}

void Channel::Shutdown() {
  const MutexLock lock(mutex_);
  Break(DaemonClosed());
}

bool Channel::Admits(const Rpc& rpc) const {
  return health_.ok() && !redialling_ && credit_ >= rpc.credit &&
         session_->open_calls() + preparing_ < proto::kMaxConcurrentCalls &&
         !(rpc.ordered && abandoned_ordered_ > 0) &&
         (session_->ids_used() < kRedialNow || idle() || Clock::now() < next_redial_);
}

bool Channel::idle() const { return session_->open_calls() + preparing_ == 0 && !reading_; }

void Channel::Redial(Deadline deadline) {
  if (Clock::now() < next_redial_) return;
  auto session = std::make_unique<GrpcSession>(settings_.token, settings_.first_stream_id);
  redialling_ = true;
  PrivateFd socket = WithoutLock(mutex_, [&] {
    deadline = std::min(deadline, Clock::now() + kUninterrupted);
    Result<PrivateFd> dialled = Dial(settings_.directory, "rpc.sock", SOCK_STREAM, deadline);
    return dialled.ok() && Accepted(*dialled, *session, deadline) ? std::move(*dialled)
                                                                  : PrivateFd();
  });
  redialling_ = false;
  progress_.NotifyAll();
  if (!socket) {
    next_redial_ = Clock::now() + std::chrono::minutes(1);
  } else if (health_.ok() && idle()) {
    socket_ = std::move(socket);
    session_ = std::move(session);
    output_.clear();
  }
}

void Channel::Start(const std::shared_ptr<Pending>& call) {
  if (!health_.ok()) return;
  Break(session_->Start(call->rpc.path, std::move(call->rpc.body), [this, call](Outcome outcome) {
    mutex_.AssertHeld();
    Finish(call, std::move(outcome));
  }));
  Flush();
}

void Channel::Finish(const std::shared_ptr<Pending>& call, Outcome outcome) {
  call->outcome.emplace(std::move(outcome));
  credit_ += call->rpc.credit;
  if (call->abandoned) {
    late_.push_back(call);
    abandoned_releases_ -= call->rpc.releases;
    if (--abandoned_ == 0) notifier_.Unwatch(socket_.get());
  }
}

void Channel::Abandon(Pending& call) {
  if (!health_.ok()) return;
  call.abandoned = true;
  abandoned_ordered_ += call.rpc.ordered;
  abandoned_releases_ += call.rpc.releases;
  // No thread waits for this reply, so its arrival must bring the program to process_events.
  if (abandoned_++ == 0) notifier_.Watch(socket_.get());
}

Status Channel::Await(Deadline deadline, const std::function<bool()>& done) {
  // Room on the socket, and room that another caller hands back, wake no reader.
  constexpr auto kPollPeriod = std::chrono::milliseconds(5);
  InterruptPoll interrupt(kUninterrupted);
  Status given_up;
  for (;;) {
    RunLateHandlers();
    if (done()) return {};
    RDMAREG_TRY(health_);
    RDMAREG_TRY(given_up);
    Deadline until = interrupt.Slice(deadline);
    if (!output_.empty() || preparing_ > 0 || abandoned_ordered_ > 0) {
      until = std::min(until, Clock::now() + kPollPeriod);
    }
    if (reading_ || redialling_) {
      progress_.WaitUntil(mutex_, until);
      Flush();
    } else {
      Read(until);
    }
    if (Clock::now() >= deadline) {
      given_up = DeadlinePassed();
    } else if (interrupt.due()) {
      given_up = WithoutLock(mutex_, [&] { return interrupt.Check(); });
    }
  }
}

void Channel::Read(Deadline deadline) {
  const int socket = socket_.get();
  const int events = POLLIN | (output_.empty() ? 0 : POLLOUT);
  ssize_t size = -1;
  int error = EAGAIN;
  reading_ = true;
  WithoutLock(mutex_, [&] {
    if ((WaitFor(socket, events, deadline) & ~POLLOUT) == 0) return;
    size = recv(socket, input_.data(), input_.size(), 0);
    error = errno;
  });
  reading_ = false;
  if (size > 0 && health_.ok()) {
    Break(session_->Receive(std::span(input_).first(size)));
  } else if (size == 0 || error != EAGAIN) {
    Break(DaemonClosed());
  }
  Flush();
  progress_.NotifyAll();
}

void Channel::RunLateHandlers() {
  while (!late_.empty()) {
    const std::shared_ptr<Pending> call = std::move(late_.back());
    late_.pop_back();
    if (call->outcome->ok() && call->rpc.late) {
      WithoutLock(mutex_, [&] { call->rpc.late(**call->outcome); });
    }
    abandoned_ordered_ -= call->rpc.ordered;
  }
}

void Channel::Flush() {
  if (health_.ok()) Break(session_->Produce(output_));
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
  notifier_.Unwatch(socket_.get());
  shutdown(socket_.get(), SHUT_RDWR);  // Wakes the reader.
  progress_.NotifyAll();
}

}  // namespace rdmareg::client
