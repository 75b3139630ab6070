#ifndef RDMAREG_CLIENT_NCCL_FLUSHER_H_
#define RDMAREG_CLIENT_NCCL_FLUSHER_H_

#include <cstdint>
#include <memory>
#include <mutex>

#include "client/nccl/session.h"

namespace rdmareg::nccl {

// Makes sure that what a NIC has received is in the GPU's memory, which a completion does not say
// before Hopper. A PCIe read cannot pass earlier writes, so the NIC reads one byte back through a
// queue pair that is connected to itself. One serves all connections of a NIC, to spare the quota.
//
// Thread-safe. Only construction and destruction block.
class Flusher {
 public:
  struct Flush {
    rdmareg_segment memory{};  // Where to read.
    uint64_t number = 0;       // 0 until it is posted.
  };

  // A failure is kept for Advance, since most jobs never flush.
  Flusher(std::shared_ptr<Session> session, const Nic& nic);

  // Starts the flush if it has not started, and says whether it has ended.
  Result<bool> Advance(Flush& flush);

 private:
  Status Open(const Nic& nic);
  Status Post(Flush& flush);
  Status Poll();

  const std::shared_ptr<Session> session_;
  HostBuffer scratch_;
  QueuePair loopback_;
  std::mutex mutex_;  // Guards the rest.
  Status failure_;
  uint64_t posted_ = 0;
  uint64_t completed_ = 0;
};

}  // namespace rdmareg::nccl

#endif  // RDMAREG_CLIENT_NCCL_FLUSHER_H_
