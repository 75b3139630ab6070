#include "daemon/tenant/tenant.h"

#include <utility>

#include "daemon/support/error.h"

namespace rdmareg {

Tenant::Tenant(std::string name, TenantPolicy policy, std::shared_ptr<Quota> host_budget)
    : name_(std::move(name)),
      quota_(std::make_shared<Quota>("tenant " + name_, policy.limits, std::move(host_budget))),
      audit_(name_),
      weight_(policy.weight),
      policy_(std::make_shared<const TenantPolicy>(std::move(policy))) {
  bandwidth_.set_rate(policy_->bandwidth);
}

std::shared_ptr<const TenantPolicy> Tenant::policy() const {
  absl::MutexLock lock(&mu_);
  return policy_;
}

void Tenant::SetPolicy(TenantPolicy policy) {
  auto replacement = std::make_shared<const TenantPolicy>(std::move(policy));
  absl::MutexLock lock(&mu_);
  quota_->SetLimits(replacement->limits);
  weight_ = replacement->weight;
  bandwidth_.set_rate(replacement->bandwidth);
  policy_.swap(replacement);
}

void Tenant::Discard(std::vector<UniqueFd> fds) {
  if (fds.empty()) return;
  Charge charge = quota_->Overdraw(Resource::kDescriptors, fds.size());
  workers_.Post([charge = std::move(charge), fds = std::move(fds)]() mutable {
    for (; !fds.empty(); charge.Refund(1)) fds.pop_back();
  });
}

absl::Status Tenant::CheckOverdraft() const {
  constexpr uint64_t kMaxOverdraft = 256;
  const uint64_t held = quota_->used(Resource::kDescriptors);
  const uint64_t limit = quota_->limit(Resource::kDescriptors);
  if (held <= limit || held - limit <= kMaxOverdraft) return absl::OkStatus();
  return Error(Reason::kQuota,
               "tenant %s has sent %d descriptors that are not yet closed, over its `descriptors` "
               "limit of %d; send only memory, and less of it at once",
               name_, held, limit);
}

void Tenant::NoteRefusal(uint64_t client, const std::string& action, const absl::Status& why) {
  constexpr size_t kMaxMessageBytes = 800;  // It may quote the caller.
  const Reason reason = ReasonOf(why);
  ++stats_.refusals[static_cast<size_t>(reason)];
  if (!audit_.Admit(AuditLog::Event::kRefusal)) return;
  audit_.Write(AuditLog::Event::kRefusal,
               {{"client", std::to_string(client)},
                {"action", action},
                {"reason", ReasonName(reason)},
                {"message", std::string(why.message().substr(0, kMaxMessageBytes))}});
}

}  // namespace rdmareg
