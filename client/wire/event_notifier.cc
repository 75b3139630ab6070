#include "client/wire/event_notifier.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <cerrno>

namespace rdmareg::client {
namespace {

bool Add(const PrivateFd& epoll, int fd) {
  epoll_event event{.events = EPOLLIN};
  return epoll_ctl(epoll.get(), EPOLL_CTL_ADD, fd, &event) == 0;
}

}  // namespace

Result<int> EventNotifier::fd() {
  const MutexLock lock(mutex_);
  if (epoll_) return epoll_.get();
  PrivateFd event =
      PrivateFd::Open([count = signalled_] { return eventfd(count, EFD_CLOEXEC | EFD_NONBLOCK); });
  PrivateFd epoll = PrivateFd::Open([] { return epoll_create1(EPOLL_CLOEXEC); });
  if (!event || !epoll || !Add(epoll, event.get()) ||
      !std::all_of(watched_.begin(), watched_.end(), [&](int fd) { return Add(epoll, fd); })) {
    return FailErrno(errno, "cannot make the event descriptor");
  }
  event_ = std::move(event);
  epoll_ = std::move(epoll);
  return epoll_.get();
}

void EventNotifier::Signal() {
  const MutexLock lock(mutex_);
  if (!std::exchange(signalled_, true) && event_) eventfd_write(event_.get(), 1);
}

void EventNotifier::Clear() {
  const MutexLock lock(mutex_);
  eventfd_t count = 0;
  if (std::exchange(signalled_, false) && event_) eventfd_read(event_.get(), &count);
}

void EventNotifier::Watch(int socket) {
  const MutexLock lock(mutex_);
  watched_.push_back(socket);
  if (epoll_) Add(epoll_, socket);
}

void EventNotifier::Unwatch(int socket) {
  const MutexLock lock(mutex_);
  if (std::erase(watched_, socket) > 0 && epoll_) {
    epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, socket, nullptr);
  }
}

}  // namespace rdmareg::client
