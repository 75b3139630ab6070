#include "daemon/io/event_loop.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <cerrno>

#include "absl/cleanup/cleanup.h"
#include "absl/synchronization/notification.h"
#include "daemon/support/error.h"

namespace rdmareg {
namespace {

class TaskWatcher : public EventLoop::Watcher {
 public:
  explicit TaskWatcher(EventLoop::Task task) : task_(std::move(task)) {}
  void OnReady(uint32_t /*events*/) override { task_(); }

 private:
  EventLoop::Task task_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<EventLoop>> EventLoop::Create() {
  UniqueFd epoll(epoll_create1(EPOLL_CLOEXEC));
  UniqueFd wake(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
  if (!epoll || !wake) return SystemError(Reason::kInternal, errno, "cannot make the event loop");
  std::unique_ptr<EventLoop> loop(new EventLoop(std::move(epoll), std::move(wake)));
  RETURN_IF_ERROR(loop->Watch(loop->wake_.get(), [self = loop.get()] { self->RunPosted(); }));
  return loop;
}

absl::Status EventLoop::Watch(int fd, uint32_t events, std::shared_ptr<Watcher> watcher) {
  epoll_event event{.events = events, .data = {.fd = fd}};
  if (epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, fd, &event) != 0) {
    return SystemError(Reason::kInternal, errno, "cannot watch a descriptor");
  }
  watchers_[fd] = std::move(watcher);
  return absl::OkStatus();
}

absl::Status EventLoop::Watch(int fd, Task on_readable) {
  return Watch(fd, EPOLLIN, std::make_shared<TaskWatcher>(std::move(on_readable)));
}

void EventLoop::Rewatch(int fd, uint32_t events) {
  epoll_event event{.events = events, .data = {.fd = fd}};
  epoll_ctl(epoll_.get(), EPOLL_CTL_MOD, fd, &event);
}

void EventLoop::Unwatch(int fd) {
  epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, fd, nullptr);
  watchers_.extract(fd);  // The watcher is destroyed only after the map has changed.
}

EventLoop::TimerId EventLoop::After(Clock::duration delay, Task task) {
  const TimerId id(Clock::now() + delay, ++timers_made_);
  timers_.emplace(id, std::move(task));
  return id;
}

void EventLoop::Post(Task task) {
  {
    absl::MutexLock lock(&mu_);
    if (ended_) return;
    posted_.push_back(std::move(task));
  }
  eventfd_write(wake_.get(), 1);
}

absl::Status EventLoop::Call(absl::FunctionRef<absl::Status()> task) {
  absl::Status result = Error(Reason::kUnavailable, "the daemon is shutting down");
  absl::Notification over;
  Post([&, notify = absl::Cleanup([&over] { over.Notify(); })] { result = task(); });
  over.WaitForNotification();
  return result;
}

void EventLoop::Run() {
  for (int timeout = RunTimers(); !stopping_; timeout = RunTimers()) {
    epoll_event events[64];
    const int count = epoll_wait(epoll_.get(), events, std::size(events), timeout);
    // Watchers are looked up before any runs, since one may free a number that the next reuses.
    std::shared_ptr<Watcher> ready[std::size(events)];
    for (int i = 0; i < count; ++i) ready[i] = watchers_.at(int{events[i].data.fd});
    for (int i = 0; i < count; ++i) {
      const auto current = watchers_.find(int{events[i].data.fd});
      if (current != watchers_.end() && current->second == ready[i]) {
        ready[i]->OnReady(events[i].events);
      }
    }
  }

  std::vector<Task> dropped;
  absl::MutexLock lock(&mu_);
  ended_ = true;
  dropped.swap(posted_);
}

void EventLoop::Clear() {
  while (!watchers_.empty()) Unwatch(watchers_.begin()->first);
  timers_.clear();
}

int EventLoop::RunTimers() {
  while (!timers_.empty()) {
    const auto left = timers_.begin()->first.first - Clock::now();
    if (left > Clock::duration::zero()) {
      const int64_t milliseconds = std::chrono::ceil<std::chrono::milliseconds>(left).count();
      return static_cast<int>(std::min<int64_t>(milliseconds, INT32_MAX));
    }
    timers_.extract(timers_.begin()).mapped()();
  }
  return -1;
}

void EventLoop::RunPosted() {
  eventfd_t count = 0;
  eventfd_read(wake_.get(), &count);
  std::vector<Task> tasks;
  {
    absl::MutexLock lock(&mu_);
    tasks.swap(posted_);
  }
  for (Task& task : tasks) task();
}

}  // namespace rdmareg
