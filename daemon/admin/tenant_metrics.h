#ifndef RDMAREG_DAEMON_ADMIN_TENANT_METRICS_H_
#define RDMAREG_DAEMON_ADMIN_TENANT_METRICS_H_

#include <map>
#include <memory>
#include <string>

#include "absl/synchronization/mutex.h"
#include "daemon/admin/scrape.h"
#include "daemon/session/host.h"

namespace rdmareg {

// The metrics that have a `tenant` label. A limited number of tenants get their own value of it,
// those in the configuration first, and the rest share "(other)". Thread-safe.
class TenantMetrics {
 public:
  static constexpr size_t kMostLabelled = 256;

  Scrape Collect(Host& host) ABSL_LOCKS_EXCLUDED(mu_);

 private:
  struct Known {
    std::shared_ptr<Tenant> tenant;
    bool labelled = false;  // Decided once: a change would look like a counter's reset.
  };

  void Update(Host& host) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  absl::Mutex mu_;
  std::map<std::string, Known> known_ ABSL_GUARDED_BY(mu_);
  // The counters of unlabelled tenants that have gone, so that those of "(other)" never fall.
  Scrape departed_ ABSL_GUARDED_BY(mu_);
};

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_ADMIN_TENANT_METRICS_H_
