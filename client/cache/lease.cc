#include "client/cache/lease.h"

#include "client/cache/cache.h"

namespace rdmareg::client {

Result<Lease::Reference> Lease::Resolve(std::shared_ptr<const Keys>* keys, bool may_ask) const {
  Reference reference{};
  Cache::Validity validity = cache_->Inspect(*this, &reference, keys);
  while (validity == Cache::Validity::kUnknown && may_ask) {
    RDMAREG_TRY(owner_->FetchRevocations());
    validity = cache_->Inspect(*this, &reference, keys);
  }
  if (validity == Cache::Validity::kStale) {
    return Fail(Reason::kStale,
                "the lease's keys died with its connection to the daemon; reconnect, and send "
                "peers the new keys");
  }
  if (validity == Cache::Validity::kRevoked) {
    if (const char* const device = lost_device()) {
      return Fail(Reason::kRevoked,
                  "the lease was revoked by the loss of %s, its last NIC; release it, and register "
                  "again on another",
                  device);
    }
    return Fail(Reason::kRevoked,
                "the lease was revoked by the operator, or by the owner of its name; release it, "
                "and register again if that is wanted");
  }
  return reference;
}

Status Lease::Check(std::shared_ptr<const Keys>* keys) const {
  RDMAREG_TRY(Resolve(keys).status());
  return CheckMapped(0, length_);
}

Result<std::vector<rdmareg_segment>> Lease::Segments(const char* device) const {
  std::shared_ptr<const Keys> keys;
  RDMAREG_TRY(Check(&keys));
  RDMAREG_ASSIGN(const Placement* placement, keys->On(device));
  return Slice(placement->segments, offset_, length_);
}

std::shared_ptr<const Keys> Lease::keys() const {
  std::shared_ptr<const Keys> keys;
  cache_->Inspect(*this, nullptr, &keys);
  return keys;
}

const char* Lease::lost_device() const { return cache_->LostDevice(*this); }

void Lease::Unpin() {
  if (pins_.fetch_sub(1, std::memory_order_acq_rel) != (kReleaseWanted | 1)) return;
  pins_ = 0;
  owner_->ReleaseUnpinned(*this);
}

bool Lease::ReleaseWhenUnpinned(ReleaseCallback done) {
  done_ = done;
  if (pins_.fetch_or(kReleaseWanted) != 0) return true;
  pins_ = 0;
  return false;
}

}  // namespace rdmareg::client
