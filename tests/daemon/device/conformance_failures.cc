// Refusals, and the states that they lead to.
#include <array>

#include "tests/daemon/device/conformance.h"

namespace rdmareg {
namespace {

constexpr WorkStatus kOk = WorkStatus::kOk;

class Refusal : public Conformance {
 protected:
  // A refusal proves something only on a connection that works.
  Refusal() {
    Join(requester, responder);
    local.Put(0, "attack!!");
    EXPECT_EQ(requester.Run(Write(canary)), kOk);
  }

  void ExpectRefused(const SendRequest& request) {
    EXPECT_EQ(requester.Run(request), WorkStatus::kRemoteAccess);
    EXPECT_TRUE(remote.Holds({}));
  }

  const std::vector<Sge> word = {local.At(0, 8)};
  const std::vector<Sge> canary = {local.At(100, 1)};
};

TEST_F(Refusal, AKeyOfAnotherDomain) {
  const Memory foreign(*ours, 64);
  ExpectRefused(OneSided(Opcode::kWrite, word, foreign));
  EXPECT_TRUE(foreign.Holds({}));
}

TEST_F(Refusal, ADeregisteredKey) {
  const SendRequest write = Write(word);
  EXPECT_OK(remote.region.Deregister());
  EXPECT_FALSE(remote.region);
  ExpectRefused(write);
}

TEST_F(Refusal, ALateWriteWhoseKeyMayHaveBeenReissued) {
  const SendRequest write = Write(word);
  EXPECT_OK(remote.region.Deregister());
  const Memory next(*theirs, kSize);
  ExpectRefused(write);
  EXPECT_TRUE(next.Holds({}));
}

TEST_F(Refusal, OneByteBeyondTheEnd) { ExpectRefused(Write(word, kSize - 7)); }
TEST_F(Refusal, OneByteBeforeTheStart) { ExpectRefused(Write(word, -1)); }
TEST_F(Refusal, AnAddressThatWraps) { ExpectRefused(Write(word, -remote.iova - 16)); }

TEST_F(Refusal, AWriteWithoutWriteAccess) {
  const Memory guarded(*theirs, 64, kAllAccess & ~kRemoteWrite);
  ExpectRefused(OneSided(Opcode::kWrite, word, guarded));
  EXPECT_TRUE(guarded.Holds({}));
}

TEST_F(Refusal, AReadWithoutReadAccess) {
  const Memory guarded(*theirs, 64, kAllAccess & ~kRemoteRead);
  ExpectRefused(OneSided(Opcode::kRead, word, guarded));
  EXPECT_TRUE(local.Holds({{0, "attack!!"}}));
}

TEST_F(Refusal, AnAtomicWithoutAtomicAccess) {
  const Memory guarded(*theirs, 64, kAllAccess & ~kRemoteAtomic);
  SendRequest add = OneSided(Opcode::kFetchAndAdd, word, guarded);
  add.compare_or_add = 1;
  ExpectRefused(add);
  EXPECT_TRUE(guarded.Holds({}));
}

TEST_F(Refusal, AnOperationThatTheQueuePairForbids) {
  const End sender(ours);
  const End reader_only(theirs, {.remote_access = kRemoteRead});
  Join(sender, reader_only);
  EXPECT_EQ(sender.Run(OneSided(Opcode::kRead, canary, remote)), kOk);
  const WorkStatus refusal = sender.Run(Write(word));
  EXPECT_TRUE(refusal == WorkStatus::kRemoteAccess || refusal == WorkStatus::kRemoteInvalid);
  EXPECT_TRUE(remote.Holds({}));
}

TEST_F(Refusal, ALocalKeyOfAnotherDomain) {
  const Memory foreign(*theirs, 64);
  foreign.Put(0, "secret");
  EXPECT_EQ(requester.Run(Write({foreign.At(0, 6)})), quirks.bad_source);
  EXPECT_TRUE(remote.Holds({}));
}

TEST_F(Refusal, ALocalRangeBeyondItsRegion) {
  EXPECT_EQ(requester.Run(Write({local.At(kSize - 1, 2)})), quirks.bad_source);
}

TEST_F(Refusal, AReadIntoMemoryWithoutLocalWrite) {
  const Memory guarded(*ours, 64, 0);
  remote.Put(0, "spoil");
  EXPECT_EQ(requester.Run(OneSided(Opcode::kRead, {guarded.At(0, 5)}, remote)),
            WorkStatus::kLocalProtection);
  EXPECT_TRUE(guarded.Holds({}));
}

TEST_F(Refusal, AMessageLongerThanItsReceive) {
  responder.Receive(4, {remote.At(0, 4)});
  EXPECT_NE(requester.Run({.opcode = Opcode::kSend, .local = word}), kOk);
  const WorkCompletion got = responder.Received();
  EXPECT_EQ(got.id, 4);
  EXPECT_NE(got.status, kOk);
  remote.Put(0, "####");  // What fits may have arrived.
  EXPECT_TRUE(remote.Holds({}));
}

TEST_F(Refusal, ABadKeyBreaksBothEndsUntilTheyAreConnectedAgain) {
  responder.Receive(8, {});
  std::array batch = {Write(word, kSize), Write(word)};
  batch[0].id = 1;
  batch[1].id = 2;
  batch[0].signaled = batch[1].signaled = false;
  EXPECT_OK(requester.pair->PostSend(batch).status);

  const WorkCompletion refused = requester.Sent();
  const WorkCompletion flushed = requester.Sent();
  EXPECT_EQ(refused.id, 1);
  EXPECT_EQ(refused.status, WorkStatus::kRemoteAccess);
  EXPECT_EQ(flushed.id, 2);
  EXPECT_EQ(flushed.status, WorkStatus::kFlushed);
  EXPECT_EQ(responder.Received().id, 8);
  EXPECT_EQ(requester.Run(Write(word)), WorkStatus::kFlushed);
  EXPECT_EQ(responder.Run({}), WorkStatus::kFlushed);
  EXPECT_TRUE(remote.Holds({}));
  if (!quirks.silent_responder) {
    EXPECT_EQ(set.Await(DeviceEvent::Kind::kQueuePairError).queue_pair_tag, 77);
  }

  EXPECT_TRUE(Fails(requester.pair->Connect(requester.To(responder)), Reason::kInvalid, "reset"));
  const uint32_t number = requester.pair->number();
  EXPECT_OK(requester.pair->Reset());
  EXPECT_OK(responder.pair->Reset());
  EXPECT_EQ(requester.pair->number(), number);
  Join(requester, responder);
  EXPECT_EQ(requester.Run(Write(word)), kOk);
  EXPECT_TRUE(remote.Holds({{0, "attack!!"}}));
}

TEST_F(Refusal, ToErrorFlushesAllThatWaits) {
  requester.Receive(1, {});
  requester.Post({.id = 2, .opcode = Opcode::kSend, .signaled = false});
  EXPECT_OK(requester.pair->ToError());
  EXPECT_EQ(requester.Received().status, WorkStatus::kFlushed);
  const WorkCompletion send = requester.Sent();
  EXPECT_EQ(send.id, 2);
  EXPECT_EQ(send.status, WorkStatus::kFlushed);
}

TEST_F(Refusal, ResetDropsReceives) {
  responder.Receive(1, {remote.At(0, 8)});
  EXPECT_OK(requester.pair->Reset());
  EXPECT_OK(responder.pair->Reset());
  responder.Receive(2, {remote.At(64, 8)});
  Join(requester, responder);
  EXPECT_EQ(requester.Run({.opcode = Opcode::kSend, .local = word}), kOk);
  WorkCompletion got = responder.Received();
  if (got.status == WorkStatus::kFlushed) got = responder.Received();
  EXPECT_EQ(got.id, 2);
  EXPECT_TRUE(remote.Holds({{64, "attack!!"}}));
}

TEST_F(Conformance, ADeadPeerUsesUpTheRetries) {
  Connection impatient = requester.To(responder);
  impatient.timeout = 12;
  impatient.retries = 1;
  Must(requester.pair->Connect(impatient));
  responder.pair.reset();
  EXPECT_EQ(requester.Run({}), WorkStatus::kRetryExceeded);
}

TEST_F(Conformance, AMissingReceiveUsesUpTheRnrRetries) {
  Connection impatient = requester.To(responder);
  impatient.rnr_retries = 2;
  Must(requester.pair->Connect(impatient));
  Must(responder.pair->Connect(responder.To(requester)));
  EXPECT_EQ(requester.Run({.opcode = Opcode::kSend}), WorkStatus::kRnrRetryExceeded);
}

TEST_F(Conformance, AFullQueueTakesPartOfABatch) {
  const End small(ours, {.send_depth = 4, .receive_depth = 4});
  Join(small, responder);
  // A device may round a queue's size up. No receive is posted, so no send ends.
  const Posted sends = small.pair->PostSend(std::vector(200, SendRequest{.opcode = Opcode::kSend}));
  EXPECT_TRUE(Fails(sends.status, Reason::kBusy, "send queue"));
  EXPECT_GE(sends.count, 4);
  const Posted receives = small.pair->PostReceive(std::vector<ReceiveRequest>(200));
  EXPECT_TRUE(Fails(receives.status, Reason::kBusy, "receive queue"));

  for (size_t i = 0; i < sends.count; ++i) responder.Receive(i, {});
  for (size_t i = 0; i < sends.count; ++i) EXPECT_EQ(responder.Received().id, i);
  if (!quirks.early_slots) {
    const SendRequest one_more;
    EXPECT_EQ(small.pair->PostSend({&one_more, 1}).count, 0);
  }
  for (size_t i = 0; i < sends.count; ++i) EXPECT_EQ(small.Sent().status, kOk);
  EXPECT_EQ(small.Run({}), kOk);
}

TEST_F(Conformance, MalformedRequestsAreRefusedWithoutHarm) {
  const auto post = [&](const SendRequest& bad) {
    const Posted posted = requester.pair->PostSend(std::array{SendRequest{.signaled = false}, bad});
    EXPECT_EQ(posted.count, 1);
    return posted.status;
  };
  EXPECT_TRUE(Fails(requester.pair->PostSend(std::vector<SendRequest>(1)).status, Reason::kInvalid,
                    "not connected"));
  Connection bad = requester.To(responder);
  bad.mtu = 1500;
  EXPECT_TRUE(Fails(requester.pair->Connect(bad), Reason::kInvalid, "MTU is 1500"));
  bad = requester.To(responder);
  bad.gid_index = 250;
  EXPECT_TRUE(Fails(requester.pair->Connect(bad), Reason::kInvalid, "index 250"));
  Join(requester, responder);

  EXPECT_TRUE(Fails(post(Write(std::vector(5, local.At(0, 1)))), Reason::kInvalid, "5 scatter"));
  EXPECT_TRUE(Fails(post({.opcode = Opcode::kFetchAndAdd}), Reason::kInvalid, "8 bytes"));
  EXPECT_TRUE(Fails(post(OneSided(Opcode::kFetchAndAdd, {local.At(0, 8)}, remote, 4)),
                    Reason::kInvalid, "aligned"));
  EXPECT_TRUE(Fails(post({.opcode = Opcode::kReceive}), Reason::kInvalid, "send queue"));
  EXPECT_EQ(requester.Run({}), kOk);
  EXPECT_TRUE(Fails(ours->CreateCompletionQueue(0), Reason::kInvalid, "size is 0"));
  EXPECT_TRUE(Fails(ours->CreateQueuePair({Transport::kRc, requester.sends, requester.sends, ~0U}),
                    Reason::kInvalid, "send depth"));
}

class Unreliable : public Conformance {
 protected:
  Unreliable() : Conformance(Transport::kUc) { Join(requester, responder); }
};

TEST_F(Unreliable, HasNoReadOrAtomics) {
  for (const Opcode opcode : {Opcode::kRead, Opcode::kCompareAndSwap, Opcode::kFetchAndAdd}) {
    const SendRequest request{.opcode = opcode};
    EXPECT_TRUE(Fails(requester.pair->PostSend({&request, 1}).status, Reason::kUnsupported,
                      NameOf(opcode)));
  }
}

TEST_F(Unreliable, DropsARefusedWriteAndCarriesOn) {
  local.Put(0, "attack!!");
  responder.Receive(1, {});
  EXPECT_EQ(requester.Run(Write({local.At(0, 8)}, kSize - 4)), kOk);
  EXPECT_EQ(requester.Run({.opcode = Opcode::kSend}), kOk);
  EXPECT_EQ(responder.Received().status, kOk);
  EXPECT_TRUE(remote.Holds({}));
}

TEST_F(Unreliable, DoesNotNoticeADeadPeer) {
  responder.pair.reset();
  EXPECT_EQ(requester.Run({.opcode = Opcode::kSend}), kOk);
}

}  // namespace
}  // namespace rdmareg
