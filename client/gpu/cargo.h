// What must happen to an operation's memory before the NIC gets it, and after.
#ifndef RDMAREG_CLIENT_GPU_CARGO_H_
#define RDMAREG_CLIENT_GPU_CARGO_H_

#include <cstdint>
#include <memory>
#include <vector>

#include "client/cache/lease.h"
#include "client/gpu/twin.h"

namespace rdmareg::client::gpu {

// It does not keep the memory: once a lease is released, its bytes may be the program's to free.
class Cargo {
 public:
  explicit Cargo(bool inbound) : inbound_(inbound) {}

  // The operation's next bytes.
  void Add(Lease& lease, uint64_t offset, uint64_t length) {
    const Path path = lease.buffer()->path;
    if (path == Path::kStaged || (inbound_ && path != Path::kMemfd)) Note(lease, offset, length);
    bytes_ += length;
  }

  bool inbound() const { return inbound_; }
  bool empty() const { return runs_.empty(); }  // Nothing must happen.
  bool staged() const { return staged_; }
  uint64_t bytes() const { return bytes_; }

  // Fills the twins of outbound bytes, or readies those of inbound ones.
  Status Load(Deadline deadline) const;
  // Takes the first `arrived` inbound bytes out of their twins, or flushes them to their GPU. Fails
  // if a twin's lease has been released.
  Status Unload(uint64_t arrived, Deadline deadline) const;

 private:
  // Bytes that follow each other in the operation and lie in one buffer.
  struct Run {
    std::weak_ptr<Buffer> buffer;
    uint64_t begin;  // In the operation.
    uint64_t end;
    bool staged;
    std::vector<Twin::Range> ranges;
  };

  void Note(Lease& lease, uint64_t offset, uint64_t length);

  bool inbound_;
  bool staged_ = false;
  uint64_t bytes_ = 0;
  const Buffer* last_ = nullptr;  // Of the last run. Only compared.
  std::vector<Run> runs_;
};

}  // namespace rdmareg::client::gpu

#endif  // RDMAREG_CLIENT_GPU_CARGO_H_
