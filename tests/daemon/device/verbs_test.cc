// The verbs device on NICs that no test machine has: odd GID tables, several ports, failures.
#include <sys/stat.h>

#include "daemon/device/route.h"
#include "daemon/device/verbs/quirks.h"
#include "daemon/device/verbs/verbs_source.h"
#include "tests/daemon/device/fake_verbs.h"

namespace rdmareg {
namespace {

using Kind = DeviceEvent::Kind;
constexpr ibv_gid_type kV1 = IBV_GID_TYPE_ROCE_V1;

Gid Ip(const char* text) { return Must(Gid::Parse(text)); }
Subnet Net(const char* text) { return Subnet::Parse(text).value_or(Subnet()); }

class Verbs : public testing::Test {
 protected:
  ~Verbs() override {
    set_.reset();
    EXPECT_EQ(OpenDescriptors(), descriptors_);
  }

  void Start(const std::vector<FakeNic>& nics, const std::vector<std::string>& names = {}) {
    for (const FakeNic& nic : nics) fake.Plug(nic);
    DeviceSet::Sources sources;
    sources.push_back(std::make_unique<VerbsSource>(names, fake.root().path()));
    set_ = std::make_unique<WatchedSet>(Must(DeviceSet::Create(std::move(sources))));
  }

  WatchedSet& set() { return *set_; }
  std::shared_ptr<Device> device() { return set()->devices().at(0); }
  absl::StatusOr<Route> Choose(const RouteQuery& query = {}) {
    return ChooseRoute(set()->devices(), query);
  }
  uint32_t Index(const RouteQuery& query = {}) { return Must(Choose(query)).gid.index; }

  // Connects a new queue pair along the chosen route.
  absl::Status Connect(const RouteQuery& query, Connection connection) {
    ASSIGN_OR_RETURN(const Route route, Choose(query));
    const End end(Must(route.device->CreateDomain()),
                  {.port = route.port.number, .pkey_index = route.pkey_index});
    connection.gid_index = route.gid.index;
    return end.pair->Connect(connection);
  }

  std::string WhySkipped(const std::string& name) {
    for (const SkippedDevice& skipped : set()->skipped()) {
      if (skipped.name == name) return skipped.why;
    }
    return "it was not skipped";
  }

  FakeVerbs fake;

