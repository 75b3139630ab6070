// One session with the daemon: both sockets and the status pages. It ends once and for all; a
// reconnect makes another. Thread-safe, and a slow call holds up no other.
#ifndef RDMAREG_CLIENT_WIRE_CONNECTION_H_
#define RDMAREG_CLIENT_WIRE_CONNECTION_H_

#include <atomic>
#include <chrono>
#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <string>

#include "base/mapping.h"
#include "client/support/deadline.h"
#include "client/support/fork.h"
#include "client/support/status.h"
#include "client/wire/message.h"
#include "proto/frames.h"
#include "proto/status_page.h"

namespace rdmareg::client {

class Channel;
class Connection;
class Doorbell;
class FrameSocket;

template <typename Response>
struct CallOptions {
  // Added to the client's timeout, for a call that asks the daemon to wait.
  Clock::duration extra_time{};
  // Sent ahead of the call under the ids from `first_id` on, which come from ReserveIds. At most
  // max_descriptors(). The request must name them all.
  std::span<const int> descriptors;
  uint64_t first_id = 0;
  // Undoes a call that succeeds after its caller has timed out, with Post and DropDescriptor. It
  // runs inside a later call or process_events, under no lock.
  std::function<void(Connection&, const Response&)> late;
  // Waits until earlier calls with this option have had their late replies.
  bool ordered = false;
};

class Connection {
 public:
  struct Settings {
    std::string directory;
    std::chrono::milliseconds timeout;
    uint64_t features = 0;
  };

  // `doorbell` rings when there is something for process_events to do.
  static Result<std::shared_ptr<Connection>> Open(const Settings& settings,
                                                  std::shared_ptr<Doorbell> doorbell);
  ~Connection();

  // Blocks until the reply or the timeout. `request` is a message's `base`.
  template <typename Response>
  Result<Reply<Response>> Call(const Method<Response>& method, const ProtobufCMessage& request,
                               CallOptions<Response> options = {}) {
    CallOptions<ProtobufCMessage> untyped{options.extra_time, options.descriptors,
                                          options.first_id};
    untyped.ordered = options.ordered;
    if (options.late) {
      untyped.late = [late = std::move(options.late)](Connection& self, const auto& reply) {
        late(self, reinterpret_cast<const Response&>(reply));
      };
    }
    RDMAREG_ASSIGN(auto reply, Invoke({method.path, method.response}, request, std::move(untyped)));
    return Reply<Response>(reinterpret_cast<Response*>(reply.release()));
  }

  // Starts a call and ignores its outcome. Never blocks.
  void Post(const char* path, const ProtobufCMessage& request);
  // Posts a deferred release, for leases that nobody is waiting for.
  void PostRelease(std::span<const uint64_t> leases);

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
  // Differs between any two connections of this process, even within an epoch.
  uint64_t serial() const { return serial_; }
  Deadline NewDeadline() const { return Clock::now() + settings_.timeout; }

  // Reads what has arrived on both sockets, without waiting.
  void Poll();
  // Whether the daemon has announced events since the last TakeNotice.
  bool notified() const;
  bool TakeNotice();

  // Ends the session, and fails the calls in progress with `why`.
  void Close(const Status& why);

 private:
  Connection(Settings settings, std::shared_ptr<Doorbell> doorbell);

  Status Handshake();
  Result<Reply<ProtobufCMessage>> Invoke(const Method<ProtobufCMessage>& method,
                                         const ProtobufCMessage& request,
                                         CallOptions<ProtobufCMessage> options);
  Status WhyEnded();
  Status Explain(const Status& failure, const char* path);

  const proto::LivenessPage& liveness() const { return *liveness_.As<proto::LivenessPage>(); }
  const proto::StatusPage& status() const { return *status_.As<proto::StatusPage>(); }

  Mapping liveness_;
  Mapping status_;
  std::atomic<bool> closed_ = false;
  const uint64_t serial_;
  const Settings settings_;
  proto::Welcome welcome_;
  const std::shared_ptr<Doorbell> doorbell_;
  std::unique_ptr<FrameSocket> frames_;
  std::unique_ptr<Channel> channel_;
  std::atomic<uint64_t> next_id_ = 1;

  std::mutex mutex_;
  Status why_closed_;  // Guarded by `mutex_`.
};

}  // namespace rdmareg::client

#endif  // RDMAREG_CLIENT_WIRE_CONNECTION_H_
