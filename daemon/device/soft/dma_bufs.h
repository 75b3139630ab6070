// The dma-bufs behind a soft device's regions: one reference each, however many regions use it.
#ifndef RDMAREG_DAEMON_DEVICE_SOFT_DMA_BUFS_H_
#define RDMAREG_DAEMON_DEVICE_SOFT_DMA_BUFS_H_

#include <cstdint>
#include <map>
#include <memory>
#include <tuple>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "base/mapping.h"
#include "base/unique_fd.h"

namespace rdmareg {

// Thread-safe. It must outlive what it hands out.
class DmaBufs {
 public:
  struct Buffer {
    uint64_t size = 0;
    bool writable = false;
    Mapping mapping;  // Of all of it. Empty if its exporter does not allow that; then `fd` is set.
    UniqueFd fd;
  };

  absl::StatusOr<std::shared_ptr<const Buffer>> Hold(int fd);

 private:
  using Key = std::tuple<uint64_t, uint64_t, uint64_t, bool>;  // Device, inode, size, writable.

  void Forget(const Key& key);

  absl::Mutex mu_;
  std::map<Key, std::weak_ptr<const Buffer>> held_ ABSL_GUARDED_BY(mu_);
};

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_DEVICE_SOFT_DMA_BUFS_H_
