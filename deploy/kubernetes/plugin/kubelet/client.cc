#include "deploy/kubernetes/plugin/kubelet/client.h"

#include <grpcpp/create_channel.h>
#include <sys/stat.h>

#include <chrono>

#include "absl/strings/str_cat.h"
#include "daemon/support/error.h"
#include "deploy/kubernetes/plugin/kubelet/device_plugin.grpc.pb.h"
#include "deploy/kubernetes/plugin/kubelet/pod_resources.grpc.pb.h"

namespace rdmareg::kubelet {
namespace {

constexpr std::chrono::seconds kTimeout(10);

// Each call has a channel of its own: a lasting one would back off while the kubelet is away.
template <typename Stub, typename Request, typename Response>
absl::Status Call(const std::string& path,
                  grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&, Response*),
                  const Request& request, Response& response) {
  if (SocketIdentity(path).empty()) {
    return Error(Reason::kUnavailable,
                 "no kubelet listens on %s; start it, or check --kubelet-dir and its mounts", path);
  }
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(-1);
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  Stub stub(
      grpc::CreateCustomChannel("unix:" + path, grpc::InsecureChannelCredentials(), arguments));
  grpc::ClientContext context;
  context.set_deadline(std::chrono::system_clock::now() + kTimeout);
  const grpc::Status status = (stub.*method)(&context, request, &response);
  if (status.ok()) return absl::OkStatus();
  return Error(Reason::kUnavailable, "the call to the kubelet at %s failed: %s; see its log", path,
               status.error_message());
}

Pod ToPod(const ::v1::PodList::Pod& message) {
  Pod pod{.name_space = message.namespace_(), .name = message.name()};
  for (const auto& listed : message.containers()) {
    Container container{.name = listed.name()};
    for (const auto& some : listed.devices()) {
      container.devices[some.resource_name()].insert(some.ids().begin(), some.ids().end());
    }
    pod.containers.push_back(std::move(container));
  }
  return pod;
}

}  // namespace

std::string SocketIdentity(const std::string& path) {
  struct stat about {};
  if (stat(path.c_str(), &about) != 0) return "";
  // A file system may give a new file the inode of the one just removed.
  return absl::StrCat(about.st_ino, ":", about.st_mtim.tv_sec, ":", about.st_mtim.tv_nsec);
}

absl::Status Register(const std::string& root, const v1beta1::Offer& offer) {
  v1beta1::Nothing nothing;
  return Call(RegistrationSocket(root), &v1beta1::Registration::Stub::Register, offer, nothing);
}

absl::StatusOr<PodListing> ListPods(const std::string& root) {
  const std::string path = root + "/pod-resources/kubelet.sock";
  PodListing listing{.kubelet = SocketIdentity(path)};
  ::v1::PodList list;
  RETURN_IF_ERROR(Call(path, &::v1::PodResourcesLister::Stub::List, ::v1::PodQuery(), list));
  if (SocketIdentity(path) != listing.kubelet) {
    return Error(Reason::kUnavailable, "the kubelet restarted while it listed its pods");
  }
  for (const auto& pod : list.pods()) listing.pods.push_back(ToPod(pod));
  return listing;
}

}  // namespace rdmareg::kubelet
