#include "daemon/memory/shared_pages.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <vector>

#include "base/unique_fd.h"

namespace rdmareg {

std::shared_ptr<SharedPages> SharedPages::Watch(int fd, uint64_t begin, uint64_t end,
                                                Quota& quota) {
  // Half of the tenant's mappings are left for regions, which cannot do without them.
  if (quota.used(Resource::kMappings) >= quota.limit(Resource::kMappings) / 2) return nullptr;
  absl::StatusOr<Charge> charge = quota.Reserve(Resource::kMappings);
  if (!charge.ok()) return nullptr;
  // A shared mapping of huge pages could share its page tables with the tenant, who could then
  // fill them in again.
  Mapping mapping =
      Mapping::Map(fd, begin, end - begin, PROT_READ, MAP_PRIVATE | MAP_POPULATE | MAP_NORESERVE);
  if (!mapping) return nullptr;
  madvise(mapping.data(), mapping.size(), MADV_DONTDUMP);
  auto pages = std::make_shared<SharedPages>(*std::move(charge), std::move(mapping), begin);
  return pages->Intact(begin, end) ? pages : nullptr;
}

bool SharedPages::Intact(uint64_t begin, uint64_t end) const {
  // The file has a word for each page of ours. These bits say "present" and "a page of a file".
  constexpr uint64_t kMapped = uint64_t{1} << 63 | uint64_t{1} << 61;
  constexpr uint64_t kWordsPerRead = 8192;
  const UniqueFd table(open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC));
  uint64_t page = reinterpret_cast<uintptr_t>(mapping_.data() + (begin - begin_)) / PageSize();
  const uint64_t last = page + (end - begin) / PageSize();
  for (std::vector<uint64_t> words; page < last; page += words.size()) {
    words.resize(std::min(last - page, kWordsPerRead));
    const size_t bytes = words.size() * sizeof(uint64_t);
    const auto position = static_cast<off_t>(page * sizeof(uint64_t));
    if (std::cmp_not_equal(pread(table.get(), words.data(), bytes, position), bytes) ||
        std::ranges::any_of(words, [](uint64_t word) { return (word & kMapped) != kMapped; })) {
      return false;
    }
  }
  return true;
}

uint64_t SharedPages::Unpaid(uint64_t begin, uint64_t end) {
  absl::MutexLock lock(&mu_);
  pinned_.Add(begin, end);
  return pinned_.Remove(begin, end);
}

bool SharedPages::Join(uint64_t begin, uint64_t end, Charge& payment) {
  absl::MutexLock lock(&mu_);
  const uint64_t unpaid = pinned_.Add(begin, end);
  if (unpaid > payment.amount()) {
    pinned_.Remove(begin, end);
    return false;
  }
  payment.Refund(payment.amount() - unpaid);
  host_bytes_.Absorb(std::exchange(payment, {}));
  return true;
}

void SharedPages::Leave(uint64_t begin, uint64_t end) {
  absl::MutexLock lock(&mu_);
  host_bytes_.Refund(pinned_.Remove(begin, end));
}

}  // namespace rdmareg
