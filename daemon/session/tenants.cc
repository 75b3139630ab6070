#include "daemon/session/tenants.h"

#include <algorithm>
#include <utility>

#include "absl/strings/match.h"
#include "daemon/tenant/membership.h"

namespace rdmareg {
namespace {

bool HoldsNothing(const std::shared_ptr<TenantState>& state) {
  return state.use_count() == 1 && state->tenant->quota().unused();
}

}  // namespace

Tenants::Tenants(Policy policy, EventLoop& loop, NameStore& store)
    : loop_(loop), store_(store), host_budget_(std::make_shared<Quota>("the host", policy.host)) {
  SetPolicy(std::move(policy));
}

std::shared_ptr<TenantState> Tenants::FindOrAdd(const std::string& name) {
  absl::MutexLock lock(&mu_);
  if (!tenants_.contains(name)) {
    if (tenants_.size() >= prune_at_) ForgetIdle();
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
  for (const auto& [name, state] : tenants_) {
    // Only the tenants of unlisted users and of declarations have a ':' in their names.
    if (RuleFor(name) != nullptr || absl::StrContains(name, ':')) {
      state->tenant->SetPolicy(PolicyFor(name));
    }
  }
  for (const TenantRule& rule : policy_->tenants) {
    if (!rule.per_job() && !tenants_.contains(rule.name)) Add(rule.name);
  }
}

void Tenants::Declare(const std::string& name, Amendment amend) {
  absl::MutexLock lock(&mu_);
  declared_[name] = std::move(amend);
  if (!tenants_.contains(name)) return Add(name);
  tenants_.at(name)->tenant->SetPolicy(PolicyFor(name));
}

void Tenants::Withdraw(const std::string& name) {
  absl::MutexLock lock(&mu_);
  const auto entry = tenants_.find(name);
  if (entry != tenants_.end() && !HoldsNothing(entry->second)) return;
  tenants_.erase(name);
  declared_.erase(name);
}

const TenantRule* Tenants::RuleFor(const std::string& name) const {
  const std::string of_job = RuleOfJob(name);
  for (const TenantRule& rule : policy_->tenants) {
    if (rule.name == (rule.per_job() ? of_job : name)) return &rule;
  }
  return nullptr;
}

TenantPolicy Tenants::PolicyFor(const std::string& name) const {
  if (const TenantRule* const rule = RuleFor(name)) return rule->policy;
  TenantPolicy policy = policy_->defaults;
  if (const auto entry = declared_.find(name); entry != declared_.end()) entry->second(policy);
  return policy;
}

void Tenants::Add(const std::string& name) {
  tenants_[name] = std::make_shared<TenantState>(
      std::make_shared<Tenant>(name, PolicyFor(name), host_budget_), loop_, store_);
}

// All that a tenant holds is charged to it, so it cannot shed a debt by leaving and coming back.
void Tenants::ForgetIdle() {
  for (auto entry = tenants_.begin(); entry != tenants_.end();) {
    const bool idle = HoldsNothing(entry->second) && !entry->second->tenant->draining() &&
                      RuleFor(entry->first) == nullptr && !declared_.contains(entry->first);
    entry = idle ? tenants_.erase(entry) : std::next(entry);
  }
  prune_at_ = std::max<size_t>(128, 2 * tenants_.size());
}

}  // namespace rdmareg
