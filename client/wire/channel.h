// The client's end of rpc.sock. Thread-safe, with no thread of its own: of the callers that are
// waiting, one reads the socket for all, and hands the job on when its own reply has come.
#ifndef RDMAREG_CLIENT_WIRE_CHANNEL_H_
#define RDMAREG_CLIENT_WIRE_CHANNEL_H_

#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "client/support/deadline.h"
#include "client/support/fork.h"
#include "client/wire/doorbell.h"
#include "client/wire/grpc_session.h"

namespace rdmareg::client {

class Channel {
 public:
  using Outcome = GrpcSession::Outcome;

  struct Request {
    const char* path = nullptr;
    std::string body;
    // How much of the window of descriptors the call takes up until its reply.
    size_t credit = 0;
    bool ordered = false;
    // Runs once there is room for the call, under no lock. A failure cancels the call.
    std::function<Status()> prepare;
    // Gets the response if the call succeeds after its deadline, under no lock.
    std::function<void(std::span<const uint8_t>)> late;
  };

  // `doorbell` must outlive this object.
  Channel(PrivateFd socket, std::string token, size_t window, Doorbell& doorbell);
  ~Channel() { Shutdown(); }

  Outcome Call(Request request, Deadline deadline);
  void Post(const char* path, std::string body);

  // Deals with replies that nobody waits for. Does not block.
  void Poll();

  // OK until the socket or HTTP/2 fails.
  Status health();
  void Shutdown();

 private:
  using Lock = std::unique_lock<std::mutex>;

  struct Pending {
    Request request;
    std::optional<Outcome> outcome;
    bool abandoned = false;
  };

  // Each of these needs the lock, and those that take it let go of it for a while.
  void Start(const std::shared_ptr<Pending>& call);
  void Finish(const std::shared_ptr<Pending>& call, Outcome outcome);
  void Abandon(Pending& call);
  Status Await(Lock& lock, Deadline deadline, const std::function<bool()>& done);
  void Read(Lock& lock, Deadline deadline);
  void RunLateHandlers(Lock& lock);
  void Flush();
  void Break(const Status& why);

  const PrivateFd socket_;
  Doorbell& doorbell_;
  std::vector<uint8_t> input_;  // The reader's.

  std::mutex mutex_;  // Guards the rest.
  std::condition_variable progress_;
  GrpcSession session_;
  std::string output_;  // What the socket has not yet taken.
  Status health_;
  bool reading_ = false;
  size_t credit_;
  size_t preparing_ = 0;  // Calls that have room and have not started.
  size_t abandoned_ = 0;
  size_t abandoned_ordered_ = 0;
  std::vector<std::shared_ptr<Pending>> late_;
};

}  // namespace rdmareg::client

#endif  // RDMAREG_CLIENT_WIRE_CHANNEL_H_
