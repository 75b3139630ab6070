#ifndef RDMAREG_DAEMON_ADMIN_METRICS_H_
#define RDMAREG_DAEMON_ADMIN_METRICS_H_

#include <functional>
#include <memory>

#include "absl/status/statusor.h"
#include "daemon/tenant/config.h"

namespace rdmareg {

struct Host;

// Serves /metrics on threads of its own. All is read at the time of a scrape, so tenants' calls pay
// nothing for it. docs/monitoring.md lists the metrics. Destruction waits for scrapes in progress.
class MetricsServer {
 public:
  // `config_is_good` says whether the last reload succeeded.
  static absl::StatusOr<std::unique_ptr<MetricsServer>> Start(Host& host, ListenAddress address,
                                                              std::function<bool()> config_is_good);
  virtual ~MetricsServer() = default;

  // With the port that the kernel chose, if it did.
  virtual const ListenAddress& address() const = 0;
};

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_ADMIN_METRICS_H_
