// Operations that succeed, and how they complete.
#include <array>
#include <cstring>

#include "tests/daemon/device/conformance.h"

namespace rdmareg {
namespace {

constexpr WorkStatus kOk = WorkStatus::kOk;

std::string Word(uint64_t value) { return {reinterpret_cast<const char*>(&value), sizeof(value)}; }

class BothTransports : public Conformance, public testing::WithParamInterface<Transport> {
 protected:
  BothTransports() : Conformance(GetParam()) { Join(requester, responder); }

  // On UC a completion does not show arrival, but a later message does.
  void AwaitArrival() {
    responder.Receive(99, {});
    EXPECT_EQ(requester.Run({.opcode = Opcode::kSend}), kOk);
    EXPECT_EQ(responder.Received().id, 99);
  }
};

INSTANTIATE_TEST_SUITE_P(, BothTransports, testing::Values(Transport::kRc, Transport::kUc),
                         [](const auto& test) { return NameOf(test.param); });

TEST_P(BothTransports, WriteLandsOnItsBytesAndNoOthers) {
  const std::string text = Pattern(20'001);
  local.Put(3, text);
  const std::vector from = {local.At(3, text.size())};
  SendRequest write = Write(from, 4093);
  write.id = 0x1234'5678'9abc'def0;
  requester.Post(write);

  const WorkCompletion done = requester.Sent();
  EXPECT_EQ(done.status, kOk);
  EXPECT_EQ(done.id, write.id);
  EXPECT_EQ(done.opcode, Opcode::kWrite);
  EXPECT_EQ(done.queue_pair, requester.pair->number());
  AwaitArrival();
  EXPECT_TRUE(remote.Holds({{4093, text}}));
}

TEST_P(BothTransports, WriteWithImmediateUsesAReceiveButNotItsMemory) {
  local.Put(0, "firstsecond");
  responder.Receive(5, {remote.At(100, 100)});
  const std::vector from = {local.At(5, 6), local.At(0, 5)};
  SendRequest write = OneSided(Opcode::kWriteWithImmediate, from, remote, kSize - 11);
  write.immediate = 0x01020304;
  requester.Post(write);

  EXPECT_EQ(requester.Sent().opcode, Opcode::kWrite);
  const WorkCompletion got = responder.Received();
  EXPECT_EQ(got.status, kOk);
  EXPECT_EQ(got.id, 5);
  EXPECT_EQ(got.opcode, Opcode::kReceiveWrite);
  EXPECT_TRUE(got.has_immediate);
  EXPECT_EQ(got.immediate, 0x01020304);
  EXPECT_EQ(got.length, 11);
  EXPECT_TRUE(remote.Holds({{kSize - 11, "secondfirst"}}));
}

TEST_P(BothTransports, SendGathersAndReceiveScatters) {
  const std::string text = Pattern(9000);
  local.Put(0, text.substr(0, 10));
  local.Put(1000, text.substr(10));
  responder.Receive(1, {remote.At(50'000, 5000), remote.At(7, 1), remote.At(100, 8000)});
  const std::vector from = {local.At(0, 10), local.At(1000, 8990)};
  EXPECT_EQ(requester.Run({.opcode = Opcode::kSend, .local = from, .immediate = 9}), kOk);

  const WorkCompletion got = responder.Received();
  EXPECT_EQ(got.opcode, Opcode::kReceive);
  EXPECT_EQ(got.length, 9000);
  EXPECT_EQ(got.queue_pair, responder.pair->number());
  EXPECT_FALSE(got.has_immediate);
  EXPECT_TRUE(remote.Holds(
      {{50'000, text.substr(0, 5000)}, {7, text.substr(5000, 1)}, {100, text.substr(5001)}}));
}

TEST_P(BothTransports, SendWithImmediateCarriesBoth) {
  local.Put(0, "hello");
  responder.Receive(1, {remote.At(8, 64)});
  const std::vector from = {local.At(0, 5)};
  requester.Post({.opcode = Opcode::kSendWithImmediate, .local = from, .immediate = 0xfeedf00d});

  EXPECT_EQ(requester.Sent().opcode, Opcode::kSend);
  const WorkCompletion got = responder.Received();
  EXPECT_TRUE(got.has_immediate);
  EXPECT_EQ(got.immediate, 0xfeedf00d);
  EXPECT_TRUE(remote.Holds({{8, "hello"}}));
}

TEST_P(BothTransports, EmptyOperationsNeedNoKey) {
  responder.Receive(1, {});
  EXPECT_EQ(requester.Run({.opcode = Opcode::kWrite}), kOk);
  EXPECT_EQ(requester.Run({.opcode = Opcode::kWriteWithImmediate, .immediate = 3}), kOk);
  const WorkCompletion got = responder.Received();
  EXPECT_EQ(got.immediate, 3);
  EXPECT_EQ(got.length, 0);
}

TEST_P(BothTransports, ALongBatchKeepsItsOrderAndCompletesOnlyWhereSignaled) {
  constexpr size_t kCount = 100;
  const std::string text = Pattern(kCount);
  local.Put(0, text);
  std::vector<std::vector<Sge>> ranges(kCount);
  std::vector<SendRequest> batch;
  for (size_t i = 0; i < kCount; ++i) {
    // Each write spoils the byte after its own, which the next one puts right.
    local.Put(1000 + 2 * i, {text[i], '!'});
    ranges[i] = {local.At(1000 + 2 * i, 2)};
    batch.push_back(Write(ranges[i], i));
    batch.back().id = i;
    batch.back().signaled = i % 50 == 49;
  }
  const Posted posted = requester.pair->PostSend(batch);
  EXPECT_OK(posted.status);
  EXPECT_EQ(posted.count, kCount);
  EXPECT_EQ(requester.Sent().id, 49);
  EXPECT_EQ(requester.Sent().id, 99);
  AwaitArrival();
  EXPECT_TRUE(remote.Holds({{0, text + "!"}}));
}

TEST_P(BothTransports, OnlyASolicitedMessageWakesAQueueArmedForThose) {
  responder.Receive(1, {});
  responder.Receive(2, {});
  EXPECT_OK(responder.receives->Arm(/*solicited_only=*/true));
  EXPECT_EQ(requester.Run({.opcode = Opcode::kSend}), kOk);
  EXPECT_EQ(responder.Received().id, 1);
  EXPECT_FALSE(IsReadable(responder.receives->fd()));

  EXPECT_EQ(requester.Run({.opcode = Opcode::kSend, .solicited = true}), kOk);
  EXPECT_TRUE(BecomesReadable(responder.receives->fd()));
}

class Connected : public Conformance {
 protected:
  Connected() { Join(requester, responder); }
};

TEST_F(Connected, ReadScattersThePeersBytes) {
  const std::string text = Pattern(10'000);
  remote.Put(77, text);
  const std::vector into = {local.At(20'000, 4097), local.At(1, 5903)};
  requester.Post(OneSided(Opcode::kRead, into, remote, 77));

  const WorkCompletion done = requester.Sent();
  EXPECT_EQ(done.status, kOk);
  EXPECT_EQ(done.opcode, Opcode::kRead);
  EXPECT_TRUE(local.Holds({{20'000, text.substr(0, 4097)}, {1, text.substr(4097)}}));
  EXPECT_EQ(requester.Run({.opcode = Opcode::kRead}), kOk);
}

TEST_F(Connected, AFencedWriteSendsWhatAnEarlierReadFetched) {
  const std::string text = Pattern(30'000);
  remote.Put(0, text);
  const std::vector range = {local.At(0, text.size())};
  std::array batch = {OneSided(Opcode::kRead, range, remote), Write(range, 100'000)};
  batch[0].signaled = false;
  batch[1].fence = true;
  EXPECT_OK(requester.pair->PostSend(batch).status);
  EXPECT_EQ(requester.Sent().status, kOk);
  EXPECT_TRUE(remote.Holds({{0, text}, {100'000, text}}));
}

TEST_F(Connected, AtomicsReturnTheOldValue) {
  if (!device->caps().atomics) GTEST_SKIP() << device->name() << " has no atomics";
  remote.Put(16, Word(40));
  const std::vector into = {local.At(8, 8)};
  const auto run = [&](Opcode opcode, uint64_t operand, uint64_t swap) {
    SendRequest request = OneSided(opcode, into, remote, 16);
    request.compare_or_add = operand;
    request.swap = swap;
    requester.Post(request);
    EXPECT_EQ(requester.Sent().opcode, opcode);
  };

  run(Opcode::kFetchAndAdd, 2, 0);
  EXPECT_TRUE(local.Holds({{8, Word(40)}}));
  run(Opcode::kCompareAndSwap, 41, 7);
  EXPECT_TRUE(local.Holds({{8, Word(42)}}));
  EXPECT_TRUE(remote.Holds({{16, Word(42)}}));
  run(Opcode::kCompareAndSwap, 42, uint64_t{1} << 40);
  EXPECT_TRUE(remote.Holds({{16, Word(uint64_t{1} << 40)}}));
}

TEST_F(Connected, ASendWaitsForItsReceiveAndHoldsUpWhatFollows) {
  local.Put(0, "late");
  const std::vector from = {local.At(0, 4)};
  requester.Post({.id = 1, .opcode = Opcode::kSend, .local = from});
  requester.Post(Write(from, 100));
  EXPECT_TRUE(remote.Holds({}));

  responder.Receive(1, {remote.At(0, 4)});
  EXPECT_EQ(requester.Sent().id, 1);
  EXPECT_EQ(requester.Sent().status, kOk);
  EXPECT_TRUE(remote.Holds({{0, "late"}, {100, "late"}}));
}

TEST_F(Connected, AnArmedQueueWakesOnceForTheNextCompletion) {
  CompletionQueue& queue = *requester.sends;
  EXPECT_EQ(requester.Run({}), kOk);
  EXPECT_OK(queue.Arm(/*solicited_only=*/false));
  EXPECT_FALSE(IsReadable(queue.fd()));
  queue.Acknowledge();

  EXPECT_EQ(requester.Run({}), kOk);
  EXPECT_TRUE(BecomesReadable(queue.fd()));
  queue.Acknowledge();
  EXPECT_EQ(requester.Run({}), kOk);
  EXPECT_FALSE(IsReadable(queue.fd()));
}

TEST_F(Connected, QueuePairsShareACompletionQueue) {
  const End second(ours, {.send_completions = requester.sends});
  const End peer(theirs);
  Join(second, peer);
  second.Post({});
  EXPECT_EQ(requester.Sent().queue_pair, second.pair->number());
  requester.Post({});
  EXPECT_EQ(requester.Sent().queue_pair, requester.pair->number());
}

TEST_F(Conformance, ARequestWaitsForAPeerThatConnectsLate) {
  Must(requester.pair->Connect(requester.To(responder)));
  local.Put(0, "early");
  requester.Post(Write({local.At(0, 5)}));
  Must(responder.pair->Connect(responder.To(requester)));
  EXPECT_EQ(requester.Sent().status, kOk);
  EXPECT_TRUE(remote.Holds({{0, "early"}}));
}

TEST_F(Conformance, AQueuePairTalksToItself) {
  Must(requester.pair->Connect(requester.To(requester)));
  local.Put(0, "echo");
  requester.Receive(1, {local.At(100, 4)});
  const std::vector from = {local.At(0, 4)};
  EXPECT_EQ(requester.Run({.opcode = Opcode::kSend, .local = from}), kOk);
  EXPECT_EQ(requester.Received().length, 4);
  EXPECT_TRUE(local.Holds({{0, "echo"}, {100, "echo"}}));
  EXPECT_NE(requester.Run(Write(from)), kOk);
}

}  // namespace
}  // namespace rdmareg
