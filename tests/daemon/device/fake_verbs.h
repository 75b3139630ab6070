// Stands in for libibverbs: a test that links it runs the production verbs device on these NICs.
// It moves no bytes.
#ifndef RDMAREG_TESTS_DAEMON_DEVICE_FAKE_VERBS_H_
#define RDMAREG_TESTS_DAEMON_DEVICE_FAKE_VERBS_H_

#include <infiniband/verbs.h>

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "tests/daemon/device/support.h"

namespace rdmareg {

struct FakePort {
  bool active = true;
  bool ethernet = true;
  uint16_t lid = 0;
  ibv_mtu mtu = IBV_MTU_1024;
  std::vector<uint16_t> pkeys = {0xffff};
  struct Entry {
    std::string address;
    ibv_gid_type type = IBV_GID_TYPE_ROCE_V2;
    bool foreign = false;  // It belongs to another network namespace.
  };
  std::map<uint32_t, Entry> gids = {{0, {"10.0.0.1"}}};  // RoCE entries are on the interface "lo".
};

struct FakeNic {
  std::string name;
  std::vector<FakePort> ports = {FakePort()};
  ibv_transport_type transport = IBV_TRANSPORT_IB;
  std::string pci_address = "0000:3b:00.0";
  std::string driver = "mlx5_core";
  std::string rate = "400 Gb/sec (4X NDR)";  // Of its first port.
  bool atomics = false;
  bool has_provider = true;
  // The errno values of calls; 0 is success.
  int open_error = 0;
  int pd_error = 0;
  int import_error = 0;
  int dmabuf_error = 0;
  int register_error = 0;
  int deregister_error = 0;
  int connect_error = 0;
  int connect_timeouts = 0;  // So many attempts time out first.
  bool can_reset = true;     // A queue pair. irdma cannot.

  // What the NIC has been told.
  unsigned last_access = 0;
  ibv_qp_attr initialized{};
  ibv_qp_attr connected{};
  int connected_mask = 0;
  bool scatters_to_completions = false;  // As mlx5 decides it, for the last queue pair.
  std::vector<int> chains;               // The number of requests in each post of sends.
  uint32_t queue_pairs_made = 0;
  ibv_qp* last_queue_pair = nullptr;
};

// One at a time. Thread-safe. At its end it checks that every object was destroyed.
class FakeVerbs {
 public:
  FakeVerbs();
  FakeVerbs(const FakeVerbs&) = delete;
  FakeVerbs& operator=(const FakeVerbs&) = delete;
  ~FakeVerbs();

  // Has "dev" and "sys".
  const Folder& root() const { return root_; }

  void Plug(const FakeNic& nic);
  // As the kernel does it: a fatal event, after which every call fails with EIO.
  void Unplug(const std::string& name);
  void Edit(const std::string& name, const std::function<void(FakeNic&)>& edit);
  FakeNic Look(const std::string& name);
  // To the NIC's oldest open context.
  void Raise(const std::string& name, const ibv_async_event& event);
  void FailListing(int error);

 private:
  Folder root_;
};

}  // namespace rdmareg

#endif  // RDMAREG_TESTS_DAEMON_DEVICE_FAKE_VERBS_H_
