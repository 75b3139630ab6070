#include "daemon/admin/admin_server.h"

#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>
#include <grpcpp/server_posix.h>

#include <algorithm>

#include "absl/synchronization/notification.h"
#include "absl/time/clock.h"
#include "base/printable.h"
#include "daemon/admin/actions.h"
#include "daemon/admin/configurator.h"
#include "daemon/admin/declarations.h"
#include "daemon/admin/drains.h"
#include "daemon/admin/figures.h"
#include "daemon/admin/inventory.h"
#include "daemon/admin/policy_report.h"
#include "daemon/rpc/grpc_support.h"
#include "daemon/rpc/health.h"
#include "daemon/support/error.h"
#include "daemon/tenant/accounts.h"
#include "proto/admin.grpc.pb.h"

namespace rdmareg {
namespace {

using grpc::ServerContext;

constexpr int kItemsPerPart = 500;

template <typename Response>
grpc::Status Answer(ServerContext& context, absl::StatusOr<Response> result, Response& response) {
  if (!result.ok()) return FailureOf(context, result.status());
  response = *std::move(result);
  return grpc::Status::OK;
}

// Early enough for the caller to hear why the time ran out.
absl::Time DeadlineOf(const ServerContext& context) {
  const absl::Duration left =
      std::min(absl::FromChrono(context.deadline()) - absl::Now(), absl::Hours(1));
  return absl::Now() + left - std::min(left / 4, absl::Seconds(1));
}

// Runs work that may block without limit on a thread of its own, which goes on if the call ends.
template <typename Response>
absl::StatusOr<Response> Await(ServerContext& context, const char* if_late,
                               absl::AnyInvocable<absl::StatusOr<Response>()> work) {
  struct Outcome {
    absl::Notification ready;
    absl::StatusOr<Response> result;
  };
  const auto outcome = std::make_shared<Outcome>();
  Workers().PostRelease([outcome, work = std::move(work)]() mutable {
    outcome->result = work();
    outcome->ready.Notify();
  });
  // gRPC's synchronous API offers no way to wait for a cancellation.
  const absl::Time deadline = DeadlineOf(context);
  while (!outcome->ready.WaitForNotificationWithTimeout(absl::Milliseconds(50))) {
    if (context.IsCancelled() || absl::Now() > deadline)
      return MakeError(Reason::kTimeout, if_late);
  }
  return outcome->result;
}

template <typename Listing, typename Info>
grpc::Status Stream(Host& host, const v1::Filter& filter, grpc::ServerWriter<Listing>& writer,
                    void (*list)(Host&, const v1::Filter&, Emit<Info>), Info* (Listing::*add)()) {
  Listing part;
  int items = 0;
  bool heard = true;
  list(host, filter, [&](Info info) {
    *(part.*add)() = std::move(info);
    if (++items % kItemsPerPart != 0) return;
    heard = heard && writer.Write(part);
    part.Clear();
  });
  return heard && writer.Write(part) ? grpc::Status::OK : grpc::Status::CANCELLED;
}

class AdminService final : public v1::Admin::Service {
 public:
  AdminService(Host& host, Configurator& configurator, Declarations& declarations, Drains& drains)
      : host_(host), configurator_(configurator), declarations_(declarations), drains_(drains) {}

  grpc::Status GetStatus(ServerContext*, const v1::GetStatusRequest*,
                         v1::DaemonStatus* status) override {
    *status = DescribeHost(host_);
    const Configurator::Report report = configurator_.report();
    status->set_config_file(Printable(report.file));
    status->set_config_error(Printable(report.error));
    status->set_metrics_address(report.metrics_address);
    const std::shared_ptr<const Policy> policy = host_.tenants.policy();
    for (const Account& account : policy->unresolved) {
      status->add_config_warnings(Printable(Describe(account)));
    }
    return grpc::Status::OK;
  }

  grpc::Status ListDevices(ServerContext*, const v1::ListDevicesRequest*,
                           v1::DeviceListing* listing) override {
    *listing = rdmareg::ListDevices(host_);
    return grpc::Status::OK;
  }

  grpc::Status ListTenants(ServerContext*, const v1::Filter* filter,
                           grpc::ServerWriter<v1::TenantListing>* writer) override {
    return Stream(host_, *filter, *writer, rdmareg::ListTenants, &v1::TenantListing::add_tenants);
  }

  grpc::Status ListClients(ServerContext*, const v1::Filter* filter,
                           grpc::ServerWriter<v1::ClientListing>* writer) override {
    return Stream(host_, *filter, *writer, rdmareg::ListClients, &v1::ClientListing::add_clients);
  }

  grpc::Status ListRegions(ServerContext*, const v1::Filter* filter,
                           grpc::ServerWriter<v1::RegionListing>* writer) override {
    return Stream(host_, *filter, *writer, rdmareg::ListRegions, &v1::RegionListing::add_regions);
  }

  grpc::Status ListEndpoints(ServerContext*, const v1::Filter* filter,
                             grpc::ServerWriter<v1::EndpointListing>* writer) override {
    return Stream(host_, *filter, *writer, rdmareg::ListEndpoints,
                  &v1::EndpointListing::add_endpoints);
  }

