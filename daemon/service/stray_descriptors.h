#ifndef RDMAREG_DAEMON_SERVICE_STRAY_DESCRIPTORS_H_
#define RDMAREG_DAEMON_SERVICE_STRAY_DESCRIPTORS_H_

#include <cstdint>
#include <memory>

#include "daemon/service/peer_socket.h"

namespace rdmareg {

// A tenant can attach descriptors to what it writes on rpc.sock. gRPC leaves no room for them when
// it reads, so the kernel closes them on gRPC's thread, and closing a lingering TCP socket would
// stall that thread for all tenants. Only Linux 6.16 and later let a socket refuse descriptors.
//
// So this program defines recvmsg itself. While a guard lives, descriptors that arrive on its
// connection go to the tenant's workers, and the connection ends.
class StrayDescriptorGuard {
 public:
  explicit StrayDescriptorGuard(const std::shared_ptr<const PeerSocket>& connection);
  StrayDescriptorGuard(const StrayDescriptorGuard&) = delete;
  StrayDescriptorGuard& operator=(const StrayDescriptorGuard&) = delete;
  ~StrayDescriptorGuard();

 private:
  const uint64_t cookie_;
};

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_SERVICE_STRAY_DESCRIPTORS_H_
