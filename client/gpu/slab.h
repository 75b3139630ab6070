// Memory for twins. Small ones share a memfd, so that a lease does not cost a descriptor.
#ifndef RDMAREG_CLIENT_GPU_SLAB_H_
#define RDMAREG_CLIENT_GPU_SLAB_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>

#include "client/support/fork.h"
#include "client/support/status.h"

namespace rdmareg::client {
class Client;
}  // namespace rdmareg::client

namespace rdmareg::client::gpu {

// Owns whole, zeroed pages of a slab. Their offsets are never given out again, so a key or an
// operation that outlives them reaches nobody else's bytes.
class SlabPages {
 public:
  static Result<SlabPages> Allocate(Client& client, uint64_t size);

  SlabPages(std::shared_ptr<const SharedMemory> slab, uint64_t offset, uint64_t size)
      : slab_(std::move(slab)), offset_(offset), size_(size) {}
  SlabPages(SlabPages&&) noexcept = default;
  ~SlabPages();

  int fd() const { return slab_->fd(); }
  uint64_t offset() const { return offset_; }  // In the descriptor.
  std::byte* data() const { return slab_->data() + offset_; }
  uint64_t size() const { return size_; }

 private:
  std::shared_ptr<const SharedMemory> slab_;
  uint64_t offset_;
  uint64_t size_;
};

}  // namespace rdmareg::client::gpu

#endif  // RDMAREG_CLIENT_GPU_SLAB_H_
