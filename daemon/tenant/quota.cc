#include "daemon/tenant/quota.h"

#include <algorithm>
#include <utility>

#include "daemon/support/error.h"

namespace rdmareg {
namespace {

const char* Remedy(Resource resource) {
  switch (resource) {
    case Resource::kEndpoints:
      return "close an endpoint";
    case Resource::kNames:
      return "remove a name";
    case Resource::kClients:
    case Resource::kConnections:
      return "close a connection";
    case Resource::kDescriptors:
    case Resource::kRequests:
      return "make fewer calls at once";
    default:
      return "release a lease";
  }
}

}  // namespace

Charge& Charge::operator=(Charge other) noexcept {
  std::swap(quota_, other.quota_);
  std::swap(amount_, other.amount_);
  std::swap(resource_, other.resource_);
  return *this;
}

void Charge::Absorb(Charge other) {
  other.amount_ += amount();
  amount_ = 0;
  *this = std::move(other);
}

void Charge::Refund(uint64_t amount) {
  amount = std::min(amount, amount_);
  amount_ -= amount;
  for (Quota* quota = quota_.get(); quota != nullptr; quota = quota->parent_.get()) {
    quota->used_[resource_] -= amount;
  }
}

Quota::Quota(std::string owner, const Limits& limits, std::shared_ptr<Quota> parent)
    : owner_(std::move(owner)), parent_(std::move(parent)) {
  SetLimits(limits);
}

absl::StatusOr<Charge> Quota::Reserve(Resource resource, uint64_t amount) {
  if (Waiver::InForce()) return Overdraw(resource, amount);
  RETURN_IF_ERROR(Take(resource, amount));
  return Charge(shared_from_this(), resource, amount);
}

Charge Quota::Overdraw(Resource resource, uint64_t amount) {
  for (Quota* quota = this; quota != nullptr; quota = quota->parent_.get()) {
    quota->used_[resource] += amount;
  }
  return {shared_from_this(), resource, amount};
}

void Quota::SetLimits(const Limits& limits) {
  for (const Resource resource : kResources) limits_[resource] = limits[resource];
}

bool Quota::unused() const {
  return std::all_of(kResources.begin(), kResources.end(),
                     [this](Resource resource) { return used(resource) == 0; });
}

absl::Status Quota::Take(Resource resource, uint64_t amount) {
  const uint64_t most = limit(resource);
  uint64_t before = used(resource);
  do {
    // `before + amount` could wrap.
    if (amount > most - std::min(before, most)) return Refusal(resource, amount, before);
  } while (!used_[resource].compare_exchange_weak(before, before + amount));

  absl::Status above = parent_ ? parent_->Take(resource, amount) : absl::OkStatus();
  if (!above.ok()) used_[resource] -= amount;
  return above;
}

absl::Status Quota::Refusal(Resource resource, uint64_t amount, uint64_t used) const {
  // The host's use is the sum of other tenants', which the caller has no right to see.
  const std::string use = parent_ ? absl::StrFormat("uses %d", used) : "has too little left";
  return Error(Reason::kQuota,
               "%s %s of its `%s` limit of %d, and %d more was asked for; %s, or ask the operator "
               "to raise the limit",
               owner_, use, ResourceName(resource), limit(resource), amount, Remedy(resource));
}

}  // namespace rdmareg
