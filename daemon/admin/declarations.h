#ifndef RDMAREG_DAEMON_ADMIN_DECLARATIONS_H_
#define RDMAREG_DAEMON_ADMIN_DECLARATIONS_H_

#include <map>
#include <memory>
#include <set>
#include <string>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "daemon/names/name_version.h"
#include "proto/declaration.pb.h"

namespace rdmareg {

class SocketDirectories;
struct Host;
struct TenantState;

// Keeps the daemon in line with what an orchestrator has declared: see proto/declaration.proto.
class Declarations {
 public:
  Declarations(Host& host, SocketDirectories& sockets, const std::string& runtime_dir)
      : host_(host), sockets_(sockets), path_(runtime_dir + "/declaration") {}

  // Applies what the previous daemon was last told, so that containers can reconnect and names find
  // their quota without waiting for the orchestrator. Call it before the event loop runs.
  void Restore() ABSL_LOCKS_EXCLUDED(mu_);

  // An invalid declaration changes nothing. Thread-safe, and waits for the event loop. What has to
  // end does so in the background, and a later call forgets the tenants that this has emptied.
  absl::StatusOr<v1::DeclareResponse> Declare(const v1::Declaration& declaration)
      ABSL_LOCKS_EXCLUDED(mu_);

 private:
  absl::Status Check(const v1::Declaration& declaration) const ABSL_SHARED_LOCKS_REQUIRED(mu_);
  // For the event loop's thread. After a failure, another call takes up what is left.
  absl::Status Apply(const v1::Declaration& declaration) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  absl::Status Open(const v1::DeclaredDirectory& directory) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  v1::DeclareResponse Sweep(const v1::Declaration& declaration) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // `tenant` is null if it is no longer declared.
  void SweepNames(const std::shared_ptr<TenantState>& state, const v1::DeclaredTenant* tenant)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  Host& host_;
  SocketDirectories& sockets_;
  const std::string path_;

  // Held for the whole of a call, so the event loop never takes it while it runs.
  absl::Mutex mu_;
  v1::Declaration applied_ ABSL_GUARDED_BY(mu_);
  std::map<std::string, std::string> directories_ ABSL_GUARDED_BY(mu_);  // Each with its tenant.
  // By tenant. Each lives as long as a task that removes some of its names.
  std::map<std::string, std::weak_ptr<std::set<VersionId>>> removals_ ABSL_GUARDED_BY(mu_);
};

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_ADMIN_DECLARATIONS_H_
