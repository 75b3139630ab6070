// GPU memory that the NIC reaches directly, and its export as dma-bufs.
#ifndef RDMAREG_CLIENT_MEMORY_DEVICE_BUFFER_H_
#define RDMAREG_CLIENT_MEMORY_DEVICE_BUFFER_H_

#include <map>
#include <memory>
#include <utility>

#include "client/gpu/runtime.h"
#include "client/gpu/span.h"
#include "client/memory/buffer.h"
#include "client/support/mutex.h"

namespace rdmareg::client {

class DeviceBuffer : public Buffer {
 public:
  explicit DeviceBuffer(const gpu::Context& on);

  // Makes what a NIC has finished writing visible to the GPU's later work.
  Status Flush() const;
  bool needs_flush() const { return needs_flush_; }

  Status SyncFromPeer(std::span<const Range> ranges, Deadline deadline) override { return Flush(); }

 private:
  const bool needs_flush_;
};

// A dma-buf is charged whole, so a client avoids exporting the same memory twice. It finds the
// exports that are still in use, and does not keep them. Thread-safe.
class Exporter {
 public:
  // An export keeps its memory allocated and takes as much of BAR1, so its neighbours are included
  // only up to about this size.
  static constexpr uint64_t kUsualReach = 256 << 20;

  // Exports the bytes at `start`, which `span` covers, together with neighbours that later leases
  // may want. A `reach` of 1 leaves those out. Unsupported means that the memory can only be
  // staged.
  Result<std::shared_ptr<Buffer>> Export(const gpu::Span& span, gpu::Address start, uint64_t length,
                                         uint64_t reach = kUsualReach);

 private:
  template <typename Key>
  using Exports = std::map<Key, std::weak_ptr<const gpu::Dmabuf>>;

  Result<std::shared_ptr<Buffer>> ExportChunks(const gpu::Span& needed, uint64_t reach);
  template <typename Key>
  Result<std::shared_ptr<const gpu::Dmabuf>> ExportOnce(Exports<Key> Exporter::*table,
                                                        const Key& key, const gpu::Context& context,
                                                        gpu::Address start, uint64_t length);

  Mutex mutex_;
  Exports<uint64_t> chunks_ RDMAREG_GUARDED_BY(mutex_);  // By buffer id.
  Exports<gpu::Blocks> blocks_ RDMAREG_GUARDED_BY(mutex_);
  // By buffer id and first address.
  Exports<std::pair<uint64_t, gpu::Address>> parts_ RDMAREG_GUARDED_BY(mutex_);
};

// Adds the likely cause if `failure` is one to map a GPU's memory for the NIC.
Status BlameBar1(const gpu::Gpu& gpu, const Status& failure);

}  // namespace rdmareg::client

#endif  // RDMAREG_CLIENT_MEMORY_DEVICE_BUFFER_H_
