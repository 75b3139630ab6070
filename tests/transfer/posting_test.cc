// Batches, raw remotes, calls that never block, and interrupts. test_posting.py runs this beside a
// daemon, with a stand-in GPU. DAEMON_PID is the daemon's, and RDMAREGCTL is a command for it.
#include <gtest/gtest.h>

#include <array>
#include <atomic>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <rdmareg.hpp>
#include <string>
#include <thread>
#include <vector>

namespace {
std::atomic<size_t> allocations = 0;
}

#if !__has_feature(address_sanitizer) && !__has_feature(thread_sanitizer)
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

constexpr size_t kSize = 256;
constexpr uint32_t kEntries = 8;
constexpr uint32_t kReadWrite = RDMAREG_ACCESS_REMOTE_READ | RDMAREG_ACCESS_REMOTE_WRITE;
constexpr std::chrono::minutes kPatience(2);

class StoppedDaemon {
 public:
  StoppedDaemon() {
    kill(pid_, SIGSTOP);
    for (const auto& task :
         std::filesystem::directory_iterator("/proc/" + std::to_string(pid_) + "/task")) {
      for (std::string line; std::getline(std::ifstream(task.path() / "stat"), line) &&
                             line.find(") T ") == std::string::npos;) {
        std::this_thread::yield();
      }
    }
  }
  ~StoppedDaemon() { kill(pid_, SIGCONT); }

 private:
  const pid_t pid_ = std::stoi(std::getenv("DAEMON_PID"));  // NOLINT(concurrency-mt-unsafe)
};

// Interrupts every wait of this thread, and counts them.
struct Interrupts {
  Interrupts() {
    rdmareg_set_interrupt_check([](void* self) { return ++static_cast<Interrupts*>(self)->count; },
                                this);
  }
  ~Interrupts() { rdmareg_set_interrupt_check(nullptr, nullptr); }

  int count = 0;
};

std::string Text(const Lease& lease, size_t length) {
  return {reinterpret_cast<const char*>(lease.data()), length};
}

class PostingTest : public testing::Test {
 protected:
  PostingTest() {
    std::memcpy(source_.data(), "abcdefghijklmnop", 16);
    std::memset(target_.data(), '.', kSize);
    EXPECT_TRUE(near_.Connect(*far_.address()).ok());
    EXPECT_TRUE(far_.Connect(*near_.address()).ok());
  }

  // Nothing that `near_` posts after this ends until `far_` posts a receive.
  void Stall() { ASSERT_TRUE(near_.Send({}, {.flags = RDMAREG_POST_UNSIGNALLED}).ok()); }

  Operation Write(const Slice& slice, uint64_t offset, const PostOptions& options = {}) const {
    return Operation(RDMAREG_OP_WRITE, &slice, 1, options)
        .At(segment_.address + offset, segment_.rkey);
  }

  static Completion Next(Queue& queue) {
    Completion completion{};
    for (const auto start = std::chrono::steady_clock::now();
         *queue.TryPoll(&completion, 1) == 0;) {
      if (std::chrono::steady_clock::now() - start > kPatience) std::abort();
      std::this_thread::yield();
    }
    return completion;
  }

  const EndpointOptions options_ = {.ack_timeout_us = 4'000'000,
                                    .rnr_delay_us = 20'000,
                                    .send_entries = kEntries,
                                    .rnr_retries = 7};
  Client client_ = *Client::Connect({.timeout = kPatience});
  Lease source_ = *client_.Allocate(kSize);
  Lease target_ = *client_.Allocate(kSize, {.access = kReadWrite});
  const rdmareg_segment segment_ = *target_.segment();
  const Remote remote_ = *Remote::Of(target_);
  Endpoint near_ = *Endpoint::Create(client_, options_);
  Endpoint far_ = *Endpoint::Create(client_, options_);
  Queue queue_ = *near_.queue();
  Queue far_queue_ = *far_.queue();
};

TEST_F(PostingTest, ABatchGoesInOrderAndEachOperationCompletes) {
  const std::array<Slice, 4> slices = {
      {{source_, 0, 4}, {source_, 8, 1}, {source_, 12, 2}, {target_, 8, 4}}};
  const std::array batch = {Write(slices[0], 0, {.tag = 1}),
                            Operation(RDMAREG_OP_WRITE, &slices[1], 2, {.tag = 2})
                                .At(segment_.address + 2, segment_.rkey),
                            Operation(RDMAREG_OP_RECEIVE, &slices[3], 1, {.tag = 4}),
                            Operation(RDMAREG_OP_WRITE, &slices[1], 1, {.tag = 3}).At(remote_, 6)};
  ASSERT_TRUE(near_.Post(batch.data(), batch.size()).ok());
  for (const uint64_t tag : {1, 2, 3}) EXPECT_EQ(Next(queue_).tag, tag);
  ASSERT_TRUE(far_.Send({source_, 1, 2}).ok());
  EXPECT_EQ(Next(queue_).tag, 4);
  EXPECT_EQ(Text(target_, 12), "abimn.i.bc..");
}

