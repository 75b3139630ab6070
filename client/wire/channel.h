// The client's end of rpc.sock. Thread-safe, with no thread of its own: of the callers that are
// waiting, one reads the socket for all, and hands the job on when its own reply has come.
//
// An HTTP/2 connection can carry 2^30 calls. Long before that, the channel dials the socket again
// at a moment when no call is open. The daemon knows a client by its token, so nothing is lost.
#ifndef RDMAREG_CLIENT_WIRE_CHANNEL_H_
#define RDMAREG_CLIENT_WIRE_CHANNEL_H_

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "client/support/deadline.h"
#include "client/support/fork.h"
#include "client/support/mutex.h"
#include "client/wire/event_notifier.h"
#include "client/wire/grpc_session.h"

namespace rdmareg::client {

class Channel {
 public:
  using Outcome = GrpcSession::Outcome;

  struct Settings {
    std::string directory;
    std::string token;
    size_t window;  // How many descriptors may be on their way to the daemon.
    int32_t first_stream_id;
  };

  struct Rpc {
    const char* path = nullptr;
    std::string body;
    // How much of the window of descriptors the call takes up until its reply.
    size_t credit = 0;
    bool ordered = false;
    bool releases = false;
    // Runs once there is room for the call, under no lock. A failure cancels the call.
    std::function<Status()> prepare;
    // Gets the response if the call succeeds after its caller has given up, under no lock.
    std::function<void(std::span<const uint8_t>)> late;
  };

  // `notifier` must outlive this object.
  Channel(PrivateFd socket, Settings settings, EventNotifier& notifier);
  ~Channel() { Shutdown(); }

  Outcome Call(Rpc rpc, Deadline deadline);
  void Post(const char* path, std::string body);

  Status AwaitAbandonedReleases(Deadline deadline);

  // Deals with replies that nobody waits for. Does not block.
  void Poll();

  // OK until the socket or HTTP/2 fails.
  Status health();
  void Shutdown();

 private:
  struct Pending {
    Rpc rpc;
    std::optional<Outcome> outcome;
    bool abandoned = false;
  };

  bool Admits(const Rpc& rpc) const RDMAREG_REQUIRES(mutex_);
  bool idle() const RDMAREG_REQUIRES(mutex_);
  void Start(const std::shared_ptr<Pending>& call) RDMAREG_REQUIRES(mutex_);
  void Finish(const std::shared_ptr<Pending>& call, Outcome outcome) RDMAREG_REQUIRES(mutex_);
  void Abandon(Pending& call) RDMAREG_REQUIRES(mutex_);
  void Flush() RDMAREG_REQUIRES(mutex_);
  void Break(const Status& why) RDMAREG_REQUIRES(mutex_);

  // These let go of the lock for a while.
  Status Await(Deadline deadline, const std::function<bool()>& done) RDMAREG_REQUIRES(mutex_);
  void Read(Deadline deadline) RDMAREG_REQUIRES(mutex_);
  void RunLateHandlers() RDMAREG_REQUIRES(mutex_);
  void Redial(Deadline deadline) RDMAREG_REQUIRES(mutex_);

  const Settings settings_;
  EventNotifier& notifier_;
  std::vector<uint8_t> input_;  // The reader's.

  Mutex mutex_;
  ConditionVariable progress_;
  PrivateFd socket_ RDMAREG_GUARDED_BY(mutex_);  // It does not change while a thread is reading.
  std::unique_ptr<GrpcSession> session_ RDMAREG_GUARDED_BY(mutex_);
  std::string output_ RDMAREG_GUARDED_BY(mutex_);  // What the socket has not yet taken.
  Status health_ RDMAREG_GUARDED_BY(mutex_);
  bool reading_ RDMAREG_GUARDED_BY(mutex_) = false;
  bool redialling_ RDMAREG_GUARDED_BY(mutex_) = false;
  Deadline next_redial_ RDMAREG_GUARDED_BY(mutex_);  // Spaces out the attempts that fail.
  size_t credit_ RDMAREG_GUARDED_BY(mutex_);
  size_t preparing_ RDMAREG_GUARDED_BY(mutex_) = 0;  // Calls that have room and have not started.
  size_t abandoned_ RDMAREG_GUARDED_BY(mutex_) = 0;
  size_t abandoned_ordered_ RDMAREG_GUARDED_BY(mutex_) = 0;
  size_t abandoned_releases_ RDMAREG_GUARDED_BY(mutex_) = 0;
  std::vector<std::shared_ptr<Pending>> late_ RDMAREG_GUARDED_BY(mutex_);
};

}  // namespace rdmareg::client

#endif  // RDMAREG_CLIENT_WIRE_CHANNEL_H_
