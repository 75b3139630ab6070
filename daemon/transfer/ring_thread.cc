#include "daemon/transfer/ring_thread.h"

#include <pthread.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>
#include <utility>

#include "absl/synchronization/notification.h"
#include "base/spin.h"
#include "daemon/support/error.h"
#include "daemon/support/log.h"
#include "daemon/transfer/affinity.h"

namespace rdmareg {
namespace {

// A task sleeps after this many rounds without work, or sooner if the whole thread has none. They
// are the thread's rounds and not the task's polls, so that many idle tasks go as soon as one does.
constexpr uint32_t kIdleRoundsBeforeSleep = Spinner::kSteps;
// While some tasks are busy, the others' descriptors are looked at after this many idle rounds, or
// after work that takes about as long.
constexpr uint32_t kRoundsBetweenEpolls = 512;
constexpr uint32_t kRoundsPerWork = 8;

absl::Status CannotServe(int error) {
  return SystemError(Reason::kExhausted, error, "cannot serve the endpoint's rings");
}

Arbiter ArbiterFor(const Device& device) {
  uint32_t speed_mbps = 0;
  for (const Port& port : device.ports()) speed_mbps = std::max(speed_mbps, port.speed_mbps);
  // These two report the speed of the interface under them, and reach a small part of it.
  const std::string& provider = device.caps().provider;
  return {speed_mbps, /*paced=*/provider != "rxe" && provider != "siw"};
}

}  // namespace

struct RingThread::Command {
  absl::FunctionRef<void()> action;
  absl::Notification done;
};

absl::StatusOr<std::shared_ptr<RingThread>> RingThread::Start(int numa_node) {
  UniqueFd epoll(epoll_create1(EPOLL_CLOEXEC));
  if (!epoll) return CannotServe(errno);
  UniqueFd signal(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
  epoll_event event = {.events = EPOLLIN | EPOLLET, .data = {.ptr = nullptr}};
  if (!signal || epoll_ctl(epoll.get(), EPOLL_CTL_ADD, signal.get(), &event) != 0) {
    return CannotServe(errno);
  }
  try {
    return std::make_shared<RingThread>(std::move(epoll), std::move(signal), numa_node);
  } catch (const std::system_error& error) {
    return CannotServe(error.code().value());
  }
}

RingThread::RingThread(UniqueFd epoll, UniqueFd command_signal, int numa_node)
    : epoll_(std::move(epoll)),
      command_signal_(std::move(command_signal)),
      numa_node_(numa_node),
      thread_([this] { Run(); }) {}

RingThread::~RingThread() {
  Call([this] { stopping_ = true; });
  thread_.join();
}

absl::Status RingThread::Add(Task& task, const Device& device, Tenant& tenant,
                             TrafficStats& client) {
  absl::Status status;
  Call([&] {
    Entry& entry = entries_[&task];
    for (const int fd : task.descriptors()) {
      epoll_event event = {.events = EPOLLIN | EPOLLET, .data = {.ptr = &entry}};
      if (epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, fd, &event) != 0) {
        status = CannotServe(errno);
        Unwatch(task);
        entries_.erase(&task);
        return;
      }
    }
    entry.task = &task;
    entry.tenant = &tenant;
    entry.nic = arbiters_.try_emplace(&device, ArbiterFor(device)).first;
    entry.nic->second.Add(entry, tenant, client);
    Wake(entry);
  });
  return status;
}

void RingThread::Remove(Task& task) {
  Call([&] {
    Entry& entry = entries_.at(&task);
    Unschedule(entry);
    Unwatch(task);
    entry.nic->second.Remove(entry);
    if (entry.nic->second.empty()) arbiters_.erase(entry.nic);
    entries_.erase(&task);
  });
}

void RingThread::Pause(Task& task) {
  Call([&] { Unschedule(entries_.at(&task)); });
}

void RingThread::Resume(Task& task) {
  Call([&] { Wake(entries_.at(&task)); });
}

void RingThread::Call(absl::FunctionRef<void()> action) {
  Command command{action};
  {
    const absl::MutexLock lock(&mu_);
    commands_.push_back(&command);
    has_commands_ = true;
  }
  eventfd_write(command_signal_.get(), 1);
  command.done.WaitForNotification();
}

void RingThread::RunCommands() {
  std::vector<Command*> all;
  {
    const absl::MutexLock lock(&mu_);
    all.swap(commands_);
    has_commands_ = false;
  }
  for (Command* command : all) {
    command->action();
    command->done.Notify();
  }
}

void RingThread::Run() {
  pthread_setname_np(pthread_self(), "rdmareg-ring");
  if (const absl::Status moved = numa_node_ < 0 ? absl::OkStatus() : MoveToNumaNode(numa_node_);
      !moved.ok()) {
    static std::atomic_flag warned;  // Threads come and go with their endpoints.
    Log(warned.test_and_set() ? Severity::kDebug : Severity::kWarning,
        "a ring thread may run far from its NIC: %s", moved.message());
  }
  Spinner spinner;
  uint64_t since_epoll = 0;
  for (; !stopping_; ++round_) {
    uint64_t work = LookAtTasks(spinner.exhausted() ? 0 : kIdleRoundsBeforeSleep);
    work += GiveTurns();
    if (work > 0 || busy_.empty()) {
      spinner = {};
    } else if (!spinner.exhausted()) {
      spinner.Step();
    }
    since_epoll += work * kRoundsPerWork + (spinner.yielding() ? kRoundsBetweenEpolls / 4 : 1);
    if (busy_.empty() || (asleep_ > 0 && since_epoll >= kRoundsBetweenEpolls)) {
      WakeSignalled(busy_.empty() && !has_commands_ ? SleepMilliseconds() : 0);
      since_epoll = 0;
    }
    if (has_commands_.load(std::memory_order_relaxed)) RunCommands();
  }
}

uint64_t RingThread::LookAtTasks(uint32_t idle_limit) {
  uint64_t total = 0;
  for (auto tenant = busy_.begin(); tenant != busy_.end();) {
    std::list<Entry*>& awake = tenant->awake;
    Entry& entry = *awake.front();
    Task::Progress progress = entry.task->Poll({});
    bool sleeps = false;
    if (progress.work == 0 && round_ - entry.last_work >= idle_limit) {
      // Work that came just before Sleep() signals nothing, so look once more.
      entry.task->Sleep();
      progress = entry.task->Poll({});
      sleeps = progress.work == 0;
      if (!sleeps) entry.task->Wake();
    }
    total += Record(entry, progress);

    // One that waits for its turn sleeps too, and is woken for it.
    if (sleeps) {
      entry.state = State::kAsleep;
      ++asleep_;
      awake.pop_front();
    } else {
      awake.splice(awake.end(), awake, awake.begin());
    }
    tenant = awake.empty() ? busy_.erase(tenant) : std::next(tenant);
  }
  return total;
}

uint64_t RingThread::GiveTurns() {
  uint64_t total = 0;
  for (auto& [device, arbiter] : arbiters_) {
    if (!arbiter.has_ready()) continue;
    const SteadyTime now = std::chrono::steady_clock::now();
    const std::optional<Arbiter::Turn> turn = arbiter.Next(now);
    if (!turn) continue;
    auto& entry = static_cast<Entry&>(turn->flow);
    if (entry.state == State::kAsleep) Wake(entry);
    const Task::Progress progress = entry.task->Poll(turn->grant);
    arbiter.Charge(entry, progress.bytes, progress.cost, now);
    total += Record(entry, progress);
  }
  return total;
}

uint64_t RingThread::Record(Entry& entry, const Task::Progress& progress) {
  entry.nic->second.Update(entry, progress.ready, progress.on_nic);
  if (progress.work > 0) entry.last_work = round_;
  return progress.work + progress.bytes / kLeastMessageCost;
}

// Until an arbiter may have a turn to give, or -1 if nothing waits for one.
int RingThread::SleepMilliseconds() const {
  SteadyTime until = SteadyTime::max();
  for (const auto& [device, arbiter] : arbiters_) {
    if (arbiter.has_ready()) until = std::min(until, arbiter.retry_time());
  }
  if (until == SteadyTime::max()) return -1;
  const auto left = until - std::chrono::steady_clock::now();
  return std::max(static_cast<int>(std::chrono::ceil<std::chrono::milliseconds>(left).count()), 0);
}

void RingThread::WakeSignalled(int timeout_ms) {
  std::array<epoll_event, 64> events;
  const int count = epoll_wait(epoll_.get(), events.data(), events.size(), timeout_ms);
  for (int i = 0; i < count; ++i) {
    auto* const entry = static_cast<Entry*>(events[i].data.ptr);
    if (entry != nullptr && entry->state == State::kAsleep) Wake(*entry);
  }
}

void RingThread::Wake(Entry& entry) {
  if (entry.state == State::kAsleep) --asleep_;
  auto tenant = std::ranges::find(busy_, entry.tenant, &BusyTenant::tenant);
  if (tenant == busy_.end()) tenant = busy_.insert(busy_.end(), {.tenant = entry.tenant});
  tenant->awake.push_back(&entry);
  entry.state = State::kAwake;
  entry.last_work = round_;
  entry.task->Wake();
}

void RingThread::Unschedule(Entry& entry) {
  entry.nic->second.Update(entry, /*ready=*/false, /*on_nic=*/0);
  if (entry.state == State::kAsleep) --asleep_;
  if (entry.state == State::kAwake) {
    const auto tenant = std::ranges::find(busy_, entry.tenant, &BusyTenant::tenant);
    tenant->awake.remove(&entry);
    if (tenant->awake.empty()) busy_.erase(tenant);
  }
  entry.state = State::kPaused;
}

// Closing would not do: epoll watches a file until its last descriptor, the client's too, is gone.
void RingThread::Unwatch(const Task& task) {
  for (const int fd : task.descriptors()) epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, fd, nullptr);
}

}  // namespace rdmareg
