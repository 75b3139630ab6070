#include "client/peer/service.h"

#include <pthread.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <utility>

namespace rdmareg::client::peer {
namespace {

constexpr std::chrono::milliseconds kTick{250};
constexpr std::chrono::seconds kPatienceForThreads{1};
constexpr size_t kMaxWorkers = 8;
constexpr size_t kMaxSlowWorkers = 4;
constexpr uint32_t kQueueEntries = 4096;
constexpr uint32_t kSendEntries = 1024;
// Both ends are ours, and a receive is only ever late by the time that a daemon takes to post it.
constexpr uint32_t kRnrDelayUs = 640;
constexpr uint32_t kWithoutEnd = 7;

Status Closed() { return Fail(Reason::kUnavailable, "this client has been closed"); }

}  // namespace

// The lock

void Service::lock() {
  const std::lock_guard turn(next_);
  mutex_.lock();
}

void Service::unlock() {
  const std::vector<Job> jobs = std::exchange(after_unlock_, {});
  mutex_.unlock();
  for (const Job& job : jobs) job();
}

void Service::Unpin(Lease& lease) {
  if (!lease.TryUnpin()) AfterUnlock([&lease] { lease.Unpin(); });
}

Status Service::WaitUntil(Condition& condition, Deadline deadline,
                          const std::function<bool()>& done) {
  for (InterruptPoll interrupt; !done();) {
    if (Clock::now() >= deadline) return {Reason::kTimeout, ""};
    if (interrupt.due()) {
      RDMAREG_TRY(Unlocked([&] { return interrupt.Check(); }));
    } else if (!after_unlock_.empty()) {
      Unlocked([] {});  // Or they would run under the condition's own mutex.
    } else {
      condition.wait_until(*this, interrupt.Slice(deadline));
    }
  }
  return {};
}

// Threads

// A thread keeps the client, and so this object, alive. It takes none of the program's signals.
bool Service::Spawn(void (Service::*body)()) {
  auto main = std::make_unique<Job>([this, body, client = client_.shared_from_this()] {
    const Lock lock(*this);
    (this->*body)();
    --threads_;
    changed_.notify_all();
  });
  const auto run = [](void* job) -> void* {
    pthread_setname_np(pthread_self(), "rdmareg-peer");
    (*std::unique_ptr<Job>(static_cast<Job*>(job)))();
    return nullptr;
  };
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  pthread_t thread;
  const int error = pthread_create(&thread, nullptr, run, main.get());
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  if (error != 0) return false;
  static_cast<void>(main.release());
  pthread_detach(thread);
  ++threads_;
  return true;
}

Status Service::Start() {
  if (closed_) return Closed();
  if (const auto connection = client_.cache().connection(); connection && connection->direct()) {
    return Fail(Reason::kUnsupported, "peers need endpoints; connect without direct mode");
  }
  if (events_watch_ == nullptr) {
    RDMAREG_ASSIGN(const int wakeup, wakeup_.fd());
    RDMAREG_ASSIGN(const int events, client_.event_fd());
    RDMAREG_ASSIGN(wakeup_watch_, poller_.Add(wakeup, EPOLLIN, [this] {
      wakeup_.Clear();
      if (!members_.empty()) RequestSurvey();
    }));
    // The descriptor stays readable until the program takes its events, which it need never do.
    RDMAREG_ASSIGN(events_watch_, poller_.Add(events, EPOLLIN | EPOLLET, [this] {
      const std::shared_ptr<Connection> connection = client_.cache().connection();
      if (connection == nullptr || !host_.status.ok()) return;
      Unlocked([&] { connection->Poll(); });
      if (connection->notified() || !connection->alive()) RequestSurvey();
    }));
    client_.Observe([this] { wakeup_.Raise(); });
  }

  if (!serving_ || !host_.status.ok()) {
    const uint64_t needed = surveys_ + (surveying_ ? 2 : 1);
    RequestSurvey();
    const Status waited =
        WaitUntil(changed_, client_.NewDeadline(), [&] { return surveys_ >= needed || closed_; });
    if (waited.reason() == Reason::kTimeout) {
      return Fail(Reason::kTimeout, "the daemon did not answer in time; see `rdmaregctl status`");
    }
    RDMAREG_TRY(waited);
    RDMAREG_TRY(closed_ ? Closed() : host_.status);
  }
  serving_ = serving_ || Spawn(&Service::Serve);
  if (serving_) return {};
  return Fail(Reason::kExhausted, "cannot start a thread; raise the limit on processes");
}

void Service::Remove(const Member& member) {
  const auto found = std::ranges::find(members_, &member, &std::shared_ptr<Member>::get);
  if (found == members_.end()) return;
  Discard(*found);
  members_.erase(found);
  if (members_.empty()) wakeup_.Raise();
}

void Service::EndMembers() {
  const Lock lock(*this);
  const Deadline deadline = Clock::now() + kPatienceForSlices;
  for (const auto& member : std::vector(members_)) member->Drain(Closed(), deadline);
  closed_ = true;
  host_.status = Closed();
  for (const auto& member : std::vector(members_)) member->End(host_.status);
  changed_.notify_all();
}

void Service::AwaitThreads() {
  const Lock lock(*this);
  static_cast<void>(
      WaitUntil(changed_, Clock::now() + kPatienceForThreads, [this] { return threads_ == 0; }));
  SetQueue(nullptr);
}

void Service::Serve() {
  std::array<epoll_event, 64> events;
  for (Deadline next_tick = Clock::now() + kTick; !members_.empty();) {
    const auto ready = Unlocked([&] { return poller_.Await(events, next_tick); });
    for (const epoll_event& event : ready) poller_.Dispatch(event);
    if (Clock::now() < next_tick) continue;
    Tick();
    next_tick = Clock::now() + kTick;
  }
  serving_ = false;
}

void Service::Tick() {
  if (!host_.status.ok()) RequestSurvey();
  if (workers_ == 0 && !(jobs_.empty() && urgent_jobs_.empty())) StartWorker();
  // Polls under the lock leave the releases of dropped leases undone.
  if (queue_ != nullptr) AfterUnlock([queue = queue_] { queue->CollectAll(); });
  const Deadline now = Clock::now();
  for (const auto& member : std::vector(members_)) member->Tick(now);
}

void Service::Run(Job job, bool urgent) {
  (urgent ? urgent_jobs_ : jobs_).push_back(std::move(job));
  if (workers_ < (urgent ? kMaxWorkers : kMaxSlowWorkers)) StartWorker();
}

void Service::StartWorker() { workers_ += Spawn(&Service::Work) ? 1 : 0; }

void Service::Work() {
  while (!urgent_jobs_.empty() || (!jobs_.empty() && slow_workers_ < kMaxSlowWorkers)) {
    const size_t slow = urgent_jobs_.empty() ? 1 : 0;
    std::deque<Job>& jobs = slow != 0 ? jobs_ : urgent_jobs_;
    Job job = std::move(jobs.front());
    jobs.pop_front();
    slow_workers_ += slow;
    job();
    slow_workers_ -= slow;
    Unlocked([&] { job = nullptr; });
  }
  --workers_;
}

// The daemon

void Service::RequestSurvey() {
  survey_wanted_ = !closed_;
  if (survey_wanted_ && !std::exchange(surveying_, true)) Run([this] { Survey(); }, true);
}

void Service::Survey() {
  while (std::exchange(survey_wanted_, false) && !closed_) {
    Findings findings{.queue = queue_};
    findings.host.status = Unlocked([&] { return AskDaemon(findings); });
    if (closed_) findings = {.host = {.status = Closed()}};
    host_ = std::move(findings.host);
    SetQueue(std::move(findings.queue));
    devices_.clear();
    for (const Port& port : host_.ports) {
      const char* const device = InternDevice(port.device);
      if (devices_.empty() || devices_.back() != device) devices_.push_back(device);
    }
    ++surveys_;
    changed_.notify_all();
    for (const auto& member : std::vector(members_)) member->OnSurvey();
  }
  surveying_ = false;
}

Status Service::AskDaemon(Findings& findings) {
  // Connecting again would undo the operator's decision.
  if (const auto last = client_.cache().connection(); last != nullptr && last->revoked()) {
    return {Reason::kRevoked, last->Check().message()};
  }
  const Status reconnected = client_.Reconnect();
  const auto ask = [&]() -> Status {
    const Result<std::shared_ptr<Connection>> current = client_.connection();
    if (!current.ok()) return reconnected.ok() ? current.status() : reconnected;
    Connection& connection = **current;
    if (connection.TakeNotice() || client_.cache().Behind()) RDMAREG_TRY(client_.FetchEvents());
    if (findings.queue == nullptr || &findings.queue->connection() != &connection) {
      RDMAREG_ASSIGN(findings.queue, transfers_.CreateQueue(kQueueEntries));
    }
    RDMAREG_ASSIGN(const auto description, Describe(connection, nullptr));
    findings.host.epoch = description->epoch;
    for (const auto* device : std::span(description->devices, description->device_count)) {
      if (std::string_view(device->health) == "failed") continue;
      for (const rdmareg_port* port : std::span(device->ports, device->port_count)) {
        if (findings.host.ports.size() == kMaxPorts) break;
        findings.host.ports.push_back({device->name, port->number, port->speed_mbps,
                                       std::string_view(port->link_layer) == "ethernet",
                                       port->active != 0});
      }
    }
    return {};
  };
  const Status status = ask();
  return status.ok() || IsRefusal(status) ? status : Status(Reason::kUnavailable, status.message());
}

// Endpoints

void Service::SetQueue(std::shared_ptr<Queue> queue) {
  if (queue != queue_) {
    queue_watch_ = nullptr;
    handlers_.clear();
    Discard(std::exchange(queue_, std::move(queue)));
  }
  if (queue_ == nullptr || queue_watch_ != nullptr || !host_.status.ok()) return;
  const auto watch = [&]() -> Status {
    RDMAREG_ASSIGN(const int fd, queue_->Descriptor());
    RDMAREG_ASSIGN(queue_watch_, poller_.Add(fd, EPOLLIN, [this] { Poll(); }));
    return {};
  };
  host_.status = watch();
}

void Service::Poll() {
  std::array<rdmareg_completion, 64> completions;
  while (queue_watch_ != nullptr) {
    const Result<size_t> count = queue_->Poll(completions, Blocking::kNever);
    if (!count.ok()) {
      queue_watch_ = nullptr;
      return RequestSurvey();
    }
    for (const rdmareg_completion& completion : std::span(completions).first(*count)) {
      const auto handler = handlers_.find(completion.endpoint);
      if (handler != handlers_.end()) handler->second(completion);
    }
    if (*count < completions.size()) return;
  }
}

Result<std::shared_ptr<Endpoint>> Service::OpenEndpoint(const Port& port, const std::string& label,
                                                        CompletionHandler handler) {
  RDMAREG_TRY(host_.status);
  const rdmareg_endpoint_options options{.device = port.device.c_str(),
                                         .label = label.c_str(),
                                         .port = port.number,
                                         .rnr_delay_us = kRnrDelayUs,
                                         .send_entries = kSendEntries,
                                         .receive_entries = 2 * kMaxSlicesOnRail,
                                         .given = RDMAREG_GIVEN_RNR_RETRIES,
                                         .rnr_retries = kWithoutEnd};
  const std::shared_ptr<Queue> queue = queue_;
  Result<std::shared_ptr<Endpoint>> endpoint =
      Unlocked([&] { return transfers_.CreateEndpoint(options, nullptr, queue); });
  Discard(queue);
  if (!queue->connection().alive()) {
    if (endpoint.ok()) Discard(*endpoint);
    return Fail(Reason::kUnavailable, "the connection to the daemon has ended");
  }
  if (endpoint.ok()) handlers_[(*endpoint)->traits().id] = std::move(handler);
  return endpoint;
}

void Service::CloseEndpoint(std::shared_ptr<Endpoint> endpoint) {
  Unlocked([&] {
    while (!endpoint->ShutDown({}).ok()) WaitFor(-1, 0, Clock::now() + kTick);
  });
  // A daemon that has restarted gives out the same ids again.
  if (endpoint->queue() == queue_) {
    Poll();
    handlers_.erase(endpoint->traits().id);
  }
  Discard(std::move(endpoint));
}

Status Service::CheckEndpoint(const Endpoint& endpoint, const Port& port) const {
  RDMAREG_TRY(host_.status);
  if (endpoint.queue() != queue_) return Fail(Reason::kUnavailable, "the daemon has restarted");
  const auto active = [&](const Port& known) { return known.Is(port) && known.active; };
  if (std::ranges::any_of(host_.ports, active)) return {};
  return Fail(Reason::kDevice, "%s has gone, or its port is down", port.device.c_str());
}

}  // namespace rdmareg::client::peer