  grpc::Status ListNames(ServerContext*, const v1::Filter* filter,
                         grpc::ServerWriter<v1::NameListing>* writer) override {
    return Stream(host_, *filter, *writer, rdmareg::ListNames, &v1::NameListing::add_names);
  }

  grpc::Status GetFigures(ServerContext* context, const v1::Filter* filter,
                          v1::Figures* figures) override {
    auto result = Await<v1::Figures>(
        *context, "a NIC's driver has not answered for its counters; see the kernel's log",
        [&host = host_, tenant = filter->tenant()] { return rdmareg::GetFigures(host, tenant); });
    return Answer(*context, std::move(result), *figures);
  }

  grpc::Status Remove(ServerContext* context, const v1::RemoveRequest* request,
                      v1::RemoveResponse* response) override {
    auto result = Await<v1::RemoveResponse>(
        *context, "a call into the NIC's driver has not returned; the removal goes on",
        [&host = host_, request = *request] { return RemoveName(host, request); });
    return Answer(*context, std::move(result), *response);
  }

  grpc::Status Revoke(ServerContext* context, const v1::RevokeRequest* request,
                      v1::RevokeResponse* response) override {
    auto result = Await<v1::RevokeResponse>(
        *context,
        "a call into the NIC's driver has not returned, so the NIC may still reach the memory; the "
        "revocation goes on, and `rdmaregctl regions` shows what is left",
        [&host = host_, request = *request, deadline = DeadlineOf(*context)] {
          return rdmareg::Revoke(host, request, deadline);
        });
    return Answer(*context, std::move(result), *response);
  }

  grpc::Status Drain(ServerContext* context, const v1::DrainRequest* request,
                     v1::DrainResponse* response) override {
    return Answer(*context, drains_.Apply(*request), *response);
  }

  grpc::Status Reload(ServerContext* context, const v1::ReloadRequest*,
                      v1::ReloadResponse* response) override {
    auto result = Await<v1::ReloadResponse>(
        *context,
        "reading the file, or looking up a user or group, has not ended; the reload goes on",
        [&configurator = configurator_]() -> absl::StatusOr<v1::ReloadResponse> {
          ASSIGN_OR_RETURN(const std::vector<std::string> warnings, configurator.Reload());
          v1::ReloadResponse reloaded;
          reloaded.set_config_file(Printable(configurator.report().file));
          for (const std::string& warning : warnings) reloaded.add_warnings(Printable(warning));
          return reloaded;
        });
    return Answer(*context, std::move(result), *response);
  }

  grpc::Status GetPolicy(ServerContext* context, const v1::PolicyRequest* request,
                         v1::PolicyReport* report) override {
    grpc::Status status = Answer(*context, ReportPolicy(host_, *request), *report);
    for (const std::string& file : configurator_.report().files) report->add_files(Printable(file));
    return status;
  }

  grpc::Status Declare(ServerContext* context, const v1::Declaration* declaration,
                       v1::DeclareResponse* response) override {
    return Answer(*context, declarations_.Declare(*declaration), *response);
  }

 private:
  Host& host_;
  Configurator& configurator_;
  Declarations& declarations_;
  Drains& drains_;
};

class GrpcAdminServer : public AdminServer {
 public:
  GrpcAdminServer(Host& host, Configurator& configurator, Declarations& declarations,
                  Drains& drains)
      : service_(host, configurator, declarations, drains) {
    grpc::reflection::InitProtoReflectionServerBuilderPlugin();
    grpc::ServerBuilder builder;
    // With a queue of our own, gRPC's threads for this server wait without polling. Else they would
    // take turns at the process's one epoll set, and add a thread switch to tenants' calls.
    queue_ = builder.AddCompletionQueue();
    server_ = builder.RegisterService(&service_).RegisterService(health_.get()).BuildAndStart();
    if (started()) StartSpareThread();
  }
  ~GrpcAdminServer() override {
    if (started()) server_->Shutdown(std::chrono::system_clock::now());
    queue_->Shutdown();
    ServeQueue(*queue_);
  }

  bool started() const { return server_ != nullptr; }
  void Serve(UniqueFd socket) override {
    grpc::AddInsecureChannelFromFd(server_.get(), socket.Release());
  }

 private:
  // gRPC refuses a call unless it has a second thread to wait for the next one. It starts that
  // thread at the first call and keeps it, so an operator gets through when threads have run out.
  void StartSpareThread() {
    grpc::ClientContext context;
    grpc::health::v1::HealthCheckResponse response;
    grpc::health::v1::Health::NewStub(server_->InProcessChannel({}))
        ->Check(&context, {}, &response);
  }

  AdminService service_;
  const std::unique_ptr<grpc::Service> health_ = NewSyncHealth();
  std::unique_ptr<grpc::ServerCompletionQueue> queue_;
  std::unique_ptr<grpc::Server> server_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<AdminServer>> AdminServer::Start(Host& host,
                                                                Configurator& configurator,
                                                                Declarations& declarations,
                                                                Drains& drains) {
  auto server = std::make_unique<GrpcAdminServer>(host, configurator, declarations, drains);
  if (!server->started())
    return Error(Reason::kInternal, "cannot start the operator's gRPC server");
  return server;
}

}  // namespace rdmareg
