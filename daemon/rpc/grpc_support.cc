#include "daemon/rpc/grpc_support.h"

#include <google/protobuf/stubs/logging.h>
#include <grpc/support/log.h>

#include <cstdlib>

#include "absl/strings/match.h"
#include "base/printable.h"
#include "daemon/support/error.h"
#include "daemon/support/log.h"
#include "proto/frames.h"

namespace rdmareg {

void SetUpGrpc() {
  // Both servers count on sharing one epoll set, whatever the environment asks for.
  setenv("GRPC_POLL_STRATEGY", "epoll1", 1);
  // Tenants can make either library complain at will. Left alone, it would write to standard error
  // from whichever thread that happened on, and wait there for a slow reader.
  gpr_set_log_function([](gpr_log_func_args* entry) {
    // An abort follows, which the background log would not outlast.
    if (absl::StartsWithIgnoreCase(entry->message, "assertion failed")) {
      absl::FPrintF(stderr, "gRPC, at %s:%d: %s\n", entry->file, entry->line, entry->message);
    }
    Log(Severity::kDebug, "gRPC: %s", entry->message);
  });
  google::protobuf::SetLogHandler(
      [](google::protobuf::LogLevel, const char*, int, const std::string& message) {
        Log(Severity::kDebug, "protobuf: %s", message);
      });
}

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
