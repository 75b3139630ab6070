// What the daemon's two gRPC servers share.
#ifndef RDMAREG_DAEMON_RPC_GRPC_SUPPORT_H_
#define RDMAREG_DAEMON_RPC_GRPC_SUPPORT_H_

#include <google/protobuf/message_lite.h>
#include <grpcpp/completion_queue.h>
#include <grpcpp/server_context.h>
#include <grpcpp/support/byte_buffer.h>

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

// ParseMessage empties `bytes`.
bool ParseMessage(grpc::ByteBuffer& bytes, google::protobuf::MessageLite& message);
grpc::ByteBuffer SerializeMessage(const google::protobuf::MessageLite& message);

// A failure as the caller gets it, with its reason added to the call's trailers.
grpc::Status FailureOf(grpc::ServerContext& context, const absl::Status& why);

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_RPC_GRPC_SUPPORT_H_
