// All that the plugin says to the daemon. It knows nothing of the kubelet's API. The calls block
// for a few seconds at most.
#ifndef RDMAREG_DEPLOY_KUBERNETES_PLUGIN_DAEMON_LINK_H_
#define RDMAREG_DEPLOY_KUBERNETES_PLUGIN_DAEMON_LINK_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "deploy/kubernetes/plugin/gpu_holders.h"
#include "deploy/kubernetes/plugin/slots.h"
#include "deploy/kubernetes/plugin/state.pb.h"
#include "proto/declaration.pb.h"

namespace rdmareg::plugin {

absl::StatusOr<std::vector<Nic>> ListNics(const std::string& runtime_dir);

// Has the daemon make its tenants and directories those of `state`.
absl::StatusOr<v1::DeclareResponse> Declare(const std::string& runtime_dir, const State& state,
                                            const GpuHolders& gpus);

}  // namespace rdmareg::plugin

#endif  // RDMAREG_DEPLOY_KUBERNETES_PLUGIN_DAEMON_LINK_H_