TEST_F(PostingTest, ABatchThatIsRefusedPostsNothing) {
  const Slice good(source_, 0, 4);
  const Slice bad(source_, kSize, 1);
  const Status status = near_.Post(std::array{Write(good, 0), Write(bad, 4)}.data(), 2);
  EXPECT_EQ(status.reason(), RDMAREG_RANGE);
  EXPECT_EQ(status.message().find("operation 1: "), 0);
  std::vector<Operation> many(kEntries + 1, Write(good, 0));
  EXPECT_EQ(near_.Post(many.data(), many.size()).reason(), RDMAREG_RANGE);
  EXPECT_EQ(near_.Post(many.data(), SIZE_MAX).reason(), RDMAREG_RANGE);
  many[1].size -= 8;
  EXPECT_EQ(near_.Post(many.data(), 2).reason(), RDMAREG_INVALID);
  EXPECT_EQ(near_.Post(Write(good, 0).At(UINT64_MAX - 1, 1)).reason(), RDMAREG_RANGE);

  Stall();
  many.assign(kEntries, Write(good, 0));
  EXPECT_EQ(near_.Post(many.data(), many.size()).reason(), RDMAREG_BUSY);
  EXPECT_TRUE(source_.Release().ok());
  ASSERT_TRUE(far_.Receive({}).ok());
  ASSERT_TRUE(near_.Write({}, {}, 0, {.tag = 9}).ok());
  EXPECT_EQ(Next(queue_).tag, 9);
  EXPECT_EQ(Text(target_, 4), "....");
}

TEST_F(PostingTest, ABatchMayHoldTheStructsOfTheFirstRelease) {
  constexpr size_t kOldSize = offsetof(rdmareg_operation, remote_address);
  const Slice slice(source_, 0, 2);
  std::vector<char> packed(2 * kOldSize);
  for (size_t i = 0; i < 2; ++i) {
    Operation operation = Operation(RDMAREG_OP_WRITE, &slice, 1, {.tag = i}).At(remote_, 3 * i);
    operation.size = kOldSize;
    std::memcpy(&packed[i * kOldSize], &operation, kOldSize);
  }
  ASSERT_EQ(rdmareg_post_batch(near_.get(), reinterpret_cast<rdmareg_operation*>(packed.data()), 2),
            RDMAREG_OK);
  EXPECT_TRUE(near_.Await(1).ok());
  EXPECT_EQ(Text(target_, 6), "ab.ab.");
}

TEST_F(PostingTest, ThePeersNicRefusesAWrongRawKey) {
  const Slice slice(source_, 0, 4);
  ASSERT_TRUE(near_.Post(Write(slice, 0).At(segment_.address, segment_.rkey ^ 0x4000)).ok());
  EXPECT_EQ(Next(queue_).reason, RDMAREG_REMOTE_ACCESS);
  EXPECT_EQ(Text(target_, 4), "....");
}

TEST_F(PostingTest, TryPostAndTryPollDoNotWaitForAStoppedDaemon) {
  // The end of this write makes a deferred release due, which an ordinary poll would carry out.
  Stall();
  ASSERT_TRUE(near_.Write(*client_.Allocate(1), remote_, 100, {.tag = 100}).ok());
  ASSERT_TRUE(far_.Receive({}).ok());
  while (*static_cast<volatile std::byte*>(target_.data() + 100) != std::byte{0}) {
    std::this_thread::yield();
  }

  const Slice slice(source_, 0, 1);
  size_t posted = 0;
  {
    const StoppedDaemon stopped;
    const Interrupts waits;
    const Operation receive(RDMAREG_OP_RECEIVE, nullptr, 0);
    EXPECT_TRUE(*near_.TryPost(&receive, 1));
    while (*near_.TryPost(std::array{Write(slice, posted, {.tag = posted})}.data(), 1)) ++posted;
    Completion completion{};
    EXPECT_TRUE(queue_.TryPoll(&completion, 1).ok());
    EXPECT_EQ(waits.count, 0);
  }
  ASSERT_GE(posted, kEntries - 2);
  ASSERT_LE(posted, kEntries);
  EXPECT_TRUE(near_.Await(posted - 1).ok());
  EXPECT_EQ(Text(target_, posted + 1), std::string(posted, 'a') + ".");
}

