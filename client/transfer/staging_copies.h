// The copies and flushes that an operation's memory needs before the NIC gets it, or afterwards.
#ifndef RDMAREG_CLIENT_TRANSFER_STAGING_COPIES_H_
#define RDMAREG_CLIENT_TRANSFER_STAGING_COPIES_H_

#include <cstdint>
#include <memory>
#include <vector>

#include "client/cache/lease.h"
#include "client/memory/staging_buffer.h"

namespace rdmareg::client {

// A position counts the operation's bytes in the order in which the NIC moves them. Copying only
// goes forward, so each byte is copied once. This object does not keep the memory: once a lease is
// released, its bytes may be the program's to free.
class StagingCopies {
 public:
  StagingCopies() = default;
  StagingCopies(StagingCopies&&) = default;
  StagingCopies& operator=(StagingCopies&&) = default;
  ~StagingCopies() { MarkIncoming(0); }

  // Starts afresh, and keeps what it has allocated. Inbound bytes are those that the NIC writes.
  void Reset(bool inbound);
  // Notes that the bytes at `position`, which is past all earlier ones, lie in `lease`.
  void Add(uint64_t position, const Lease& lease, uint64_t offset, uint64_t length) {
    const Path path = lease.path();
    if (path == Path::kStaged || (inbound_ && path != Path::kMemfd)) {
      AddExtent(position, lease, offset, length);
    }
  }

  bool inbound() const { return inbound_; }
  bool staged() const { return staged_; }
  bool copied_by_gpu() const { return copied_by_gpu_; }
  bool needed_after_completion() const { return inbound_ && !extents_.empty(); }
  uint64_t copied() const { return copied_; }

  // Stages the outbound bytes before `end`. For inbound ones, it checks that the program's memory
  // is still there, and waits for any earlier copy that uses their staging memory.
  Status CopyBeforePost(uint64_t end, Deadline deadline);
  // Hands the inbound bytes before `end` to the program's memory, or flushes them to their GPU.
  // Fails as stale if a staged lease has been released.
  Status CopyAfterCompletion(uint64_t end, Deadline deadline);

  // Whether outbound bytes lie among those that a read or a receive is bringing in.
  bool MeetsIncoming();
  // Says what has become of the inbound bytes before `end`, so that other copies leave them alone.
  // Those after it are free again. Call it with 0 before the operation is reused.
  void MarkIncoming(uint64_t end, IncomingRanges::State state = IncomingRanges::State::kArrived);

 private:
  struct Extent {
    uint64_t position;
    uint64_t offset;  // In the buffer.
    uint64_t length;
    size_t target;
  };
  struct Target {
    std::weak_ptr<Buffer> buffer;
    bool staged;
    uintptr_t address;
    std::shared_ptr<IncomingRanges> incoming;  // Other leases may share it, and outlive the buffer.
  };

  void AddExtent(uint64_t position, const Lease& lease, uint64_t offset, uint64_t length);
  Status CopyUntil(uint64_t end, Deadline deadline);
  Status CopyRanges(const Target& target, Deadline deadline) const;

  bool inbound_ = false;
  bool staged_ = false;
  bool copied_by_gpu_ = false;
  uint64_t copied_ = 0;
  const Buffer* last_buffer_ = nullptr;  // That of the last target. It is only compared.
  std::vector<Target> targets_;
  std::vector<Extent> extents_;
  std::vector<Range> ranges_;  // Of the copy under way.
};

}  // namespace rdmareg::client

#endif  // RDMAREG_CLIENT_TRANSFER_STAGING_COPIES_H_
