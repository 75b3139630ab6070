// What the end-to-end tests cannot reach: fabrics that we lack, fairness, and changes of hands.
#include <gtest/gtest.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <atomic>
#include <filesystem>
#include <list>
#include <thread>

#include "absl/synchronization/notification.h"
#include "base/spin.h"
#include "daemon/device/soft/soft_device.h"
#include "daemon/support/error.h"
#include "daemon/transfer/affinity.h"
#include "daemon/transfer/client_endpoints.h"

namespace rdmareg {
namespace {

Gid Ip(const char* text) { return Gid::Parse(text).value(); }

// A NIC that is only its ports.
class FakeDevice final : public Device {
 public:
  explicit FakeDevice(std::vector<Port> ports)
      : Device("fake0",
               {.max_queue_depth = 128,
                .max_sges = 30,
                .max_read_sges = 4,
                .max_message_bytes = 1 << 30,
                .max_reads_out = 16,
                .max_reads_in = 8},
               std::move(ports)) {}

  using Device::UpdatePorts;
  int event_fd() const override { return -1; }
  std::vector<DeviceEvent> TakeEvents() override { return {}; }

 private:
  absl::StatusOr<std::shared_ptr<Domain>> DoCreateDomain(bool) override { return nullptr; }
};

std::vector<Port> RocePorts(std::vector<GidEntry> gids) {
  return {{.number = 1},
          {.number = 2, .active = true, .mtu = 4096, .pkeys = {0xffff}, .gids = std::move(gids)}};
}

TEST(Settings, ReachTheConnectionWithinTheDevicesLimits) {
  const DeviceList devices = {std::make_shared<FakeDevice>(RocePorts({{5, Ip("10.0.0.1")}}))};
  TenantPolicy policy;
  policy.traffic_class.preset = 96;
  policy.service_level.allowed = {3, 4};
  const auto settings = ChooseSettings(
      {.psn = 0, .hop_limit = 9, .ack_timeout_us = 1000, .retries = 0, .rnr_delay_us = 600}, policy,
      devices);
  ASSERT_TRUE(settings.ok()) << settings.status();
  EXPECT_EQ(settings->route.port.number, 2);
  EXPECT_EQ(settings->receive_entries, 128);
  EXPECT_EQ(settings->send_depth, 128);
  EXPECT_EQ(settings->rules.max_gather, 4);

  EndpointAddress peer = {.gid = Ip("10.0.0.2"), .qp_number = 9, .mtu = 512, .read_depth = 64};
  const Connection connection = ConnectionTo(peer, *settings, policy).value();
  EXPECT_EQ(connection.gid_index, 5);
  EXPECT_EQ(connection.mtu, 512);
  EXPECT_EQ(connection.traffic_class, 96);
  EXPECT_EQ(connection.service_level, 3);
  EXPECT_EQ(connection.hop_limit, 9);
  EXPECT_EQ(connection.timeout, 8);  // 1,049 us.
  EXPECT_EQ(connection.retries, 0);
  EXPECT_EQ(RnrDelay(connection.rnr_timer), 640);
  EXPECT_EQ(connection.reads_out, 16);
  EXPECT_EQ(connection.reads_in, 8);
  peer.read_depth = 2;
  EXPECT_EQ(ConnectionTo(peer, *settings, policy)->reads_out, 2);
}

TEST(Settings, InfiniBandGoesByLidAndPartition) {
  const DeviceList devices = {std::make_shared<FakeDevice>(
      std::vector<Port>{{.active = true,
                         .link_layer = LinkLayer::kInfiniBand,
                         .mtu = 2048,
                         .lid = 7,
                         .pkeys = {0xffff, 0, 0x8005},
                         .gids = {{0, Ip("fe80::1"), GidType::kInfiniBand}}}})};
  const EndpointSettings settings = ChooseSettings({.pkey = 5}, {}, devices).value();
  EXPECT_EQ(settings.route.pkey_index, 2);
  EXPECT_EQ(ConnectionTo({.lid = 12, .qp_number = 9}, settings, {})->remote_lid, 12);
  EXPECT_EQ(ReasonOf(ConnectionTo({.gid = Ip("fe80::2"), .qp_number = 9}, settings, {}).status()),
            Reason::kInvalid);
}

TEST(Settings, AGidIsFollowedToItsNewIndexAndReplacedOnlyOnRequest) {
  const auto device = std::make_shared<FakeDevice>(RocePorts({{3, Ip("10.0.0.1")}}));
  const EndpointSettings settings = ChooseSettings({}, {}, {device}).value();

  device->UpdatePorts(RocePorts({{3, Ip("10.0.0.9")}, {6, Ip("10.0.0.1")}}));
  EXPECT_EQ(CurrentRoute(settings, /*may_change=*/false)->gid.index, 6);

  device->UpdatePorts(RocePorts({{3, Ip("10.0.0.9")}}));
  EXPECT_EQ(ReasonOf(CurrentRoute(settings, /*may_change=*/false).status()), Reason::kStale);
  EXPECT_EQ(CurrentRoute(settings, /*may_change=*/true)->gid.gid, Ip("10.0.0.9"));
}

TEST(Settings, AVlanWithTheSameGidIsNotTakenForOurs) {
  const auto on = [](uint32_t index, const char* interface) {
    return GidEntry{.index = index, .gid = Ip("fe80::1"), .interface = interface};
  };
  const auto device =
      std::make_shared<FakeDevice>(RocePorts({on(1, "eth0"), on(3, "eth0.5"), on(5, "eth0.6")}));
  const EndpointSettings settings = ChooseSettings({.gid_index = 3}, {}, {device}).value();
  EXPECT_EQ(CurrentRoute(settings, /*may_change=*/false)->gid.index, 3);

  device->UpdatePorts(RocePorts({on(1, "eth0"), on(3, "eth0.6")}));
  EXPECT_EQ(ReasonOf(CurrentRoute(settings, /*may_change=*/false).status()), Reason::kStale);
}

std::vector<Port> InfiniBandPort(uint16_t lid, std::vector<uint16_t> pkeys) {
  return {{.active = true,
           .link_layer = LinkLayer::kInfiniBand,
           .mtu = 2048,
           .lid = lid,
           .pkeys = std::move(pkeys),
           .gids = {{0, Ip("fe80::1"), GidType::kInfiniBand}}}};
}

TEST(Settings, ARouteEndsWhenItsPartitionMovesOrItsLidChanges) {
  const auto device = std::make_shared<FakeDevice>(InfiniBandPort(7, {0xffff, 0x8005}));
  const EndpointSettings settings = ChooseSettings({.pkey = 5}, {}, {device}).value();
  device->UpdatePorts(InfiniBandPort(7, {0xffff, 0x8005, 0x8006}));
  EXPECT_TRUE(CheckIntact(settings.route).ok());

  device->UpdatePorts(InfiniBandPort(7, {0xffff, 0x8006, 0x8005}));
  EXPECT_EQ(ReasonOf(CheckIntact(settings.route)), Reason::kDevice);
  EXPECT_EQ(CurrentRoute(settings, /*may_change=*/false)->pkey_index, 2);

  device->UpdatePorts(InfiniBandPort(8, {0xffff, 0x8005}));
  EXPECT_EQ(ReasonOf(CheckIntact(settings.route)), Reason::kDevice);
  EXPECT_EQ(ReasonOf(CurrentRoute(settings, /*may_change=*/false).status()), Reason::kStale);
}

TEST(Settings, ALimitedPKeyInThePolicyGivesNoFullMembership) {
  const DeviceList devices = {std::make_shared<FakeDevice>(InfiniBandPort(7, {0x8005, 0x0005}))};
  TenantPolicy policy;
  EXPECT_EQ(ChooseSettings({.pkey = 5}, policy, devices)->route.pkey(), 0x8005);
  policy.pkey.allowed = {0x0005};
  EXPECT_EQ(ChooseSettings({}, policy, devices)->route.pkey(), 0x0005);
}

// Always has work, or only when it is poked.
class CountingTask : public RingThread::Task {
 public:
  explicit CountingTask(bool busy) : busy_(busy) {}

