#include "daemon/memory/buffers.h"

#include <algorithm>
#include <bit>
#include <cerrno>
#include <cstdint>
#include <iterator>
#include <utility>
#include <vector>

#include "absl/container/btree_map.h"
#include "base/mapping.h"
#include "daemon/support/error.h"

namespace rdmareg {
namespace {

// Measures the union of ranges that may overlap. Ranges are half-open. Not thread-safe.
class Coverage {
 public:
  // Returns how much of the range nothing covered before.
  uint64_t Add(uint64_t begin, uint64_t end) { return Adjust(begin, end, +1); }
  // Undoes one Add, and returns how much of the range nothing covers now.
  uint64_t Remove(uint64_t begin, uint64_t end) { return Adjust(begin, end, -1); }

 private:
  uint64_t Adjust(uint64_t begin, uint64_t end, int step);
  int64_t DepthBefore(uint64_t position) const;

  // How many ranges cover each position from the key up to the next key.
  absl::btree_map<uint64_t, int64_t> depths_;
};

uint64_t Coverage::Adjust(uint64_t begin, uint64_t end, int step) {
  for (const uint64_t edge : {begin, end}) depths_.try_emplace(edge, DepthBefore(edge));

  uint64_t changed = 0;
  for (auto run = depths_.find(begin); run->first != end; ++run) {
    const bool was_covered = run->second > 0;
    run->second += step;
    if (was_covered != (run->second > 0)) changed += std::next(run)->first - run->first;
  }

  for (const uint64_t edge : {begin, end}) {
    if (depths_.at(edge) == DepthBefore(edge)) depths_.erase(edge);
  }
  return changed;
}

int64_t Coverage::DepthBefore(uint64_t position) const {
  const auto next = depths_.lower_bound(position);
  return next == depths_.begin() ? 0 : std::prev(next)->second;
}

}  // namespace

// A mapping that the ranges within it share. A memfd is not mapped whole, since a few sparse ones
// could then fill the daemon's address space.
struct BufferWindow {
  static constexpr uint64_t kAlignment = 256 << 20;

  Charge charge;
  Mapping mapping;
  uint64_t offset = 0;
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

    // Regions over the same range need not pin the same pages: the tenant can punch a hole between
    // two registrations. So this charge, which guards the host's memory, is never shared.
    const auto [first, end] = Grains(offset, length);
    ASSIGN_OR_RETURN(backing.host_bytes_,
                     table_.quota_.Reserve(Resource::kHostBytes, (end - first) * grain_));
    backing.window_ = FindWindow(offset, length, writable);
    if (!backing.window_) {
      ASSIGN_OR_RETURN(backing.window_, MapWindow(source, offset, length, writable));
    }
    return backing;
  }

  void Unpin(uint64_t offset, uint64_t length) ABSL_LOCKS_EXCLUDED(mu_) {
    const auto [first, end] = Grains(offset, length);
    absl::MutexLock lock(&mu_);
    bytes_.Refund(pinned_.Remove(first, end) * grain_);
  }

 private:
  std::pair<uint64_t, uint64_t> Grains(uint64_t offset, uint64_t length) const {
    return {offset / grain_, (offset + length - 1) / grain_ + 1};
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
    window->mapping = map(MAP_SHARED);
    // Before Linux 6.7 a write seal forbids even a read-only shared mapping. Such a file cannot
    // change, so a private one shows the same pages.
    if (!window->mapping && errno == EPERM && !writable) window->mapping = map(MAP_PRIVATE);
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
};

Backing& Backing::operator=(Backing other) noexcept {
  std::swap(buffer_, other.buffer_);
  std::swap(host_bytes_, other.host_bytes_);
  std::swap(window_, other.window_);
  std::swap(offset_, other.offset_);
  std::swap(length_, other.length_);
  return *this;
}

Backing::~Backing() {
  window_.reset();
  if (buffer_) buffer_->Unpin(offset_, length_);
}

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
