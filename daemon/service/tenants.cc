#include "daemon/service/tenants.h"

#include <algorithm>
#include <utility>

namespace rdmareg {

Tenants::Tenants(Policy policy) : host_budget_(std::make_shared<Quota>("the host", policy.host)) {
  SetPolicy(std::move(policy));
}

std::shared_ptr<TenantState> Tenants::FindOrAdd(const std::string& name) {
  absl::MutexLock lock(&mu_);
  if (!tenants_.contains(name)) {
    if (tenants_.size() >= crowd_) ForgetIdle();
    Add(name);
  }
  return tenants_.at(name);
}

std::shared_ptr<TenantState> Tenants::Find(const std::string& name) const {
  absl::MutexLock lock(&mu_);
  const auto entry = tenants_.find(name);
  return entry == tenants_.end() ? nullptr : entry->second;
}

std::vector<std::shared_ptr<TenantState>> Tenants::All() const {
  std::vector<std::shared_ptr<TenantState>> all;
  absl::MutexLock lock(&mu_);
  all.reserve(tenants_.size());
  for (const auto& [name, state] : tenants_) all.push_back(state);
  return all;
}

std::shared_ptr<const Policy> Tenants::policy() const {
  absl::MutexLock lock(&mu_);
  return policy_;
}

void Tenants::SetPolicy(Policy policy) {
  absl::MutexLock lock(&mu_);
  policy_ = std::make_shared<const Policy>(std::move(policy));
  host_budget_->SetLimits(policy_->host);
  for (const auto& [name, state] : tenants_) state->tenant->SetPolicy(PolicyFor(name));
  for (const TenantRule& rule : policy_->tenants) {
    if (!tenants_.contains(rule.name)) Add(rule.name);
  }
}

const TenantRule* Tenants::RuleFor(const std::string& name) const {
  for (const TenantRule& rule : policy_->tenants) {
    if (rule.name == name) return &rule;
  }
  return nullptr;
}

const TenantPolicy& Tenants::PolicyFor(const std::string& name) const {
  const TenantRule* const rule = RuleFor(name);
  return rule != nullptr ? rule->policy : policy_->defaults;
}

void Tenants::Add(const std::string& name) {
  tenants_[name] =
      std::make_shared<TenantState>(std::make_shared<Tenant>(name, PolicyFor(name), host_budget_));
}

// All that a tenant holds is charged to it, so it cannot shed a debt by leaving and coming back.
void Tenants::ForgetIdle() {
  for (auto entry = tenants_.begin(); entry != tenants_.end();) {
    Tenant& tenant = *entry->second->tenant;
    const bool idle = entry->second.use_count() == 1 && tenant.quota().unused() &&
                      !tenant.draining() && RuleFor(entry->first) == nullptr;
    entry = idle ? tenants_.erase(entry) : std::next(entry);
  }
  crowd_ = std::max<size_t>(128, 2 * tenants_.size());
}

}  // namespace rdmareg
