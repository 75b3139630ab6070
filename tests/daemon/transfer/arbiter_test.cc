// The arbiter, against a simulated clock and a NIC that serves its queue pairs in turn, packet by
// packet, as hardware does. Left alone, such a NIC gives a tenant a share for each queue pair.
#include "daemon/transfer/arbiter.h"

#include <gtest/gtest.h>

#include <deque>
#include <list>

namespace rdmareg {
namespace {

using std::chrono::milliseconds;

constexpr uint64_t kPacket = 4096;
constexpr uint64_t kGiB = 1 << 30;
constexpr uint32_t kMbps = 100'000;
constexpr uint64_t kLineRate = uint64_t{kMbps} * 1'000'000 / 8;

struct Job {
  explicit Job(TenantPolicy policy = {}) : tenant("job", std::move(policy), nullptr) {}

  Tenant tenant;
  uint64_t delivered = 0;
};

// An endpoint, with a client of its own, that has `messages` left to post.
struct Sender : Arbiter::Flow {
  Job* job;
  uint64_t message_bytes;
  uint64_t messages;
  bool cuttable = true;
  uint64_t slowness = 1;  // Its peer takes a packet at one in so many of its chances.
  TrafficStats client;

  uint64_t cut_at = 0;
  std::deque<uint64_t> queued;
  uint64_t on_nic = 0;
  uint64_t sent = 0;  // Of the first in `queued`.
  uint64_t next_slot = 0;
};

class ArbiterTest : public testing::Test {
 protected:
  Sender& Add(Job& job, uint64_t message_bytes, uint64_t messages = UINT64_MAX) {
    Sender& sender = senders.emplace_back();
    sender.job = &job;
    sender.message_bytes = message_bytes;
    sender.messages = messages;
    arbiter->Add(sender, job.tenant, sender.client);
    Update(sender);
    return sender;
  }

  // Runs once to settle and once to count, and returns the part of the line that was used.
  double Measure(milliseconds time = milliseconds(50)) {
    Run(time);
    for (Sender& sender : senders) sender.job->delivered = 0;
    total = 0;
    Run(time);
    return static_cast<double>(total) / kLineRate / std::chrono::duration<double>(time).count();
  }
  double ShareOf(const Job& job) const {
    return static_cast<double>(job.delivered) / static_cast<double>(total);
  }

  void Run(std::chrono::nanoseconds time) {
    for (const SteadyTime end = now + time; now < end; now += TimeToSend(kPacket, kLineRate)) {
      if (const std::optional<Arbiter::Turn> turn = arbiter->Next(now)) {
        Post(static_cast<Sender&>(turn->flow), turn->grant);
      }
      SendPacket();
    }
  }

  void Update(Sender& sender) {
    arbiter->Update(sender, sender.messages > 0 && sender.queued.size() < 256, sender.on_nic);
  }

  void Post(Sender& sender, Grant grant) {
    uint64_t bytes = 0;
    uint64_t cost = 0;
    while (cost < grant.bytes && sender.messages > 0) {
      uint64_t length = sender.message_bytes - sender.cut_at;
      if (grant.cut && sender.cuttable) length = std::min(length, grant.bytes);
      sender.cut_at = (sender.cut_at + length) % sender.message_bytes;
      if (sender.cut_at == 0) --sender.messages;
      sender.queued.push_back(length);
      bytes += length;
      cost += std::max(length, kLeastMessageCost);
    }
    sender.on_nic += bytes;
    arbiter->Charge(sender, bytes, cost, now);
    Update(sender);
  }

  void SendPacket() {
    ++slot;
    for (size_t tried = 0; tried < senders.size(); ++tried) {
      senders.splice(senders.end(), senders, senders.begin());
      Sender& sender = senders.back();
      if (sender.queued.empty() || slot < sender.next_slot) continue;
      sender.next_slot = slot + sender.slowness;
      const uint64_t bytes = std::min(kPacket, sender.queued.front() - sender.sent);
      sender.job->delivered += bytes;
      total += bytes;
      if ((sender.sent += bytes) < sender.queued.front()) return;
      sender.on_nic -= std::exchange(sender.sent, 0);
      sender.queued.pop_front();
      return Update(sender);
    }
  }

