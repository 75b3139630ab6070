#include "daemon/session/jobs.h"

#include <utility>

#include "daemon/session/client.h"
#include "daemon/support/error.h"
#include "daemon/tenant/membership.h"

namespace rdmareg {
namespace {

constexpr std::chrono::milliseconds kInterval(500);

void Audit(const char* action, const std::string& tenant, const Cgroup& cgroup) {
  const LogField fields[] = {
      {"event", "job"}, {"tenant", tenant}, {"action", action}, {"cgroup", cgroup.path}};
  LogAudit(fields);
}

std::optional<Cgroup> FindCgroupOf(const std::string& tenant, const Policy& policy) {
  for (const TenantRule& rule : policy.tenants) {
    if (rule.name != RuleOfJob(tenant)) continue;
    for (const std::string& pattern : rule.cgroups) {
      for (const Cgroup& cgroup : Cgroup::Matching(pattern)) {
        if (JobTenantName(rule, cgroup) == tenant) return cgroup;
      }
    }
  }
  return {};
}

}  // namespace

void Jobs::Watch(const std::string& tenant, Cgroup cgroup) {
  std::optional<Cgroup>& known = jobs_[tenant].cgroup;
  if (known && known->id == cgroup.id) return;
  Audit("start", tenant, cgroup);
  known = std::move(cgroup);
  LookSoon();
}

void Jobs::AdoptRestored() {
  for (const auto& state : host_.tenants.All()) {
    const std::string& tenant = state->tenant->name();
    if (RuleOfJob(tenant).empty() || jobs_.contains(tenant)) continue;
    jobs_[tenant].cgroup = FindCgroupOf(tenant, *host_.tenants.policy());
  }
  LookSoon();
}

void Jobs::LookSoon() {
  if (!timer_ && !jobs_.empty()) timer_ = host_.loop.After(kInterval, [this] { Look(); });
}

void Jobs::Look() {
  timer_.reset();
  for (auto entry = jobs_.begin(); entry != jobs_.end();) {
    auto& [tenant, job] = *entry;
    if (job.cgroup && !job.cgroup->Exists()) {
      Audit("end", tenant, *job.cgroup);
      job.cgroup.reset();
    }
    entry = !job.cgroup && End(tenant, job) ? jobs_.erase(entry) : std::next(entry);
  }
  LookSoon();
}

bool Jobs::End(const std::string& tenant, Job& job) {
  // A connection can outlive the job in a process that has left its cgroup.
  for (const auto& client : host_.clients.All()) {
    if (client->tenant().name() != tenant) continue;
    client->Disconnect(Error(Reason::kRevoked, "this client's job has ended"));
  }
  host_.tenants.Withdraw(tenant);
  const std::shared_ptr<TenantState> state = host_.tenants.Find(tenant);
  if (!state) return true;

  // If the driver hangs, one task for each look would pile up behind it.
  if (NamesEndWithJob(tenant) && job.removal.expired()) {
    const auto running = std::make_shared<bool>();
    job.removal = running;
    state->tenant->workers().PostRelease([state, running] {
      state->names->RemoveIf([](const NameInfo&) { return true; },
                             Error(Reason::kNotFound, "it went with the job that made it"));
    });
  }
  return false;
}

}  // namespace rdmareg