TEST_F(PostingTest, TryPostRefusesWhatWouldWait) {
  const Slice slice(source_, 0, 1);
  for (const Operation& operation : {Write(slice, 0, {.flags = RDMAREG_POST_WAIT}),
                                     Write(slice, 0, {.stream = RDMAREG_DEFAULT_STREAM})}) {
    EXPECT_EQ(near_.TryPost(&operation, 1).status().reason(), RDMAREG_UNSUPPORTED);
  }
}

TEST_F(PostingTest, TryPostLeavesAnUnheardRevocationToTheDaemon) {
  Lease revoked = *client_.Allocate(1);
  const Slice lost(revoked);
  const Slice good(source_, 0, 1);
  uint64_t region = 0;
  ASSERT_EQ(rdmareg_lease_device(revoked.get(), 0, nullptr, &region), RDMAREG_OK);
  // NOLINTNEXTLINE(cert-env33-c, concurrency-mt-unsafe): the command is the test's own.
  ASSERT_EQ(std::system(("eval $RDMAREGCTL revoke region " + std::to_string(region)).c_str()), 0);
  {
    const StoppedDaemon stopped;
    ASSERT_TRUE(*near_.TryPost(std::array{Write(good, 0), Write(lost, 1, {.tag = 1})}.data(), 2));
  }
  EXPECT_EQ(near_.Await(1).status().reason(), RDMAREG_REVOKED);
  EXPECT_EQ(Text(target_, 2)[1], '.');
}

TEST_F(PostingTest, OnlyCallsThatMayBlockCopyToAGpu) {
  const gpu::Memory memory = *gpu::Allocate(kSize);
  const Lease lease = *client_.Register(memory.get(), 4, {.flags = RDMAREG_FORCE_STAGING});
  const Slice slice(lease);
  const Operation read = Operation(RDMAREG_OP_READ, &slice, 1).At(remote_);
  EXPECT_EQ(near_.TryPost(&read, 1).status().reason(), RDMAREG_UNSUPPORTED);

  ASSERT_TRUE(near_.Post(read).ok());
  Completion completion{};
  Result<size_t> polled = 0;
  while ((polled = queue_.TryPoll(&completion, 1)).ok() && *polled == 0) std::this_thread::yield();
  EXPECT_EQ(polled.status().reason(), RDMAREG_BUSY);
  ASSERT_EQ(*queue_.Poll(&completion, 1), 1);
  std::string arrived(completion.bytes, '?');
  ASSERT_TRUE(gpu::Copy(arrived.data(), memory.get(), arrived.size()).ok());
  EXPECT_EQ(arrived, "....");
}

TEST_F(PostingTest, StagedHostMemoryIsCopiedWithoutBlocking) {
  std::string out = "hello";
  std::string in = "........";
  const Lease outbound = *client_.Register(out.data(), out.size());
  const Lease inbound = *client_.Register(in.data(), in.size());
  ASSERT_EQ(inbound.info().path, RDMAREG_PATH_STAGED);
  out[0] = 'j';
  const Slice from(outbound);
  const Slice to(inbound, 1, 7);
  ASSERT_TRUE(*far_.TryPost(std::array{Operation(RDMAREG_OP_RECEIVE, &to, 1)}.data(), 1));
  ASSERT_TRUE(*near_.TryPost(std::array{Operation(RDMAREG_OP_SEND, &from, 1)}.data(), 1));
  EXPECT_EQ(Next(far_queue_).bytes, 5);
  EXPECT_EQ(in, ".jello..");
}

TEST_F(PostingTest, AFenceWaitsUntilAStagedReadHasBeenCopiedIn) {
  std::memcpy(target_.data(), "new", 3);
  std::string heap = "old";
  const Lease lease = *client_.Register(heap.data(), heap.size());
  const Slice slice(lease);
  const std::array both = {Operation(RDMAREG_OP_READ, &slice, 1).At(remote_),
                           Write(slice, 4, {.tag = 1, .flags = RDMAREG_POST_FENCE})};
  EXPECT_EQ(near_.Post(both.data(), 2).reason(), RDMAREG_UNSUPPORTED);
  ASSERT_TRUE(near_.Post(both[0]).ok());
  EXPECT_FALSE(*near_.TryPost(&both[1], 1));
  ASSERT_TRUE(near_.Post(both[1]).ok());
  EXPECT_TRUE(near_.Await(1).ok());
  EXPECT_EQ(heap, "new");
  EXPECT_EQ(Text(target_, 8), "new.new.");
}