  Progress Poll(Grant) override {
    ++turns;
    return {.work = busy_ ? 1U : 0U};
  }
  std::array<int, 2> descriptors() const override { return {fds_[0].get(), fds_[1].get()}; }
  void Sleep() override { asleep = true; }
  void Wake() override {
    asleep = false;
    ++wakes;
  }
  void Poke() const { eventfd_write(fds_[0].get(), 1); }

  std::atomic<uint64_t> turns = 0;
  std::atomic<uint64_t> wakes = 0;
  std::atomic<bool> asleep = false;

 private:
  const bool busy_;
  const std::array<UniqueFd, 2> fds_ = {UniqueFd(eventfd(0, 0)), UniqueFd(eventfd(0, 0))};
};

template <typename Condition>
bool Eventually(Condition condition) {
  const absl::Time deadline = absl::Now() + absl::Minutes(1);
  while (!condition() && absl::Now() < deadline) std::this_thread::yield();
  return condition();
}

class RingThreadTest : public testing::Test {
 protected:
  void Add(CountingTask& task, Tenant& tenant) {
    ASSERT_TRUE(thread->Add(task, nic, tenant, client).ok());
  }

  const FakeDevice nic{{}};
  Tenant red{"red", {}, nullptr};
  Tenant blue{"blue", {}, nullptr};
  TrafficStats client;
  const std::shared_ptr<RingThread> thread = RingThread::Start(-1).value();
};

TEST_F(RingThreadTest, ManyIdleEndpointsArePolledNoLongerThanOne) {
  CountingTask busy(/*busy=*/true);
  Add(busy, red);
  std::list<CountingTask> idle;
  for (int i = 0; i < 100; ++i) Add(idle.emplace_back(false), red);
  const auto all_woke = [&](uint64_t times) {
    return std::ranges::all_of(idle,
                               [&](auto& task) { return task.wakes == times && task.asleep; });
  };
  EXPECT_TRUE(Eventually([&] { return all_woke(1); }));
  for (CountingTask& task : idle) thread->Pause(task);
  thread->Pause(busy);

  // The thread is held up until all have been signalled, so that they wake together.
  struct Gate final : CountingTask {
    Gate() : CountingTask(false) {}
    void Wake() override {
      if (wakes++ == 0) return;
      entered.Notify();
      open.WaitForNotification();
    }
    absl::Notification entered, open;
  } gate;
  for (CountingTask& task : idle) thread->Resume(task);
  Add(gate, blue);
  EXPECT_TRUE(Eventually([&] { return all_woke(2) && gate.asleep; }));
  thread->Resume(busy);
  gate.Poke();
  gate.entered.WaitForNotification();
  for (CountingTask& task : idle) {
    task.turns = 0;
    task.Poke();
  }
  gate.open.Notify();
  EXPECT_TRUE(Eventually([&] { return all_woke(3); }));

  uint64_t polls = 0;
  for (CountingTask& task : idle) {
    thread->Remove(task);
    polls += task.turns;
  }
  thread->Remove(busy);
  thread->Remove(gate);
  EXPECT_LT(polls, 4 * Spinner::kSteps);
}

TEST(RingThreads, EachNicHasItsOwnUpToTheLimit) {
  for (const uint32_t limit : {0, 3}) {
    RingThreads threads;
    threads.set_limit(limit);
    std::map<std::shared_ptr<RingThread>, int> nics;
    for (int i = 0; i < 9; ++i) {
      const auto nic = SoftDevice::Create("soft" + std::to_string(i)).value();
      const std::shared_ptr<RingThread> thread = threads.Acquire(*nic).value();
      EXPECT_EQ(threads.Acquire(*nic).value(), thread);
      ++nics[thread];
    }
    for (const auto& [thread, count] : nics) EXPECT_EQ(count, limit == 0 ? 1 : 3);
  }
}

TEST(Affinity, AThreadKeepsOnlyItsNodesCoresAndNeverLosesAll) {
  const std::string nodes = testing::TempDir() + "/nodes";
  const int core = sched_getcpu();
  std::filesystem::create_directories(nodes + "/node1/cpu" + std::to_string(core));
  std::thread([&] {
    EXPECT_TRUE(MoveToNumaNode(1, nodes).ok());
    EXPECT_FALSE(MoveToNumaNode(2, nodes).ok());
    cpu_set_t cores;
    ASSERT_EQ(sched_getaffinity(0, sizeof cores, &cores), 0);
    EXPECT_TRUE(CPU_COUNT(&cores) == 1 && CPU_ISSET(core, &cores));
  }).join();
}

TEST_F(RingThreadTest, ATenantWithManyBusyEndpointsIsPolledNoMoreAndKeepsNobodyAsleep) {
  CountingTask modest(/*busy=*/true);
  CountingTask sleeper(/*busy=*/false);
  std::list<CountingTask> greedy;
  Add(modest, red);
  Add(sleeper, blue);
  for (int i = 0; i < 20; ++i) Add(greedy.emplace_back(true), blue);

  EXPECT_TRUE(Eventually([&] { return sleeper.asleep.load(); }));
  sleeper.Poke();
  EXPECT_TRUE(Eventually([&] { return sleeper.wakes == 2 && greedy.back().turns > 100; }));

  uint64_t greedy_turns = 0;
  for (CountingTask& task : greedy) {
    thread->Remove(task);
    greedy_turns += task.turns;
  }
  thread->Remove(modest);
  thread->Remove(sleeper);
  EXPECT_GE(modest.turns, greedy_turns);
}

TEST(PsnHistory, GivesPaddingForEachPeerUntilEitherDirectionHasGoneTooFar) {
  const EndpointAddress peer = {.gid = Ip("10.0.0.2"), .qp_number = 9, .psn = kPsnMask, .epoch = 1};
  const auto after = [&](SendSequence sent, std::optional<uint32_t> expected, bool refusal) {
    PsnHistory history;
    history.Record(peer, sent, expected, refusal);
    EXPECT_EQ(*history.PaddingFor({.gid = Ip("10.0.0.3"), .qp_number = 9}), 0);
    return history.PaddingFor(peer);
  };
  EXPECT_EQ(*after({.posted = 7}, 5, false), 7);
  EXPECT_EQ(*after({.posted = 7}, 5, true), 7);
  EXPECT_EQ(*after({.posted = 2, .padded_to = 7}, 5, false), 7);
  EXPECT_EQ(*after({.posted = kMaxRewind}, kMaxRewind - 1, false), kMaxRewind);
  EXPECT_EQ(ReasonOf(after({.posted = kMaxRewind + 1}, 5, false).status()), Reason::kStale);
  EXPECT_EQ(ReasonOf(after({}, kMaxRewind, false).status()), Reason::kStale);
  EXPECT_EQ(ReasonOf(after({}, std::nullopt, false).status()), Reason::kStale);
  EXPECT_EQ(*after({.posted = kMaxRewind + 1}, kMaxRewind, true), 0);
}

// One endpoint, whose device's events the test delivers by hand.
class DeviceEvents : public testing::Test {
 protected:
  DeviceEvents() {
    std::vector<UniqueFd> fds;
    const QueueId queue = client.CreateQueue(0, fds).value();
    fds = client.Adopt(endpoint, queue).value();
    rings = Mapping::Map(fds[0].get(), 0, PageSize(), PROT_READ | PROT_WRITE);
    doorbell = std::move(fds[1]);
    Connect();
  }
  ~DeviceEvents() override { AwaitWorkers(); }

