// NCCL's buffers as a NIC reaches them.
#ifndef RDMAREG_CLIENT_NCCL_REGIONS_H_
#define RDMAREG_CLIENT_NCCL_REGIONS_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "base/unique_fd.h"
#include "client/nccl/flusher.h"
#include "client/nccl/session.h"

namespace rdmareg::nccl {

// What NCCL asks to have registered.
struct Buffer {
  std::span<std::byte> bytes;  // The CPU may be unable to reach them.
  bool on_gpu = false;
  int dma_buf = -1;
  uint64_t dma_buf_offset = 0;

  // The daemon cannot register NCCL's host memory, which is an anonymous mapping.
  bool needs_staging() const { return !on_gpu && dma_buf < 0; }
};

// A buffer that is registered with one NIC. Immutable. Its destruction blocks.
struct Region {
  bool Contains(const void* data, size_t size) const {
    const uint64_t offset = OffsetOf(data);
    return offset <= bytes.size() && size <= bytes.size() - offset;
  }
  uint64_t OffsetOf(const void* data) const {
    return reinterpret_cast<uintptr_t>(data) - reinterpret_cast<uintptr_t>(bytes.data());
  }

  std::shared_ptr<Session> session;
  const Nic* nic = nullptr;
  std::span<std::byte> bytes;
  UniqueFd dma_buf;
  uint64_t dma_buf_offset = 0;
  OwnedLease lease;
  rdmareg_segment keys{};
  std::byte* staging = nullptr;      // If set, the keys reach this stand-in for `bytes`.
  std::shared_ptr<Flusher> flusher;  // Set otherwise.
};

// The regions of one session. NCCL registers a buffer again for each connection, and with a new
// dma-buf each time, so the daemon cannot see that it is the same. As in NCCL's own transport,
// the address identifies it for as long as it is registered.
//
// Thread-safe. Every call may block.
class Regions {
 public:
  explicit Regions(std::shared_ptr<Session> session) : session_(std::move(session)) {}

  const std::shared_ptr<Session>& session() const { return session_; }

  Result<std::shared_ptr<const Region>> Register(const Nic& nic, Buffer buffer);
  // Fails if the operator has revoked one of the NIC's regions.
  Status CheckNoneRevoked(const Nic& nic);

 private:
  std::vector<std::shared_ptr<const Region>> Live();
  Status Stage(Region& region) const;
  Status RegisterInPlace(const Buffer& buffer, Region& region) const;

  const std::shared_ptr<Session> session_;
  std::mutex mutex_;  // Held while registering, so that two threads cannot register one buffer.
  std::vector<std::weak_ptr<const Region>> regions_;
};

}  // namespace rdmareg::nccl

#endif  // RDMAREG_CLIENT_NCCL_REGIONS_H_
