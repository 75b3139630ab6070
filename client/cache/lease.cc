#include "client/cache/lease.h"

#include "client/cache/grant.h"
#include "client/client.h"

namespace rdmareg::client {

Status Lease::Inspect(Reference* reference, std::shared_ptr<const Keys>* keys, bool may_ask) const {
  for (std::optional<Deadline> deadline;;) {
    switch (client().cache().Inspect(*this, reference, keys)) {
      case Cache::Validity::kLive:
        return {};
      case Cache::Validity::kStale:
        return Fail(Reason::kStale,
                    "the lease's keys died with its connection to the daemon; reconnect, and send "
                    "peers the new keys");
      case Cache::Validity::kRevoked:
        return Fail(Reason::kRevoked,
                    "the lease was revoked by the operator or by the loss of its device; release "
                    "it, and register again if that is wanted");
      case Cache::Validity::kUnknown:
        if (!may_ask) return {};
        break;
    }
    if (!deadline) deadline = client().NewDeadline();
    if (Clock::now() >= *deadline) {
      return Fail(Reason::kTimeout, "the daemon has revoked leases and does not say which");
    }
    // If the connection ends meanwhile, the next round says what that means for this lease.
    const Status fetched = client().FetchEvents();
    if (!fetched.ok() && client().connection().ok()) return fetched;
  }
}

Result<Lease::Reference> Lease::Resolve(std::shared_ptr<const Keys>* keys, bool may_ask) const {
  Reference reference{};
  RDMAREG_TRY(Inspect(&reference, keys, may_ask));
  return reference;
}

Result<std::vector<rdmareg_segment>> Lease::Segments(const char* device) const {
  std::shared_ptr<const Keys> keys;
  RDMAREG_TRY(Inspect(nullptr, &keys));
  RDMAREG_ASSIGN(const Placement* placement, keys->On(device));
  return Slice(placement->segments, offset_, length_);
}

std::shared_ptr<const Keys> Lease::keys() const {
  std::shared_ptr<const Keys> keys;
  client().cache().Inspect(*this, nullptr, &keys);
  return keys;
}

const std::shared_ptr<Buffer>& Lease::buffer() const { return grant_->buffer; }

uint64_t Lease::buffer_offset() const { return grant_->offset + offset_; }

void* Lease::pointer() const {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): it may be a GPU's address, which we never follow.
  return grant_->start == 0 ? nullptr : reinterpret_cast<void*>(grant_->start + offset_);
}

Path Lease::path() const { return buffer()->path; }

bool Lease::exact() const { return grant_->exact && length_ == grant_->length; }

void Lease::Unpin() {
  if (pins_.fetch_sub(1, std::memory_order_acq_rel) != (kReleaseWanted | 1)) return;
  pins_ = 0;
  static_cast<void>(Client::Release(this, true));
}

}  // namespace rdmareg::client