  static void AwaitWorkers() { EXPECT_TRUE(Workers::AwaitAllIdle(absl::Now() + absl::Minutes(1))); }

  void Connect() {
    const EndpointAddress address = endpoint->Describe().address;
    ASSERT_TRUE(peer->Reset().ok());
    ASSERT_TRUE(
        peer->Connect({.remote_gid = address.gid, .remote_queue_pair = address.qp_number}).ok());
    ASSERT_TRUE(endpoint->Connect({.gid = address.gid, .qp_number = peer->number()}).ok());
  }

  void WriteWithABadKey() {
    char byte = 0;
    const auto start = reinterpret_cast<uintptr_t>(&byte);
    const MemoryRegion region = domain->RegisterHost(&byte, 1, start, 0, false).value();
    const Sge source = {start, 1, region.lkey()};
    const SendRequest write = {.local = {&source, 1}};
    ASSERT_EQ(peer->PostSend({&write, 1}).count, 1);
  }

  // The NIC flushes it if the queue pair is in error.
  void PostAWrite() {
    auto* const header = rings.As<proto::EndpointHeader>();
    proto::SlotsAfter<proto::Request>(header)->Store({.opcode = proto::Opcode::kWrite});
    header->send.tail = 1;
    eventfd_write(doorbell.get(), 1);
  }

