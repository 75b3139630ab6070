// What doctor says of NICs that no test machine has. The linker gives it this file's ioctl and
// recv, which answer for the interface's driver.
#include <linux/dcbnl.h>
#include <linux/ethtool.h>
#include <linux/rtnetlink.h>
#include <linux/sockios.h>
#include <net/if.h>

#include <cstring>

#include "daemon/ctl/doctor/checks.h"
#include "daemon/device/verbs/quirks.h"
#include "daemon/device/verbs/verbs_source.h"
#include "tests/daemon/device/fake_verbs.h"

namespace {

struct Driver {
  int link_mode = ETHTOOL_LINK_MODE_400000baseCR4_Full_BIT;
  uint8_t lossless_priorities = 0;
} driver;

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming)
extern "C" {

int __real_ioctl(int fd, unsigned long request, void* argument);

int __wrap_ioctl(int fd, unsigned long request, void* argument) {
  if (request != SIOCETHTOOL) return __real_ioctl(fd, request, argument);
  constexpr int8_t kWords = 4;
  auto& settings =
      *reinterpret_cast<ethtool_link_settings*>(static_cast<ifreq*>(argument)->ifr_data);
  if (settings.link_mode_masks_nwords != kWords) {
    settings = {.cmd = settings.cmd, .link_mode_masks_nwords = -kWords};
  } else {
    settings.link_mode_masks[driver.link_mode / 32] = 1U << driver.link_mode % 32;
  }
  return 0;
}

// The answer to DCB_CMD_IEEE_GET, in the order of the kernel's dcbnl_ieee_fill.
ssize_t __wrap_recv(int, void* buffer, size_t, int) {
  const struct {
    nlmsghdr header{.nlmsg_type = RTM_GETDCB};
    dcbmsg command{.cmd = DCB_CMD_IEEE_GET};
    rtattr name_header{RTA_LENGTH(3), DCB_ATTR_IFNAME};
    char name[4] = "lo";
    rtattr nest{RTA_LENGTH(RTA_SPACE(sizeof(ieee_ets)) + RTA_SPACE(sizeof(ieee_pfc))),
                DCB_ATTR_IEEE};
    rtattr ets_header{RTA_LENGTH(sizeof(ieee_ets)), DCB_ATTR_IEEE_ETS};
    char ets[RTA_ALIGN(sizeof(ieee_ets))] = {};
    rtattr pfc_header{RTA_LENGTH(sizeof(ieee_pfc)), DCB_ATTR_IEEE_PFC};
    uint8_t pfc[sizeof(ieee_pfc)] = {/*pfc_cap=*/8, /*pfc_en=*/driver.lossless_priorities};
  } reply;
  std::memcpy(buffer, &reply, sizeof reply);
  return sizeof reply;
}

}  // extern "C"
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)

namespace rdmareg::ctl {
namespace {

// The check's message and remedy if it warns, or else nothing.
std::string Warning(const std::string& id, const FakeNic& nic, Driver link = {},
                    uint32_t traffic_class = 0) {
  driver = link;
  FakeVerbs fake;
  fake.Plug(nic);
  Findings findings;
  CheckHardware(
      {.nics = VerbsSource({}, fake.root().path()).Scan(), .traffic_class = traffic_class},
      findings);
  for (const Finding& finding : findings.all()) {
    if (finding.id == id && finding.verdict == Verdict::kWarn) {
      return finding.message + ": " + finding.remedy;
    }
  }
  return "";
}

#define EXPECT_HAS(text, part) EXPECT_PRED_FORMAT2(testing::IsSubstring, part, text)

TEST(Doctor, WarnsOfAProviderThatIsTooOld) {
  if (RdmaCoreRelease() >= 45) GTEST_SKIP() << "this rdma-core is too new to have the faults";
  EXPECT_EQ(Warning("rdma_core", {.name = "nic"}), "");
  EXPECT_HAS(Warning("rdma_core", {.name = "nic", .driver = "bnxt_en"}), "by refusing atomics");
  EXPECT_HAS(Warning("rdma_core", {.name = "nic", .driver = "ice", .dmabuf_error = EOPNOTSUPP}),
             "use rdma-core 45");
  EXPECT_HAS(Warning("rdma_core", {.name = "nic", .driver = "hns3"}), "cannot receive");
}

TEST(Doctor, WarnsIfOnlyOtherPrioritiesAreLossless) {
  const auto with = [](uint8_t priorities) {
    return Warning("flow_control", {.name = "nic"}, {.lossless_priorities = priorities});
  };
  EXPECT_EQ(with(0), "");
  EXPECT_EQ(with(0b1001), "");
  EXPECT_HAS(with(0b1000), "mask 0x8");
  EXPECT_EQ(Warning("flow_control", {.name = "nic"}, {.lossless_priorities = 0b1000}, 106), "");
}

TEST(Doctor, WarnsOfALinkBelowItsRating) {
  const FakeNic slow{.name = "nic", .rate = "100 Gb/sec (4X EDR)"};
  EXPECT_EQ(Warning("link_speed", {.name = "nic"}), "");
  EXPECT_HAS(Warning("link_speed", slow), "it runs at 100 Gb/s, and can do 400");
  EXPECT_EQ(Warning("link_speed", slow, {ETHTOOL_LINK_MODE_100000baseCR4_Full_BIT}), "");
}

}  // namespace
}  // namespace rdmareg::ctl
