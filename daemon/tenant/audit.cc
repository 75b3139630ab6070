#include "daemon/tenant/audit.h"

#include <algorithm>
#include <vector>

#include "absl/time/clock.h"

namespace rdmareg {
namespace {

constexpr const char* kEventNames[] = {"grant", "refusal", "revocation"};

}  // namespace

bool AuditLog::Admit(Event event) {
  const absl::Time now = absl::Now();
  absl::MutexLock lock(&mu_);
  Allowance& allowance = allowances_[static_cast<int>(event)];
  const double elapsed = absl::ToDoubleSeconds(now - std::exchange(allowance.refilled, now));
  allowance.entries = std::clamp(allowance.entries + elapsed * kPerSecond, 0.0, kBurst);
  if (allowance.entries < 1) {
    ++allowance.suppressed;
    return false;
  }
  --allowance.entries;
  return true;
}

void AuditLog::Write(Event event, std::initializer_list<Field> fields) {
  const int index = static_cast<int>(event);
  uint64_t suppressed = 0;
  {
    absl::MutexLock lock(&mu_);
    suppressed = std::exchange(allowances_[index].suppressed, 0);
  }
  std::vector<Field> entry = {{"event", kEventNames[index]}, {"tenant", tenant_}};
  entry.insert(entry.end(), fields);
  if (suppressed > 0) entry.emplace_back("suppressed", std::to_string(suppressed));
  LogAudit(entry);
}

}  // namespace rdmareg
