// What Python cannot show of the C and C++ APIs. test_library.py runs it beside a daemon.
#include <gtest/gtest.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <functional>
#include <mutex>
#include <random>
#include <rdmareg.hpp>
#include <string_view>
#include <thread>
#include <vector>

#include "client/abi/handles.h"
#include "client/session/registrar.h"
#include "client/wire/dial.h"

#if defined(__has_feature)
#if __has_feature(address_sanitizer) || __has_feature(thread_sanitizer)
#define SANITIZED
#endif
#endif

#ifndef SANITIZED
namespace {
std::atomic<size_t> allocations = 0;
}

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): glibc's names.
extern "C" void* __libc_malloc(size_t size);
extern "C" void* malloc(size_t size) noexcept {
  ++allocations;
  return __libc_malloc(size);
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)
#endif

namespace rdmareg {
namespace {

constexpr size_t kSize = 1 << 20;
constexpr uint32_t kRead = RDMAREG_ACCESS_REMOTE_READ;
constexpr uint32_t kWrite = RDMAREG_ACCESS_REMOTE_WRITE;

int ExitCodeOfChild(const std::function<int()>& body) {
  const pid_t child = fork();
#ifdef SANITIZED
  if (child == 0) _exit(body());  // TSan has started a thread of its own.
#else
  if (child == 0) syscall(SYS_exit, body());  // Strict seccomp allows no other way out.
#endif
  int status = 0;
  waitpid(child, &status, 0);
  return WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status);
}

// Stops the daemon for a scope.
class StoppedDaemon {
 public:
  StoppedDaemon() {
    kill(pid_, SIGSTOP);
    // The signal is asynchronous, and each thread takes it in its own time.
    for (const auto& task :
         std::filesystem::directory_iterator("/proc/" + std::to_string(pid_) + "/task")) {
      for (std::string stat; std::getline(std::ifstream(task.path() / "stat"), stat) &&
                             stat.find(") T ") == std::string::npos;) {
        std::this_thread::yield();
      }
    }
  }
  ~StoppedDaemon() { kill(pid_, SIGCONT); }

 private:
  const pid_t pid_ = std::stoi(std::getenv("DAEMON_PID"));  // NOLINT(concurrency-mt-unsafe)
};

void Count(void* counter) { ++*static_cast<std::atomic<size_t>*>(counter); }

class ApiTest : public testing::Test {
 protected:
  uint64_t Used(std::string_view resource) {
    const Description description = *client_.Describe();
    for (size_t i = 0; i < description->usage_count; ++i) {
      if (description->usage[i]->resource == resource) return description->usage[i]->used;
    }
    return UINT64_MAX;
  }

  void TearDown() override {
    EXPECT_TRUE(block_.Release().ok());
    EXPECT_EQ(Used("leases"), 0);
  }

