// The checks of `rdmaregctl doctor`. Their ids are stable; docs/troubleshooting.md lists them.
#ifndef RDMAREG_DAEMON_CTL_DOCTOR_CHECKS_H_
#define RDMAREG_DAEMON_CTL_DOCTOR_CHECKS_H_

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "daemon/ctl/command.h"
#include "daemon/ctl/doctor/pci.h"
#include "daemon/device/source.h"

namespace rdmareg::v1 {
class DaemonStatus;
}

namespace rdmareg::ctl {

// A warning means slower or fewer features. A failure means that nothing will work.
enum class Verdict : uint8_t { kPass, kWarn, kFail };

struct Finding {
  Verdict verdict;
  std::string id;
  std::string subject;  // The device that it is about, if it is about one.
  std::string message;
  std::string remedy;  // Empty for a pass.
};

class Findings {
 public:
  void Add(Finding finding) { all_.push_back(std::move(finding)); }
  void Pass(const char* id, std::string subject, std::string message) {
    Add({Verdict::kPass, id, std::move(subject), std::move(message), ""});
  }
  void Warn(const char* id, std::string subject, std::string message, std::string remedy) {
    Add({Verdict::kWarn, id, std::move(subject), std::move(message), std::move(remedy)});
  }

  const std::vector<Finding>& all() const { return all_; }

 private:
  std::vector<Finding> all_;
};

// What several checks look at.
struct HostInfo {
  std::string root;  // Has "sys" and "proc".
  std::vector<PciDevice> pci;
  DeviceSource::Found nics;
  uint32_t traffic_class = 0;  // The default one, by the host's configuration.
};

// nics, port_state, pd_allocation, dmabuf_kernel, dmabuf_provider
void CheckNics(const HostInfo& host, Findings& findings);
// cuda, hip, dmabuf_gpu, bar1, peer_memory
void CheckGpus(const HostInfo& host, Findings& findings);
// rdma_core, flow_control, link_speed, pcie_link, p2p_dma
void CheckHardware(const HostInfo& host, Findings& findings);
// iommu, acs
void CheckPciPaths(const HostInfo& host, Findings& findings);
// sockets, memlock, and those below
void CheckDaemon(const Context& context, const HostInfo& host, Findings& findings);
// service
void CheckUnits(const Context& context, Findings& findings);
void CheckReadiness(const v1::DaemonStatus& daemon, Findings& findings);
// config. `daemon` is null if none has answered.
void CheckConfiguration(const v1::DaemonStatus* daemon, Findings& findings);

}  // namespace rdmareg::ctl

#endif  // RDMAREG_DAEMON_CTL_DOCTOR_CHECKS_H_