  void DeliverEvents() {
    for (const DeviceEvent& event : nic->TakeEvents()) transfers.OnDeviceEvent(event);
    AwaitWorkers();
  }

  bool Failed() const { return endpoint->Describe().state == EndpointState::kFailed; }
  std::string Cause() const { return std::string(endpoint->Describe().failure.message()); }

  const std::shared_ptr<Tenant> tenant = std::make_shared<Tenant>(
      "red", TenantPolicy{}, std::make_shared<Quota>("the host", DefaultHostLimits()));
  const std::shared_ptr<SoftDevice> nic = SoftDevice::Create("soft0").value();
  const std::shared_ptr<Domain> domain = nic->CreateDomain().value();
  const std::shared_ptr<CompletionQueue> completions = domain->CreateCompletionQueue(8).value();
  const std::unique_ptr<QueuePair> peer =
      domain->CreateQueuePair({Transport::kRc, completions, completions}).value();
  const LeaseTable leases;
  Transfers transfers;
  const EndpointHold endpoint =
      transfers.Create(tenant, domain, ChooseSettings({}, {}, {nic}).value()).value();
  ClientEndpoints client{transfers, tenant, 1, leases, nullptr};
  Mapping rings;
  UniqueFd doorbell;
};

TEST_F(DeviceEvents, AQueuePairErrorFailsItsOwnConnectionAndNoLaterOne) {
  WriteWithABadKey();
  Connect();
  DeliverEvents();
  EXPECT_FALSE(Failed());

  WriteWithABadKey();
  DeliverEvents();
  EXPECT_TRUE(Failed());
  EXPECT_NE(Cause().find("refused a peer's write"), std::string::npos) << Cause();
}

TEST_F(DeviceEvents, AFlushIsBlamedOnALinkThatWasLost) {
  WriteWithABadKey();  // Stands in for a driver that gives up, so its event is dropped.
  nic->TakeEvents();
  nic->SetLink(false);
  nic->SetLink(true);
  DeliverEvents();
  EXPECT_FALSE(Failed());
  PostAWrite();
  ASSERT_TRUE(Eventually([&] { return Failed(); }));
  EXPECT_EQ(ReasonOf(endpoint->Describe().failure), Reason::kDevice);
  EXPECT_NE(Cause().find("lost its link"), std::string::npos) << Cause();
}

TEST_F(DeviceEvents, AFlushThatComesBeforeItsEventTakesTheEventsCause) {
  // With every worker busy, the wait for the event cannot end before the test has delivered it.
  absl::Notification delivered;
  for (int i = 0; i < Workers::kMaxThreads; ++i) {
    tenant->workers().PostRelease([&] { delivered.WaitForNotification(); });
  }
  nic->Break();
  PostAWrite();
  EXPECT_TRUE(Eventually([&] { return Failed(); }));
  for (const DeviceEvent& event : nic->TakeEvents()) transfers.OnDeviceEvent(event);
  delivered.Notify();
  AwaitWorkers();
  EXPECT_EQ(Cause(), "soft0 has had a fatal error");
}

TEST(ClientEndpoints, AHeldEndpointOutlivesItsClientAndGoesToOneOtherAtATime) {
  const auto budget = std::make_shared<Quota>("the host", DefaultHostLimits());
  const auto tenant = std::make_shared<Tenant>("red", TenantPolicy{}, budget);
  const auto nic = SoftDevice::Create("soft0").value();
  const LeaseTable leases;
  Transfers transfers;
  const auto adopt = [](ClientEndpoints& client, const EndpointHold& endpoint) {
    std::vector<UniqueFd> fds;
    return ReasonOf(client.Adopt(endpoint, client.CreateQueue(0, fds).value()).status());
  };
  ClientEndpoints first(transfers, tenant, 1, leases, nullptr);
  ClientEndpoints second(transfers, tenant, 2, leases, nullptr);

  EndpointHold held =
      transfers.Create(tenant, nic->CreateDomain().value(), ChooseSettings({}, {}, {nic}).value())
          .value();
  ASSERT_EQ(adopt(first, held), Reason::kOk);
  ASSERT_TRUE(held->Connect(held->Describe().address).ok());
  EXPECT_EQ(adopt(second, held), Reason::kBusy);

  first.CloseAll();
  EXPECT_EQ(held->Describe().state, EndpointState::kConnected);
  EXPECT_EQ(adopt(second, held), Reason::kOk);
  held = nullptr;
  EXPECT_EQ(transfers.List().at(0).client, 2);

  second.CloseAll();
  EXPECT_TRUE(transfers.List().empty());
  EXPECT_TRUE(tenant->quota().unused());
}

}  // namespace
}  // namespace rdmareg
