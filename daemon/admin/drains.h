#ifndef RDMAREG_DAEMON_ADMIN_DRAINS_H_
#define RDMAREG_DAEMON_ADMIN_DRAINS_H_

#include <string>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "daemon/session/host.h"
#include "proto/admin.pb.h"

namespace rdmareg {

// Drains what the operator asks, and keeps a record in the runtime directory so that the next
// daemon drains the same. Thread-safe.
class Drains {
 public:
  Drains(Host& host, const std::string& runtime_dir)
      : host_(host), path_(runtime_dir + "/drains") {}

  // Call it before any client is served.
  void Restore();
  absl::StatusOr<v1::DrainResponse> Apply(const v1::DrainRequest& request) ABSL_LOCKS_EXCLUDED(mu_);

 private:
  absl::Status Save();

  Host& host_;
  const std::string path_;
  absl::Mutex mu_;  // Keeps an older record from replacing a newer one.
};

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_ADMIN_DRAINS_H_
