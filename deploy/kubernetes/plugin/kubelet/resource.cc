#include "deploy/kubernetes/plugin/kubelet/resource.h"

#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <algorithm>
#include <atomic>
#include <optional>
#include <utility>

#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"
#include "daemon/support/error.h"
#include "daemon/support/log.h"
#include "deploy/kubernetes/plugin/kubelet/client.h"
#include "deploy/kubernetes/plugin/kubelet/device_plugin.grpc.pb.h"

namespace rdmareg::kubelet {
namespace {

namespace api = v1beta1;
using grpc::ServerContext;

// A kubelet that has accepted us starts to watch within this time.
constexpr absl::Duration kPatience = absl::Seconds(5);

api::Options OurOptions() {
  api::Options options;
  options.set_pre_start_required(true);
  options.set_get_preferred_allocation_available(true);
  return options;
}

DeviceIds ToIds(const google::protobuf::RepeatedPtrField<std::string>& ids) {
  return {ids.begin(), ids.end()};
}

api::Inventory ToInventory(const std::vector<Device>& devices) {
  api::Inventory inventory;
  for (const Device& device : devices) {
    api::Inventory::Device& added = *inventory.add_devices();
    added.set_id(device.id);
    added.set_health(device.healthy ? "Healthy" : "Unhealthy");
    if (device.numa_node >= 0) added.mutable_topology()->add_nodes()->set_id(device.numa_node);
  }
  return inventory;
}

// The kubelet shows the message among the pod's events.
grpc::Status ToGrpc(const absl::Status& status) {
  return {static_cast<grpc::StatusCode>(status.code()), std::string(status.message())};
}

}  // namespace

class Resource::Server final : public api::DevicePlugin::Service {
 public:
  Server(std::string path, Provider& provider) : path_(std::move(path)), provider_(provider) {}

  ~Server() override {
    {
      absl::MutexLock lock(&mu_);
      stopping_ = true;
    }
    if (server_) server_->Shutdown(std::chrono::system_clock::now() + std::chrono::seconds(1));
  }

  absl::Status Listen() {
    server_ = grpc::ServerBuilder()
                  .AddListeningPort("unix:" + path_, grpc::InsecureServerCredentials())
                  .RegisterService(this)
                  .BuildAndStart();
    identity_ = SocketIdentity(path_);
    if (reachable()) return absl::OkStatus();
    return Error(Reason::kUnavailable, "cannot listen on %s; check --kubelet-dir, and run as root",
                 path_);
  }

  bool reachable() const {
    return server_ && !identity_.empty() && SocketIdentity(path_) == identity_;
  }
  bool watched() const { return watchers_ > 0; }

  void Set(const std::vector<Device>& devices) ABSL_LOCKS_EXCLUDED(mu_) {
    absl::MutexLock lock(&mu_);
    devices_ = devices;
  }

 private:
  grpc::Status GetDevicePluginOptions(ServerContext*, const api::Nothing*,
                                      api::Options* options) override {
    *options = OurOptions();
    return grpc::Status::OK;
  }

  grpc::Status ListAndWatch(ServerContext* context, const api::Nothing*,
                            grpc::ServerWriter<api::Inventory>* writer) override {
    ++watchers_;
    std::optional<std::vector<Device>> sent;
    while (AwaitChange(*context, sent) && writer->Write(ToInventory(*sent))) {
    }
    --watchers_;
    return grpc::Status::OK;
  }

  grpc::Status GetPreferredAllocation(ServerContext*, const api::Choices* choices,
                                      api::Selections* selections) override {
    for (const api::Choices::Choice& choice : choices->containers()) {
      const DeviceIds ids = provider_.Prefer(ToIds(choice.available()), ToIds(choice.required()),
                                             std::max(choice.size(), 0));
      selections->add_containers()->mutable_ids()->Add(ids.begin(), ids.end());
    }
    return grpc::Status::OK;
  }

  grpc::Status Allocate(ServerContext*, const api::Selections* selections,
                        api::Grants* grants) override {
    for (const api::Selection& selection : selections->containers()) {
      const absl::StatusOr<Grant> grant = provider_.Allocate(ToIds(selection.ids()));
      if (!grant.ok()) return ToGrpc(grant.status());
      api::Grants::Grant& added = *grants->add_containers();
      api::Grants::Variable& variable = *added.add_environment();
      variable.set_name(grant->variable);
      variable.set_value(grant->container_path);
      api::Grants::Mount& mount = *added.add_mounts();
      mount.set_host_path(grant->host_path);
      mount.set_container_path(grant->container_path);
      mount.set_read_only(true);
    }
    return grpc::Status::OK;
  }

  grpc::Status PreStartContainer(ServerContext*, const api::Selection* selection,
                                 api::Nothing*) override {
    return ToGrpc(provider_.Prepare(ToIds(selection->ids())));
  }

  // Brings `known` up to date once it differs. Returns false if the watch is over.
  bool AwaitChange(ServerContext& context, std::optional<std::vector<Device>>& known)
      ABSL_LOCKS_EXCLUDED(mu_) {
    const auto news = [&]() ABSL_SHARED_LOCKS_REQUIRED(mu_) {
      return stopping_ || known != devices_;
    };
    // gRPC's synchronous API offers no way to wait for a cancellation.
    while (!context.IsCancelled()) {
      absl::MutexLock lock(&mu_);
      if (!mu_.AwaitWithTimeout(absl::Condition(&news), absl::Seconds(1))) continue;
      known = devices_;
      return !stopping_;
    }
    return false;
  }

  const std::string path_;
  Provider& provider_;
  std::string identity_;
  std::atomic<int> watchers_ = 0;
  absl::Mutex mu_;
  std::vector<Device> devices_ ABSL_GUARDED_BY(mu_);
  bool stopping_ ABSL_GUARDED_BY(mu_) = false;
  std::unique_ptr<grpc::Server> server_;
};

Resource::Resource(std::string root, std::string name, std::string socket,
                   std::unique_ptr<Provider> provider)
    : root_(std::move(root)),
      name_(std::move(name)),
      socket_(std::move(socket)),
      provider_(std::move(provider)) {}

Resource::~Resource() = default;

absl::Status Resource::Offer(const std::vector<Device>& devices) {
  if (!server_ || !server_->reachable()) {
    registered_with_.clear();
    server_.reset();  // First, since it removes whatever is at its path.
    server_ = std::make_unique<Server>(PluginSocket(root_, socket_), *provider_);
    server_->Set(devices);
    RETURN_IF_ERROR(server_->Listen());
  }
  server_->Set(devices);

  const std::string kubelet = SocketIdentity(RegistrationSocket(root_));
  const bool known = !kubelet.empty() && kubelet == registered_with_;
  if (known && (server_->watched() || absl::Now() < registered_at_ + kPatience)) {
    return absl::OkStatus();
  }
  api::Offer offer;
  offer.set_version("v1beta1");
  offer.set_endpoint(socket_);
  offer.set_resource_name(name_);
  *offer.mutable_options() = OurOptions();
  RETURN_IF_ERROR(Register(root_, offer));
  registered_with_ = kubelet;
  registered_at_ = absl::Now();
  Log(Severity::kInfo, "registered %s with the kubelet", name_);
  return absl::OkStatus();
}

}  // namespace rdmareg::kubelet
