#ifndef RDMAREG_DAEMON_TENANT_QUOTA_H_
#define RDMAREG_DAEMON_TENANT_QUOTA_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "daemon/tenant/limits.h"

namespace rdmareg {

class Quota;

// An amount taken from a quota, and refunded on destruction. What it pays for owns it.
class Charge {
 public:
  Charge() = default;
  Charge(Charge&& other) noexcept = default;
  Charge& operator=(Charge other) noexcept;
  ~Charge() { Refund(amount_); }

  uint64_t amount() const { return quota_ ? amount_ : 0; }

  // Takes over a charge for the same resource of the same quota.
  void Absorb(Charge other);
  // Gives part of the amount back early.
  void Refund(uint64_t amount);

 private:
  friend class Quota;
  Charge(std::shared_ptr<Quota> quota, Resource resource, uint64_t amount)
      : quota_(std::move(quota)), amount_(amount), resource_(resource) {}

  std::shared_ptr<Quota> quota_;
  uint64_t amount_ = 0;
  Resource resource_{};
};

// Counts use against limits: a tenant's quota, or the host's budget above it. Thread-safe and
// free of locks. Create it with make_shared.
class Quota : public std::enable_shared_from_this<Quota> {
 public:
  // While one lives, no quota refuses the thread that made it. They do not nest.
  class Waiver {
   public:
    Waiver() { in_force_ = true; }
    Waiver(const Waiver&) = delete;
    Waiver& operator=(const Waiver&) = delete;
    ~Waiver() { in_force_ = false; }

    static bool InForce() { return in_force_; }

   private:
    static inline thread_local bool in_force_ = false;
  };

  // `owner` is for messages, such as "tenant red". A charge counts against `parent` too.
  Quota(std::string owner, const Limits& limits, std::shared_ptr<Quota> parent = nullptr);

  absl::StatusOr<Charge> Reserve(Resource resource, uint64_t amount = 1);
  // For what the daemon holds already and cannot refuse, such as descriptors that have arrived.
  Charge Overdraw(Resource resource, uint64_t amount = 1);

  // A limit below the present use refuses new charges and takes nothing away.
  void SetLimits(const Limits& limits);

  uint64_t used(Resource resource) const { return used_[resource].load(); }
  uint64_t limit(Resource resource) const { return limits_[resource].load(); }
  bool unused() const;

 private:
  friend class Charge;
  absl::Status Take(Resource resource, uint64_t amount);
  absl::Status Refusal(Resource resource, uint64_t amount, uint64_t used) const;

  const std::string owner_;
  const std::shared_ptr<Quota> parent_;
  PerResource<std::atomic<uint64_t>> limits_;
  PerResource<std::atomic<uint64_t>> used_;
};

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_TENANT_QUOTA_H_
