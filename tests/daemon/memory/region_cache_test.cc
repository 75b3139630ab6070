#include "daemon/memory/region_cache.h"

#include <fcntl.h>
#include <gtest/gtest.h>
#include <sys/mman.h>

#include <future>
#include <random>
#include <set>

#include "base/mapping.h"
#include "daemon/device/soft/soft_device.h"
#include "daemon/support/error.h"

namespace rdmareg {
namespace {

using LeasePtr = std::shared_ptr<Lease>;
const uint64_t kPage = PageSize();

class RegionCacheTest : public testing::Test {
 protected:
  void SetUp() override { UseDevice({}); }

  void TearDown() override {
    ASSERT_TRUE(Workers::AwaitAllIdle(absl::Now() + absl::Minutes(1)));
    EXPECT_EQ(cache_->region_count(), 0);
    EXPECT_EQ(nic_->keys().size(), 0);
    EXPECT_TRUE(tenant_->quota().unused());
    EXPECT_TRUE(host_->unused());
  }

  void UseDevice(const SoftOptions& options) {
    nic_ = SoftDevice::Create("soft0", options).value();
    domains_ = {nic_->CreateDomain().value()};
  }

  Source NewBuffer(uint64_t size, BufferKind kind = BufferKind::kMemfd) {
    const int fd = fds_.emplace_back(memfd_create("test", MFD_ALLOW_SEALING)).get();
    EXPECT_EQ(ftruncate(fd, static_cast<off_t>(size)), 0);
    EXPECT_EQ(fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK), 0);
    Source source = Examine(fd).value();
    source.kind = kind;  // The soft device takes a memfd for a dma-buf.
    return source;
  }

  absl::StatusOr<LeasePtr> Try(const LeaseRequest& request) {
    return cache_->Acquire(buffer_, request, domains_, {});
  }
  LeasePtr Acquire(const LeaseRequest& request) { return Try(request).value(); }
  static RegionId RegionOf(const LeasePtr& lease) { return lease->regions().front()->id(); }
  uint64_t Bytes() { return tenant_->quota().used(Resource::kBytes); }

