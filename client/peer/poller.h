// An epoll set whose members each have a handler. Only Await may run beside another call.
#ifndef RDMAREG_CLIENT_PEER_POLLER_H_
#define RDMAREG_CLIENT_PEER_POLLER_H_

#include <sys/epoll.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <unordered_map>

#include "client/support/deadline.h"
#include "client/support/fork.h"
#include "client/support/status.h"

namespace rdmareg::client::peer {

class Poller {
 public:
  // A member of the set. Destroy it before its descriptor is closed.
  class Watch {
   public:
    Watch(Poller& poller, int fd, uint32_t events)
        : poller_(poller), id_(poller.next_id_++), fd_(fd), events_(events) {}
    Watch(const Watch&) = delete;
    Watch& operator=(const Watch&) = delete;
    ~Watch();

    void SetEvents(uint32_t events);

   private:
    friend class Poller;

    bool Control(int operation) const;

    Poller& poller_;
    const uint64_t id_;
    const int fd_;
    uint32_t events_;
  };

  // `handler` may destroy any Watch, even its own.
  Result<std::unique_ptr<Watch>> Add(int fd, uint32_t events, std::function<void()> handler);

  // Returns those of `events` that it has filled in.
  std::span<epoll_event> Await(std::span<epoll_event> events, Deadline deadline) const;
  void Dispatch(const epoll_event& event);

 private:
  PrivateFd epoll_;  // Made by the first Add.
  uint64_t next_id_ = 1;
  std::unordered_map<uint64_t, std::function<void()>> handlers_;
};

// An eventfd. It is readable from Raise until Clear.
class Signal {
 public:
  // Makes it on first use. Until then the other methods do nothing.
  Result<int> fd();
  void Raise() const;
  void Clear() const;

 private:
  PrivateFd fd_;
};

}  // namespace rdmareg::client::peer

#endif  // RDMAREG_CLIENT_PEER_POLLER_H_
