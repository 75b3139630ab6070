#ifndef RDMAREG_DEPLOY_KUBERNETES_PLUGIN_STATE_FILE_H_
#define RDMAREG_DEPLOY_KUBERNETES_PLUGIN_STATE_FILE_H_

#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "base/unique_fd.h"
#include "deploy/kubernetes/plugin/state.pb.h"

namespace rdmareg::plugin {

// Keeps the state on disk. It has to outlast a reboot, as the kubelet's own record does: a
// container that starts again gets the directory that was allocated before. Not thread-safe.
class StateFile {
 public:
  // Makes the directory if it is missing, and keeps other plugins out of it.
  static absl::StatusOr<StateFile> Open(const std::string& directory);

  absl::StatusOr<State> Load() const;
  // Writes only if the state has changed.
  absl::Status Save(const State& state);

 private:
  StateFile(std::string path, UniqueFd lock) : path_(std::move(path)), lock_(std::move(lock)) {}

  std::string path_;
  UniqueFd lock_;
  State saved_;
};

}  // namespace rdmareg::plugin

#endif  // RDMAREG_DEPLOY_KUBERNETES_PLUGIN_STATE_FILE_H_
