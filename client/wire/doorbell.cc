#include "client/wire/doorbell.h"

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

Result<int> Doorbell::fd() {
  const std::lock_guard lock(mutex_);
  if (epoll_) return epoll_.get();
  PrivateFd bell = PrivateFd::Open([&] { return eventfd(rung_, EFD_CLOEXEC | EFD_NONBLOCK); });
  PrivateFd epoll = PrivateFd::Open([] { return epoll_create1(EPOLL_CLOEXEC); });
  if (!bell || !epoll || !Add(epoll, bell.get()) ||
      !std::all_of(watched_.begin(), watched_.end(), [&](int fd) { return Add(epoll, fd); })) {
    return FailErrno(errno, "cannot make the event descriptor");
  }
  bell_ = std::move(bell);
  epoll_ = std::move(epoll);
  return epoll_.get();
}

void Doorbell::Ring() {
  const std::lock_guard lock(mutex_);
  if (!std::exchange(rung_, true) && bell_) eventfd_write(bell_.get(), 1);
}

void Doorbell::Clear() {
  const std::lock_guard lock(mutex_);
  eventfd_t count = 0;
  if (std::exchange(rung_, false) && bell_) eventfd_read(bell_.get(), &count);
}

void Doorbell::Watch(int socket) {
  const std::lock_guard lock(mutex_);
  watched_.push_back(socket);
  if (epoll_) Add(epoll_, socket);
}

void Doorbell::Unwatch(int socket) {
  const std::lock_guard lock(mutex_);
  if (std::erase(watched_, socket) > 0 && epoll_) {
    epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, socket, nullptr);
  }
}

}  // namespace rdmareg::client