TEST_F(PostingTest, PostingAndPollingAllocateNothing) {
  if (allocations == 0) GTEST_SKIP() << "a sanitizer has its own allocator";
  std::string heap(8, 'x');
  const Lease staged = *client_.Register(heap.data(), heap.size());
  const std::array<Slice, 3> slices = {{{source_, 0, 2}, {source_, 4, 2}, {staged, 0, 8}}};
  const std::array batch = {Operation(RDMAREG_OP_WRITE, slices.data(), 2).At(remote_),
                            Operation(RDMAREG_OP_READ, &slices[2], 1).At(remote_)};
  const Operation receive(RDMAREG_OP_RECEIVE, &slices[1], 1);
  const std::vector<Operation> full(kEntries, Write(slices[0], 0));
  const auto round = [&] {
    // Each queue's records serve every kind of operation in turn.
    bool good = true;
    const auto take = [&](size_t count) {
      while (count-- > 0) good &= Next(queue_).reason == RDMAREG_OK;
    };
    good &= near_.Post(batch.data(), batch.size()).ok();
    take(2);
    good &= near_.Post(batch[1]).ok() && near_.Await().ok();
    good &= *near_.TryPost(full.data(), full.size());
    take(*near_.TryPost(full.data(), full.size()) ? 2 * kEntries : kEntries);
    good &= far_.Post(receive).ok() && near_.Send({source_, 4, 2}).ok();
    Completion completion{};
    return good && far_queue_.Wait(&completion, 1).ok() && near_.Await().ok();
  };
  const auto count = [&](int rounds) {
    const size_t before = allocations;
    for (int i = 0; i < rounds; ++i) EXPECT_TRUE(round());
    return allocations - before;
  };
  // The queues grow to the most that has been in flight, which timing decides.
  EXPECT_GT(count(1), 0);
  bool settled = false;
  for (int tries = 0; tries < 20 && !settled; ++tries) settled = count(10) == 0;
  EXPECT_TRUE(settled);
}

TEST_F(PostingTest, AwaitTakesTheOldestWithItsTagAndLeavesTheRestInOrder) {
  const std::array<uint64_t, 6> tags = {5, 6, 5, 7, 8, 9};
  for (size_t i = 0; i < tags.size(); ++i) {
    ASSERT_TRUE(near_.Write({source_, 0, i}, remote_, 0, {.tag = tags[i]}).ok());
  }
  EXPECT_EQ(near_.Await(8)->bytes, 4);
  EXPECT_EQ(near_.Await(5)->bytes, 0);
  EXPECT_EQ(near_.Await(8).status().reason(), RDMAREG_NOT_FOUND);
  EXPECT_EQ(*queue_.Wait(nullptr, 0), 0);
  for (const uint64_t bytes : {1, 2, 3, 5}) EXPECT_EQ(Next(queue_).bytes, bytes);
}

TEST_F(PostingTest, AnInterruptedCallHasPostedNothingOrWillComplete) {
  Stall();
  Pages pages{source_, remote_, {}, {}, 1};
  for (uint64_t i = 0; i < 4 * uint64_t{kEntries}; ++i) {
    pages.local_offsets.push_back(0);
    pages.remote_offsets.push_back(2 * i);
  }
  {
    const Interrupts interrupts;
    ASSERT_TRUE(near_.WritePages({pages}, {.tag = 1}).ok());
    EXPECT_EQ(near_.Write({source_, 0, 1}, remote_, 1, {.flags = RDMAREG_POST_WAIT}).reason(),
              RDMAREG_CANCELLED);
    Completion completion{};
    EXPECT_EQ(rdmareg_await(near_.get(), 1, &completion, 0), RDMAREG_CANCELLED);
    EXPECT_EQ(queue_.Wait(&completion, 1).status().reason(), RDMAREG_CANCELLED);
    const StoppedDaemon stopped;
    EXPECT_EQ(far_.Receive({target_, 200, 8}, {.tag = 2}).reason(), RDMAREG_CANCELLED);
    EXPECT_EQ(interrupts.count, 5);
  }
  ASSERT_TRUE(far_.Receive({}, {.tag = 3}).ok());
  EXPECT_EQ(Next(far_queue_).tag, 3);
  const Completion cut = Next(queue_);
  EXPECT_EQ(cut.tag, 1);
  EXPECT_EQ(cut.reason, RDMAREG_CANCELLED);
  EXPECT_LT(cut.bytes, kEntries);
  ASSERT_TRUE(near_.Write({}, {}, 0, {.tag = 4}).ok());
  EXPECT_EQ(Next(queue_).tag, 4);
  EXPECT_EQ(Text(target_, 2)[1], '.');
}

}  // namespace
}  // namespace rdmareg
