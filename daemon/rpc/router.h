// Binds the calls of rpc.sock to handlers, which see protobuf types and nothing of gRPC.
#ifndef RDMAREG_DAEMON_RPC_ROUTER_H_
#define RDMAREG_DAEMON_RPC_ROUTER_H_

#include <functional>
#include <map>
#include <memory>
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
  virtual absl::Status Parse(Message& request) = 0;
  // `response` is ignored unless `status` is OK.
  virtual void Answer(const absl::Status& status, const Message& response) = 0;
};

class Router {
 public:
  struct Route {
    bool is_public = false;
    std::function<void(std::unique_ptr<Call>)> handler;
  };
  // By service, then by method.
  using Routes = std::map<std::string, std::map<std::string, Route>>;

  // The handler runs on a worker of the caller's tenant, and may block.
  template <typename Request, typename Response>
  void Add(const char* service, const char* method,
           absl::Status (*handler)(Client&, const Request&, Response&)) {
    AddDeferred(service, method, [handler](std::unique_ptr<Call> call) {
      Request request;
      Response response;
      absl::Status status = call->Parse(request);
      if (status.ok()) status = handler(call->client(), request, response);
      call->Answer(status, response);
    });
  }

  // For a call that may wait for long, and so must not occupy a worker: the handler starts on one,
  // and may keep the call to answer it later.
  void AddDeferred(const char* service, const char* method,
                   std::function<void(std::unique_ptr<Call>)> handler) {
    routes_[service][method] = {.handler = std::move(handler)};
  }

  // For a call that needs no token. The handler runs on the thread that all tenants share.
  void AddPublic(const char* service, const char* method,
                 std::function<void(std::unique_ptr<Call>)> handler) {
    routes_[service][method] = {.is_public = true, .handler = std::move(handler)};
  }

  const Routes& routes() const { return routes_; }

 private:
  Routes routes_;
};

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_RPC_ROUTER_H_
