#include "daemon/rpc/health.h"

#include <utility>

#include "absl/time/clock.h"
#include "daemon/rpc/grpc_support.h"

namespace rdmareg {
namespace {

using grpc::health::v1::HealthCheckRequest;
using grpc::health::v1::HealthCheckResponse;

HealthCheckResponse StateOf(const HealthCheckRequest& request) {
  HealthCheckResponse response;
  response.set_status(request.service().empty() ? HealthCheckResponse::SERVING
                                                : HealthCheckResponse::SERVICE_UNKNOWN);
  return response;
}

grpc::Status CheckKnown(const HealthCheckResponse& state) {
  if (state.status() == HealthCheckResponse::SERVING) return grpc::Status::OK;
  return {grpc::StatusCode::NOT_FOUND, "ask about the whole server, with an empty name"};
}

// Consumes a tenant's request. A long one is not parsed, which would hold up the shared thread.
HealthCheckResponse StateOf(grpc::ByteBuffer& bytes) {
  constexpr size_t kMaxRequestBytes = 256;
  HealthCheckRequest request;
  if (bytes.Length() > kMaxRequestBytes || !ParseMessage(bytes, request)) {
    request.set_service("?");
  }
  bytes.Clear();
  return StateOf(request);
}

class SyncHealth final : public grpc::health::v1::Health::Service {
  grpc::Status Check(grpc::ServerContext*, const HealthCheckRequest* request,
                     HealthCheckResponse* response) override {
    *response = StateOf(*request);
    return CheckKnown(*response);
  }

  grpc::Status Watch(grpc::ServerContext* context, const HealthCheckRequest* request,
                     grpc::ServerWriter<HealthCheckResponse>* writer) override {
    writer->Write(StateOf(*request));
    while (!context->IsCancelled()) absl::SleepFor(absl::Milliseconds(200));
    return grpc::Status::CANCELLED;
  }
};

}  // namespace

// Its events are the call's arrival and the sending of the answer.
class AsyncHealth::Check final : public GrpcTag {
 public:
  static void Await(AsyncHealth& health) {
    health.UnlessStopped([&] {
      auto* const call = new Check(health);
      health.service_.RequestCheck(&call->context_, &call->request_, &call->writer_, health.queue_,
                                   health.queue_, call);
    });
  }

  void OnEvent(bool ok) override {
    const auto answer = [this] {
      const HealthCheckResponse state = StateOf(request_);
      writer_.Finish(SerializeMessage(state), CheckKnown(state), this);
    };
    if (ok && !std::exchange(arrived_, true) && health_.UnlessStopped(answer)) {
      return Await(health_);
    }
    delete this;
  }

 private:
  explicit Check(AsyncHealth& health) : health_(health) {}

  AsyncHealth& health_;
  grpc::ServerContext context_;
  grpc::ByteBuffer request_;
  grpc::ServerAsyncResponseWriter<grpc::ByteBuffer> writer_{&context_};
  bool arrived_ = false;
};

// Its events are the call's arrival, the sending of the one answer, and the client's leaving.
class AsyncHealth::Watch final : public GrpcTag {
 public:
  static void Await(AsyncHealth& health) {
    health.UnlessStopped([&] {
      auto* const call = new Watch(health);
      call->context_.AsyncNotifyWhenDone(call);
      health.service_.RequestWatch(&call->context_, &call->request_, &call->writer_, health.queue_,
                                   health.queue_, call);
    });
  }

  void OnEvent(bool ok) override {
    if (ok && !std::exchange(arrived_, true)) {
      const auto answer = [this] { writer_.Write(SerializeMessage(StateOf(request_)), this); };
      events_left_ = health_.UnlessStopped(answer) ? 2 : 1;
      return Await(health_);
    }
    if (--events_left_ == 0) delete this;
  }

 private:
  explicit Watch(AsyncHealth& health) : health_(health) {}

  AsyncHealth& health_;
  grpc::ServerContext context_;
  grpc::ByteBuffer request_;
  grpc::ServerAsyncWriter<grpc::ByteBuffer> writer_{&context_};
  bool arrived_ = false;
  int events_left_ = 1;
};

void AsyncHealth::Start(grpc::ServerCompletionQueue& queue) {
  queue_ = &queue;
  Check::Await(*this);
  Watch::Await(*this);
}

void AsyncHealth::Stop() {
  absl::MutexLock lock(&mu_);
  stopped_ = true;
}

bool AsyncHealth::UnlessStopped(const std::function<void()>& start) {
  absl::MutexLock lock(&mu_);
  if (!stopped_) start();
  return !stopped_;
}

std::unique_ptr<grpc::Service> NewSyncHealth() { return std::make_unique<SyncHealth>(); }

}  // namespace rdmareg
