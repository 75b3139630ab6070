#include "daemon/memory/buffers.h"

#include <fcntl.h>
#include <sys/utsname.h>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <cstdint>
#include <cstring>
#include <utility>
#include <vector>

#include "base/mapping.h"
#include "daemon/memory/coverage.h"
#include "daemon/memory/shared_pages.h"
#include "daemon/support/error.h"

namespace rdmareg {
namespace {

bool KernelPinsForWriting() {
  utsname kernel{};
  return uname(&kernel) == 0 && strverscmp(kernel.release, "6.2") < 0;
}

}  // namespace

// A mapping that the ranges within it share. A memfd is not mapped whole, since a few sparse ones
// could then fill the daemon's address space.
struct BufferWindow {
  static constexpr uint64_t kAlignment = 256 << 20;

  Charge charge;
  Mapping mapping;
  uint64_t offset = 0;
  bool is_private = false;  // An old kernel then pins copies of the file's pages.
};

class Buffer : public std::enable_shared_from_this<Buffer> {
 public:
  Buffer(Buffers& table, const Source& source)
      : table_(table),
        id_(source.id),
        host_(source.kind == BufferKind::kMemfd),
        // One registered byte keeps all of a dma-buf allocated.
        grain_(host_ ? source.page_size : source.size) {}
  ~Buffer() { table_.Forget(id_); }

  absl::StatusOr<Backing> Back(const Source& source, uint64_t offset, uint64_t length,
                               bool writable) {
    RETURN_IF_ERROR(Pin(offset, length));
    Backing backing;
    backing.buffer_ = shared_from_this();
    backing.offset_ = offset;
    backing.length_ = length;
    if (!host_) return backing;

    backing.window_ = FindWindow(offset, length, writable);
    if (!backing.window_) {
      ASSIGN_OR_RETURN(backing.window_, MapWindow(source, offset, length, writable));
    }
    RETURN_IF_ERROR(ChargeHostBytes(source, backing));
    return backing;
  }

  absl::Status ConfirmPinned(Backing& backing) {
    const std::unique_lock on_credit = std::move(backing.on_credit_);
    if (!backing.pages_) return absl::OkStatus();
    const auto [begin, end] = PagesOf(backing);
    backing.joined_ =
        backing.pages_->Intact(begin, end) && backing.pages_->Join(begin, end, backing.host_bytes_);
    if (backing.joined_) return absl::OkStatus();

    backing.pages_.reset();
    const uint64_t owed = end - begin - backing.host_bytes_.amount();
    absl::StatusOr<Charge> rest = table_.quota_.Reserve(Resource::kHostBytes, owed);
    absl::Status result = rest.status();
    // The pages are pinned until the caller has deregistered them.
    backing.host_bytes_.Absorb(rest.ok() ? *std::move(rest)
                                         : table_.quota_.Overdraw(Resource::kHostBytes, owed));
    return result;
  }

  void Unpin(const Backing& backing) ABSL_LOCKS_EXCLUDED(mu_) {
    if (const auto [begin, end] = PagesOf(backing); backing.joined_) {
      backing.pages_->Leave(begin, end);
    }
    const auto [first, end] = Grains(backing.offset_, backing.length_);
    absl::MutexLock lock(&mu_);
    bytes_.Refund(pinned_.Remove(first, end) * grain_);
  }

 private:
  std::pair<uint64_t, uint64_t> Grains(uint64_t offset, uint64_t length) const {
    return {offset / grain_, (offset + length - 1) / grain_ + 1};
  }

  std::pair<uint64_t, uint64_t> PagesOf(const Backing& backing) const {
    const auto [first, end] = Grains(backing.offset_, backing.length_);
    return {first * grain_, end * grain_};
  }

  // The whole range is charged if there is room, since its pages are not known until it is pinned.
  absl::Status ChargeHostBytes(const Source& source, Backing& backing) {
    const auto [begin, end] = PagesOf(backing);
    Quota& quota = table_.quota_;
    const bool shareable = table_.share_charges_ && !backing.window_->is_private;
    if (shareable) backing.pages_ = FindPages(begin, end);
    if (backing.pages_ && !backing.pages_->Intact(begin, end)) backing.pages_.reset();
    absl::StatusOr<Charge> charge = quota.Reserve(Resource::kHostBytes, end - begin);
    if (!charge.ok() && backing.pages_) {
      backing.on_credit_ = std::unique_lock(table_.credit_);
      charge = quota.Reserve(Resource::kHostBytes, backing.pages_->Unpaid(begin, end));
    }
    ASSIGN_OR_RETURN(backing.host_bytes_, std::move(charge));
    if (backing.pages_ || !shareable || end - begin < kLeastWatchedBytes) {
      return absl::OkStatus();
    }
    backing.pages_ = SharedPages::Watch(source.fd, begin, end, quota);
    absl::MutexLock lock(&mu_);
    std::erase_if(watched_, [](const PagesEntry& entry) { return entry.pages.expired(); });
    watched_.push_back({begin, end, backing.pages_});
    return absl::OkStatus();
  }

  static constexpr uint64_t kLeastWatchedBytes = 1 << 20;

  struct PagesEntry {
    uint64_t begin;
    uint64_t end;
    std::weak_ptr<SharedPages> pages;
  };

  // The latest, since it was made because no earlier one would do.
  std::shared_ptr<SharedPages> FindPages(uint64_t begin, uint64_t end) ABSL_LOCKS_EXCLUDED(mu_) {
    absl::MutexLock lock(&mu_);
    for (auto entry = watched_.rbegin(); entry != watched_.rend(); ++entry) {
      if (entry->begin > begin || entry->end < end) continue;
      if (std::shared_ptr<SharedPages> pages = entry->pages.lock()) return pages;
    }
    return nullptr;
  }

