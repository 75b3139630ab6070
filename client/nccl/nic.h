#ifndef RDMAREG_CLIENT_NCCL_NIC_H_
#define RDMAREG_CLIENT_NCCL_NIC_H_

#include <cstdint>
#include <string>
#include <vector>

#include "client/nccl/settings.h"
#include "rdmareg/core.h"
#include "rdmareg/result.hpp"

namespace rdmareg::nccl {

// One port of one of the daemon's devices, which is what NCCL calls a device.
struct Nic {
  std::string device;
  uint32_t port = 0;
  bool infiniband = false;
  std::string pci_path;  // Empty if this process cannot see it.
  uint64_t guid = 0;
  int card_port = 0;  // Differs between all ports that share the GUID.
  int speed_mbps = 0;
  int max_connections = 0;
  bool gpudirect = false;
};

// The active ports that the tenant may use and NCCL_IB_HCA selects. Fails if there is none.
Result<std::vector<Nic>> FindNics(rdmareg_client* client, const Settings& settings);

}  // namespace rdmareg::nccl

#endif  // RDMAREG_CLIENT_NCCL_NIC_H_
