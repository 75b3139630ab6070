#include "client/peer/regions.h"

#include <algorithm>
#include <utility>

#include "client/session/registrar.h"

namespace rdmareg::client::peer {
namespace {

constexpr std::chrono::seconds kRetryAfter{5};

// What the NIC reaches of another buffer, with none of its behaviour: releasing a lease on this one
// does not end a staging copy, and no address leads to it.
class Alias final : public Buffer {
 public:
  explicit Alias(std::shared_ptr<Buffer> original) : original_(std::move(original)) {
    size = original_->size;
    fd_offset = original_->fd_offset;
    path = original_->path == Path::kStaged ? Path::kMemfd : original_->path;
    why = "registered for peers";
    near = original_->near;
    context = original_->context;
    may_be_amd = !context;
  }

  // A buffer that came as a descriptor has none to lend, so this holds one while it is registered.
  Status Open() {
    if (fd() >= 0) return {};
    RDMAREG_ASSIGN(duplicate_, original_->Duplicate());
    return {};
  }
  void Close() { duplicate_ = {}; }

  int fd() const override { return duplicate_ ? duplicate_.get() : original_->fd(); }
  Result<PrivateFd> Duplicate() const override { return original_->Duplicate(); }

 private:
  const std::shared_ptr<Buffer> original_;
  PrivateFd duplicate_;
};

Status Liveness(const Lease& lease) { return lease.Resolve(nullptr, false).status(); }

bool RevokedByOperator(const Lease& lease, const Status& liveness) {
  return liveness.reason() == Reason::kRevoked && lease.lost_device() == nullptr;
}

}  // namespace

bool HasKeysOn(const Lease& lease, const char* device) {
  std::shared_ptr<const Keys> keys;
  return lease.Resolve(&keys, false).ok() &&
         std::ranges::count(keys->placements, device, &Placement::device) > 0;
}

Status Regions::Check(Service& service, const Lease& lease) const {
  // The answers below are certain only if they come after this.
  const bool behind = service.client().cache().Behind();
  const Status liveness = Liveness(lease);
  if (RevokedByOperator(lease, liveness)) return liveness;
  for (const OwnLease& own : leases_) {
    if (const Status status = Liveness(*own); RevokedByOperator(*own, status)) return status;
  }
  RDMAREG_TRY(service.host().status);
  if (behind) {
    service.RequestSurvey();
    return Fail(Reason::kUnavailable, "the daemon has revoked leases and has not said which");
  }
  if (liveness.reason() != Reason::kStale) return {};
  return Fail(Reason::kUnavailable,
              "the lease's keys died with the daemon, and it has not been registered again; "
              "`reconnect` says why");
}

Result<Lease*> Regions::On(const char* device) const {
  for (const OwnLease& own : leases_) {
    if (HasKeysOn(*own, device)) return own.get();
  }
  const auto failure = std::ranges::find(failures_, device, &Failure::device);
  if (failure != failures_.end()) return failure->status;
  return nullptr;
}

void Regions::ExpireFailures(Deadline now) {
  std::erase_if(failures_, [&](const Failure& failure) { return failure.retry_at <= now; });
}

std::vector<Regions::OwnLease> Regions::Close() {
  closed_ = true;
  return std::exchange(leases_, {});
}

struct Regions::Attempt {
  Regions* regions;
  std::vector<const char*> devices;
  RegisterOptions options;
  std::shared_ptr<Alias> alias;
};

void Regions::Register(Service& service, std::span<const Of> all) {
  const auto attempt_on = [](Regions* regions, std::vector<const char*> devices,
                             std::shared_ptr<Alias> alias) {
    RegisterOptions options = regions->options_;
    options.devices.assign(devices.begin(), devices.end());
    return Attempt{regions, std::move(devices), std::move(options), std::move(alias)};
  };
  std::vector<Attempt> attempts;
  for (const Of& of : all) {
    if (of.regions->closed_ || !of.regions->Check(service, *of.lease).ok()) continue;
    of.regions->DropDead(service);
    std::vector<const char*> missing = of.regions->Missing(service, *of.lease);
    if (missing.empty()) continue;
    attempts.push_back(
        attempt_on(of.regions, std::move(missing), std::make_shared<Alias>(of.lease->buffer())));
  }

  while (!attempts.empty()) {
    std::vector<BatchItem> items;
    service.Unlocked([&] {
      for (const Attempt& attempt : attempts) {
        // Without a descriptor, the item fails by itself.
        static_cast<void>(attempt.alias->Open());
        items.push_back({.buffer = attempt.alias,
                         .offset = attempt.regions->offset_,
                         .length = attempt.regions->length_,
                         .options = &attempt.options});
      }
      RegisterBatch(service.client(), items);
      for (const Attempt& attempt : attempts) attempt.alias->Close();
    });
    // One lease on many NICs is charged once, but one NIC can fail it, so each is then tried alone.
    std::vector<Attempt> alone;
    for (size_t i = 0; i < items.size(); ++i) {
      Attempt& attempt = attempts[i];
      if (items[i].result.ok() || attempt.devices.size() == 1 || GaveUp(items[i].result.status())) {
        attempt.regions->Record(service, attempt, items[i].result);
        continue;
      }
      for (const char* device : attempt.devices) {
        alone.push_back(attempt_on(attempt.regions, {device}, attempt.alias));
      }
    }
    attempts = std::move(alone);
  }
  for (const Of& of : all) of.regions->tried_ = true;
}

std::vector<const char*> Regions::Missing(const Service& service, const Lease& lease) const {
  std::vector<const char*> missing;
  for (const char* device : service.devices()) {
    if (!options_.has(RDMAREG_EXCLUSIVE) && HasKeysOn(lease, device)) continue;
    if (const Result<Lease*> own = On(device); own.ok() && *own == nullptr) {
      missing.push_back(device);
    }
  }
  return missing;
}

void Regions::DropDead(Service& service) {
  for (OwnLease& own : leases_) {
    const Status liveness = Liveness(*own);
    if (!liveness.ok() && !RevokedByOperator(*own, liveness)) service.Discard(std::move(own));
  }
  std::erase(leases_, nullptr);
}

void Regions::Record(Service& service, Attempt& attempt, const Result<Lease*>& result) {
  service.Discard(attempt.alias);
  if (result.ok()) {
    OwnLease own(*result);
    return closed_ ? service.Discard(std::move(own)) : leases_.push_back(std::move(own));
  }
  const Status& status = result.status();
  // The daemon's next survey follows its return, and these are tried again then.
  if (status.reason() == Reason::kUnavailable) return;
  for (const char* device : attempt.devices) {
    failures_.push_back({device, status, Clock::now() + kRetryAfter});
  }
}

}  // namespace rdmareg::client::peer
