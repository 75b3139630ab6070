#ifndef RDMAREG_DAEMON_TENANT_AUDIT_H_
#define RDMAREG_DAEMON_TENANT_AUDIT_H_

#include <cstdint>
#include <initializer_list>
#include <string>
#include <utility>

#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "daemon/support/log.h"

namespace rdmareg {

// One tenant's entries in the audit log, as lines of the form
//   audit event=grant tenant=red client=7 label="kv cache"
// Each kind of event has its own allowance, so a tenant can bury neither another's entries nor its
// own refusals. The next entry that is written says how many were suppressed. Thread-safe.
class AuditLog {
 public:
  enum class Event { kGrant, kRefusal, kRevocation };
  using Field = LogField;

  static constexpr double kBurst = 100;
  static constexpr double kPerSecond = 10;

  explicit AuditLog(std::string tenant) : tenant_(std::move(tenant)) {}

  // Ask first, so that a suppressed entry is never formatted; if the answer is yes, call Write.
  bool Admit(Event event) ABSL_LOCKS_EXCLUDED(mu_);
  // Never pass keys, addresses or tokens.
  void Write(Event event, std::initializer_list<Field> fields) ABSL_LOCKS_EXCLUDED(mu_);

 private:
  struct Allowance {
    double entries = kBurst;
    absl::Time refilled = absl::UnixEpoch();
    uint64_t suppressed = 0;
  };

  const std::string tenant_;
  absl::Mutex mu_;
  Allowance allowances_[3] ABSL_GUARDED_BY(mu_);
};

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_TENANT_AUDIT_H_
