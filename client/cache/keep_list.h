#ifndef RDMAREG_CLIENT_CACHE_KEEP_LIST_H_
#define RDMAREG_CLIENT_CACHE_KEEP_LIST_H_

#include <cstdint>
#include <list>
#include <unordered_map>

#include "client/cache/grant.h"

namespace rdmareg::client {

// The grants that outlive their leases, and which to give up first. Not thread-safe.
class KeepList {
 public:
  KeepList(uint64_t max_count, uint64_t max_bytes) : max_count_(max_count), max_bytes_(max_bytes) {}

  // Whether `grant` is within the bounds by itself.
  bool Admits(const Grant& grant) const { return BytesHeldBy(grant) <= max_bytes_; }

  void Add(Grant& grant) {
    grant.kept_position = order_.insert(order_.end(), &grant);
    grant.kept = true;
    if (!IsDmabuf(grant) || dmabufs_[grant.buffer.get()]++ == 0) bytes_ += BytesHeldBy(grant);
  }

  void Remove(Grant& grant) {
    order_.erase(grant.kept_position);
    grant.kept = false;
    if (IsDmabuf(grant) && --dmabufs_[grant.buffer.get()] > 0) return;
    dmabufs_.erase(grant.buffer.get());
    bytes_ -= BytesHeldBy(grant);
  }

  // The next to evict, or NULL while the bounds hold. One that was used since its last turn goes to
  // the back: close to least recently used, without a hit having to reorder anything.
  template <typename TakeUsed>
  Grant* Victim(const Grant& newcomer, TakeUsed take_used) {
    if (order_.size() <= max_count_ && bytes_ <= max_bytes_) return nullptr;
    while (order_.front() == &newcomer || take_used(*order_.front())) {
      order_.splice(order_.end(), order_, order_.begin());
    }
    return order_.front();
  }

  const std::list<Grant*>& all() const { return order_; }
  uint64_t bytes() const { return bytes_; }

 private:
  static bool IsDmabuf(const Grant& grant) { return grant.buffer->path == Path::kDmabuf; }
  // One registered byte holds all of a dma-buf.
  static uint64_t BytesHeldBy(const Grant& grant) {
    return IsDmabuf(grant) ? grant.buffer->size : grant.length;
  }

  const uint64_t max_count_;
  const uint64_t max_bytes_;
  std::list<Grant*> order_;
  std::unordered_map<const Buffer*, size_t> dmabufs_;  // How many kept grants each has.
  uint64_t bytes_ = 0;
};

}  // namespace rdmareg::client

#endif  // RDMAREG_CLIENT_CACHE_KEEP_LIST_H_
