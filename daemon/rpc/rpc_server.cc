#include "daemon/rpc/rpc_server.h"

#include <google/protobuf/descriptor.h>
#include <grpcpp/alarm.h>
#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/resource_quota.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>
#include <grpcpp/server_context.h>
#include <grpcpp/server_posix.h>
#include <grpcpp/support/async_unary_call.h>
#include <pthread.h>

#include <climits>
#include <deque>
#include <thread>
#include <vector>

#include "daemon/rpc/grpc_support.h"
#include "daemon/rpc/health.h"
#include "daemon/rpc/http2_budget.h"
#include "daemon/rpc/relay.h"
#include "proto/endpoints.grpc.pb.h"
#include "proto/frames.h"
#include "proto/names.grpc.pb.h"
#include "proto/registry.grpc.pb.h"

namespace rdmareg {
namespace {

constexpr int kMaxRequestBytes = 1 << 20;
// A call outside the tenant's quota must be small. A full batch of releases fits.
constexpr size_t kMaxUnchargedBytes = 16 << 10;
constexpr int kMaxReflectionThreads = 8;

class GrpcServer;
struct Exchange;

struct Method {
  std::string name;
  const Router::Route& route;
  // Asks gRPC to fill in the exchange when the next call of this method arrives.
  std::function<void(Exchange&, grpc::ServerCompletionQueue*)> request;
};

// gRPC's state for one call, and the tag of all its events: the arrival, the sending of the answer
// and, for a call that may wait, its end. Only the server's thread calls gRPC with it.
struct Exchange final : GrpcTag {
  Exchange(GrpcServer& server, const Method& method) : server(server), method(method) {}
  void OnEvent(bool ok) override;
  void Finish();

  GrpcServer& server;
  const Method& method;
  grpc::ServerContext context;
  grpc::ServerAsyncResponseWriter<grpc::ByteBuffer> writer{&context};
  std::weak_ptr<Client> client;
  std::stop_source cancellation;
  int events_left = 0;  // 0 until the call arrives.
  bool finished = false;

  // These belong to the GrpcCall until it has answered.
  grpc::ByteBuffer request;
  grpc::ByteBuffer response;
  absl::Status status;
};

// A generated service whose requests and responses are raw bytes. It would otherwise parse each
// request on the shared thread, before the caller is known.
template <typename Generated>
class RawService : public Generated::Service {
 public:
  RawService(const Router& router, std::deque<Method>& methods) {
    const google::protobuf::ServiceDescriptor& service =
        *google::protobuf::DescriptorPool::generated_pool()->FindServiceByName(
            Generated::service_full_name());
    for (int i = 0; i < service.method_count(); ++i) {
      this->MarkMethodRaw(i);
      const auto request = [this, i](Exchange& exchange, grpc::ServerCompletionQueue* queue) {
        this->RequestAsyncUnary(i, &exchange.context, &exchange.request, &exchange.writer, queue,
                                queue, &exchange);
      };
      methods.push_back(
          {service.method(i)->name(), router.Find(service.method(i)->full_name()), request});
    }
  }
};

// Carries answered calls from any thread back to the server's.
class AnswerQueue final : public GrpcTag {
 public:
  void Push(Exchange& exchange, grpc::CompletionQueue& queue) ABSL_LOCKS_EXCLUDED(mu_) {
    absl::MutexLock lock(&mu_);
    if (answered_.empty()) alarm_.Set(&queue, gpr_inf_past(GPR_CLOCK_MONOTONIC), this);
    answered_.push_back(&exchange);
  }

  void OnEvent(bool /*ok*/) override {
    absl::ReleasableMutexLock lock(&mu_);
    const std::vector<Exchange*> answered = std::exchange(answered_, {});
    lock.Release();
    for (Exchange* const exchange : answered) exchange->Finish();
  }

 private:
  absl::Mutex mu_;
  grpc::Alarm alarm_ ABSL_GUARDED_BY(mu_);
  std::vector<Exchange*> answered_ ABSL_GUARDED_BY(mu_);
};

class GrpcCall : public Call {
 public:
  explicit GrpcCall(Exchange& exchange) : exchange_(&exchange) {}
  ~GrpcCall() override {
    if (exchange_ != nullptr) End(Error(Reason::kUnavailable, "the daemon gave up the call"));
  }

  absl::Status Admit(const Clients& clients) {
    const auto& metadata = exchange_->context.client_metadata();
    const auto entry = metadata.find(proto::kTokenMetadata);
    const grpc::string_ref token = entry == metadata.end() ? "" : entry->second;
    ASSIGN_OR_RETURN(client_, clients.Authenticate({token.data(), token.size()}));
    ASSIGN_OR_RETURN(charge_, Reserve(exchange_->method.route.kind));
    exchange_->client = client_;
    return absl::OkStatus();
  }

  Client& client() override { return *client_; }
  std::stop_token cancellation() const override { return exchange_->cancellation.get_token(); }

  absl::Status Parse(Message& request) override {
    if (ParseMessage(exchange_->request, request)) return absl::OkStatus();
    return Error(Reason::kInvalid, "the request is not a valid %s; check that its text is UTF-8",
                 request.GetTypeName());
  }

  void Answer(const absl::Status& status, const Message& response) override {
    if (status.ok()) exchange_->response = SerializeMessage(response);
    End(status);
  }

  void End(const absl::Status& status);

