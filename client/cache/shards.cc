#include "client/cache/shards.h"

#include <unistd.h>

#include "client/support/deadline.h"

namespace rdmareg::client {
namespace {

// A reader holds its lock for nanoseconds, unless it has been preempted.
void SpinLock(Shard& shard) {
  constexpr int kSpins = 2000;
  Backoff backoff(Deadline::max());
  for (int spins = 0; shard.locked.load(std::memory_order_relaxed) ||
                      shard.locked.exchange(true, std::memory_order_acquire);) {
    if (++spins % kSpins == 0) backoff.Sleep();
  }
}

}  // namespace

// The lowest number that no live thread has, so that short-lived threads reuse their shards.
class Shards::ThreadNumber {
 public:
  ThreadNumber() {
    for (uint32_t number = 1; number <= kMaxThreads && owned_ == 0; ++number) {
      if (!taken_[number].exchange(true)) owned_ = number;
    }
  }
  ThreadNumber(const ThreadNumber&) = delete;
  ThreadNumber& operator=(const ThreadNumber&) = delete;
  ~ThreadNumber() { taken_[owned_] = false; }

  uint32_t get() const {
    return owned_ != 0 ? owned_ : 1 + static_cast<uint32_t>(gettid()) % kMaxThreads;
  }

 private:
  static inline std::array<std::atomic<bool>, kMaxThreads + 1> taken_{};
  uint32_t owned_ = 0;
};

Shard& Shards::MakeMine() {
  if (thread_number_ == 0) {
    static thread_local const ThreadNumber number;
    thread_number_ = number.get();
  }
  const MutexLock lock(writers_);
  std::atomic<Shard*>& mine = by_thread_[thread_number_];
  if (mine == nullptr) mine = all_.emplace_back(std::make_unique<Shard>()).get();
  return *mine;
}

void Shards::LockSlowly(Shard& shard) {
  const MutexLock lock(writers_);  // Sleeps for as long as a writer takes.
  SpinLock(shard);
}

Shards::Writer::Writer(Shards& shards) RDMAREG_UNCHECKED : shards_(shards) {
  shards_.writers_.Lock();
  for (const auto& shard : shards_.all_) SpinLock(*shard);
}

Shards::Writer::~Writer() RDMAREG_UNCHECKED {
  for (const auto& shard : shards_.all_) shard->locked.store(false, std::memory_order_release);
  shards_.writers_.Unlock();
}

}  // namespace rdmareg::client
