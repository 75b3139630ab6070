#ifndef RDMAREG_CLIENT_CACHE_KEEP_LIST_H_
#define RDMAREG_CLIENT_CACHE_KEEP_LIST_H_

#include <cstdint>
#include <list>
#include <unordered_map>

#include "client/cache/registration.h"

namespace rdmareg::client {

// The registrations that outlive their leases, and which to give up first. Not thread-safe.
class KeepList {
 public:
  KeepList(uint64_t max_count, uint64_t max_bytes) : max_count_(max_count), max_bytes_(max_bytes) {}

  // Whether `registration` is within the bounds by itself.
  bool Admits(const Registration& registration) const {
    return BytesHeldBy(registration) <= max_bytes_;
  }

  void Add(Registration& registration) {
    registration.kept_position = order_.insert(order_.end(), &registration);
    registration.kept = true;
    if (!IsDmabuf(registration) || dmabufs_[registration.buffer.get()]++ == 0)
      bytes_ += BytesHeldBy(registration);
  }

  void Remove(Registration& registration) {
    order_.erase(registration.kept_position);
    registration.kept = false;
    if (IsDmabuf(registration) && --dmabufs_[registration.buffer.get()] > 0) return;
    dmabufs_.erase(registration.buffer.get());
    bytes_ -= BytesHeldBy(registration);
  }

  // The next to evict, or NULL while the bounds hold. One that was used since its last turn goes to
  // the back: close to least recently used, without a hit having to reorder anything.
  template <typename TakeUsed>
  Registration* Victim(const Registration& newcomer, TakeUsed take_used) {
    if (order_.size() <= max_count_ && bytes_ <= max_bytes_) return nullptr;
    while (order_.front() == &newcomer || take_used(*order_.front())) {
      order_.splice(order_.end(), order_, order_.begin());
    }
    return order_.front();
  }

  const std::list<Registration*>& all() const { return order_; }
  uint64_t bytes() const { return bytes_; }

 private:
  static bool IsDmabuf(const Registration& registration) {
    return registration.buffer->path == Path::kDmabuf;
  }
  // One registered byte holds all of a dma-buf.
  static uint64_t BytesHeldBy(const Registration& registration) {
    return IsDmabuf(registration) ? registration.buffer->size : registration.length;
  }

  const uint64_t max_count_;
  const uint64_t max_bytes_;
  std::list<Registration*> order_;
  std::unordered_map<const Buffer*, size_t> dmabufs_;  // How many kept registrations each has.
  uint64_t bytes_ = 0;
};

}  // namespace rdmareg::client

#endif  // RDMAREG_CLIENT_CACHE_KEEP_LIST_H_
