// Binds the calls of rpc.sock to handlers, which see protobuf types and nothing of gRPC.
#ifndef RDMAREG_DAEMON_RPC_ROUTER_H_
#define RDMAREG_DAEMON_RPC_ROUTER_H_

#include <functional>
#include <map>
#include <memory>
#include <stop_token>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "daemon/session/client.h"
#include "daemon/support/error.h"

namespace google::protobuf {
class MessageLite;
}

namespace rdmareg {

// A call that awaits its answer. Any one thread may give it. Destroying it unanswered fails it.
class Call {
 public:
  using Message = google::protobuf::MessageLite;

  virtual ~Call() = default;

  // Not for a public call.
  virtual Client& client() = 0;
  // Tells whether the caller has given up, for a call that may wait.
  virtual std::stop_token cancellation() const = 0;
  virtual absl::Status Parse(Message& request) = 0;
  // `response` is ignored unless `status` is OK.
  virtual void Answer(const absl::Status& status, const Message& response) = 0;
};

class Router {
 public:
  using Handler = std::function<void(std::unique_ptr<Call>)>;

  enum class Kind : uint8_t {
    kPublic,    // It needs no token, and runs on the thread that all tenants share.
    kOrdinary,  // It counts against the tenant's `requests`.
    kRelease,   // It gives something back, so no other call can have it refused or delayed.
    kWait,      // It may wait for another call, so it must hold nothing that the other needs.
  };

  struct Route {
    Kind kind = Kind::kOrdinary;
    // Starts on a worker of the caller's tenant, and may keep the call to answer it later.
    Handler handler;
    // For kWait: runs on a worker if the caller gives up before the answer.
    void (*on_cancel)(Client&) = nullptr;
  };

  // `method` is a name such as "Registry.Register".
  void Add(const std::string& method, Route route) {
    routes_["rdmareg.v1." + method] = std::move(route);
  }

  // For a handler that answers by returning. It may block.
  template <typename Request, typename Response>
  void Add(const std::string& method, absl::Status (*handler)(Client&, const Request&, Response&),
           Kind kind = Kind::kOrdinary) {
    Add(method, {kind, [handler](std::unique_ptr<Call> call) {
                   Request request;
                   Response response;
                   absl::Status status = call->Parse(request);
                   if (status.ok()) status = handler(call->client(), request, response);
                   call->Answer(status, response);
                 }});
  }

  // Every method of the services has a route.
  const Route& Find(const std::string& full_name) const { return routes_.at(full_name); }

 private:
  std::map<std::string, Route> routes_;
};

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_RPC_ROUTER_H_
