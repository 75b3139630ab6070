#ifndef RDMAREG_CLIENT_TRANSFER_ENDPOINT_H_
#define RDMAREG_CLIENT_TRANSFER_ENDPOINT_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "client/client.h"
#include "client/transfer/calls.h"
#include "client/transfer/compile.h"
#include "client/transfer/plan.h"
#include "client/transfer/queue.h"

namespace rdmareg::client {

// The client's side of a queue pair in the daemon. Thread-safe.
class Endpoint {
 public:
  // `queue` may be null.
  static Result<std::shared_ptr<Endpoint>> Create(Client& client,
                                                  const rdmareg_endpoint_options& options,
                                                  std::shared_ptr<Queue> queue);
  // Takes the endpoint that a call on the queue's connection has returned.
  static Result<std::shared_ptr<Endpoint>> Adopt(Client& client, std::shared_ptr<Queue> queue,
                                                 const Rdmareg__V1__CreateEndpointResponse& reply);
  // Gives up one that came too late: see CallOptions.
  static void Disown(Connection& connection, const Rdmareg__V1__CreateEndpointResponse& reply);

  Endpoint(std::shared_ptr<Client> client, std::shared_ptr<Queue> queue, EndpointTraits traits);
  ~Endpoint();

  const std::shared_ptr<Queue>& queue() const { return queue_; }
  const EndpointTraits& traits() const { return traits_; }
  uint64_t peer_epoch() const { return peer_epoch_; }

  // What the C functions of these names do.
  Result<rdmareg_address> Address();
  Status Connect(const rdmareg_address& peer);
  Status Reset();
  Result<rdmareg_endpoint_info> Query(std::string& failure);
  Status ShutDown();
  // Shuts it down even if the daemon does not answer.
  void Abandon();
  void Cancel(uint64_t tag);
  Result<rdmareg_completion> Await(uint64_t tag, Deadline deadline);

  // Posts a plan as it is, whatever memory its leases stand for. The program's go through Launch.
  Status Submit(Plan plan, Deadline deadline);
  // Waits for the operation that was submitted with this `outcome`.
  Result<rdmareg_completion> Await(const Outcome& outcome, Deadline deadline);
  // Gives the program a completion that the library has made up from its own operations.
  void Deliver(rdmareg_completion completion);

 private:
  using EndpointReply = Reply<Rdmareg__V1__Endpoint>;
  struct Poster;

  Result<EndpointReply> Ask(const Method<Rdmareg__V1__Endpoint>& method);
  Status Close(bool regardless);
  Status Note(const Rdmareg__V1__Endpoint* state);

  // Memory for the bytes of notices, made on first use.
  Result<std::shared_ptr<Lease>> NoticeMemory();
  // These need the queue's lock.
  Status AwaitRoom(Queue::Lock& lock, const Plan& plan, size_t entries, const Poster& poster,
                   Deadline deadline);
  void Feed(Queue::Lock& lock, std::span<const proto::Request> entries, const Poster& poster,
            Deadline deadline);

  const std::shared_ptr<Client> client_;
  const std::shared_ptr<Queue> queue_;
  const EndpointTraits traits_;
  std::atomic<bool> connected_ = false;
  std::atomic<uint64_t> peer_epoch_ = 0;

  // Under the queue's lock.
  Rings rings_;
  std::vector<Poster*> posters_;
  rdmareg_address address_{};

  // Held across calls to the daemon, so before the queue's lock.
  std::mutex mu_;
  std::shared_ptr<Lease> notices_;
  bool shut_down_ = false;
};

// Where every operation of the program's starts. It is the seam for memory that needs more than a
// post: waiting for a GPU stream first, staging, or a flush at completion.
Status Launch(Endpoint& endpoint, Plan plan, Deadline deadline);

}  // namespace rdmareg::client

#endif  // RDMAREG_CLIENT_TRANSFER_ENDPOINT_H_
