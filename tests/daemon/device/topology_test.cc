// Two hosts with 8 GPUs and 8 NICs on two NUMA nodes, described to hwloc as XML.
#include "daemon/device/topology.h"

#include "absl/strings/str_cat.h"
#include "daemon/device/soft/soft_device.h"
#include "tests/daemon/device/support.h"

namespace rdmareg {
namespace {

using absl::StrFormat;

std::string Gpu(int i) { return StrFormat("0000:%02x:00.0", 0x10 + i); }
std::string Nic(int i) { return StrFormat("0000:%02x:00.0", 0x20 + i); }

std::string Card(const std::string& address, const char* type) {
  return StrFormat(R"(<object type="PCIDev" pci_busid="%s" pci_type="%s [0000:0000] a1"/>)",
                   address, type);
}
std::string GpuCard(int i) { return Card(Gpu(i), "0302 [10de:2330]"); }
std::string NicCard(int i) { return Card(Nic(i), "0207 [15b3:1021]"); }

std::string Bridge(const std::string& below) {
  return StrFormat(R"(<object type="Bridge" bridge_type="1-1" depth="1" bridge_pci="0000:[01-ff]"
      pci_busid="0000:01:00.0" pci_type="0604 [1000:c030] [0000:0000] b0">%s</object>)",
                   below);
}

std::string Switch(const std::vector<std::string>& slots) {
  std::string ports;
  for (const std::string& slot : slots) ports += Bridge(slot);
  return Bridge(ports);
}

std::string HostBridge(const std::vector<std::string>& slots) {
  std::string ports;
  for (const std::string& slot : slots) ports += Bridge(slot);
  return StrFormat(
      R"(<object type="Bridge" bridge_type="0-1" depth="0" bridge_pci="0000:[00-ff]">%s</object>)",
      ports);
}

class Host {
 public:
  // `package` gives the devices of a package, whose first GPU and NIC have the number passed.
  explicit Host(const std::function<std::string(int)>& package) {
    const auto sets = [](int mask) {
      return StrFormat(
          R"(cpuset="0x%1$x" complete_cpuset="0x%1$x" nodeset="0x%1$x" complete_nodeset="0x%1$x")",
          mask);
    };
    std::string packages;
    for (const int i : {0, 1}) {
      packages += StrFormat(R"(<object type="Package" os_index="%1$d" %2$s>
          <object type="NUMANode" os_index="%1$d" %2$s/><object type="PU" os_index="%1$d" %2$s/>
          %3$s</object>)",
                            i, sets(1 << i), package(4 * i));
    }
    folder_.Write("host.xml", StrFormat(R"(<?xml version="1.0" encoding="UTF-8"?>
<!DOCTYPE topology SYSTEM "hwloc2.dtd">
<topology version="2.0"><object type="Machine" os_index="0" %s>%s</object></topology>)",
                                        sets(3), packages));
    for (int i = 0; i < 8; ++i) {
      nics.push_back(Must(SoftDevice::Create(absl::StrCat("soft", i), {.pci = Nic(i)})));
    }
  }

  // The NICs' numbers, nearest first.
  std::string Order(const std::string& address) const {
    std::string order;
    for (const auto& nic : topology.Nearest(address, nics)) order += nic->name().back();
    return order;
  }

 private:
  Folder folder_;

 public:
  const Topology topology{folder_.path() + "/host.xml"};
  DeviceList nics;
};

TEST(Topology, EachGpuGetsTheNicOnItsSwitchAndThenTheNextNearest) {
  const Host host([](int i) {
    const auto pair = [](int n) { return Switch({GpuCard(n), NicCard(n)}); };
    return HostBridge({Switch({pair(i), pair(i + 1)}), pair(i + 2)}) + HostBridge({pair(i + 3)});
  });
  for (int i = 0; i < 8; ++i) {
    EXPECT_EQ(host.Order(Gpu(i))[0], '0' + i);
    EXPECT_EQ(host.topology.NumaNode(Gpu(i)), i / 4);
  }
  EXPECT_EQ(host.Order(Gpu(5)), "54670123");
  EXPECT_EQ(host.topology.Between(Gpu(0), Nic(0)), Distance::kSwitch);
  EXPECT_EQ(host.topology.Between(Gpu(0), Nic(1)), Distance::kSwitches);
  EXPECT_EQ(host.topology.Between(Gpu(0), Nic(2)), Distance::kHostBridge);
  EXPECT_EQ(host.topology.Between(Gpu(0), Nic(3)), Distance::kNode);
  EXPECT_EQ(host.topology.Between(Gpu(0), Nic(4)), Distance::kSystem);
}

TEST(Topology, GpusThatShareASwitchSpreadOverItsNics) {
  const Host host([](int i) {
    const auto four = [](int n) {
      return Switch({GpuCard(n), GpuCard(n + 1), NicCard(n), NicCard(n + 1)});
    };
    return HostBridge({four(i)}) + HostBridge({four(i + 2)});
  });
  for (int i = 0; i < 8; ++i) EXPECT_EQ(host.Order(Gpu(i))[0], '0' + i);
  EXPECT_EQ(host.Order("00000000:13:00.0"), "32014567");
}

TEST(Topology, WhatIsUnknownKeepsItsOrderOrComesLast) {
  Host host([](int i) { return HostBridge({GpuCard(i), i == 0 ? "" : NicCard(i)}); });
  EXPECT_EQ(host.Order(""), "01234567");
  EXPECT_EQ(host.Order("0000:ee:00.0"), "01234567");
  EXPECT_EQ(host.Order(Gpu(0)), "40123567");
  EXPECT_EQ(Topology("/no/such.xml").Between(Gpu(0), Nic(0)), Distance::kUnknown);
}

TEST(Topology, PciAddressesHaveOneSpelling) {
  EXPECT_EQ(CanonicalPciAddress("00000000:3B:00.0"), "0000:3b:00.0");
  EXPECT_EQ(CanonicalPciAddress("3b:1f.7"), "0000:3b:1f.7");
  EXPECT_EQ(CanonicalPciAddress("10001:3b:00.0"), "10001:3b:00.0");
  for (const char* bad : {"", "::.", "3b", "100:00.0", "3b:20.0", "3b:00.8", "0x3b:00.0"}) {
    EXPECT_EQ(CanonicalPciAddress(bad), std::nullopt) << bad;
  }
}

}  // namespace
}  // namespace rdmareg
