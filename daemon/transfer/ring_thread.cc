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

namespace rdmareg {
namespace {

// A task sleeps after this many polls without work, or sooner if the whole thread has none.
constexpr uint32_t kIdlePollsBeforeSleep = Spinner::kSteps;
// While some tasks are busy, the others' descriptors are looked at after this much work.
constexpr uint32_t kWorkBetweenEpolls = 512;

absl::Status CannotServe(int error) {
  return SystemError(Reason::kExhausted, error, "cannot serve the endpoint's rings");
}

}  // namespace

struct RingThread::Command {
  absl::FunctionRef<void()> action;
  absl::Notification done;
};

absl::StatusOr<std::shared_ptr<RingThread>> RingThread::Start() {
  UniqueFd epoll(epoll_create1(EPOLL_CLOEXEC));
  if (!epoll) return CannotServe(errno);
  UniqueFd signal(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
  epoll_event event = {.events = EPOLLIN | EPOLLET, .data = {.ptr = nullptr}};
  if (!signal || epoll_ctl(epoll.get(), EPOLL_CTL_ADD, signal.get(), &event) != 0) {
    return CannotServe(errno);
  }
  try {
    return std::make_shared<RingThread>(std::move(epoll), std::move(signal));
  } catch (const std::system_error& error) {
    return CannotServe(error.code().value());
  }
}

RingThread::RingThread(UniqueFd epoll, UniqueFd command_signal)
    : epoll_(std::move(epoll)),
      command_signal_(std::move(command_signal)),
      thread_([this] { Run(); }) {}

RingThread::~RingThread() {
  Call([this] { stopping_ = true; });
  thread_.join();
}

absl::Status RingThread::Add(Task& task, uint64_t client) {
  absl::Status status;
  Call([&] {
    Entry& entry = entries_[&task] = {.task = &task, .client = client};
    for (const int fd : task.descriptors()) {
      epoll_event event = {.events = EPOLLIN | EPOLLET, .data = {.ptr = &entry}};
      if (epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, fd, &event) != 0) {
        status = CannotServe(errno);
        Unwatch(task);
        entries_.erase(&task);
        return;
      }
    }
    Wake(entry);
  });
  return status;
}

void RingThread::Remove(Task& task) {
  Call([&] {
    Unschedule(entries_.at(&task));
    Unwatch(task);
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
  Spinner spinner;
  uint32_t work_since_epoll = 0;
  while (!stopping_) {
    const uint32_t work = Round(spinner.exhausted() ? 0 : kIdlePollsBeforeSleep);
    if (work > 0 || busy_.empty()) {
      spinner = {};
    } else if (!spinner.exhausted()) {
      spinner.Step();
    }
    work_since_epoll += work + (spinner.yielding() ? kWorkBetweenEpolls / 4 : 1);
    if (busy_.empty() || (asleep_ > 0 && work_since_epoll >= kWorkBetweenEpolls)) {
      WakeSignalled(busy_.empty() && !has_commands_ ? -1 : 0);
      work_since_epoll = 0;
    }
    if (has_commands_.load(std::memory_order_relaxed)) RunCommands();
  }
}

uint32_t RingThread::Round(uint32_t idle_limit) {
  uint32_t total = 0;
  for (auto client = busy_.begin(); client != busy_.end();) {
    std::list<Entry*>& awake = client->awake;
    Entry& entry = *awake.front();
    uint32_t work = entry.task->Poll();
    bool sleeps = false;
    if (work == 0 && ++entry.idle_polls >= idle_limit) {
      // Work that came just before Sleep() signals nothing, so look once more.
      entry.task->Sleep();
      work = entry.task->Poll();
      sleeps = work == 0;
      if (!sleeps) entry.task->Wake();
    }
    if (work > 0) entry.idle_polls = 0;
    total += work;

    if (sleeps) {
      entry.state = State::kAsleep;
      ++asleep_;
      awake.pop_front();
    } else {
      awake.splice(awake.end(), awake, awake.begin());
    }
    client = awake.empty() ? busy_.erase(client) : std::next(client);
  }
  return total;
}

void RingThread::WakeSignalled(int timeout_ms) {
  std::array<epoll_event, 64> events;
  const int count = epoll_wait(epoll_.get(), events.data(), events.size(), timeout_ms);
  for (int i = 0; i < count; ++i) {
    auto* const entry = static_cast<Entry*>(events[i].data.ptr);
    if (entry != nullptr && entry->state == State::kAsleep) {
      --asleep_;
      Wake(*entry);
    }
  }
}

void RingThread::Wake(Entry& entry) {
  auto client = std::ranges::find(busy_, entry.client, &BusyClient::id);
  if (client == busy_.end()) client = busy_.insert(busy_.end(), {.id = entry.client});
  client->awake.push_back(&entry);
  entry.state = State::kAwake;
  entry.idle_polls = 0;
  entry.task->Wake();
}

void RingThread::Unschedule(Entry& entry) {
  if (entry.state == State::kAsleep) --asleep_;
  if (entry.state == State::kAwake) {
    const auto client = std::ranges::find(busy_, entry.client, &BusyClient::id);
    client->awake.remove(&entry);
    if (client->awake.empty()) busy_.erase(client);
  }
  entry.state = State::kPaused;
}

// Closing would not do: epoll watches a file until its last descriptor, the client's too, is gone.
void RingThread::Unwatch(const Task& task) {
  for (const int fd : task.descriptors()) epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, fd, nullptr);
}

RingThreads::RingThreads()
    : threads_(std::clamp(std::thread::hardware_concurrency() / 8, 1U, 8U)) {}

absl::StatusOr<std::shared_ptr<RingThread>> RingThreads::Acquire() {
  const absl::MutexLock lock(&mu_);
  std::weak_ptr<RingThread>& least =
      *std::ranges::min_element(threads_, {}, &std::weak_ptr<RingThread>::use_count);
  std::shared_ptr<RingThread> thread = least.lock();
  if (thread == nullptr) {
    ASSIGN_OR_RETURN(thread, RingThread::Start());
    least = thread;
  }
  return thread;
}

}  // namespace rdmareg
