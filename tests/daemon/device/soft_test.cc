// What soft has beyond the conformance suite: limits, faults and its place in a DeviceSet.
#include <fcntl.h>

#include <atomic>
#include <cstring>
#include <thread>

#include "absl/strings/str_cat.h"
#include "daemon/device/soft/soft_device.h"
#include "tests/daemon/device/support.h"

namespace rdmareg {
namespace {

using Kind = DeviceEvent::Kind;

class Soft : public testing::Test {
 protected:
  absl::StatusOr<MemoryRegion> Register() {
    return domain->RegisterHost(memory.data(), 1, 0, kAllAccess, false);
  }

  const std::shared_ptr<SoftDevice> device = Must(SoftDevice::Create("soft0"));
  const std::shared_ptr<Domain> domain = Must(device->CreateDomain());
  Memory memory{*domain, 1 << 20};
};

TEST_F(Soft, ReissuesADeadKeyAtOnce) {
  MemoryRegion region = Must(Register());
  const uint32_t key = region.rkey();
  EXPECT_OK(region.Deregister());
  EXPECT_FALSE(device->keys().Contains(key));
  EXPECT_EQ(Must(Register()).rkey(), key);
}

TEST_F(Soft, HoldsAnUnmappableBufferOnceAndCannotMoveItsBytes) {
  const UniqueFd memfd(memfd_create("gpu", MFD_CLOEXEC));
  ASSERT_EQ(ftruncate(memfd.get(), 1 << 20), 0);
  const End a(domain);
  const End b(domain);
  Join(a, b);
  const size_t before = OpenDescriptors();

  // Like a GPU's dma-buf, a descriptor that is only for writing cannot be mapped.
  UniqueFd fd(open(absl::StrCat("/proc/self/fd/", memfd.get()).c_str(), O_WRONLY | O_CLOEXEC));
  std::vector<MemoryRegion> regions(100'000);
  for (MemoryRegion& region : regions) {
    region = Must(domain->RegisterDmaBuf(fd.get(), 0, 64, 0, kAllAccess, false));
  }
  fd.Reset();
  EXPECT_EQ(OpenDescriptors(), before + 1);
  EXPECT_EQ(device->keys().size(), regions.size() + 1);

  const std::vector from = {memory.At(0, 8)};
  EXPECT_EQ(a.Run({.local = from, .rkey = regions.back().rkey()}), WorkStatus::kUnmappable);
  regions.clear();
  EXPECT_EQ(OpenDescriptors(), before);
}

TEST_F(Soft, NoCopyTouchesARegionAfterItsDeregistration) {
  constexpr uint32_t kSize = 8 << 20;
  const Memory source(*domain, kSize);
  std::memset(source.data(), 'x', kSize);
  for (int round = 0; round < 10; ++round) {
    Memory target(*domain, kSize);
    const End a(domain);
    const End b(domain);
    Join(a, b);
    const std::vector from = {source.At(0, kSize)};
    const SendRequest write = OneSided(Opcode::kWrite, from, target);
    std::atomic<bool> writing = false;
    std::thread writer([&] {
      while (a.Run(write) == WorkStatus::kOk) writing = true;
    });
    EXPECT_TRUE(Eventually([&] { return writing.load(); }));
    EXPECT_OK(target.region.Deregister());
    mprotect(target.data(), kSize, PROT_NONE);  // A late copy would crash.
    writer.join();
  }
}

TEST_F(Soft, APageThatCannotBeHadFailsTheRequestAndNotTheProcess) {
  // A mapping beyond its file's end faults as a huge page does when the pool is empty.
  const UniqueFd empty(memfd_create("empty", MFD_CLOEXEC));
  const Mapping mapping = Mapping::Map(empty.get(), 0, PageSize(), PROT_READ | PROT_WRITE);
  const MemoryRegion region = Must(domain->RegisterHost(mapping.data(), 8, 0, kAllAccess, false));
  const Sge missing = {0, 8, region.lkey()};
  const Sge present = memory.At(0, 8);
  for (const Opcode opcode : {Opcode::kWrite, Opcode::kRead, Opcode::kSend, Opcode::kFetchAndAdd}) {
#if __has_feature(thread_sanitizer)
    if (IsAtomic(opcode)) GTEST_SKIP() << "TSan would keep its lock on the word that faults";
#endif
    for (const auto& [near, far] : {std::pair(missing, present), std::pair(present, missing)}) {
      const End a(domain);
      const End b(domain);
      Join(a, b);
      b.Receive(1, {far});
      EXPECT_EQ(a.Run({.opcode = opcode,
                       .local = {&near, 1},
                       .remote_address = far.address,
                       .rkey = far.lkey}),
                WorkStatus::kUnmappable)
          << NameOf(opcode);
    }
  }
}

TEST_F(Soft, FailsTheChosenCall) {
  device->faults().Fail(DriverCall::kRegister, {.skip = 2, .times = 1, .error = ENOMEM});
  EXPECT_OK(Register().status());
  EXPECT_OK(Register().status());
  EXPECT_TRUE(Fails(Register(), Reason::kExhausted, "injected"));
  EXPECT_OK(Register().status());
  EXPECT_EQ(device->faults().count(DriverCall::kRegister), 5);
}

TEST_F(Soft, AFailedDeregistrationCanBeRepeated) {
  device->faults().Fail(DriverCall::kDeregister, {.times = 1});
  EXPECT_TRUE(Fails(memory.region.Deregister(), Reason::kDevice, "deregister"));
  EXPECT_TRUE(device->keys().Contains(memory.region.rkey()));
  EXPECT_OK(memory.region.Deregister());
  EXPECT_EQ(device->keys().size(), 0);
}

TEST_F(Soft, AHungCallDegradesTheDeviceAndBlocksNothingElse) {
  device->faults().Hang(DriverCall::kDeregister, {.times = 1});
  std::thread stuck([&] { EXPECT_OK(memory.region.Deregister()); });
  EXPECT_TRUE(device->faults().WaitUntilHung());
  EXPECT_TRUE(Eventually([&] { return device->health() == Health::kDegraded; }));
  EXPECT_OK(Must(Register()).Deregister());
  device->faults().Clear(DriverCall::kDeregister);
  stuck.join();
  EXPECT_EQ(device->health(), Health::kHealthy);
}

TEST_F(Soft, TrafficBetweenDevicesWaitsOutALinkFlap) {
  const auto other = Must(SoftDevice::Create("soft1"));
  const End a(domain);
  const End b(Must(other->CreateDomain()));
  const Memory target(*b.domain, 8);
  Join(a, b);
  memory.Put(0, "flap");

  other->SetLink(false);
  EXPECT_EQ(other->health(), Health::kDown);
  a.Post(OneSided(Opcode::kWrite, {memory.At(0, 4)}, target));
  EXPECT_TRUE(target.Holds({}));
  other->SetLink(true);
  EXPECT_EQ(a.Sent().status, WorkStatus::kOk);
  EXPECT_TRUE(target.Holds({{0, "flap"}}));
}

TEST_F(Soft, AWrongAddressOrSequenceNumberGetsNoAnswer) {
  for (const bool wrong_address : {true, false}) {
    const End a(domain);
    const End b(domain);
    Connection wrong = a.To(b);
    wrong.timeout = 1;
    if (wrong_address) {
      ++wrong.remote_gid.bytes[15];
    } else {
      wrong.local_psn = (wrong.local_psn + 1) & kPsnMask;
    }
    Must(b.pair->Connect(b.To(a)));
    Must(a.pair->Connect(wrong));
    EXPECT_EQ(a.Run({}), WorkStatus::kRetryExceeded);
  }
}

TEST_F(Soft, ASendThatWaitsForAReceiveNoticesThePeersDeath) {
  const End a(domain);
  End b(domain);
  Connection impatient = a.To(b);
  impatient.timeout = 1;
  Must(a.pair->Connect(impatient));
  Must(b.pair->Connect(b.To(a)));
  a.Post({.opcode = Opcode::kSend});
  b.pair.reset();
  EXPECT_EQ(a.Sent().status, WorkStatus::kRetryExceeded);
}

TEST_F(Soft, AnOverrunCompletionQueueFails) {
  const auto tiny = Must(domain->CreateCompletionQueue(1));
  const End a(domain, {.send_completions = tiny});
  Must(a.pair->Connect(a.To(a)));
  a.Post({});
  a.Post({});
  EXPECT_TRUE(Fails(tiny->Poll({}), Reason::kDevice, "overrun"));
}

TEST(SoftSpec, SetsTheLimitsAndNamesInOrder) {
  const auto set = Must(DeviceSet::Open(
      {"soft",
       "soft:max_region=4096,max_regions=1,max_message=16,dmabuf=0,pci=3B:00.0,numa=1,"
       "mtu=512,address=fd00::9"}));
  ASSERT_EQ(set->devices().size(), 2);
  EXPECT_EQ(set->devices()[0]->name(), "soft0");
  Device& device = *set->devices()[1];
  EXPECT_EQ(device.name(), "soft1");
  EXPECT_EQ(device.caps().pci_address, "0000:3b:00.0");
  EXPECT_EQ(device.caps().numa_node, 1);
  EXPECT_EQ(device.ports()[0].mtu, 512);
  EXPECT_EQ(AddressesOf(device.ports()[0]), (std::vector<std::string>{"fd00::9", "fe80::2"}));

  const End end(Must(device.CreateDomain()));
  Domain& domain = *end.domain;
  const Memory only(domain, 4096);
  EXPECT_TRUE(Fails(domain.RegisterHost(only.data(), 4097, 0, 0, false), Reason::kRange, "4096"));
  EXPECT_TRUE(Fails(domain.RegisterHost(only.data(), 1, 0, 0, false), Reason::kExhausted, "key"));
  EXPECT_TRUE(Fails(domain.RegisterDmaBuf(0, 0, 1, 0, 0, false), Reason::kUnsupported, "dma-buf"));
  Must(end.pair->Connect(end.To(end)));
  EXPECT_EQ(end.Run(OneSided(Opcode::kWrite, {only.At(0, 17)}, only)), WorkStatus::kLocalLength);
}

TEST(SoftSpec, ABadOptionIsNamed) {
  for (const std::string option : {"colour=red", "mtu=1000", "max_region=0", "max_regions=-1",
                                   "dmabuf", "pci=gpu", "address=1.2.3", "faults="}) {
    EXPECT_TRUE(Fails(DeviceSet::Open({"soft:" + option}), Reason::kInvalid, option));
  }
  EXPECT_TRUE(Fails(DeviceSet::Open({"soft:faults=/no/such"}), Reason::kInvalid, "/no/such"));
}

class FaultFiles : public testing::Test {
 protected:
  const Folder folder;
  WatchedSet set{Must(DeviceSet::Open({"soft:faults=" + folder.path()}))};
  const std::shared_ptr<Device> device = set->devices().front();
};

TEST_F(FaultFiles, TakeEffectAtTheNextCall) {
  folder.Write("fail_create", "skip=1 times=1 errno=12\n");
  EXPECT_OK(device->CreateDomain().status());
  EXPECT_TRUE(Fails(device->CreateDomain(), Reason::kExhausted, "injected"));
  EXPECT_OK(device->CreateDomain().status());
  folder.Write("fail_create");
  EXPECT_TRUE(Fails(device->CreateDomain(), Reason::kDevice, "injected"));
  folder.Remove("fail_create");

  folder.Write("hang_create");
  std::thread stuck([&] { EXPECT_OK(device->CreateDomain().status()); });
  EXPECT_TRUE(static_cast<SoftDevice&>(*device).faults().WaitUntilHung());
  folder.Remove("hang_create");
  stuck.join();
}

TEST_F(FaultFiles, FlapTheLink) {
  folder.Write("link_down");
  EXPECT_EQ(set.Await(Kind::kPortDown).what, "port 1 of soft0 is down");
  EXPECT_EQ(device->health(), Health::kDown);
  folder.Remove("link_down");
  EXPECT_EQ(set.Await(Kind::kPortUp).device, device);
  EXPECT_EQ(device->health(), Health::kHealthy);
}

TEST_F(FaultFiles, BreakRemoveAndReplaceTheDevice) {
  const End end(Must(device->CreateDomain()));
  Memory memory(*end.domain, 8);
  Must(end.pair->Connect(end.To(end)));
  end.Receive(1, {});

  folder.Write("fatal");
  EXPECT_EQ(set.Await(Kind::kFatal).device, device);
  EXPECT_EQ(device->health(), Health::kFailed);
  EXPECT_EQ(end.Received().status, WorkStatus::kFlushed);
  EXPECT_TRUE(Fails(device->CreateDomain(), Reason::kDevice, "soft0 has failed"));
  EXPECT_OK(memory.region.Deregister());

  folder.Write("removed");
  EXPECT_EQ(set.Await(Kind::kRemoved).device, device);
  EXPECT_TRUE(Fails(set->CheckUsable(), Reason::kUnavailable, "soft0"));
  folder.Remove("fatal");
  folder.Remove("removed");
  EXPECT_NE(set.Await(Kind::kAdded).device, device);
  EXPECT_EQ(set->devices().at(0)->health(), Health::kHealthy);
}

TEST(RnrDelay, FollowsTheSpecificationsTable) {
  EXPECT_EQ(RnrDelay(0), 655'360);
  EXPECT_EQ(RnrDelay(1), 10);
  EXPECT_EQ(RnrDelay(3), 30);
  EXPECT_EQ(RnrDelay(12), 640);
  EXPECT_EQ(RnrDelay(31), 491'520);
}

}  // namespace
}  // namespace rdmareg