  absl::Status Pin(uint64_t offset, uint64_t length) ABSL_LOCKS_EXCLUDED(mu_) {
    const auto [first, end] = Grains(offset, length);
    absl::MutexLock lock(&mu_);
    auto charge = table_.quota_.Reserve(Resource::kBytes, pinned_.Add(first, end) * grain_);
    if (charge.ok()) {
      bytes_.Absorb(*std::move(charge));
      return absl::OkStatus();
    }
    pinned_.Remove(first, end);
    return charge.status();
  }

  // What a window covers, kept apart from it so that a search never becomes its last owner.
  struct WindowEntry {
    uint64_t begin;
    uint64_t end;
    bool writable;
    std::weak_ptr<BufferWindow> window;
  };

  std::shared_ptr<BufferWindow> FindWindow(uint64_t offset, uint64_t length, bool writable)
      ABSL_LOCKS_EXCLUDED(mu_) {
    absl::MutexLock lock(&mu_);
    for (const WindowEntry& entry : windows_) {
      if (entry.begin > offset || entry.end < offset + length) continue;
      if (writable && !entry.writable) continue;
      if (std::shared_ptr<BufferWindow> window = entry.window.lock()) return window;
    }
    return nullptr;
  }

  absl::StatusOr<std::shared_ptr<BufferWindow>> MapWindow(const Source& source, uint64_t offset,
                                                          uint64_t length, bool writable)
      ABSL_LOCKS_EXCLUDED(mu_) {
    // Leave room for the file to grow, except on hugetlbfs, where mapping would extend it.
    const uint64_t room = source.page_size == PageSize() ? std::bit_ceil(source.size) : source.size;
    const uint64_t alignment = std::max(BufferWindow::kAlignment, source.page_size);
    const uint64_t begin = RoundDown(offset, alignment);
    const uint64_t end =
        std::min(RoundUp(offset + length, alignment), RoundUp(room, source.page_size));

    auto window = std::make_shared<BufferWindow>();
    window->offset = begin;
    ASSIGN_OR_RETURN(window->charge, table_.quota_.Reserve(Resource::kMappings));
    const int protection = writable ? PROT_READ | PROT_WRITE : PROT_READ;
    const auto map = [&](int sharing) {
      return Mapping::Map(source.fd, begin, end - begin, protection, sharing | MAP_NORESERVE);
    };
    // A file with a write seal cannot change, so a private mapping shows the same bytes. Some
    // kernels refuse it a shared one, and those that pin for writing cannot pin that.
    const bool frozen = !writable && (fcntl(source.fd, F_GET_SEALS) & F_SEAL_WRITE) != 0;
    if (!frozen || !KernelPinsForWriting()) window->mapping = map(MAP_SHARED);
    window->is_private = frozen && !window->mapping;
    if (window->is_private) window->mapping = map(MAP_PRIVATE);
    if (!window->mapping) {
      const int error = errno;
      return SystemError(Reason::kDescriptor, error, "cannot map the memfd");
    }
    // A tenant's memory does not belong in the daemon's core dump.
    madvise(window->mapping.data(), window->mapping.size(), MADV_DONTDUMP);

    absl::MutexLock lock(&mu_);
    std::erase_if(windows_, [](const WindowEntry& entry) { return entry.window.expired(); });
    windows_.push_back({begin, end, writable, window});
    return window;
  }

  Buffers& table_;
  const BufferId id_;
  const bool host_;
  const uint64_t grain_;  // The unit in which it is charged.
  absl::Mutex mu_;
  Coverage pinned_ ABSL_GUARDED_BY(mu_);  // In grains.
  Charge bytes_ ABSL_GUARDED_BY(mu_);
  std::vector<WindowEntry> windows_ ABSL_GUARDED_BY(mu_);
  std::vector<PagesEntry> watched_ ABSL_GUARDED_BY(mu_);
};

Backing& Backing::operator=(Backing other) noexcept {
  std::swap(buffer_, other.buffer_);
  std::swap(host_bytes_, other.host_bytes_);
  std::swap(pages_, other.pages_);
  std::swap(joined_, other.joined_);
  std::swap(on_credit_, other.on_credit_);
  std::swap(window_, other.window_);
  std::swap(offset_, other.offset_);
  std::swap(length_, other.length_);
  return *this;
}

Backing::~Backing() {
  window_.reset();
  if (buffer_) buffer_->Unpin(*this);
}

absl::Status Backing::ConfirmPinned() { return buffer_->ConfirmPinned(*this); }

std::byte* Backing::data() const { return window_->mapping.data() + (offset_ - window_->offset); }

absl::StatusOr<Backing> Buffers::Back(const Source& source, uint64_t offset, uint64_t length,
                                      bool writable) {
  return FindOrAdd(source)->Back(source, offset, length, writable);
}

std::shared_ptr<Buffer> Buffers::FindOrAdd(const Source& source) {
  absl::MutexLock lock(&mu_);
  std::weak_ptr<Buffer>& entry = buffers_[source.id];
  std::shared_ptr<Buffer> buffer = entry.lock();
  if (!buffer) entry = buffer = std::make_shared<Buffer>(*this, source);
  return buffer;
}

void Buffers::Forget(const BufferId& id) {
  absl::MutexLock lock(&mu_);
  // A successor may have taken the entry since the caller lost its last owner.
  if (const auto entry = buffers_.find(id); entry != buffers_.end() && entry->second.expired()) {
    buffers_.erase(entry);
  }
}

}  // namespace rdmareg
