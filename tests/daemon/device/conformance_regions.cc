// Registration.
#include <fcntl.h>
#include <linux/udmabuf.h>
#include <sys/ioctl.h>

#include "base/unique_fd.h"
#include "tests/daemon/device/conformance.h"

namespace rdmareg {
namespace {

constexpr uint64_t kIova = uint64_t{7} << 40;

class Regions : public Conformance {
 protected:
  Regions() {
    Join(requester, responder);
    EXPECT_EQ(ftruncate(memfd.get(), kSize), 0);
    EXPECT_EQ(fcntl(memfd.get(), F_ADD_SEALS, F_SEAL_SHRINK), 0);
  }

  UniqueFd MakeDmaBuf() const {
    const UniqueFd factory(open("/dev/udmabuf", O_RDWR | O_CLOEXEC));
    if (!factory && device->caps().provider == "soft") return UniqueFd(dup(memfd.get()));
    udmabuf_create request{static_cast<uint32_t>(memfd.get()), UDMABUF_FLAGS_CLOEXEC, 0, kSize};
    return UniqueFd(ioctl(factory.get(), UDMABUF_CREATE, &request));
  }

  WorkStatus WriteTo(const MemoryRegion& region, uint64_t address, const std::string& text) {
    local.Put(0, text);
    const std::vector from = {local.At(0, text.size())};
    return requester.Run({.local = from, .remote_address = address, .rkey = region.rkey()});
  }

  const UniqueFd memfd{memfd_create("conformance", MFD_CLOEXEC | MFD_ALLOW_SEALING)};
};

TEST_F(Regions, ASliceOfADmaBufOutlivesItsDescriptor) {
  if (!device->caps().dmabuf) GTEST_SKIP() << device->name() << " takes no dma-buf";
  UniqueFd dmabuf = MakeDmaBuf();
  if (!dmabuf) GTEST_SKIP() << "/dev/udmabuf is needed to make a dma-buf";
  const uint64_t offset = 2 * PageSize() - 50;
  const std::string text = Pattern(100);
  const MemoryRegion region =
      Must(theirs->RegisterDmaBuf(dmabuf.get(), offset, 100, kIova + offset, kRemoteWrite, false));
  EXPECT_FALSE(
      theirs->RegisterDmaBuf(dmabuf.get(), kSize - 1, 2, kIova + kSize - 1, 0, false).ok());
  dmabuf.Reset();

  EXPECT_EQ(WriteTo(region, kIova + offset, text), WorkStatus::kOk);
  EXPECT_EQ(WriteTo(region, kIova + offset + 100, "x"), WorkStatus::kRemoteAccess);
  const Mapping view = Mapping::Map(memfd.get(), 0, kSize, PROT_READ);
  EXPECT_TRUE(std::string(view.As<char>(), kSize) ==
              std::string(kSize, 0).replace(offset, 100, text));
}

TEST_F(Regions, ANicWithoutDmaBufSupportSaysSo) {
  if (device->caps().dmabuf) GTEST_SKIP() << device->name() << " takes dma-bufs";
  EXPECT_TRUE(Fails(theirs->RegisterDmaBuf(MakeDmaBuf().get(), 0, 1, 0, 0, false),
                    Reason::kUnsupported, "use a memfd"));
}

TEST_F(Regions, TwoInOnePageCoverTheirOwnBytes) {
  const auto slice = [&](uint64_t offset, bool relaxed) {
    return Must(
        theirs->RegisterHost(remote.data() + offset, 100, kIova + offset, kRemoteWrite, relaxed));
  };
  const MemoryRegion first = slice(100, /*relaxed=*/false);
  const MemoryRegion second = slice(200, /*relaxed=*/true);
  EXPECT_EQ(WriteTo(first, kIova + 100, Pattern(100, 1)), WorkStatus::kOk);
  EXPECT_EQ(WriteTo(second, kIova + 200, Pattern(100, 2)), WorkStatus::kOk);
  EXPECT_EQ(WriteTo(first, kIova + 200, "x"), WorkStatus::kRemoteAccess);
  EXPECT_TRUE(remote.Holds({{100, Pattern(100, 1)}, {200, Pattern(100, 2)}}));
}

TEST_F(Regions, ReadOnlyMemoryCanBeRead) {
  ASSERT_EQ(pwrite(memfd.get(), "fixed", 5, 0), 5);
  const Mapping view = Mapping::Map(memfd.get(), 0, kSize, PROT_READ);
  const MemoryRegion region =
      Must(theirs->RegisterHost(view.data(), kSize, kIova, kRemoteRead, false));
  const std::vector into = {local.At(0, 5)};
  EXPECT_EQ(
      requester.Run(
          {.opcode = Opcode::kRead, .local = into, .remote_address = kIova, .rkey = region.rkey()}),
      WorkStatus::kOk);
  EXPECT_TRUE(local.Holds({{0, "fixed"}}));
}

TEST_F(Regions, BadArgumentsAreNamed) {
  const auto attempt = [&](uint64_t length, uint64_t iova, Access access) {
    return ours->RegisterHost(local.data(), length, iova, access, false);
  };
  EXPECT_TRUE(Fails(attempt(0, kIova, 0), Reason::kRange, "0 bytes"));
  EXPECT_TRUE(Fails(attempt(kSize, -PageSize(), 0), Reason::kRange, "wraps"));
  EXPECT_TRUE(Fails(attempt(8, kIova + 1, 0), Reason::kInvalid, "within a page"));
  EXPECT_TRUE(Fails(attempt(8, kIova, 16), Reason::kInvalid, "access bits"));
}

TEST_F(Regions, ObjectsCanBeDroppedInAnyOrder) {
  auto domain = Must(device->CreateDomain());
  const std::weak_ptr<Domain> watcher = domain;
  Memory memory(*domain, 64);
  std::unique_ptr<QueuePair> pair = End(domain).pair;
  domain.reset();
  pair.reset();
  EXPECT_FALSE(watcher.expired());
  memory.region = {};
  EXPECT_TRUE(watcher.expired());
}

TEST_F(Regions, AnExportedDomainHasAContextOfItsOwn) {
  EXPECT_FALSE(ours->exported());
  if (!device->caps().direct) {
    EXPECT_TRUE(Fails(device->CreateExportedDomain(), Reason::kUnsupported, "brokered"));
    return;
  }
  const auto first = Must(device->CreateExportedDomain());
  const auto second = Must(device->CreateExportedDomain());
  EXPECT_NE(first->exported().value_or(DomainExport()).context_fd,
            second->exported().value_or(DomainExport()).context_fd);
  const Memory memory(*first, 64);
  const End sender(ours);
  const End inside(first);
  Join(sender, inside);
  local.Put(0, "direct");
  EXPECT_EQ(sender.Run(OneSided(Opcode::kWrite, {local.At(0, 6)}, memory)), WorkStatus::kOk);
  EXPECT_TRUE(memory.Holds({{0, "direct"}}));
}

}  // namespace
}  // namespace rdmareg
