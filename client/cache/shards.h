// A lock whose readers share no memory. Each thread has a shard: a reader locks only its own, and a
// writer locks them all. A shard also holds whatever else a cache hit must write.
#ifndef RDMAREG_CLIENT_CACHE_SHARDS_H_
#define RDMAREG_CLIENT_CACHE_SHARDS_H_

#include <array>
#include <atomic>
#include <cstdint>
#include <deque>
#include <memory>
#include <vector>

#include "client/cache/lease.h"
#include "client/support/mutex.h"

namespace rdmareg::client {

struct alignas(128) Shard {
  // The bits of a word in `holds`.
  static constexpr uint32_t kOwner = 1U << 31;  // This shard's count keeps the registration alive.
  static constexpr uint32_t kUsed = 1U << 30;   // It has had a hit since eviction last looked.
  static constexpr uint32_t kCount = kUsed - 1;

  std::atomic<bool> locked = false;  // Guards the rest.
  Lease* free_leases = nullptr;
  std::vector<uint32_t>
      holds;  // How many of this shard's leases each registration has, by its slot.
  uint64_t hits = 0;
  std::deque<Lease> leases;
};

class RDMAREG_ANNOTATE(capability("shards")) Shards {
 public:
  class RDMAREG_ANNOTATE(scoped_lockable) Reader {
   public:
    [[gnu::always_inline]] Reader(Shards& shards, Shard& shard)
        RDMAREG_ANNOTATE(acquire_shared_capability(shards))
        : shard_(shard) {
      if (shard.locked.exchange(true, std::memory_order_acquire)) shards.LockSlowly(shard);
    }
    Reader(const Reader&) = delete;
    Reader& operator=(const Reader&) = delete;
    ~Reader() RDMAREG_RELEASE_LOCK() { shard_.locked.store(false, std::memory_order_release); }

   private:
    Shard& shard_;
  };

  class RDMAREG_ANNOTATE(scoped_lockable) Writer {
   public:
    explicit Writer(Shards& shards) RDMAREG_ACQUIRE(shards);
    Writer(const Writer&) = delete;
    Writer& operator=(const Writer&) = delete;
    ~Writer() RDMAREG_RELEASE_LOCK();

   private:
    Shards& shards_;
  };

  // This thread's shard. Call it before taking either lock.
  [[gnu::always_inline]] Shard& Mine() {
    Shard* const shard = by_thread_[thread_number_].load(std::memory_order_acquire);
    return shard != nullptr ? *shard : MakeMine();
  }

  const std::vector<std::unique_ptr<Shard>>& all() const RDMAREG_REQUIRES(this) RDMAREG_UNCHECKED {
    return all_;
  }

 private:
  // More threads than this share shards, which is slower but as safe.
  static constexpr uint32_t kMaxThreads = 256;

  class ThreadNumber;

  [[gnu::cold]] Shard& MakeMine();
  [[gnu::cold]] void LockSlowly(Shard& shard);

  // 0, which has no shard, until the thread first needs one.
  static inline constinit thread_local uint32_t thread_number_ = 0;

  std::array<std::atomic<Shard*>, kMaxThreads + 1> by_thread_{};
  Mutex writers_;
  std::vector<std::unique_ptr<Shard>> all_ RDMAREG_GUARDED_BY(writers_);
};

}  // namespace rdmareg::client

#endif  // RDMAREG_CLIENT_CACHE_SHARDS_H_
