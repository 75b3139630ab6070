#ifndef RDMAREG_CLIENT_TRANSFER_ENDPOINT_H_
#define RDMAREG_CLIENT_TRANSFER_ENDPOINT_H_

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "client/session/client.h"
#include "client/support/mutex.h"
#include "client/transfer/operation.h"
#include "client/transfer/queue.h"
#include "client/transfer/rings.h"
#include "client/wire/endpoints.h"

namespace rdmareg::client {

class Transfers;

// The client's side of a queue pair in the daemon. Thread-safe.
class Endpoint {
 public:
  // As rdmareg_post, rdmareg_post_batch and rdmareg_try_post behave.
  enum class PostMode { kSingle, kBatch, kNeverBlock };
  // Calls the builder's Begin, and adds the memory, for the operation with this index.
  using Describe = std::function<Status(size_t index, OperationBuilder& builder)>;

  // Takes over an endpoint that the daemon has made for `queue`, and closes it on failure.
  static Result<std::shared_ptr<Endpoint>> Open(std::shared_ptr<Client> client,
                                                Transfers& transfers, std::shared_ptr<Queue> queue,
                                                const wire::NewEndpoint& created);
  Endpoint(std::shared_ptr<Client> client, Transfers& transfers, std::shared_ptr<Queue> queue,
           const wire::EndpointState& state, Rings rings);
  ~Endpoint();

  Client& client() const { return *client_; }
  const std::shared_ptr<Queue>& queue() const { return queue_; }
  const EndpointTraits& traits() const { return traits_; }

  // What the C functions of these names do.
  Result<rdmareg_address> Address();
  Status Connect(const rdmareg_address& peer);
  Status Reset();
  Result<rdmareg_endpoint_info> Query(std::string& failure);
  void Cancel(uint64_t tag);
  Result<rdmareg_completion> Await(uint64_t tag, Deadline deadline);

  // Posts all of the operations or none. Only a post that never blocks returns false, which means
  // that it should be tried again.
  Result<bool> Post(size_t count, PostMode mode, const Describe& describe);

  // These three close it. Its operations end with `outcome`, and later calls fail with `why`.
  struct Closing {
    Status why = Fail(Reason::kStale, "this endpoint has been closed");
    proto::FaultInfo outcome = proto::Describe(proto::Fault::kFlushed);
  };
  // Fails, and leaves it open, unless the daemon confirms that the NIC has let go.
  Status ShutDown(const Closing& closing);
  // Does not ask the daemon, so the operations end with a warning in place of `outcome`.
  void Abandon(const Closing& closing);
  // The first, and if that fails the second.
  void Close();

 private:
  struct Posting;

  Result<wire::EndpointState> Control(const std::function<Result<wire::EndpointState>()>& call);
  void Update(const wire::EndpointState& state);
  void EndOperations(const Status& why, const proto::FaultInfo& outcome);
  Status Schedule(Posting& posting);
  Result<std::shared_ptr<Lease>> NoticeMemory();
  Status PrepareNotice(Posting& posting);

  // The steps of a post. Most let go of the lock at times.
  Result<bool> Submit(Posting& posting) RDMAREG_REQUIRES(queue_->mutex());
  Result<bool> AwaitRoom(Posting& posting) RDMAREG_REQUIRES(queue_->mutex());
  Result<bool> PrepareMemory(Posting& posting) RDMAREG_REQUIRES(queue_->mutex());
  void WriteNotice(Posting& posting) RDMAREG_REQUIRES(queue_->mutex());
  void PostInParts(Posting& posting) RDMAREG_REQUIRES(queue_->mutex());
  Status AppendParts(Posting& posting) RDMAREG_REQUIRES(queue_->mutex());
  template <typename Done>
  Status WaitToPost(Posting& posting, Done done) RDMAREG_REQUIRES(queue_->mutex());
  Status AwaitReceivePosted(Posting& posting) RDMAREG_REQUIRES(queue_->mutex());

  const std::shared_ptr<Client> client_;
  Transfers& transfers_;  // It lasts as long as the client.
  const std::shared_ptr<Queue> queue_;
  const EndpointTraits traits_;
  const uint32_t send_entries_;
  const uint32_t receive_entries_;
  std::atomic<bool> connected_ = false;
  std::atomic<uint64_t> peer_epoch_ = 0;
  std::atomic<bool> closed_ = false;

  // Held across a call that returns the endpoint's state, so that the last reply is the one kept.
  TimedMutex control_;
  TimedMutex closing_;

  Rings rings_ RDMAREG_GUARDED_BY(queue_->mutex());
  std::vector<Posting*> postings_ RDMAREG_GUARDED_BY(queue_->mutex());  // For Cancel.
  rdmareg_address address_ RDMAREG_GUARDED_BY(queue_->mutex()){};
  // Notices complete in order, so their memory is used as a ring. It is made on first use.
  std::shared_ptr<Lease> notice_memory_ RDMAREG_GUARDED_BY(queue_->mutex());
  uint64_t notices_posted_ RDMAREG_GUARDED_BY(queue_->mutex()) = 0;
};

}  // namespace rdmareg::client

#endif  // RDMAREG_CLIENT_TRANSFER_ENDPOINT_H_
