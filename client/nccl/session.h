#ifndef RDMAREG_CLIENT_NCCL_SESSION_H_
#define RDMAREG_CLIENT_NCCL_SESSION_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "client/nccl/nic.h"
#include "client/nccl/settings.h"
#include "rdmareg/result.hpp"
#include "rdmareg/transfer.h"

namespace rdmareg::nccl {

// Waits for the NIC to let go, unless operations still use the lease.
void ReleaseLease(rdmareg_lease* lease);
using OwnedLease = detail::Handle<rdmareg_lease, ReleaseLease>;

// Registered host memory of the plugin's own.
struct HostBuffer {
  OwnedLease lease;
  std::byte* data = nullptr;
};

struct QueuePair {
  detail::Handle<rdmareg_endpoint, rdmareg_endpoint_close> endpoint;
  detail::Handle<rdmareg_queue, rdmareg_queue_close> completions;
  rdmareg_address address{};
};

// One client of the daemon, which makes leases and endpoints the way that NCCL's settings ask for.
// Whoever has one of those shares the session. Thread-safe, and every call may block.
class Session {
 public:
  static Result<std::shared_ptr<Session>> Open(const Settings& settings);

  rdmareg_client* client() const { return client_.get(); }
  // Fails once the daemon has gone. Does not block.
  Status CheckAlive() const { return Status::Of(rdmareg_client_epoch(client(), nullptr)); }

  // A lease for messages, which peers may write. The options point to `*device` and `label`.
  rdmareg_register_options MessageOptions(const char* const* device, const char* label) const;
  Result<HostBuffer> Allocate(size_t size, const rdmareg_register_options& options) const;
  // Memory that only this side's operations reach.
  Result<HostBuffer> AllocateLocal(const Nic& nic, size_t size, const char* label) const;

  // `traffic_class` is the communicator's, or kNoTrafficClass.
  Result<QueuePair> CreateQueuePair(const Nic& nic, int traffic_class, uint32_t sends,
                                    uint32_t receives, const std::string& label) const;

 private:
  Session(Settings settings, rdmareg_client* client)
      : settings_(std::move(settings)), client_(client) {}

  const Settings settings_;
  const detail::Handle<rdmareg_client, rdmareg_close> client_;
};

}  // namespace rdmareg::nccl

#endif  // RDMAREG_CLIENT_NCCL_SESSION_H_