  Client client_ = *Client::Connect({.keep_count = 8});
  Lease block_ = *client_.Allocate(kSize);
};

TEST_F(ApiTest, AHitMakesNoSystemCallAndAllocatesNothing) {
#ifdef SANITIZED
  GTEST_SKIP() << "a sanitizer makes system calls and allocations of its own";
#else
  const int outcome = ExitCodeOfChild([] {
    rdmareg_client* const client = (new Client(*Client::Connect()))->get();
    rdmareg_lease* block = nullptr;
    rdmareg_allocate(client, kSize, nullptr, &block);
    std::byte* const data = (new Lease(block))->data();
    const rdmareg_register_options exact{sizeof exact, kWrite, RDMAREG_KEEP};
    const auto cycle = [&](size_t offset, const rdmareg_register_options* options) {
      rdmareg_lease* lease = nullptr;
      return rdmareg_register(client, data + offset, 100, options, &lease) == RDMAREG_OK &&
             rdmareg_lease_check(lease) == RDMAREG_OK && rdmareg_release(lease) == RDMAREG_OK;
    };
    if (!cycle(0, &exact)) return 1;

    const size_t before = allocations;
    // From here on, any call but read, write and exit kills the child.
    if (prctl(PR_SET_SECCOMP, SECCOMP_MODE_STRICT) != 0) return 2;
    for (size_t i = 0; i < 1000; ++i) {
      if (!cycle(0, &exact) || !cycle(i, nullptr)) return 3;
    }
    return allocations == before ? 0 : 4;
  });
  // The daemon takes a moment to notice that the child has gone.
  for (int i = 0; i < 100'000 && Used("leases") > 1; ++i) usleep(1000);
  if (outcome == 2) GTEST_SKIP() << "strict seccomp is not available under another filter";
  EXPECT_EQ(outcome, 0);
#endif
}

TEST_F(ApiTest, OptionsOfOlderAndNewerProgramsAreUnderstood) {
  struct Newer {
    rdmareg_register_options known;
    uint64_t added;
  } options{{sizeof options, kRead, RDMAREG_EXACT}, 0};
  const auto attempt = [&] {
    rdmareg_lease* raw = nullptr;
    const auto reason = rdmareg_register(client_.get(), block_.data(), 8, &options.known, &raw);
    return Result<Lease>::Of(reason, Lease(raw));
  };
  EXPECT_TRUE(attempt()->info().exact);
  options.added = 1;
  EXPECT_EQ(attempt().status().reason(), RDMAREG_VERSION);
  options.known.size = offsetof(rdmareg_register_options, flags);
  EXPECT_FALSE(attempt()->info().exact);
  options.known.size = 0;
  EXPECT_EQ(attempt().status().reason(), RDMAREG_INVALID);
}

TEST_F(ApiTest, ResultsFillOnlyAsMuchAsTheCallerHas) {
  rdmareg_lease_info info{.size = offsetof(rdmareg_lease_info, pointer), .epoch = 42};
  ASSERT_EQ(rdmareg_lease_get_info(block_.get(), &info), RDMAREG_OK);
  EXPECT_EQ(info.length, kSize);
  EXPECT_EQ(info.epoch, 42);
}

TEST_F(ApiTest, ABatchFollowsTheCallersStride) {
  struct Newer {
    rdmareg_item known;
    uint64_t added;
  } items[3] = {{{sizeof(Newer), block_.data(), 0, 8}, 0},
                {{sizeof(Newer), block_.data(), 0, 8}, 1},
                {{sizeof(Newer), block_.data(), 0, 16}, 0}};
  EXPECT_EQ(rdmareg_register_batch(client_.get(), &items[0].known, 3), RDMAREG_VERSION);
  EXPECT_EQ(Lease(items[0].known.lease).length(), 8);
  EXPECT_EQ(items[1].known.lease, nullptr);
  EXPECT_EQ(Lease(items[2].known.lease).length(), 16);
}

TEST_F(ApiTest, BadArgumentsAreRefusedEvenWhereTheyWouldHit) {
  const auto reason = [&](const void* pointer, size_t length, uint32_t flags = 0) {
    return client_.Register(pointer, length, {.flags = flags}).status().reason();
  };
  EXPECT_EQ(reason(block_.data(), kSize), RDMAREG_OK);
  EXPECT_EQ(reason(nullptr, 8), RDMAREG_INVALID);
  EXPECT_EQ(reason(block_.data(), 0), RDMAREG_RANGE);
  EXPECT_EQ(reason(block_.data() + 1, kSize), RDMAREG_RANGE);
  EXPECT_EQ(reason(block_.data() + 1, SIZE_MAX), RDMAREG_RANGE);
  EXPECT_EQ(reason(block_.data(), 8, 1U << 30), RDMAREG_INVALID);
  EXPECT_EQ(reason(block_.data(), 8, RDMAREG_EXACT | RDMAREG_INEXACT), RDMAREG_INVALID);
  EXPECT_EQ(rdmareg_register(client_.get(), block_.data(), 8, nullptr, nullptr), RDMAREG_INVALID);
  EXPECT_THROW(Client().Allocate(8).value(), Exception);
  EXPECT_EQ(Client().RegisterBatch({{block_.data(), 8}}).at(0).status().reason(), RDMAREG_INVALID);
}

TEST_F(ApiTest, EachThreadHasItsOwnLastError) {
  rdmareg_flush(nullptr);
  std::thread([] { rdmareg_lease_check(nullptr); }).join();
  EXPECT_STREQ(rdmareg_last_error(), "`client` is NULL");
}

TEST_F(ApiTest, ALeaseOutlivesItsClient) {
  Lease lease = *Client::Connect()->Allocate(kSize);
  EXPECT_EQ(lease.Check().reason(), RDMAREG_STALE);
  std::memset(lease.data(), 1, kSize);
  EXPECT_TRUE(lease.Release().ok());
}

TEST_F(ApiTest, ABusyLeaseStaysAndADestructorDefersItsRelease) {
  Lease lease = *client_.Register(block_.data(), 8, {.access = kWrite});
  client::Lease* const inner = *client::Unwrap(lease.get());
  inner->Pin();
  EXPECT_EQ(lease.Release().reason(), RDMAREG_BUSY);
  EXPECT_TRUE(lease.Check().ok());
  lease = Lease();
  EXPECT_EQ(Used("leases"), 2);
  inner->Unpin();
  EXPECT_EQ(Used("leases"), 1);
}

TEST_F(ApiTest, ACollectorDoesNotWaitAndKeepsReachableMemoryUntilTheDaemonAnswers) {
  // Far more than the socket has room for.
  constexpr size_t kCount = 5000;
  std::vector<rdmareg_lease*> leases(kCount);
  const rdmareg_register_options writable{sizeof writable, kWrite};
  for (size_t i = 0; i < kCount; ++i) {
    ASSERT_EQ(rdmareg_register(client_.get(), block_.data() + i, 1, &writable, &leases[i]),
              RDMAREG_OK);
  }
  std::atomic<size_t> done = 0;
  {
    const StoppedDaemon stopped;
    for (rdmareg_lease* lease : leases) rdmareg_release_async(lease, Count, &done);
    EXPECT_TRUE(client_.epoch().ok());
    EXPECT_EQ(done, 0);
  }
  EXPECT_TRUE(client_.Flush().ok());
  EXPECT_EQ(done, kCount);
  EXPECT_EQ(Used("leases"), 1);
}

TEST_F(ApiTest, ADestructorDoesNotWaitIfNoPeerCanReachTheProgramsMemory) {
  std::vector<char> heap(64);
  Lease local = *client_.Register(block_.data(), 8, {.flags = RDMAREG_EXCLUSIVE});
  Lease staged = *client_.Register(heap.data(), heap.size(),
                                   {.access = kWrite, .flags = RDMAREG_ALLOW_STAGING});
  Lease allocated = *client_.Allocate(kSize, {.access = kWrite});
  size_t waits = 0;
  {
    const StoppedDaemon stopped;
    rdmareg_set_interrupt_check([](void* count) { return ++*static_cast<size_t*>(count), 1; },
                                &waits);
    for (Lease* lease : {&local, &staged, &allocated}) *lease = Lease();
    rdmareg_set_interrupt_check(nullptr, nullptr);
  }
  EXPECT_EQ(waits, 0);
  EXPECT_EQ(Used("leases"), 1);
}

TEST_F(ApiTest, AnInterruptedReleaseIsNotForgotten) {
  Lease lease = *client_.Register(block_.data(), 8, {.access = kWrite});
  {
    const StoppedDaemon stopped;
    rdmareg_set_interrupt_check([](void*) { return 1; }, nullptr);
    EXPECT_EQ(lease.Release().reason(), RDMAREG_CANCELLED);
    rdmareg_set_interrupt_check(nullptr, nullptr);
  }
  EXPECT_TRUE(client_.Flush().ok());
  while (Used("leases") > 1) std::this_thread::yield();
}

TEST_F(ApiTest, ClosingCallsBackForEveryRelease) {
  std::atomic<size_t> done = 0;
  {
    Client other = *Client::Connect();
    const rdmareg_register_options writable{sizeof writable, kWrite};
    rdmareg_lease* lease = nullptr;
    ASSERT_EQ(rdmareg_allocate(other.get(), kSize, &writable, &lease), RDMAREG_OK);
    rdmareg_release_async(lease, Count, &done);
  }
  EXPECT_EQ(done, 1);
  EXPECT_EQ(Used("leases"), 1);
}

TEST_F(ApiTest, ASyncOfRangesCopiesThoseAloneOrNothing) {
  std::string heap = "aaaaaaaa";
  const Lease lease = *client_.Register(heap.data(), heap.size(),
                                        {.access = kWrite, .flags = RDMAREG_ALLOW_STAGING});
  std::fill(heap.begin(), heap.end(), 'b');
  EXPECT_EQ(SyncRangesFromPeer(lease, {{0, 1}, {7, 2}}).reason(), RDMAREG_RANGE);
  EXPECT_EQ(SyncRangesFromPeer(lease, {{0, 1}, {UINT64_MAX, 2}}).reason(), RDMAREG_RANGE);
  EXPECT_EQ(heap, "bbbbbbbb");
  EXPECT_TRUE(SyncRangesFromPeer(lease, {{6, 1}, {1, 2}, {3, 1}, {8, 0}}).ok());
  EXPECT_EQ(heap, "baaabbab");
}

TEST_F(ApiTest, AClientOutlivesTheStreamIdsOfItsSocket) {
  constexpr int kCallsPerSocket = 200;
  const auto session = std::make_shared<client::Client>(
      client::Client::Settings{{.directory = client::ChooseDirectory(nullptr),
                                .timeout = std::chrono::minutes(2),
                                .first_stream_id = INT32_MAX - 2 * kCallsPerSocket}});
  ASSERT_TRUE(session->Connect().ok());
  client::Lease* lease = *client::Allocate(*session, kSize, {});
  const std::shared_ptr<client::Connection> connection = *session->connection();
  const auto work = [&] {
    for (int i = 0; i < kCallsPerSocket; ++i) ASSERT_TRUE(client::BytesLeft(*connection).ok());
  };
  std::vector<std::thread> threads(8);
  for (std::thread& thread : threads) thread = std::thread(work);
  for (std::thread& thread : threads) thread.join();
  EXPECT_TRUE(lease->Check().ok());
  EXPECT_EQ(Used("leases"), 2);
  EXPECT_TRUE(session->Release({&lease, 1}).ok());
}

TEST_F(ApiTest, AChildGetsNoHitAndReleasesNothing) {
  EXPECT_EQ(ExitCodeOfChild([&] {
              return client_.Register(this, 8).status().reason() + block_.Release().reason();
            }),
            2 * RDMAREG_FORKED);
  const std::byte* const data = block_.data();
  EXPECT_EQ(ExitCodeOfChild([&] { return client_.Register(data, 8).status().reason(); }),
            RDMAREG_FORKED);
  EXPECT_EQ(Used("leases"), 1);
}

TEST_F(ApiTest, ARegionLastsUntilTheLastLeaseOfAnyThread) {
  const auto elsewhere = [&] {
    Lease lease;
    std::thread([&] { lease = *client_.Register(block_.data(), 8, {.access = kRead}); }).join();
    return lease;
  };
  Lease first = *client_.Register(block_.data(), 8, {.access = kRead});
  Lease second = elsewhere();
  EXPECT_TRUE(first.Release().ok());
  EXPECT_EQ(Used("leases"), 2);
  EXPECT_TRUE(second.Release().ok());
  EXPECT_EQ(Used("leases"), 1);
}

// Leases change threads through a common pool, while registrations come and go around them.
TEST_F(ApiTest, ThreadsHitMissEvictAndFlushTogether) {
  std::mutex mutex;
  std::vector<Lease> pool(6);
  const auto work = [&](uint32_t seed) {
    std::minstd_rand random(seed);
    for (int i = 0; i < 2000; ++i) {
      const size_t offset = random() % 16 * 64;
      const RegisterOptions options{.access = random() % 2 == 0 ? kRead : kWrite,
                                    .flags = random() % 2 == 0 ? RDMAREG_KEEP : 0U};
      Lease lease = *client_.Register(block_.data() + offset, 64, options);
      ASSERT_EQ(lease.segment()->address % kSize, offset);
      if (random() % 200 == 0) ASSERT_TRUE(client_.Flush().ok());
      const std::lock_guard lock(mutex);
      std::swap(lease, pool[random() % pool.size()]);
    }
  };
  std::vector<std::thread> threads;
  for (uint32_t seed = 1; seed <= 4; ++seed) threads.emplace_back(work, seed);
  for (std::thread& thread : threads) thread.join();
  pool.clear();
  const rdmareg_statistics statistics = *client_.statistics();
  EXPECT_EQ(statistics.hits + statistics.misses, 8000);
  EXPECT_EQ(Used("leases"), 1 + statistics.kept_count);
}

}  // namespace
}  // namespace rdmareg
