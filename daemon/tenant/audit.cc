#include "daemon/tenant/audit.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/time/clock.h"
#include "daemon/support/log.h"

namespace rdmareg {
namespace {

constexpr const char* kEventNames[] = {"grant", "refusal", "revocation"};

std::string Quote(const std::string& value) {
  if (!value.empty() && value.find_first_of(" \"\\=") == std::string::npos) return value;
  return absl::StrCat("\"", absl::StrReplaceAll(value, {{"\\", "\\\\"}, {"\"", "\\\""}}), "\"");
}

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
  std::string line = absl::StrCat("audit event=", kEventNames[index], " tenant=", Quote(tenant_));
  for (const auto& [key, value] : fields) absl::StrAppend(&line, " ", key, "=", Quote(value));
  if (suppressed > 0) absl::StrAppend(&line, " suppressed=", suppressed);
  LogText(Severity::kInfo, line);
}

}  // namespace rdmareg
