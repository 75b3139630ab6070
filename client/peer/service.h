// What all of a client's servers and peers share: one lock, the service thread, a completion queue,
// and what is known of this host's NICs.
//
// The lock guards every object in this folder, and every method needs it held unless its comment
// says that it takes the lock. Under it, the layer uses its sockets and rings, and copies one slice
// at a time. Whatever waits for the daemon or for DNS runs in Unlocked. The service thread must
// keep up the heartbeats, so it leaves such calls to jobs, whose threads last only while there are
// any.
#ifndef RDMAREG_CLIENT_PEER_SERVICE_H_
#define RDMAREG_CLIENT_PEER_SERVICE_H_

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "client/peer/poller.h"
#include "client/peer/protocol.h"
#include "client/session/client.h"
#include "client/transfer/transfers.h"

namespace rdmareg::client::peer {

using Condition = std::condition_variable_any;

// By then a peer has answered for the slices that it was sent, or has been found dead.
inline constexpr std::chrono::seconds kPatienceForSlices{5};

class Service {
 public:
  // A server or a peer.
  class Member {
   public:
    virtual ~Member() = default;
    virtual void Tick(Deadline now) = 0;
    // The daemon has had news, so `host` may have changed and leases may have lost keys.
    virtual void OnSurvey() = 0;
    // Fails its transfers, and waits until their bytes can no longer land. It lets go of the lock.
    virtual void Drain(const Status& why, Deadline deadline) {}
    // It stops for good and leaves the service, without waiting for anything.
    virtual void End(const Status& why) = 0;
  };

  using Lock = std::lock_guard<Service>;
  using Job = std::function<void()>;
  using CompletionHandler = std::function<void(const rdmareg_completion&)>;

  Service(Client& client, Transfers& transfers) : client_(client), transfers_(transfers) {}

  // These take the lock. They are the first and the last step of closing a client.
  void EndMembers();
  void AwaitThreads();

  // For Lock and Condition. Letting go runs what AfterUnlock has been given.
  void lock();
  void unlock();

  template <typename Body>
  auto Unlocked(Body body) {
    struct Relock {
      ~Relock() { service.lock(); }
      Service& service;
    };
    unlock();
    const Relock relock{*this};
    return body();
  }

  // For what may call the program or the daemon, as the release of a lease does.
  void AfterUnlock(Job job) { after_unlock_.push_back(std::move(job)); }
  void Discard(std::shared_ptr<void> object) {
    AfterUnlock([object = std::move(object)] {});
  }
  void Unpin(Lease& lease);

  // Fails only as cancelled, or as a timeout with no message.
  Status WaitUntil(Condition& condition, Deadline deadline, const std::function<bool()>& done);

  // Runs a job on another thread, with the lock held. An urgent one never waits behind the others.
  void Run(Job job, bool urgent = false);

  // Makes sure that `host` is known and that the service thread runs. It lets go of the lock.
  Status Start();
  // Call it straight after Start. The service thread ends when it has no members.
  void Add(std::shared_ptr<Member> member) { members_.push_back(std::move(member)); }
  void Remove(const Member& member);

  void RequestSurvey();
  const Host& host() const { return host_; }
  // The names of the NICs in `host`, from InternDevice.
  const std::vector<const char*>& devices() const { return devices_; }
  // Whether an endpoint is from the present connection to the daemon, and its port is active.
  Status CheckEndpoint(const Endpoint& endpoint, const Port& port) const;

  // These two let go of the lock. Closing returns only once the NIC has let go.
  Result<std::shared_ptr<Endpoint>> OpenEndpoint(const Port& port, const std::string& label,
                                                 CompletionHandler handler);
  void CloseEndpoint(std::shared_ptr<Endpoint> endpoint);
  // Passes the queue's completions to their handlers.
  void Poll();

  Client& client() { return client_; }
  Poller& poller() { return poller_; }

 private:
  struct Findings {
    Host host;
    std::shared_ptr<Queue> queue;
  };

  bool Spawn(void (Service::*body)());
  void Serve();
  void Tick();
  void StartWorker();
  void Work();

  void Survey();
  Status AskDaemon(Findings& findings);
  void SetQueue(std::shared_ptr<Queue> queue);

  Client& client_;
  Transfers& transfers_;

  // A thread waits for `mutex_` holding `next_`, so the busy service thread cannot overtake it.
  std::mutex next_;
  std::mutex mutex_;
  std::vector<Job> after_unlock_;
  Condition changed_;  // Of `threads_` or `surveys_`.

  bool closed_ = false;
  bool serving_ = false;
  size_t threads_ = 0;
  size_t workers_ = 0;
  size_t slow_workers_ = 0;  // Those that are running a job which is not urgent.
  std::deque<Job> urgent_jobs_;
  std::deque<Job> jobs_;
  std::vector<std::shared_ptr<Member>> members_;

  Poller poller_;
  Signal wakeup_;
  std::unique_ptr<Poller::Watch> wakeup_watch_;
  std::unique_ptr<Poller::Watch> events_watch_;

  bool surveying_ = false;
  bool survey_wanted_ = false;
  uint64_t surveys_ = 0;
  Host host_;
  std::vector<const char*> devices_;
  std::shared_ptr<Queue> queue_;
  std::unique_ptr<Poller::Watch> queue_watch_;
  std::unordered_map<uint64_t, CompletionHandler> handlers_;  // By endpoint.
};

}  // namespace rdmareg::client::peer

#endif  // RDMAREG_CLIENT_PEER_SERVICE_H_
