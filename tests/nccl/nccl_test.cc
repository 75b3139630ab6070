// The parts of the plugin that need no daemon.
#include <gtest/gtest.h>
#include <sys/mman.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <vector>

#include "client/nccl/settings.h"
#include "client/nccl/staging.h"

namespace rdmareg::nccl {
namespace {

constexpr size_t kLine = 128;
constexpr size_t kMessageBytes = 20 * kLine;
const size_t page_bytes = getpagesize();

// What a GPU would have seen at the moment when the copy first touched a protected page.
struct Glimpse {
  std::byte* pages;
  std::byte* message;
  std::array<std::byte, kMessageBytes> bytes;
  bool taken;
} glimpse;

void TakeGlimpse(int signal) {
  mprotect(glimpse.pages, 2 * page_bytes, PROT_READ | PROT_WRITE);
  std::memcpy(glimpse.bytes.data(), glimpse.message, kMessageBytes);
  glimpse.taken = true;
}

TEST(Staging, NoFlagAppearsBeforeItsLine) {
  void* const pages =
      mmap(nullptr, 2 * page_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  glimpse.pages = static_cast<std::byte*>(pages);
  const std::vector<std::byte> ones(kMessageBytes, std::byte{1});
  const auto before = std::signal(SIGSEGV, TakeGlimpse);
  // The page boundary takes each place in the message, with the trap on either side of it.
  for (size_t split = 8; split < kMessageBytes; split += 8) {
    for (const size_t trap : {size_t{0}, page_bytes}) {
      std::memset(pages, 0, 2 * page_bytes);
      glimpse.message = glimpse.pages + page_bytes - split;
      glimpse.taken = false;
      mprotect(glimpse.pages + trap, page_bytes, PROT_READ);
      CopyFlagsLast(glimpse.message, ones.data(), kMessageBytes);
      ASSERT_TRUE(glimpse.taken);
      for (size_t line = 0; line < kMessageBytes; line += kLine) {
        if (glimpse.bytes[line + kLine - 1] == std::byte{0}) continue;
        ASSERT_EQ(std::memcmp(&glimpse.bytes[line], ones.data(), kLine), 0) << split;
      }
    }
  }
  std::signal(SIGSEGV, before);
  munmap(pages, 2 * page_bytes);
}

TEST(Staging, CopiesTheMessageAndNothingElse) {
  std::vector<std::byte> from(20'000);
  for (size_t i = 0; i < from.size(); ++i) from[i] = static_cast<std::byte>(i % 251 + 1);
  for (const size_t size : {0, 1, 7, 8, 127, 128, 129, 1000, 8192, 8200, 19'999}) {
    for (size_t offset = 0; offset <= 8; ++offset) {
      std::vector<std::byte> to(from.size() + 16);
      std::vector<std::byte> expected = to;
      std::memcpy(&expected[offset], &from[1], size);
      CopyFlagsLast(&to[offset], &from[1], size);
      ASSERT_EQ(to, expected) << size << " bytes at " << offset;
    }
  }
}

TEST(Settings, ListsSelectAsInNccl) {
  EXPECT_TRUE(Selects("", "eth0"));
  EXPECT_TRUE(Selects("ib,eth", "eth10"));
  EXPECT_FALSE(Selects("ib,,en", "eth0"));
  EXPECT_TRUE(Selects("=eth1", "eth1"));
  EXPECT_FALSE(Selects("=eth1", "eth10"));
  EXPECT_FALSE(Selects("^docker,lo", "lo"));
  EXPECT_TRUE(Selects("^docker,lo", "eth0"));
  EXPECT_TRUE(Selects("^=eth1", "eth10"));
  EXPECT_TRUE(Selects("mlx5_0:1,mlx5_1:2", "mlx5_1", 2));
  EXPECT_FALSE(Selects("mlx5_0:1,mlx5_1:2", "mlx5_1", 1));
}

}  // namespace
}  // namespace rdmareg::nccl