 private:
  const size_t descriptors_ = OpenDescriptors();
  std::unique_ptr<WatchedSet> set_;
};

#define EXPECT_HAS(text, part) EXPECT_PRED_FORMAT2(testing::IsSubstring, part, text)

TEST_F(Verbs, LearnsWhatEachNicCanDo) {
  Start({{.name = "mlx5_10", .import_error = EOPNOTSUPP, .dmabuf_error = EPROTONOSUPPORT},
         {.name = "mlx5_2"}});
  const DeviceCaps& caps = device()->caps();
  EXPECT_EQ(device()->name(), "mlx5_2");
  EXPECT_EQ(caps.provider, "mlx5");
  EXPECT_EQ(caps.firmware, "28.39.1002");
  EXPECT_EQ(caps.pci_address, "0000:3b:00.0");
  EXPECT_EQ(caps.numa_node, 1);
  EXPECT_EQ(caps.max_region_bytes, uint64_t{2} << 30);
  EXPECT_EQ(caps.max_read_sges, 30);
  EXPECT_EQ(caps.guid, 0x1070fd0300a1b2c3);
  EXPECT_EQ(device()->ports().at(0).speed_mbps, 400'000);
  EXPECT_TRUE(caps.dmabuf && caps.gpudirect && caps.direct);
  EXPECT_FALSE(set()->devices().at(1)->caps().gpudirect);
  EXPECT_FALSE(set()->devices().at(1)->caps().dmabuf);
  EXPECT_FALSE(set()->devices().at(1)->caps().direct);
}

TEST_F(Verbs, SkipsWhatItCannotUseAndSaysWhy) {
  Start({{.name = "locked", .open_error = EACCES},
         {.name = "full", .pd_error = ENOMEM},
         {.name = "orphan", .has_provider = false},
         {.name = "efa_0", .transport = IBV_TRANSPORT_UNSPECIFIED},
         {.name = "siw0", .transport = IBV_TRANSPORT_IWARP}});
  EXPECT_HAS(WhySkipped("locked"), "/dev/infiniband/uverbs0");
  EXPECT_HAS(WhySkipped("locked"), "Permission denied");
  EXPECT_HAS(WhySkipped("full"), "protection domain");
  EXPECT_HAS(WhySkipped("orphan"), "ibverbs-providers");
  EXPECT_HAS(WhySkipped("efa_0"), "no RC");
  EXPECT_HAS(WhySkipped("siw0"), "iWARP");
  EXPECT_TRUE(Fails(set()->CheckUsable(), Reason::kUnavailable, "locked: cannot open"));
}

TEST_F(Verbs, NeverFallsBackToSoft) {
  fake.FailListing(ENOSYS);
  EXPECT_TRUE(Fails(DeviceSet::Open({}), Reason::kUnavailable, "--device soft"));
}

TEST_F(Verbs, PicksUpANamedNicThatAppearsLaterAndNoOther) {
  Start({}, {"late"});
  EXPECT_HAS(WhySkipped("late"), "no such NIC");
  fake.Plug({.name = "other"});
  fake.Plug({.name = "late"});
  EXPECT_EQ(set().Await(Kind::kAdded).what, "late has appeared");
  EXPECT_EQ(set()->devices().size(), 1);
  EXPECT_TRUE(set()->skipped().empty());
}

TEST_F(Verbs, TriesAgainWhenTheNodesPermissionsChange) {
  Start({{.name = "nic", .open_error = EACCES}});
  fake.Edit("nic", [](FakeNic& nic) { nic.open_error = 0; });
  chmod((fake.root().path() + "/dev/infiniband/uverbs0").c_str(), 0666);
  EXPECT_EQ(set().Await(Kind::kAdded).what, "nic has appeared");
}

TEST_F(Verbs, AFailedListingRemovesNothing) {
  fake.Plug({.name = "nic"});
  VerbsSource source({}, fake.root().path());
  const DeviceList before = source.Scan().devices;
  fake.FailListing(EMFILE);
  EXPECT_EQ(before.size(), 1);
  EXPECT_EQ(source.Scan().devices, before);
}

TEST_F(Verbs, ARemovedNicsRegionsCountAsDeregistered) {
  Start({{.name = "nic", .deregister_error = EIO}});
  const auto old = device();
  Memory memory(*Must(old->CreateDomain()), 64);
  EXPECT_TRUE(Fails(memory.region.Deregister(), Reason::kDevice, "cannot deregister"));
  EXPECT_TRUE(Fails(memory.region.Deregister(), Reason::kDevice, "cannot deregister"));

  fake.Unplug("nic");
  EXPECT_EQ(set().Await(Kind::kRemoved).device, old);
  EXPECT_EQ(old->health(), Health::kFailed);
  EXPECT_OK(memory.region.Deregister());
  fake.Plug({.name = "nic"});
  EXPECT_NE(set().Await(Kind::kAdded).device, old);
}

TEST_F(Verbs, ReportsQueuePairAndFatalErrors) {
  Start({{.name = "nic"}});
  const End end(Must(device()->CreateDomain()), {.tag = 1234});
  fake.Raise("nic", {{.qp = fake.Look("nic").last_queue_pair}, IBV_EVENT_QP_ACCESS_ERR});
  EXPECT_EQ(set().Await(Kind::kQueuePairError).queue_pair_tag, 1234);
  fake.Raise("nic", {.event_type = IBV_EVENT_DEVICE_FATAL});
  EXPECT_EQ(set().Await(Kind::kFatal).device, device());
  EXPECT_TRUE(Fails(Choose(), Reason::kDevice, "nic has failed"));
}

TEST_F(Verbs, ARefusedRegistrationNamesTheLikelyCause) {
  Start({{.name = "nic"}});
  const auto domain = Must(device()->CreateDomain());
  const auto with_error = [&](int error) {
    fake.Edit("nic", [&](FakeNic& nic) { nic.register_error = error; });
    return domain->RegisterDmaBuf(0, 0, 4096, 0, kRemoteWrite, /*relaxed=*/true);
  };
  EXPECT_TRUE(Fails(with_error(524), Reason::kUnsupported, "PCI path"));
  EXPECT_TRUE(Fails(with_error(ENOMEM), Reason::kExhausted, "BAR1"));
  EXPECT_EQ(fake.Look("nic").last_access,
            IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_RELAXED_ORDERING);
  EXPECT_TRUE(Fails(domain->RegisterHost(nullptr, 1, 0, 0, false), Reason::kExhausted, "memlock"));
}

TEST_F(Verbs, TheScanPassesHolesInTheGidTable) {
  Start({{"nic",
          {{.gids = {{4, {"fe80::1", kV1}},
                     {5, {"fe80::1"}},
                     {6, {"10.0.0.1", kV1}},
                     {7, {"10.0.0.1"}}}}}}});
  EXPECT_EQ(Index(), 7);
  EXPECT_EQ(Index({.gid_index = 4}), 4);
  EXPECT_TRUE(Fails(Choose({.gid_index = 0}), Reason::kNotFound, "at index 0"));
}

TEST_F(Verbs, WithIpv6OnlyTheRoutableRoceV2GidIsChosen) {
  Start({{"nic",
          {{.gids = {{0, {"fe80::1", kV1}},
                     {1, {"fe80::1"}},
                     {2, {"fd00::1", kV1}},
                     {3, {"fd00::1"}}}}}}});
  EXPECT_EQ(Index(), 3);
}

TEST_F(Verbs, AQueryNarrowsTheChoice) {
  Start({{"a", {{.active = false}}},
         {"b",
          {{.gids = {{0, {"fe80::1"}},
                     {1, {"169.254.0.1"}},
                     {2, {"fd00::1"}},
                     {3, {"10.1.0.1"}},
                     {4, {"10.2.0.1"}}}}}}});
  EXPECT_EQ(Must(Choose()).device->name(), "b");
  EXPECT_EQ(Index(), 3);
  EXPECT_EQ(Index({.device = "10.2.0.1"}), 4);
  EXPECT_EQ(Index({.device = "lo"}), 3);
  EXPECT_EQ(Index({.subnets = {Net("10.2.0.0/15"), Net("10.0.0.0/8")}}), 4);
  EXPECT_TRUE(Fails(Choose({.device = "a"}), Reason::kDevice, "port 1 of a is down"));
  EXPECT_TRUE(Fails(Choose({.device = "eth9"}), Reason::kNotFound, "there are: a, b"));
  EXPECT_TRUE(Fails(Choose({.device = "b", .port = 2}), Reason::kNotFound, "on port 2"));
  EXPECT_TRUE(Fails(Choose({.device = "b", .subnets = {Net("11.0.0.0/8")}}), Reason::kNotFound,
                    "in 11.0.0.0/8"));
  EXPECT_EQ(Must(FindDevice(set()->devices(), "10.0.0.1"))->name(), "a");
}

TEST_F(Verbs, AfterAFlapNewEndpointsUseTheGidsNewIndex) {
  Start({{"nic", {{.active = false, .gids = {}}, {.gids = {{3, {"10.0.0.1"}}}}}}});
  EXPECT_EQ(Index(), 3);

  fake.Edit("nic", [](FakeNic& nic) { nic.ports[1] = {.active = false, .gids = {}}; });
  fake.Raise("nic", {{.port_num = 2}, IBV_EVENT_PORT_ERR});
  EXPECT_EQ(set().Await(Kind::kPortDown).port, 2);
  EXPECT_EQ(device()->health(), Health::kDown);
  EXPECT_TRUE(Fails(Choose(), Reason::kDevice, "down"));

  fake.Edit("nic", [](FakeNic& nic) { nic.ports[1] = {.gids = {{5, {"10.0.0.1"}}}}; });
  fake.Raise("nic", {{.port_num = 2}, IBV_EVENT_PORT_ACTIVE});
  EXPECT_EQ(set().Await(Kind::kAddressChange).port, 2);
  EXPECT_EQ(set().Await(Kind::kPortUp).port, 2);
  EXPECT_EQ(device()->health(), Health::kHealthy);
  EXPECT_OK(Connect({}, {.remote_gid = Ip("10.0.0.2")}));
  EXPECT_EQ(fake.Look("nic").initialized.port_num, 2);
  EXPECT_EQ(fake.Look("nic").connected.ah_attr.port_num, 2);
  EXPECT_EQ(fake.Look("nic").connected.ah_attr.grh.sgid_index, 5);
}

TEST_F(Verbs, AFlapThatIsOverAtOnceIsStillReported) {
  Start({{.name = "nic"}});
  fake.Raise("nic", {{.port_num = 1}, IBV_EVENT_PORT_ERR});
  EXPECT_EQ(set().Await(Kind::kPortDown).port, 1);
  EXPECT_EQ(set().Await(Kind::kPortUp).port, 1);
}

TEST_F(Verbs, ConnectPassesOnItsParametersWithinTheNicsLimits) {
  Start({{.name = "nic"}});
  EXPECT_OK(Connect({}, {.remote_gid = Ip("10.0.0.2"),
                         .mtu = 512,
                         .traffic_class = 106,
                         .service_level = 3,
                         .hop_limit = 9,
                         .reads_out = 200,
                         .reads_in = 200}));
  const ibv_qp_attr got = fake.Look("nic").connected;
  EXPECT_EQ(got.path_mtu, IBV_MTU_512);
  EXPECT_EQ(got.ah_attr.sl, 3);
  EXPECT_EQ(got.ah_attr.grh.traffic_class, 106);
  EXPECT_EQ(got.ah_attr.grh.hop_limit, 9);
  EXPECT_EQ(got.max_rd_atomic, 8);
  EXPECT_EQ(got.max_dest_rd_atomic, 16);
  EXPECT_EQ(fake.Look("nic").initialized.qp_access_flags & IBV_ACCESS_REMOTE_ATOMIC, 0);

  EXPECT_TRUE(Fails(Connect({}, {.remote_gid = Ip("fd00::2")}), Reason::kMismatch, "IP version"));
  EXPECT_TRUE(Fails(Connect({}, {.remote_lid = 4}), Reason::kInvalid, "needs the peer's GID"));
  fake.Edit("nic", [](FakeNic& nic) { nic.connect_error = ETIMEDOUT; });
  EXPECT_TRUE(Fails(Connect({}, {.remote_gid = Ip("10.0.0.2")}), Reason::kPeer, "reach 10.0.0.2"));
}

TEST_F(Verbs, InfiniBandGoesByLidWithinASubnetAndByGidBeyond) {
  Start({{"nic",
          {{.ethernet = false,
            .lid = 7,
            .pkeys = {0xffff, 0, 0x0042, 0x8042},
            .gids = {{0, {"fe80::2:c903:1:1", IBV_GID_TYPE_IB}},
                     {1, {"fe80::", IBV_GID_TYPE_IB}}}}}}});
  EXPECT_EQ(device()->ports()[0].lid, 7);
  EXPECT_EQ(device()->ports()[0].gids.size(), 1);

  EXPECT_OK(Connect({.pkey = 0x42}, {.remote_gid = Ip("fe80::2:c903:1:2"), .remote_lid = 9}));
  EXPECT_EQ(fake.Look("nic").initialized.pkey_index, 3);
  EXPECT_EQ(fake.Look("nic").connected.ah_attr.dlid, 9);
  EXPECT_FALSE(fake.Look("nic").connected.ah_attr.is_global);
  EXPECT_OK(Connect({}, {.remote_gid = Ip("fec0::2:c903:1:2"), .remote_lid = 9}));
  EXPECT_TRUE(fake.Look("nic").connected.ah_attr.is_global);
  EXPECT_TRUE(Fails(Choose({.pkey = 0x43}), Reason::kNotFound, "P_Key 0x0043"));
  EXPECT_EQ(Must(Choose({.pkey = 0x42, .limited_member = true})).pkey_index, 2);

  EXPECT_OK(Connect({}, {.pkey_index = 3, .remote_lid = 9}));
  EXPECT_EQ(fake.Look("nic").connected.pkey_index, 3);
  EXPECT_NE(fake.Look("nic").connected_mask & IBV_QP_PKEY_INDEX, 0);
}

TEST_F(Verbs, TheProviderIsNeverLeftToCopyAMessageToARegionsAddress) {
  Start({{.name = "nic"}});
  EXPECT_OK(Connect({}, {.remote_gid = Ip("10.0.0.2")}));
  EXPECT_FALSE(fake.Look("nic").scatters_to_completions);
}

TEST_F(Verbs, AQueuePairThatCannotBeResetIsReplaced) {
  Start({{.name = "nic"}});
  const End end(Must(device()->CreateDomain()), {});
  const uint32_t number = end.pair->number();
  EXPECT_OK(end.pair->Reset());
  EXPECT_EQ(end.pair->number(), number);

  fake.Edit("nic", [](FakeNic& nic) { nic.can_reset = false; });
  EXPECT_OK(end.pair->Reset());
  EXPECT_NE(end.pair->number(), number);
  EXPECT_OK(end.pair->Connect({.remote_gid = Ip("10.0.0.2")}));
}

TEST_F(Verbs, OnlyABadDescriptorShowsThatDmaBufsWork) {
  Start({{.name = "nic", .dmabuf_error = EINVAL}});
  EXPECT_FALSE(device()->caps().dmabuf);
}

TEST_F(Verbs, AnExcludedNicIsLeftAlone) {
  Start({{.name = "management"}, {.name = "other"}}, {"^management"});
  EXPECT_EQ(set()->devices().size(), 1);
  EXPECT_EQ(device()->name(), "other");
  EXPECT_TRUE(set()->skipped().empty());
}

TEST_F(Verbs, PatternsChooseAndExcludeNics) {
  Start({{.name = "mlx5_0"}, {.name = "mlx5_bond_0"}, {.name = "irdma0"}},
        {"mlx5_*", "^*bond*", "bnxt*"});
  EXPECT_EQ(set()->devices().size(), 1);
  EXPECT_EQ(device()->name(), "mlx5_0");
  ASSERT_EQ(set()->skipped().size(), 1);
  EXPECT_EQ(set()->skipped()[0].name, "bnxt*");
}

TEST_F(Verbs, AContainersAddressIsNeverChosen) {
  Start({{"nic", {{.gids = {{2, {.address = "10.9.0.7", .foreign = true}}, {4, {"10.0.0.1"}}}}}}});
  EXPECT_EQ(Index(), 4);
}

TEST_F(Verbs, ConnectOutlastsAFewTimeoutsOfAddressResolution) {
  Start({{.name = "nic", .connect_timeouts = 3}});
  EXPECT_OK(Connect({}, {.remote_gid = Ip("10.0.0.2")}));
}

TEST_F(Verbs, TheFaultsOfAnOldBroadcomProviderAreAvoided) {
  ASSERT_GE(RdmaCoreRelease(), 34);
  if (RdmaCoreRelease() >= 47) GTEST_SKIP() << "this host's rdma-core has the fixes";
  Start({{.name = "nic", .driver = "bnxt_en", .atomics = true},
         {.name = "other", .pci_address = "0000:3c:00.0", .atomics = true}});
  EXPECT_FALSE(device()->caps().atomics);
  EXPECT_TRUE(set()->devices().at(1)->caps().atomics);

  const End end(Must(device()->CreateDomain()), {});
  const uint32_t number = end.pair->number();
  EXPECT_OK(end.pair->Reset());
  EXPECT_NE(end.pair->number(), number);

  EXPECT_OK(end.pair->Connect({.remote_gid = Ip("10.0.0.2")}));
  const Sge piece{.length = 8};
  const SendRequest full{.local = {&piece, 1}};
  EXPECT_OK(end.pair->PostSend(std::vector{full, full, SendRequest{}, full}).status);
  EXPECT_EQ(fake.Look("nic").chains, (std::vector{2, 2}));
}

TEST_F(Verbs, HnsIsGivenNoAddressToCopyAMessageTo) {
  Start({{.name = "nic", .driver = "hns3"}});
  const End end(Must(device()->CreateDomain()), {});
  const Sge piece{.length = 8};
  EXPECT_OK(end.pair->PostReceive(std::vector{ReceiveRequest{}}).status);
  EXPECT_TRUE(Fails(end.pair->PostReceive(std::vector{ReceiveRequest{.local = {&piece, 1}}}).status,
                    Reason::kUnsupported, "immediate"));
}

}  // namespace
}  // namespace rdmareg
