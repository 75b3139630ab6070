// A soft device's regions, by key. Thread-safe.
#ifndef RDMAREG_DAEMON_DEVICE_SOFT_KEY_TABLE_H_
#define RDMAREG_DAEMON_DEVICE_SOFT_KEY_TABLE_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "daemon/device/domain.h"
#include "daemon/device/work.h"

namespace rdmareg {

class KeyTable {
 public:
  // What a key reaches.
  struct Window {
    const Domain* domain = nullptr;  // Null in a free slot.
    std::byte* data = nullptr;       // Null if the CPU cannot reach it.
    uint64_t iova = 0;
    uint64_t length = 0;
    Access access = 0;
  };

  struct Region {
    Window window;
    std::shared_ptr<const void> buffer;  // Keeps a dma-buf alive.
  };

  // Bytes whose region cannot finish deregistering while this lives.
  class Pin {
   public:
    Pin() = default;
    Pin(Pin&& other) noexcept
        : table_(std::exchange(other.table_, nullptr)),
          key_(other.key_),
          window_(other.window_),
          bytes_(other.bytes_) {}
    ~Pin() { Reset(); }

    std::span<std::byte> bytes() const { return bytes_; }

   private:
    friend class KeyTable;

    void Reset();

    KeyTable* table_ = nullptr;
    uint32_t key_ = 0;
    Window window_;
    std::span<std::byte> bytes_;
  };

  explicit KeyTable(uint32_t capacity) : capacity_(capacity) {}

  // Returns the key that was removed last, as mlx5 does, or a new one. Nothing if it is full.
  std::optional<uint32_t> Add(const Region& region);
  // Waits until the region's pins are gone.
  void Remove(uint32_t key);

  // Fills `pin` and returns kOk if `range` is within a region of `domain` that grants `needed`.
  // Else it returns `refusal`, or kUnmappable. It takes no lock if `pin` has that region already.
  WorkStatus Resolve(const Domain* domain, const Sge& range, Access needed, WorkStatus refusal,
                     Pin& pin);

  size_t size() const;
  bool Contains(uint32_t key) const;

 private:
  struct Slot {
    Region region;
    uint32_t pins = 0;
  };

  // Returns false if the key is not live.
  bool Hold(uint32_t key, Pin& pin);
  bool IsLive(uint32_t key) const ABSL_SHARED_LOCKS_REQUIRED(mu_);

  const uint32_t capacity_;
  mutable absl::Mutex mu_;
  // One block. Small ones would lie among the regions' other memory, and keep its pages from being
  // returned to the kernel.
  std::vector<Slot> slots_ ABSL_GUARDED_BY(mu_);
  std::vector<uint32_t> free_ ABSL_GUARDED_BY(mu_);
};

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_DEVICE_SOFT_KEY_TABLE_H_
