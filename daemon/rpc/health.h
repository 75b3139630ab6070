// gRPC's health protocol. The library's own service starts threads that poll every socket of the
// process. They take calls away from the thread that is to dispatch them, and wake while idle.
#ifndef RDMAREG_DAEMON_RPC_HEALTH_H_
#define RDMAREG_DAEMON_RPC_HEALTH_H_

#include <functional>
#include <memory>

#include "absl/synchronization/mutex.h"
#include "proto/health.grpc.pb.h"

namespace rdmareg {

// For tenants: a call takes no thread, however long it stays open.
class AsyncHealth {
 public:
  grpc::Service* service() { return &service_; }
  // The queue's thread runs ServeQueue. Stop before shutting the queue down.
  void Start(grpc::ServerCompletionQueue& queue);
  void Stop() ABSL_LOCKS_EXCLUDED(mu_);

 private:
  class Check;
  class Watch;

  // gRPC aborts if anything is started on a queue that has been shut down.
  bool UnlessStopped(const std::function<void()>& start) ABSL_LOCKS_EXCLUDED(mu_);

  using Health = grpc::health::v1::Health;
  Health::WithRawMethod_Check<Health::WithRawMethod_Watch<Health::Service>> service_;
  grpc::ServerCompletionQueue* queue_ = nullptr;
  absl::Mutex mu_;
  bool stopped_ ABSL_GUARDED_BY(mu_) = false;
};

// For operators, whose server has no thread for a queue.
std::unique_ptr<grpc::Service> NewSyncHealth();

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_RPC_HEALTH_H_