 private:
  absl::StatusOr<Charge> Reserve(Router::Kind kind) {
    const bool small = exchange_->request.Length() <= kMaxUnchargedBytes;
    if (small && kind == Router::Kind::kRelease) {
      if (auto charge = client_->release_calls().Reserve(Resource::kRequests); charge.ok())
        return charge;
    }
    if (small && kind == Router::Kind::kWait) {
      if (auto charge = client_->waiting_calls().Reserve(Resource::kRequests); charge.ok())
        return charge;
      return Error(Reason::kBusy, "this client is opening %d names already; wait for one of them",
                   Client::kCallAllowance);
    }
    return client_->tenant().quota().Reserve(Resource::kRequests);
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
    builder.AddChannelArgument(GRPC_ARG_MAX_METADATA_SIZE,
                               int{Http2Budget::kMaxDecodedHeaderBytes});
    // The client library has no thread, so an idle one answers no ping.
    builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, INT_MAX);
    builder.AddChannelArgument(GRPC_ARG_HTTP2_BDP_PROBE, 0);
    builder.AddChannelArgument(GRPC_ARG_ENABLE_CHANNELZ, 0);
    // A small compressed request could grow without limit before its size is checked.
    builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_DEFLATE, false);
    builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_GZIP, false);
    builder.AddChannelArgument(GRPC_ARG_ENABLE_PER_MESSAGE_DECOMPRESSION, 0);
    builder.RegisterService(&registry_).RegisterService(&endpoints_).RegisterService(&names_);
    builder.RegisterService(health_.service());
    queue_ = builder.AddCompletionQueue();
    server_ = builder.BuildAndStart();
    if (!server_) return Error(Reason::kInternal, "cannot start the gRPC server");

    for (const Method& method : methods_) Await(method);
    health_.Start(*queue_);
    thread_ = std::thread([this] {
      pthread_setname_np(pthread_self(), "rpc");
      ServeQueue(*queue_);
    });
    return absl::OkStatus();
  }

  absl::Status Serve(std::shared_ptr<const PeerSocket> connection) override {
    ASSIGN_OR_RETURN(UniqueFd socket, Relay::Start(host_.loop, std::move(connection)));
    grpc::AddInsecureChannelFromFd(server_.get(), socket.Release());
    return absl::OkStatus();
  }

  void OnArrival(Exchange& exchange) {
    Dispatch(exchange.method.route, std::make_unique<GrpcCall>(exchange));
    Await(exchange.method);
  }

  void OnAnswer(Exchange& exchange) { answers_.Push(exchange, *queue_); }

 private:
  void Await(const Method& method) ABSL_LOCKS_EXCLUDED(mu_) {
    absl::MutexLock lock(&mu_);
    if (stopping_) return;
    auto* const exchange = new Exchange(*this, method);
    if (method.route.on_cancel != nullptr) exchange->context.AsyncNotifyWhenDone(exchange);
    method.request(*exchange, queue_.get());
  }

  void Dispatch(const Router::Route& route, std::unique_ptr<GrpcCall> call) {
    if (route.kind == Router::Kind::kPublic) return route.handler(std::move(call));
    if (const absl::Status admitted = call->Admit(host_.clients); !admitted.ok()) {
      return call->End(admitted);
    }
    Workers& workers = call->client().tenant().workers();
    auto task = [&route, call = std::move(call)]() mutable { route.handler(std::move(call)); };
    if (route.kind == Router::Kind::kRelease) return workers.PostRelease(std::move(task));
    workers.Post(std::move(task));
  }

  Host& host_;
  const Router router_;
  std::deque<Method> methods_;
  RawService<v1::Registry> registry_{router_, methods_};
  RawService<v1::Endpoints> endpoints_{router_, methods_};
  RawService<v1::Names> names_{router_, methods_};
  AsyncHealth health_;
  AnswerQueue answers_;
  std::unique_ptr<grpc::ServerCompletionQueue> queue_;
  std::unique_ptr<grpc::Server> server_;
  std::thread thread_;
  absl::Mutex mu_;
  bool stopping_ ABSL_GUARDED_BY(mu_) = false;
};

void GrpcCall::End(const absl::Status& status) {
  if (client_ && !status.ok()) {
    client_->tenant().NoteRefusal(client_->id(), exchange_->method.name, status);
  }
  // The refund comes before the answer, so that the quota never refuses a client's next call.
  charge_ = {};
  Exchange& exchange = *std::exchange(exchange_, nullptr);
  exchange.status = status;
  exchange.server.OnAnswer(exchange);
}

void Exchange::OnEvent(bool ok) {
  if (events_left == 0 && ok) {
    events_left = method.route.on_cancel != nullptr ? 2 : 1;
    return server.OnArrival(*this);
  }
  if (--events_left <= 0) {
    delete this;
  } else if (!finished) {
    // A call that ends before it is answered has been cancelled.
    cancellation.request_stop();
    if (const std::shared_ptr<Client> caller = client.lock()) {
      caller->tenant().workers().Post(
          [caller, &route = method.route] { route.on_cancel(*caller); });
    }
  }
}

void Exchange::Finish() {
  finished = true;
  if (status.ok()) return writer.Finish(response, grpc::Status::OK, this);
  writer.FinishWithError(FailureOf(context, status), this);
}

}  // namespace

absl::StatusOr<std::unique_ptr<RpcServer>> RpcServer::Start(Host& host, Router router) {
  auto server = std::make_unique<GrpcServer>(host, std::move(router));
  RETURN_IF_ERROR(server->Start());
  return server;
}

}  // namespace rdmareg
