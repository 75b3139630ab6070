// Sets up connections, and notices their end.
//
// NCCL carries a handle from the listening side to the connecting side, but nothing back. So the
// handle has the address of a TCP listener and a random token, and the rest goes over TCP:
//
//   sender:   the token, the traffic class, and its queue pair's address
//   receiver: its own queue pair's address, once that is connected
//   sender:   one byte, once its own is connected
//
// The socket then stays open, and its end tells either side that the other has gone. All of this
// runs on one thread of ours, because it calls the daemon and NCCL's proxy must not wait.
#ifndef RDMAREG_CLIENT_NCCL_CONNECTOR_H_
#define RDMAREG_CLIENT_NCCL_CONNECTOR_H_

#include <array>
#include <chrono>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "base/unique_fd.h"
#include "client/nccl/connection.h"
#include "client/nccl/socket_address.h"

namespace rdmareg::nccl {

// Starts the handle and each greeting. The last byte is the version of the whole protocol.
inline constexpr std::array<char, 4> kProtocol = {'R', 'R', 'N', 1};

struct Ticket {
  uint64_t id = 0;  // Finds the listener, so that the token is only ever compared in constant time.
  std::array<uint8_t, 16> token{};
};

struct Handle {
  std::array<char, 4> protocol = kProtocol;
  SocketAddress address{};
  Ticket ticket;
};
static_assert(sizeof(Handle) <= kHandleBytes);

// Thread-safe. Once started it lasts as long as the process.
class Connector {
 public:
  // Null until the connection is ready.
  using Outcome = Result<std::shared_ptr<Connection>>;

  static Result<Connector*> Start(const Settings& settings, std::shared_ptr<Session> session);

  // These three never block. A handle is good for one connection.
  Result<Handle> Listen(const Nic& nic);
  Outcome Accept(uint64_t id);
  Outcome Connect(const Nic& nic, int traffic_class, const Handle& handle);
  // Blocks if there is a connection that nobody accepted.
  void StopListening(uint64_t id);

 private:
  using Clock = std::chrono::steady_clock;

  // What one of NCCL's threads waits for.
  struct Attempt {
    const Nic* nic = nullptr;
    Handle handle;
    int traffic_class = kNoTrafficClass;
    bool started = false;
    Outcome outcome = std::shared_ptr<Connection>();
  };

  struct Greeting {
    std::array<char, 4> protocol = kProtocol;
    int32_t traffic_class = kNoTrafficClass;
    Ticket ticket;
    uint32_t address_bytes = 0;  // 0 if this side could make no queue pair.
    std::array<uint8_t, 220> address{};
  };

  // One TCP connection.
  struct Link {
    enum Stage : uint8_t { kDialling, kAwaitingReply, kUnknownPeer, kAwaitingReady, kUp, kClosed };

    uint64_t key = 0;
    Stage stage = kDialling;
    bool sends = false;
    bool opened = false;  // `unfinished` has a queue pair.
    std::shared_ptr<const UniqueFd> socket;
    SocketAddress peer{};
    Clock::time_point deadline;
    Attempt attempt;  // A copy, with no outcome.
    Greeting incoming;
    size_t received = 0;
    std::shared_ptr<Connection> unfinished;
    std::weak_ptr<Connection> finished;
  };

  Connector(Settings settings, std::shared_ptr<Session> session);
  Status OpenSockets();

  // The rest runs on the thread.
  void Run();
  void AcceptSocket();
  void DialAll();
  Status Dial(Link& link);
  Link& AddLink(Link::Stage stage, const SocketAddress& peer);
  Status Watch(int operation, int fd, uint32_t events, uint64_t key) const;
  Status Advance(Link& link);
  Status OnDialled(Link& link);
  Status OnGreeting(Link& link);
  Status OnReply(Link& link);
  Status OnClosed(Link& link);
  Status Admit(Link& link);
  Status OpenConnection(Link& link);
  static Status ConnectQueuePair(Link& link);
  static Status Greet(const Link& link);
  static Result<bool> Read(Link& link, size_t size);
  void HandOver(Link& link);
  void Publish(const Link& link, Outcome outcome);
  void Drop(Link& link, const Status& why);
  void DropOverdue();

  const Settings settings_;
  SocketAddress address_{};
  UniqueFd listener_;
  UniqueFd wakeup_;
  UniqueFd epoll_;

  std::mutex mutex_;  // Guards these three. Nothing blocks under it.
  std::map<uint64_t, Attempt> listening_;
  std::map<uint64_t, Attempt> connecting_;
  std::vector<Attempt> to_dial_;

  // The thread's own.
  std::shared_ptr<Regions> regions_;
  std::map<uint64_t, Link> links_;  // The oldest first.
  uint64_t next_key_;
  Clock::time_point next_deadline_ = Clock::time_point::max();
};

}  // namespace rdmareg::nccl

#endif  // RDMAREG_CLIENT_NCCL_CONNECTOR_H_
