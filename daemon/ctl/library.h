// For the subcommands that use the client library, as a workload would.
#ifndef RDMAREG_DAEMON_CTL_LIBRARY_H_
#define RDMAREG_DAEMON_CTL_LIBRARY_H_

#include <rdmareg.h>

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <span>
#include <string>
#include <type_traits>
#include <vector>

#include "daemon/ctl/command.h"
#include "daemon/support/error.h"

namespace rdmareg::ctl {

// Owns a handle that `Free` ends.
template <typename T, auto Free>
using Owned = std::unique_ptr<T, std::integral_constant<decltype(Free), Free>>;

// The outcome of the library call that this thread has just made.
inline absl::Status Check(rdmareg_reason reason) {
  if (reason == RDMAREG_OK) return absl::OkStatus();
  return MakeError(static_cast<Reason>(reason), rdmareg_last_error());
}

// Calls `function` with `arguments` and then a place for the handle that `owner` is to own.
template <typename Owner, typename Function, typename... Arguments>
absl::Status Obtain(Owner& owner, Function function, Arguments... arguments) {
  typename Owner::pointer handle = nullptr;
  RETURN_IF_ERROR(Check(function(arguments..., &handle)));
  owner.reset(handle);
  return absl::OkStatus();
}

inline uint32_t Milliseconds(absl::Duration duration) {
  return std::clamp<int64_t>(absl::ToInt64Milliseconds(duration), 1, INT32_MAX);
}

// A container has only the sockets in $RDMAREG_DIR.
inline std::string ClientDirectory(const Context& context) {
  const char* const given = std::getenv("RDMAREG_DIR");  // NOLINT(concurrency-mt-unsafe)
  if (given != nullptr && *given != '\0' && context.runtime_dir == Context().runtime_dir)
    return given;
  return context.runtime_dir + "/client";
}

// Open to root and the daemon's user, whatever the policy.
inline std::string OperatorDirectory(const Context& context) {
  return context.runtime_dir + "/operator/client";
}

using OwnedClient = Owned<rdmareg_client, rdmareg_close>;

inline absl::Status ConnectTo(const std::string& directory, const Context& context,
                              OwnedClient& client) {
  const rdmareg_connect_options options{.size = sizeof options,
                                        .directory = directory.c_str(),
                                        .timeout_ms = Milliseconds(context.timeout)};
  return Obtain(client, rdmareg_connect, &options);
}

using HostReport = Owned<const rdmareg_host, rdmareg_host_free>;

inline absl::StatusOr<HostReport> ProbeHost(const Context& context) {
  const std::string directory = ClientDirectory(context);
  const rdmareg_connect_options options{.size = sizeof options,
                                        .directory = directory.c_str(),
                                        .timeout_ms = Milliseconds(context.timeout)};
  HostReport host;
  RETURN_IF_ERROR(Obtain(host, rdmareg_probe, &options));
  return host;
}

inline std::span<const rdmareg_device* const> DevicesOf(const rdmareg_description& description) {
  return {description.devices, description.device_count};
}

// By the library's numbers.
inline absl::StatusOr<std::vector<rdmareg_gpu_info>> ListGpus() {
  std::vector<rdmareg_gpu_info> gpus(rdmareg_gpu_count(), {.size = sizeof(rdmareg_gpu_info)});
  for (size_t i = 0; i < gpus.size(); ++i) {
    RETURN_IF_ERROR(Check(rdmareg_gpu_get_info(static_cast<int32_t>(i), &gpus[i])));
  }
  return gpus;
}

}  // namespace rdmareg::ctl

#endif  // RDMAREG_DAEMON_CTL_LIBRARY_H_
