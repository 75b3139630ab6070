#ifndef RDMAREG_CLIENT_CACHE_BUFFER_TABLE_H_
#define RDMAREG_CLIENT_CACHE_BUFFER_TABLE_H_

#include <algorithm>
#include <cstdint>
#include <iterator>
#include <map>
#include <memory>
#include <mutex>

#include "client/cache/buffer.h"

namespace rdmareg::client {

// The buffers that can be found by address, so that a miss in a known allocation needs no second
// export. It does not keep them alive. Thread-safe.
class BufferTable {
 public:
  // The buffer that has a byte at `address`, or NULL.
  std::shared_ptr<Buffer> Find(uintptr_t address) {
    std::shared_ptr<Buffer> buffer;  // Perhaps the last reference, so it must outlive the lock.
    const std::lock_guard lock(mutex_);
    const auto next = buffers_.upper_bound(address);
    if (next != buffers_.begin()) buffer = std::prev(next)->second.lock();
    return buffer != nullptr && buffer->Contains(address, 1) ? buffer : nullptr;
  }

  // Supersedes any that start within it.
  void Insert(const std::shared_ptr<Buffer>& buffer) {
    const std::lock_guard lock(mutex_);
    buffers_.erase(buffers_.lower_bound(buffer->address),
                   buffers_.lower_bound(buffer->address + buffer->size));
    buffers_[buffer->address] = buffer;
    if (buffers_.size() < sweep_at_) return;
    std::erase_if(buffers_, [](const auto& entry) { return entry.second.expired(); });
    sweep_at_ = std::max(kFirstSweep, 2 * buffers_.size());
  }

  void Erase(const std::shared_ptr<Buffer>& buffer) {
    const std::lock_guard lock(mutex_);
    const auto found = buffers_.find(buffer->address);
    if (found != buffers_.end() && !found->second.owner_before(buffer) &&
        !buffer.owner_before(found->second)) {
      buffers_.erase(found);
    }
  }

 private:
  static constexpr size_t kFirstSweep = 64;

  std::mutex mutex_;  // Guards the rest.
  std::map<uintptr_t, std::weak_ptr<Buffer>> buffers_;
  size_t sweep_at_ = kFirstSweep;
};

}  // namespace rdmareg::client

#endif  // RDMAREG_CLIENT_CACHE_BUFFER_TABLE_H_