  std::shared_ptr<Quota> host_ = std::make_shared<Quota>("the host", DefaultHostLimits());
  std::shared_ptr<Tenant> tenant_ = std::make_shared<Tenant>("red", TenantPolicy{}, host_);
  std::shared_ptr<RegionCache> cache_ = std::make_shared<RegionCache>(tenant_);
  std::shared_ptr<SoftDevice> nic_;
  std::vector<std::shared_ptr<Domain>> domains_;
  std::vector<UniqueFd> fds_;
  Source buffer_ = NewBuffer(16 * kPage);
};

TEST_F(RegionCacheTest, ARangeWithinARegionIsAHitAtTheRightAddress) {
  const LeasePtr whole = Acquire({0, 8 * kPage, kRemoteRead});
  const LeasePtr part = Acquire({100, 50, kRemoteRead});
  ASSERT_EQ(RegionOf(part), RegionOf(whole));
  const Region& region = *whole->regions().front();
  EXPECT_EQ(part->SegmentAt(region, 0).address, whole->SegmentAt(region, 0).address + 100);
  EXPECT_EQ(part->SegmentAt(region, 0).length, 50);
  EXPECT_NE(RegionOf(Acquire({8 * kPage - 1, 2, kRemoteRead})), RegionOf(whole));
}

TEST_F(RegionCacheTest, RemoteWriteSharesOnlyEqualBoundsUnlessItOptsOut) {
  for (const Access access : {kRemoteWrite, kRemoteAtomic}) {
    const LeasePtr whole = Acquire({0, kPage, access});
    EXPECT_EQ(RegionOf(Acquire({0, kPage, access})), RegionOf(whole));
    EXPECT_NE(RegionOf(Acquire({0, 8, access})), RegionOf(whole));
    EXPECT_EQ(RegionOf(Acquire({0, 8, access, Sharing::kAny})), RegionOf(whole));
  }
}

TEST_F(RegionCacheTest, ExclusiveSharesInNeitherDirection) {
  const LeasePtr alone = Acquire({0, kPage, kRemoteRead, Sharing::kExclusive});
  const LeasePtr shared = Acquire({0, kPage, kRemoteRead});
  EXPECT_NE(RegionOf(shared), RegionOf(alone));
  EXPECT_NE(RegionOf(Acquire({0, kPage, kRemoteRead, Sharing::kExclusive})), RegionOf(shared));
  EXPECT_EQ(RegionOf(Acquire({0, kPage, kRemoteRead})), RegionOf(shared));
}

TEST_F(RegionCacheTest, AccessOrderingDomainAndBufferEachKeepRegionsApart) {
  std::vector<LeasePtr> leases = {Acquire({0, kPage, kRemoteRead | kLocalWrite}),
                                  Acquire({0, kPage, kRemoteRead}),
                                  Acquire({0, kPage, kRemoteRead, Sharing::kAny, true})};
  domains_ = {nic_->CreateDomain().value()};
  leases.push_back(Acquire({0, kPage, kRemoteRead}));
  buffer_ = NewBuffer(kPage);
  leases.push_back(Acquire({0, kPage, kRemoteRead}));
  EXPECT_EQ(cache_->region_count(), 5);
}

TEST_F(RegionCacheTest, AReissuedKeyComesWithANewAddress) {
  std::set<uint64_t> addresses;
  for (int i = 0; i < 10; ++i) {
    const LeasePtr lease = Acquire({123, kPage, kRemoteWrite});
    const uint64_t address = lease->SegmentAt(*lease->regions().front(), 0).address;
    EXPECT_EQ(address % (1 << 30), 123);
    addresses.insert(address);
  }
  EXPECT_EQ(addresses.size(), 10);
}

TEST_F(RegionCacheTest, ConcurrentMissesMakeOneRegistration) {
  nic_->faults().Hang(DriverCall::kRegister, {.times = 1});
  std::vector<std::future<LeasePtr>> calls(4);
  for (auto& call : calls) {
    call = std::async(std::launch::async, [this] { return Acquire({0, kPage, kRemoteRead}); });
  }
  ASSERT_TRUE(nic_->faults().WaitUntilHung());
  while (tenant_->quota().used(Resource::kLeases) < calls.size()) std::this_thread::yield();
  Acquire({kPage, kPage, kRemoteRead});  // No lock is held meanwhile.

  nic_->faults().Clear(DriverCall::kRegister);
  std::vector<LeasePtr> leases;
  for (auto& call : calls) leases.push_back(call.get());
  EXPECT_EQ(cache_->region_count(), 1);
  EXPECT_EQ(nic_->faults().count(DriverCall::kRegister), 2);
}

TEST_F(RegionCacheTest, AMemfdIsChargedOnceForEachPageAndMappedOnce) {
  LeasePtr first = Acquire({kPage - 1, 2, kRemoteWrite});
  const LeasePtr second = Acquire({kPage, 2 * kPage, kRemoteWrite});
  EXPECT_EQ(Bytes(), 3 * kPage);
  EXPECT_EQ(tenant_->quota().used(Resource::kMappings), 1);
  first.reset();
  EXPECT_EQ(Bytes(), 2 * kPage);
}

TEST_F(RegionCacheTest, AMemfdMayGrow) {
  const LeasePtr before = Acquire({0, kPage, kRemoteWrite});
  ASSERT_EQ(ftruncate(buffer_.fd, off_t{1} << 33), 0);
  buffer_ = Examine(buffer_.fd).value();
  const LeasePtr after = Acquire({buffer_.size - kPage, kPage, kRemoteWrite});
  EXPECT_EQ(Bytes(), 2 * kPage);
}

TEST_F(RegionCacheTest, ADmaBufIsChargedWholeAndOnce) {
  buffer_ = NewBuffer(16 * kPage, BufferKind::kDmaBuf);
  const LeasePtr leases[] = {Acquire({0, 1, kRemoteWrite}), Acquire({kPage, 1, kRemoteRead})};
  EXPECT_EQ(Bytes(), 16 * kPage);
  EXPECT_EQ(tenant_->quota().used(Resource::kHostBytes), 0);
}

TEST_F(RegionCacheTest, AFailedSegmentLeavesNothingRegisteredOrCharged) {
  UseDevice({.max_region = 2 * kPage});
  nic_->faults().Fail(DriverCall::kRegister, {.skip = 2, .times = 1});
  const absl::Status failure = Try({0, 10 * kPage, kRemoteWrite}).status();
  EXPECT_NE(failure.message().find("segment 3 of 5"), std::string::npos) << failure;
  EXPECT_EQ(nic_->keys().size(), 0);
  EXPECT_TRUE(tenant_->quota().unused());
}

TEST_F(RegionCacheTest, AFailureOnTheSecondDeviceUndoesTheFirst) {
  const std::shared_ptr<SoftDevice> other = SoftDevice::Create("soft1").value();
  domains_.push_back(other->CreateDomain().value());
  other->faults().Fail(DriverCall::kRegister);
  EXPECT_EQ(ReasonOf(Try({0, kPage, kRemoteRead}).status()), Reason::kDevice);
  EXPECT_EQ(nic_->keys().size(), 0);
}

TEST_F(RegionCacheTest, OneTenantCannotTakeEveryKey) {
  UseDevice({.max_regions = 8});
  std::vector<LeasePtr> leases;
  for (uint64_t i = 0; i < 4; ++i) leases.push_back(Acquire({i, 1, kRemoteWrite}));
  EXPECT_EQ(ReasonOf(Try({4, 1, kRemoteWrite}).status()), Reason::kQuota);

  auto blue =
      std::make_shared<RegionCache>(std::make_shared<Tenant>("blue", TenantPolicy{}, host_));
  EXPECT_TRUE(blue->Acquire(buffer_, {4, 1, kRemoteWrite}, domains_, {}).ok());
}

TEST_F(RegionCacheTest, ALeaseInUseIsBusyOrReleasedAfterItsLastOperation) {
  const LeasePtr lease = Acquire({0, kPage, kRemoteRead});
  LeaseUse use = lease->Use().value();
  EXPECT_EQ(ReasonOf(lease->Release(/*defer=*/false)), Reason::kBusy);
  EXPECT_TRUE(lease->Use().ok());

  EXPECT_TRUE(lease->Release(/*defer=*/true).ok());
  EXPECT_FALSE(lease->Use().ok());
  EXPECT_EQ(nic_->keys().size(), 1);
  use = {};
  ASSERT_TRUE(Workers::AwaitAllIdle(absl::Now() + absl::Minutes(1)));
  EXPECT_EQ(nic_->keys().size(), 0);
}

TEST_F(RegionCacheTest, ARevocationTellsTheHolderAndEndsItsOperationsBeforeTheKey) {
  struct Holder : LeaseHolder {
    explicit Holder(SoftDevice& device) : nic(device) {}
    void NoteRevoked(const Lease& /*lease*/, const Revocation& cause) override { Note(cause.why); }
    void EndRevokedOperations() override { Note("end"); }
    void Note(const std::string& step) { steps += step + std::to_string(nic.keys().size()); }

    SoftDevice& nic;
    std::string steps;
  };
  const auto holder = std::make_shared<Holder>(*nic_);
  const LeasePtr lease =
      cache_->Acquire(buffer_, {0, kPage, kRemoteRead}, domains_, {.holder = holder}).value();
  const LeasePtr sharer = cache_->Share(*lease, kAllAccess, {}).value();

  const RegionId id = RegionOf(lease);
  EXPECT_TRUE(cache_->Revoke({&id, 1}, "told", absl::InfiniteFuture()).ok());

  EXPECT_EQ(holder->steps, "told1end1");
  EXPECT_EQ(nic_->keys().size(), 0);
  EXPECT_EQ(ReasonOf(sharer->Use().status()), Reason::kRevoked);
  EXPECT_EQ(ReasonOf(cache_->Share(*lease, 0, {}).status()), Reason::kRevoked);
  EXPECT_NE(RegionOf(Acquire({0, kPage, kRemoteRead})), id);
}

TEST_F(RegionCacheTest, ARegionRevokedWhileItRegistersIsNeverGranted) {
  nic_->faults().Hang(DriverCall::kRegister);
  auto call = std::async(std::launch::async, [this] { return Try({0, kPage, kRemoteRead}); });
  ASSERT_TRUE(nic_->faults().WaitUntilHung());
  const RegionId id = cache_->ListRegions().at(0).region->id();
  EXPECT_EQ(ReasonOf(cache_->Revoke({&id, 1}, "", absl::Now())), Reason::kTimeout);

  nic_->faults().Clear(DriverCall::kRegister);
  EXPECT_EQ(ReasonOf(call.get().status()), Reason::kRevoked);
}

TEST_F(RegionCacheTest, HitsAndChargesAgreeWithBruteForce) {
  std::mt19937_64 random(1);
  std::vector<LeasePtr> leases;
  for (int step = 0; step < 3000; ++step) {
    const uint64_t offset = random() % buffer_.size;
    const uint64_t length = 1 + random() % (buffer_.size - offset) / (1 + random() % 200);
    bool contained = false;
    std::set<uint64_t> pages;
    for (const RegionCache::Listing& listing : cache_->ListRegions()) {
      const RegionSpec& spec = listing.region->spec();
      const uint64_t end = spec.offset + spec.length;
      contained |= spec.offset <= offset && offset + length <= end;
      for (uint64_t page = spec.offset / kPage; page * kPage < end; ++page) pages.insert(page);
    }
    ASSERT_EQ(Bytes(), pages.size() * kPage);

    const size_t before = cache_->region_count();
    leases.push_back(Acquire({offset, length, kRemoteRead}));
    ASSERT_EQ(cache_->region_count() == before, contained);
    if (leases.size() > 20) leases.erase(leases.begin() + static_cast<int>(random() % 20));
  }
}

TEST(QuotaTest, ARefusalNamesTheLimitAndHidesOtherTenantsUse) {
  Limits limits;
  limits[Resource::kBytes] = 100;
  const auto host = std::make_shared<Quota>("the host", limits);
  const auto red = std::make_shared<Quota>("tenant red", limits, host);
  const auto blue = std::make_shared<Quota>("tenant blue", limits, host);
  const Charge charge = red->Reserve(Resource::kBytes, 77).value();

  const std::string own(red->Reserve(Resource::kBytes, kUnlimited).status().message());
  EXPECT_NE(own.find("tenant red uses 77 of its `bytes` limit of 100"), std::string::npos) << own;
  const std::string shared(blue->Reserve(Resource::kBytes, 24).status().message());
  EXPECT_NE(shared.find("the host"), std::string::npos) << shared;
  EXPECT_EQ(shared.find("77"), std::string::npos) << shared;
  EXPECT_TRUE(blue->unused());
  EXPECT_TRUE(blue->Reserve(Resource::kBytes, 23).ok());
}

}  // namespace
}  // namespace rdmareg
