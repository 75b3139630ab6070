// What the daemon's two gRPC servers share.
#ifndef RDMAREG_DAEMON_RPC_GRPC_SUPPORT_H_
#define RDMAREG_DAEMON_RPC_GRPC_SUPPORT_H_

#include <grpcpp/completion_queue.h>
#include <grpcpp/server_context.h>

#include "absl/status/status.h"

namespace rdmareg {

// Call it before either server starts.
void SetUpGrpc();

// Every tag on a server's completion queue is one of these.
class GrpcTag {
 public:
  virtual ~GrpcTag() = default;
  virtual void OnEvent(bool ok) = 0;
};

// Hands the queue's events to their tags, until it has been shut down and is empty.
void ServeQueue(grpc::CompletionQueue& queue);

// A failure as the caller gets it, with its reason added to the call's trailers.
grpc::Status FailureOf(grpc::ServerContext& context, const absl::Status& why);

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_RPC_GRPC_SUPPORT_H_
