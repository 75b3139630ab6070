// Lets regions that pin the same pages of a memfd share one charge for them.
//
// Regions over the same range need not pin the same pages, because the tenant can punch a hole
// between two registrations. But a punch removes the pages from every mapping. So the daemon maps
// the range once more, fills in that mapping's page tables, and never touches it again. If those
// entries are all there after a registration, nothing has been punched, and the region has pinned
// the same pages as every other that passed this test. Whatever else removes an entry, such as
// reclaim, only costs the tenant a separate charge.
#ifndef RDMAREG_DAEMON_MEMORY_SHARED_PAGES_H_
#define RDMAREG_DAEMON_MEMORY_SHARED_PAGES_H_

#include <cstdint>
#include <memory>
#include <utility>

#include "absl/synchronization/mutex.h"
#include "base/mapping.h"
#include "daemon/memory/coverage.h"
#include "daemon/tenant/quota.h"

namespace rdmareg {

// Ranges are half-open, in bytes of the memfd, and aligned to its pages. Thread-safe.
class SharedPages {
 public:
  // Null if the pages cannot be watched. It and the destructor may block.
  static std::shared_ptr<SharedPages> Watch(int fd, uint64_t begin, uint64_t end, Quota& quota);

  SharedPages(Charge charge, Mapping mapping, uint64_t begin)
      : mapping_charge_(std::move(charge)), mapping_(std::move(mapping)), begin_(begin) {}

  // Whether the memfd still has the pages that it had at Watch.
  bool Intact(uint64_t begin, uint64_t end) const;
  // How many of these bytes no region has paid for.
  uint64_t Unpaid(uint64_t begin, uint64_t end) ABSL_LOCKS_EXCLUDED(mu_);

  // Adds a region that was registered while its range was intact. It takes from `payment` what is
  // unpaid and refunds the rest, or returns false if that is too little.
  bool Join(uint64_t begin, uint64_t end, Charge& payment) ABSL_LOCKS_EXCLUDED(mu_);
  void Leave(uint64_t begin, uint64_t end) ABSL_LOCKS_EXCLUDED(mu_);

 private:
  const Charge mapping_charge_;
  const Mapping mapping_;
  const uint64_t begin_;
  absl::Mutex mu_;
  Coverage pinned_ ABSL_GUARDED_BY(mu_);
  Charge host_bytes_ ABSL_GUARDED_BY(mu_);
};

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_MEMORY_SHARED_PAGES_H_
