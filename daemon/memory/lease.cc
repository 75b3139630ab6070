#include "daemon/memory/lease.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "daemon/memory/region_cache.h"
#include "daemon/support/error.h"

namespace rdmareg {
namespace {

std::atomic<LeaseId> next_id = 1;

}  // namespace

LeaseUse::~LeaseUse() {
  if (lease_) lease_->EndUse();
}

Lease::Lease(std::shared_ptr<RegionCache> cache, Charge charge, Regions regions,
             const LeaseTerms& terms, LeaseOwner owner)
    : id_(next_id++),
      cache_(std::move(cache)),
      charge_(std::move(charge)),
      regions_(std::move(regions)),
      terms_(terms),
      attachment_(std::move(owner.attachment)),
      owner_(std::move(owner)) {}

Lease::~Lease() { Drop().IgnoreError(); }

const Region* Lease::RegionIn(const Domain& domain) const {
  for (size_t i = 0; i < regions_.size(); ++i) {
    // A lost region's domain is gone, and another may have its address.
    if (regions_[i]->spec().group.domain == &domain && (lost_ >> i & 1) == 0) {
      return regions_[i].get();
    }
  }
  return nullptr;
}

Lease::Regions Lease::Select(uint64_t mask) const {
  Regions selected;
  for (size_t i = 0; i < regions_.size(); ++i) {
    if ((mask >> i & 1) != 0) selected.push_back(regions_[i]);
  }
  return selected;
}

bool Lease::Lose(const Region& region) {
  size_t index = 0;
  while (regions_[index].get() != &region) ++index;
  const uint64_t bit = uint64_t{1} << index;
  uint64_t lost = lost_;
  do {
    if (std::cmp_equal(std::popcount(lost | bit), regions_.size())) return false;
  } while (!lost_.compare_exchange_weak(lost, lost | bit));
  return true;
}

Lease::Regions Lease::TakeHolds(bool all) {
  const uint64_t wanted = all ? ~uint64_t{0} : lost_.load();
  return Select(wanted & ~unheld_.fetch_or(wanted));
}

Segment Lease::SegmentAt(const Region& region, uint64_t offset) const {
  Segment segment = region.SegmentAt(terms_.offset + offset);
  segment.length = std::min(segment.length, terms_.length - offset);
  return segment;
}

absl::StatusOr<LeaseUse> Lease::Use() {
  uint64_t state = state_;
  while ((state & kClosed) == 0) {
    if (state_.compare_exchange_weak(state, state + kOneUse)) return LeaseUse(shared_from_this());
  }
  if (revoked()) return Error(Reason::kRevoked, "lease %d was revoked; register it again", id_);
  return Error(Reason::kNotFound, "lease %d has been released; register it again", id_);
}

void Lease::EndUse() {
  const uint64_t state = state_ -= kOneUse;
  if (state >= kOneUse || (state & (kDeferred | kDropped)) != kDeferred) return;
  cache_->tenant().workers().PostRelease(
      [lease = shared_from_this()] { lease->Drop().IgnoreError(); });
}

absl::Status Lease::Release(bool defer) {
  uint64_t state = state_;
  do {
    if (state >= kOneUse && !defer && (state & kRevoked) == 0) {
      return Error(Reason::kBusy, "lease %d has operations in flight; wait for them or cancel them",
                   id_);
    }
  } while (!state_.compare_exchange_weak(state, state | kClosed | kDeferred));
  return state >= kOneUse ? absl::OkStatus() : Drop();
}

absl::Status Lease::Drop() {
  if ((state_.fetch_or(kClosed | kDropped) & kDropped) != 0) return absl::OkStatus();
  const std::shared_ptr<LeaseAttachment> attachment = std::move(attachment_);
  return cache_->Detach(*this);
}

}  // namespace rdmareg