  Job red;
  Job blue;
  std::optional<Arbiter> arbiter{std::in_place, kMbps, /*paced=*/true};
  std::list<Sender> senders;
  SteadyTime now{std::chrono::hours(1)};
  uint64_t slot = 0;
  uint64_t total = 0;
};

TEST_F(ArbiterTest, SixteenClientsGetNoMoreThanOne) {
  Add(red, 1 << 20);
  for (int i = 0; i < 16; ++i) Add(blue, 1 << 20);
  EXPECT_GT(Measure(), 0.99);
  EXPECT_NEAR(ShareOf(red), 0.5, 0.01);
}

TEST_F(ArbiterTest, SharesFollowWeightsWhateverTheMessageSizes) {
  red.tenant.SetPolicy({.weight = 9});
  Add(red, 4096);
  for (int i = 0; i < 4; ++i) Add(blue, kGiB);
  EXPECT_GT(Measure(), 0.99);
  EXPECT_NEAR(ShareOf(red), 0.9, 0.01);
  EXPECT_GT(blue.tenant.stats().yielded_nanoseconds, 3 * red.tenant.stats().yielded_nanoseconds);

  blue.tenant.SetPolicy({.weight = 27});
  Measure();
  EXPECT_NEAR(ShareOf(red), 0.25, 0.01);
}

TEST_F(ArbiterTest, SendsAreChargedInFull) {
  Add(red, 1 << 20);
  for (int i = 0; i < 4; ++i) Add(blue, 4 << 20).cuttable = false;
  EXPECT_GT(Measure(), 0.95);
  EXPECT_NEAR(ShareOf(red), 0.5, 0.02);
}

TEST_F(ArbiterTest, ClientsOfOneTenantTakeTurnsWhateverTheirEndpoints) {
  TrafficStats greedy;
  std::list<Arbiter::Flow> flows(9);
  for (Arbiter::Flow& flow : flows) {
    arbiter->Add(flow, red.tenant, greedy);
    arbiter->Update(flow, /*ready=*/true, 0);
  }
  const Sender& modest = Add(red, 1);
  int turns = 0;
  for (int i = 0; i < 100; ++i) turns += &arbiter->Next(now)->flow == &modest ? 1 : 0;
  EXPECT_EQ(turns, 50);
}

TEST_F(ArbiterTest, ATenantThatIsAloneIsNeitherCutNorHeldBack) {
  const Sender& sender = Add(red, kGiB, 3);
  Run(std::chrono::microseconds(1));
  EXPECT_EQ(sender.queued, std::deque<uint64_t>(3, kGiB));
}

TEST_F(ArbiterTest, AnIdleTenantsShareGoesToTheOthersAndIsNotSavedUp) {
  Add(red, kGiB);
  Sender& idle = Add(blue, kGiB, 0);
  EXPECT_GT(Measure(), 0.99);
  idle.messages = UINT64_MAX;
  Update(idle);
  Measure(milliseconds(30));
  EXPECT_NEAR(ShareOf(blue), 0.5, 0.01);
}

TEST_F(ArbiterTest, ASmallOperationHasTheNextTurnAndLittleAheadOfIt) {
  for (int i = 0; i < 16; ++i) Add(red, kGiB);
  Sender& small = Add(blue, 8, 1);
  Run(milliseconds(30));
  for (int i = 0; i < 20; ++i) {
    Run(std::chrono::microseconds(333));
    uint64_t ahead = 0;
    for (const Sender& sender : senders) ahead += sender.on_nic;
    EXPECT_LT(ahead, 1 << 20);
    small.messages = 1;
    Update(small);
    Run(std::chrono::nanoseconds(1));
    EXPECT_EQ(small.messages, 0);
  }
}

TEST_F(ArbiterTest, ALimitHoldsAndLeavesTheRestToOthers) {
  red.tenant.SetPolicy({.bandwidth = kLineRate / 10});
  for (int i = 0; i < 4; ++i) Add(red, kGiB);
  EXPECT_NEAR(Measure(), 0.1, 0.001);
  EXPECT_GT(red.tenant.stats().limited_nanoseconds, 80'000'000);
  EXPECT_EQ(red.tenant.stats().yielded_nanoseconds, 0);
  Add(blue, kGiB);
  EXPECT_GT(Measure(), 0.99);
  EXPECT_NEAR(ShareOf(red), 0.1, 0.002);

  red.tenant.SetPolicy({});
  Measure();
  EXPECT_NEAR(ShareOf(red), 0.5, 0.01);
}

TEST_F(ArbiterTest, ALimitIsForAllNicsAndIsNotShedByLeaving) {
  red.tenant.SetPolicy({.bandwidth = 1 << 20});
  Add(red, 4 << 20, 1).cuttable = false;
  Run(milliseconds(1));

  Arbiter other(kMbps, /*paced=*/true);
  Arbiter::Flow flow;
  TrafficStats client;
  other.Add(flow, red.tenant, client);
  other.Update(flow, /*ready=*/true, 0);
  EXPECT_FALSE(other.Next(now + milliseconds(3900)));
  EXPECT_TRUE(other.Next(now + milliseconds(4000)));
}

TEST_F(ArbiterTest, ASlowPeerCostsOthersAtMostAThirdOfTheLine) {
  Add(red, kGiB).slowness = 100;
  Add(blue, kGiB);
  EXPECT_GT(Measure(), 0.66);
}

TEST_F(ArbiterTest, SilentPeersCostOthersNothingForLongEvenIfTheSpeedIsUnknown) {
  arbiter.emplace(kMbps, /*paced=*/false);
  Add(red, kGiB).next_slot = UINT64_MAX;
  Add(red, kGiB);
  Add(blue, kGiB);
  EXPECT_GT(Measure(milliseconds(200)), 0.99);
  EXPECT_NEAR(ShareOf(red), 0.5, 0.01);
}

}  // namespace
}  // namespace rdmareg
