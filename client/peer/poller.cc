#include "client/peer/poller.h"

#include <sys/eventfd.h>

#include <algorithm>
#include <cerrno>
#include <utility>

namespace rdmareg::client::peer {

Poller::Watch::~Watch() {
  if (poller_.handlers_.erase(id_) > 0) Control(EPOLL_CTL_DEL);
}

void Poller::Watch::SetEvents(uint32_t events) {
  if (std::exchange(events_, events) != events) Control(EPOLL_CTL_MOD);
}

bool Poller::Watch::Control(int operation) const {
  epoll_event event{.events = events_, .data = {.u64 = id_}};
  return epoll_ctl(poller_.epoll_.get(), operation, fd_, &event) == 0;
}

Result<std::unique_ptr<Poller::Watch>> Poller::Add(int fd, uint32_t events,
                                                   std::function<void()> handler) {
  if (!epoll_) epoll_ = PrivateFd::Open([] { return epoll_create1(EPOLL_CLOEXEC); });
  auto watch = std::make_unique<Watch>(*this, fd, events);
  if (!epoll_ || !watch->Control(EPOLL_CTL_ADD)) return FailErrno(errno, "cannot watch a socket");
  handlers_[watch->id_] = std::move(handler);
  return watch;
}

std::span<epoll_event> Poller::Await(std::span<epoll_event> events, Deadline deadline) const {
  const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now());
  const int count = epoll_wait(epoll_.get(), events.data(), static_cast<int>(events.size()),
                               static_cast<int>(std::max<int64_t>(left.count(), 0)));
  return events.first(std::max(count, 0));
}

void Poller::Dispatch(const epoll_event& event) {
  const auto found = handlers_.find(uint64_t{event.data.u64});
  if (found == handlers_.end()) return;
  const std::function<void()> handler = found->second;
  handler();
}

Result<int> Signal::fd() {
  if (!fd_) fd_ = PrivateFd::Open([] { return eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK); });
  if (!fd_) return FailErrno(errno, "cannot make an eventfd");
  return fd_.get();
}

void Signal::Raise() const {
  if (fd_) eventfd_write(fd_.get(), 1);
}

void Signal::Clear() const {
  eventfd_t ignored = 0;
  if (fd_) eventfd_read(fd_.get(), &ignored);
}

}  // namespace rdmareg::client::peer
