#include "daemon/rpc/grpc_support.h"

#include <google/protobuf/stubs/logging.h>
#include <grpc/grpc.h>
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
  // Never undone: the library's shutdown would wait for ever for a thread that it failed to start.
  grpc_init();
}

void ServeQueue(grpc::CompletionQueue& queue) {
  void* tag = nullptr;
  bool ok = false;
  while (queue.Next(&tag, &ok)) static_cast<GrpcTag*>(tag)->OnEvent(ok);
}

bool ParseMessage(grpc::ByteBuffer& bytes, google::protobuf::MessageLite& message) {
  grpc::Slice slice;
  const bool present = bytes.DumpToSingleSlice(&slice).ok();
  bytes.Clear();
  return present && message.ParseFromArray(slice.begin(), static_cast<int>(slice.size()));
}

grpc::ByteBuffer SerializeMessage(const google::protobuf::MessageLite& message) {
  const grpc::Slice slice(message.SerializeAsString());
  return {&slice, 1};
}

grpc::Status FailureOf(grpc::ServerContext& context, const absl::Status& why) {
  // gRPC may send each byte as three, and the result must fit the peer's limit of 8 KiB on
  // metadata.
  constexpr size_t kMaxBytes = 2000;
  const std::string text = Printable(std::string(why.message().substr(0, kMaxBytes)));
  context.AddTrailingMetadata(proto::kReasonMetadata, ReasonName(ReasonOf(why)));
  // The cut may split a character.
  return {static_cast<grpc::StatusCode>(why.code()), Printable(text.substr(0, kMaxBytes))};
}

}  // namespace rdmareg
