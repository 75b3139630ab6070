// The plugin's configuration file. docs/kubernetes.md describes it.
#ifndef RDMAREG_DEPLOY_KUBERNETES_PLUGIN_CLASSES_H_
#define RDMAREG_DEPLOY_KUBERNETES_PLUGIN_CLASSES_H_

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "deploy/kubernetes/plugin/state.pb.h"

namespace rdmareg::plugin {

using Classes = std::vector<ResourceClass>;

// A text that names no class gives one, "default". An error reads "FILE:LINE: KEY: ...".
absl::StatusOr<Classes> ParseClasses(std::string_view text, const std::string& file);

}  // namespace rdmareg::plugin

#endif  // RDMAREG_DEPLOY_KUBERNETES_PLUGIN_CLASSES_H_
