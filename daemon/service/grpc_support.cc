#include "daemon/service/grpc_support.h"

#include "base/printable.h"
#include "daemon/support/error.h"
#include "proto/frames.h"

namespace rdmareg {

void ServeQueue(grpc::CompletionQueue& queue) {
  void* tag = nullptr;
  bool ok = false;
  while (queue.Next(&tag, &ok)) static_cast<GrpcTag*>(tag)->OnEvent(ok);
}

grpc::Status FailureOf(grpc::ServerContext& context, const absl::Status& why) {
  constexpr size_t kMaxBytes = 2000;  // Escaped, it must fit the peer's limit on metadata.
  context.AddTrailingMetadata(proto::kReasonMetadata, ReasonName(ReasonOf(why)));
  return {static_cast<grpc::StatusCode>(why.code()),
          Printable(std::string(why.message().substr(0, kMaxBytes)))};
}

}  // namespace rdmareg
