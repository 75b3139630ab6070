// What RC does with PSNs when one side or both start again. Endpoints rely on all of it.
#include "tests/daemon/device/conformance.h"

namespace rdmareg {
namespace {

constexpr WorkStatus kOk = WorkStatus::kOk;

class Reconnection : public Conformance {
 protected:
  Reconnection() {
    Join(requester, responder);
    local.Put(0, "firstsecond");
  }

  // Starts `end` again, `skip` packets after its first PSN, and soon gives up on a silent peer.
  static void Restart(const End& end, const End& peer, uint32_t skip = 0) {
    Connection connection = end.To(peer);
    connection.local_psn = (connection.local_psn + skip) & kPsnMask;
    connection.timeout = 16;
    connection.retries = 2;
    Must(end.pair->Reset());
    Must(end.pair->Connect(connection));
  }

  uint32_t PacketsReceived() const {
    const uint32_t first_psn = responder.To(requester).remote_psn;
    return (Must(responder.pair->Query()).expected_psn - first_psn) & kPsnMask;
  }

  const uint32_t mtu = requester.To(responder).mtu;
  const std::vector<Sge> first = {local.At(0, 5)};
  const std::vector<Sge> second = {local.At(5, 6)};
};

TEST_F(Reconnection, AMessageUsesOnePsnForEachPacketAndTheCountOutlastsAnError) {
  EXPECT_EQ(requester.Run({}), kOk);
  EXPECT_EQ(requester.Run(Write({local.At(0, mtu)})), kOk);
  EXPECT_EQ(requester.Run(OneSided(Opcode::kRead, {local.At(0, 3 * mtu + 1)}, remote)), kOk);
  EXPECT_EQ(requester.Run(Write({local.At(0, mtu + 1)})), kOk);
  EXPECT_FALSE(Must(responder.pair->Query()).in_error);
  EXPECT_OK(responder.pair->ToError());
  EXPECT_TRUE(Must(responder.pair->Query()).in_error);
  EXPECT_EQ(PacketsReceived(), 1 + 1 + 4 + 2);
}

TEST_F(Reconnection, ADuplicateWriteSucceedsAndWritesNothing) {
  EXPECT_EQ(requester.Run(Write(first)), kOk);
  Restart(requester, responder);
  EXPECT_EQ(requester.Run(Write(second)), kOk);
  EXPECT_TRUE(remote.Holds({{0, "first"}}));
}

TEST_F(Reconnection, ADuplicateSendSucceedsAndUsesNoReceive) {
  EXPECT_EQ(requester.Run({}), kOk);
  responder.Receive(1, {remote.At(0, 8)});
  Restart(requester, responder);
  EXPECT_EQ(requester.Run({.opcode = Opcode::kSend, .local = first}), kOk);
  EXPECT_EQ(requester.Run({.opcode = Opcode::kSend, .local = second}), kOk);
  EXPECT_EQ(responder.Received().length, 6);
  EXPECT_TRUE(remote.Holds({{0, "second"}}));
}

TEST_F(Reconnection, ADuplicateAtomicGetsTheOldResultAndChangesNothing) {
  const std::vector<Sge> word = {local.At(64, 8)};
  SendRequest add = OneSided(Opcode::kFetchAndAdd, word, remote);
  add.compare_or_add = 0x0101010101010101;
  remote.Put(0, "aaaaaaaa");
  EXPECT_EQ(requester.Run(add), kOk);
  local.Put(64, "########");
  Restart(requester, responder);
  EXPECT_EQ(requester.Run(add), kOk);
  EXPECT_TRUE(local.Holds({{0, "firstsecond"}, {64, "aaaaaaaa"}}));
  EXPECT_TRUE(remote.Holds({{0, "bbbbbbbb"}}));
}

TEST_F(Reconnection, ADuplicateReadIsCarriedOutAgain) {
  const SendRequest read = OneSided(Opcode::kRead, first, remote);
  EXPECT_EQ(requester.Run(read), kOk);
  remote.Put(0, "newer");
  Restart(requester, responder);
  EXPECT_EQ(requester.Run(read), kOk);
  EXPECT_TRUE(local.Holds({{0, "newersecond"}}));
}

TEST_F(Reconnection, ARequestAheadOfTheExpectedPsnIsNeverCarriedOut) {
  Restart(requester, responder, /*skip=*/3);
  EXPECT_EQ(requester.Run(Write(first)), WorkStatus::kRetryExceeded);
  EXPECT_TRUE(remote.Holds({}));
}

TEST_F(Reconnection, EmptyWritesCatchUpWithAPeerWhetherOrNotItHasStartedAgain) {
  uint32_t packets = 0;
  for (const bool both : {false, true, false}) {
    EXPECT_EQ(requester.Run(Write(first)), kOk);
    ++packets;
    Restart(requester, responder);
    if (both) Restart(responder, requester);
    std::vector<SendRequest> padding(packets, {.signaled = false});
    padding.back().signaled = true;
    EXPECT_OK(requester.pair->PostSend(padding).status);
    EXPECT_EQ(requester.Sent().status, kOk);
    EXPECT_EQ(requester.Run(Write(second)), kOk);
    EXPECT_EQ(PacketsReceived(), ++packets);
    EXPECT_TRUE(remote.Holds({{0, "second"}}));
    remote.Put(0, "######");
  }
}

TEST_F(Reconnection, AResponderResumesAtTheExpectedPsnUnnoticed) {
  EXPECT_EQ(requester.Run(Write(first)), kOk);
  EXPECT_OK(responder.pair->ToError());
  Connection resumed = responder.To(requester);
  resumed.remote_psn = Must(responder.pair->Query()).expected_psn;
  EXPECT_OK(responder.pair->Reset());
  EXPECT_OK(responder.pair->Connect(resumed));
  EXPECT_EQ(requester.Run(Write(second, 8)), kOk);
  EXPECT_TRUE(remote.Holds({{0, "first"}, {8, "second"}}));
}

TEST_F(Reconnection, ARecreatedQueuePairHasANewNumberAndWorks) {
  const uint32_t number = requester.pair->number();
  EXPECT_OK(requester.pair->Recreate());
  EXPECT_NE(requester.pair->number(), number);
  EXPECT_OK(responder.pair->Reset());
  Join(requester, responder);
  EXPECT_EQ(requester.Run(Write(first)), kOk);
  EXPECT_TRUE(remote.Holds({{0, "first"}}));
}

}  // namespace
}  // namespace rdmareg
