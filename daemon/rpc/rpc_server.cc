#include "daemon/rpc/rpc_server.h"

#include <fcntl.h>
#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/impl/codegen/proto_utils.h>
#include <grpcpp/resource_quota.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>
#include <grpcpp/server_context.h>
#include <grpcpp/server_posix.h>
#include <grpcpp/support/async_unary_call.h>
#include <pthread.h>

#include <cerrno>
#include <climits>
#include <deque>
#include <thread>

#include "daemon/rpc/grpc_support.h"
#include "daemon/rpc/health.h"
#include "daemon/rpc/rpc_guard.h"
#include "proto/frames.h"

namespace rdmareg {
namespace {

constexpr int kMaxRequestBytes = 1 << 20;
constexpr int kMaxReflectionThreads = 8;

// One service whose requests and responses are raw bytes. Generated stubs would parse each request
// on the shared thread, before its caller is known.
class RawService : public grpc::Service {
 public:
  struct Method {
    RawService* service;
    int index;
    std::string name;
    std::string path;
    const Router::Route* route;
  };

  RawService(const std::string& service, const std::map<std::string, Router::Route>& routes) {
    for (const auto& [name, route] : routes) {
      const Method& method = methods_.emplace_back(
          Method{this, static_cast<int>(methods_.size()), name,
                 absl::StrFormat("/rdmareg.v1.%s/%s", service, name), &route});
      AddMethod(new grpc::internal::RpcServiceMethod(
          method.path.c_str(), grpc::internal::RpcMethod::NORMAL_RPC, nullptr));
      MarkMethodRaw(method.index);
    }
  }

  using grpc::Service::RequestAsyncUnary;
  const std::deque<Method>& methods() const { return methods_; }

 private:
  std::deque<Method> methods_;
};

class GrpcServer;

// gRPC's state for one call. It is the tag of both of the call's events: its arrival, and the
// sending of its answer.
struct Exchange final : GrpcTag {
  Exchange(GrpcServer& server, const RawService::Method& method) : server(server), method(method) {}
  void OnEvent(bool ok) override;

  GrpcServer& server;
  const RawService::Method& method;
  grpc::ServerContext context;
  grpc::ByteBuffer request;
  grpc::ServerAsyncResponseWriter<grpc::ByteBuffer> writer{&context};
  bool arrived = false;
};

class GrpcCall : public Call {
 public:
  explicit GrpcCall(Exchange& exchange) : exchange_(&exchange) {}
  ~GrpcCall() override {
    if (exchange_ != nullptr) Fail(Error(Reason::kUnavailable, "the daemon gave up the call"));
  }

  absl::Status Admit(const Clients& clients) {
    const auto& metadata = exchange_->context.client_metadata();
    const auto entry = metadata.find(proto::kTokenMetadata);
    const grpc::string_ref token = entry == metadata.end() ? "" : entry->second;
    ASSIGN_OR_RETURN(client_, clients.Authenticate({token.data(), token.size()}));
    ASSIGN_OR_RETURN(charge_, client_->tenant().quota().Reserve(Resource::kRequests));
    return absl::OkStatus();
  }

  Client& client() override { return *client_; }

  absl::Status Parse(Message& request) override {
    if (grpc::SerializationTraits<Message>::Deserialize(&exchange_->request, &request).ok()) {
      return absl::OkStatus();
    }
    return Error(Reason::kInvalid, "the request is not a valid %s; check that its text is UTF-8",
                 request.GetTypeName());
  }

  void Answer(const absl::Status& status, const Message& response) override {
    if (!status.ok()) return Fail(status);
    grpc::ByteBuffer bytes;
    bool owned = false;
    const grpc::Status written =
        grpc::SerializationTraits<Message>::Serialize(response, &bytes, &owned);
    Exchange* const exchange = Conclude();
    exchange->writer.Finish(bytes, written, exchange);
  }

  void Fail(const absl::Status& why) {
    if (client_) client_->tenant().NoteRefusal(client_->id(), exchange_->method.name, why);
    Exchange* const exchange = Conclude();
    exchange->writer.FinishWithError(FailureOf(exchange->context, why), exchange);
  }

 private:
  // The refund comes before the answer, so that the quota never refuses a client's next call.
  Exchange* Conclude() {
    charge_ = {};
    return std::exchange(exchange_, nullptr);
  }

  Exchange* exchange_;
  std::shared_ptr<Client> client_;
  Charge charge_;
};

class GrpcServer : public RpcServer {
 public:
  GrpcServer(Host& host, Router router) : host_(host), router_(std::move(router)) {}

