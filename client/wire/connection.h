// One session with the daemon: both sockets and the status pages. It ends once and for all; a
// reconnect makes another. Thread-safe, and a slow call holds up no other.
#ifndef RDMAREG_CLIENT_WIRE_CONNECTION_H_
#define RDMAREG_CLIENT_WIRE_CONNECTION_H_

#include <atomic>
#include <chrono>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/mapping.h"
#include "client/support/deadline.h"
#include "client/support/fork.h"
#include "client/support/mutex.h"
#include "client/support/status.h"
#include "proto/frames.h"
#include "proto/status_page.h"

namespace rdmareg::client {

class Channel;
class Connection;
class EventNotifier;
class FrameSocket;

struct CallOptions {
  // Added to the client's timeout, for a call that asks the daemon to wait.
  Clock::duration extra_time{};
  // Sent ahead of the call under the ids from `first_id` on, which come from ReserveIds. At most
  // max_descriptors(). The request must name them all.
  std::span<const int> descriptors;
  uint64_t first_id = 0;
  // A call whose reply brings descriptors is refused as busy while the daemon has too many on their
  // way to other threads. It is repeated for this long.
  Clock::duration repeat_while_busy{};
  // Waits until earlier calls with this option have had their late replies.
  bool ordered = false;
  bool releases = false;  // ConfirmReleases waits for it, even after its caller has given up.
};

class Connection {
 public:
  struct Settings {
    std::string directory;
    std::chrono::milliseconds timeout;
    bool direct = false;
    int32_t first_stream_id = 1;  // Tests start near the last.
  };

  // Undoes a call that succeeds after its caller has given up, with Post and DropDescriptor. It
  // runs inside a later call or process_events, under no lock.
  using LateHandler = std::function<void(std::span<const uint8_t> response)>;

  // `notifier` is signalled when there is something for process_events to do.
  static Result<std::shared_ptr<Connection>> Open(const Settings& settings,
                                                  std::shared_ptr<EventNotifier> notifier);
  ~Connection();

  // Blocks until the reply or the timeout. The bodies are those of gRPC: see message.h.
  Result<std::vector<uint8_t>> Call(const char* path, const std::string& request,
                                    const CallOptions& options, const LateHandler& late);
  // Starts a call and ignores its outcome. Never blocks.
  void Post(const char* path, std::string request);

  // Releases leases with no reply, and returns a ticket. Never blocks. Later calls wait for the
  // release, unless the daemon has stopped making progress. The daemon must have Release frames.
  uint64_t SendRelease(std::span<const uint64_t> leases);
  // Sends the releases for which the socket had no room, and returns whether none is left. With
  // `wait`, it waits a moment for room, unless that was in vain the last time.
  bool FlushReleases(bool wait);
  // Whether that release and all earlier ones are done, or the connection has ended.
  bool Released(uint64_t ticket) const;
  // Waits for all that have been sent.
  Status AwaitReleases(Deadline deadline);
  // The same, but it gives up once the daemon has finished none for as long as `patience`, and then
  // does not wait again until the daemon has.
  void AwaitReleasesBriefly(Clock::duration patience);

  // Waits, for the client's timeout, for those and for the calls to release that have timed out.
  Status ConfirmReleases();

  // Counts the calls that wait in the daemon, so that they leave room for others.
  std::atomic<uint32_t>& waiting_calls() { return waiting_calls_; }

  // The first of `count` consecutive descriptor ids.
  uint64_t ReserveIds(size_t count) { return next_id_.fetch_add(count); }
  size_t max_descriptors() const;

  // Takes a descriptor that the daemon sent ahead of the reply that names it.
  Result<PrivateFd> TakeDescriptor(uint64_t id);
  void DropDescriptor(uint64_t id) { static_cast<void>(TakeDescriptor(id)); }

  // False once the daemon has died or ended this client, or we have. No system call.
  [[gnu::always_inline]] bool alive() const {
    return liveness().alive() && status().ended.load(std::memory_order_acquire) == 0 &&
           !closed_.load(std::memory_order_relaxed);
  }
  // OK while alive, else why not.
  Status Check() { return alive() ? Status() : WhyEnded(); }
  // Rises before the daemon kills any of this client's keys.
  uint64_t generation() const { return status().generation.load(std::memory_order_acquire); }
  // Whether it was the operator who ended it.
  bool revoked() const;

  uint64_t epoch() const { return welcome_.epoch; }
  bool direct() const { return (welcome_.features & proto::kFeatureDirect) != 0; }
  bool has_release_frames() const {
    return (welcome_.features & proto::kFeatureReleaseFrames) != 0;
  }
  // Differs between any two connections of this process, even within an epoch.
  uint64_t serial() const { return serial_; }
  Clock::duration timeout() const { return settings_.timeout; }
  Deadline NewDeadline() const { return Clock::now() + settings_.timeout; }

  // Reads what has arrived on both sockets, without waiting.
  void Poll();
  // Whether the daemon has announced events since the last TakeNotice.
  bool notified() const;
  bool TakeNotice();

  // Ends the session, and fails the calls in progress with `why`.
  void Close(const Status& why);

 private:
  Connection(Settings settings, std::shared_ptr<EventNotifier> notifier);

  Status Handshake();
  Status WhyEnded();
  Status Explain(const Status& failure, const char* path);
  uint32_t releases_done() const { return status().released.load(std::memory_order_acquire); }

  const proto::LivenessPage& liveness() const { return *liveness_.As<proto::LivenessPage>(); }
  const proto::StatusPage& status() const { return *status_.As<proto::StatusPage>(); }

  Mapping liveness_;
  Mapping status_;
  std::atomic<bool> closed_ = false;
  const uint64_t serial_;
  const Settings settings_;
  proto::Welcome welcome_;
  const std::shared_ptr<EventNotifier> notifier_;
  std::unique_ptr<FrameSocket> frames_;
  std::unique_ptr<Channel> channel_;
  std::atomic<uint64_t> next_id_ = 1;
  std::atomic<uint32_t> waiting_calls_ = 0;
  // The daemon's count of releases when a wait for it to rise last ran out, or -1.
  std::atomic<int64_t> stalled_at_ = -1;

  Mutex mutex_;
  Status why_closed_ RDMAREG_GUARDED_BY(mutex_);
};

}  // namespace rdmareg::client

#endif  // RDMAREG_CLIENT_WIRE_CONNECTION_H_
