// Calls to rdmareg.v1.Admin. They go by the method's name, which keeps gRPC's headers in one file.
#ifndef RDMAREG_DAEMON_CTL_CALL_H_
#define RDMAREG_DAEMON_CTL_CALL_H_

#include <string>

#include "absl/status/statusor.h"
#include "daemon/ctl/command.h"

namespace google::protobuf {
class Message;
}

namespace rdmareg::ctl {

// Connects and calls. The parts of a streamed answer are merged. Fails with kUnavailable if there
// is no daemon, with kDenied if this user may not ask it, and else with the daemon's reason.
// A user who may not open admin.sock makes the calls that change nothing as a client.
absl::Status CallDaemon(const Context& context, const std::string& method,
                        const google::protobuf::Message& request,
                        google::protobuf::Message& response);

template <typename Response>
absl::StatusOr<Response> Call(const Context& context, const std::string& method,
                              const google::protobuf::Message& request) {
  Response response;
  if (absl::Status called = CallDaemon(context, method, request, response); !called.ok()) {
    return called;
  }
  return response;
}

}  // namespace rdmareg::ctl

#endif  // RDMAREG_DAEMON_CTL_CALL_H_