  ~GrpcServer() override {
    if (!server_) return;
    {
      absl::MutexLock lock(&mu_);
      stopping_ = true;
    }
    health_.Stop();
    server_->Shutdown(std::chrono::system_clock::now());
    queue_->Shutdown();
    thread_.join();
    server_.reset();
  }

  absl::Status Start() {
    grpc::reflection::InitProtoReflectionServerBuilderPlugin();
    grpc::ServerBuilder builder;
    builder.SetMaxReceiveMessageSize(kMaxRequestBytes);
    builder.SetResourceQuota(grpc::ResourceQuota().SetMaxThreads(kMaxReflectionThreads));
    builder.AddChannelArgument(GRPC_ARG_MAX_CONCURRENT_STREAMS, int{proto::kMaxConcurrentCalls});
    // Debian's gRPC can be made to abort as it enforces this limit (CVE-2023-1428), so Http2Budget
    // enforces one instead.
    builder.AddChannelArgument(GRPC_ARG_MAX_METADATA_SIZE, 1 << 30);
    // The client library has no thread, so an idle one answers no ping.
    builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, INT_MAX);
    builder.AddChannelArgument(GRPC_ARG_HTTP2_BDP_PROBE, 0);
    builder.AddChannelArgument(GRPC_ARG_ENABLE_CHANNELZ, 0);
    // A small compressed request could grow without limit before its size is checked.
    builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_DEFLATE, false);
    builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_GZIP, false);
    builder.AddChannelArgument(GRPC_ARG_ENABLE_PER_MESSAGE_DECOMPRESSION, 0);
    for (const auto& [name, routes] : router_.routes()) {
      builder.RegisterService(&services_.emplace_back(name, routes));
    }
    builder.RegisterService(health_.service());
    queue_ = builder.AddCompletionQueue();
    server_ = builder.BuildAndStart();
    if (!server_) return Error(Reason::kInternal, "cannot start the gRPC server");

    for (const RawService& service : services_) {
      for (const RawService::Method& method : service.methods()) Await(method);
    }
    health_.Start(*queue_);
    thread_ = std::thread([this] {
      pthread_setname_np(pthread_self(), "rpc");
      ServeQueue(*queue_);
    });
    return absl::OkStatus();
  }

  absl::Status Serve(std::shared_ptr<const PeerSocket> connection) override {
    const int socket = connection->socket.get();
    UniqueFd duplicate(fcntl(socket, F_DUPFD_CLOEXEC, 0));
    if (!duplicate) return SystemError(Reason::kInternal, errno, "cannot serve rpc.sock");
    RETURN_IF_ERROR(GuardRpcSocket(host_.loop, std::move(connection)));
    grpc::AddInsecureChannelFromFd(server_.get(), duplicate.Release());
    return absl::OkStatus();
  }

  void OnArrival(Exchange& exchange) {
    const RawService::Method& method = exchange.method;
    Dispatch(*method.route, std::make_unique<GrpcCall>(exchange));
    Await(method);
  }

 private:
  void Await(const RawService::Method& method) ABSL_LOCKS_EXCLUDED(mu_) {
    absl::MutexLock lock(&mu_);
    if (stopping_) return;
    auto* const exchange = new Exchange(*this, method);
    method.service->RequestAsyncUnary(method.index, &exchange->context, &exchange->request,
                                      &exchange->writer, queue_.get(), queue_.get(), exchange);
  }

  void Dispatch(const Router::Route& route, std::unique_ptr<GrpcCall> call) {
    if (route.is_public) return route.handler(std::move(call));
    if (const absl::Status admitted = call->Admit(host_.clients); !admitted.ok()) {
      return call->Fail(admitted);
    }
    Workers& workers = call->client().tenant().workers();
    workers.Post([&route, call = std::move(call)]() mutable { route.handler(std::move(call)); });
  }

  Host& host_;
  const Router router_;
  std::deque<RawService> services_;
  AsyncHealth health_;
  std::unique_ptr<grpc::ServerCompletionQueue> queue_;
  std::unique_ptr<grpc::Server> server_;
  std::thread thread_;
  absl::Mutex mu_;
  bool stopping_ ABSL_GUARDED_BY(mu_) = false;
};

void Exchange::OnEvent(bool ok) {
  if (ok && !std::exchange(arrived, true)) return server.OnArrival(*this);
  delete this;
}

}  // namespace

absl::StatusOr<std::unique_ptr<RpcServer>> RpcServer::Start(Host& host, Router router) {
  auto server = std::make_unique<GrpcServer>(host, std::move(router));
  RETURN_IF_ERROR(server->Start());
  return server;
}

}  // namespace rdmareg
