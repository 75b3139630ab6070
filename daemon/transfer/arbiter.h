// Decides whose sends a NIC gets next.
//
// This is start-time fair queueing. Each tenant has a virtual time, which advances by the bytes
// that it posts divided by its weight, and the next turn goes to the tenant that is furthest
// behind. Within a tenant the clients take turns, and within a client the endpoints.
//
// A NIC shares itself among queue pairs, so that order counts only if little is queued there. While
// tenants compete, turns are therefore short, and wait for room in a window of bytes on the NIC.
// A slow or silent peer must not close the window for everybody, so bytes stop counting after a
// while, and a NIC whose speed is known is never fed more slowly than most of that speed.
#ifndef RDMAREG_DAEMON_TRANSFER_ARBITER_H_
#define RDMAREG_DAEMON_TRANSFER_ARBITER_H_

#include <chrono>
#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/numeric/int128.h"
#include "daemon/tenant/tenant.h"

namespace rdmareg {

using SteadyTime = std::chrono::steady_clock::time_point;

// A message costs a ring thread about as much time as this many bytes cost a NIC. In a tenant's
// share, a shorter one counts as this long.
inline constexpr uint64_t kLeastMessageCost = 4096;

// What an endpoint may post in one turn: messages, until their cost has reached `bytes`.
struct Grant {
  uint64_t bytes = 0;
  bool cut = false;  // A read or write that is longer than `bytes` goes in parts of that length.
};

// One for each NIC. Not thread-safe. It reads no clock, and never blocks.
class Arbiter {
  struct Member;

 public:
  // An endpoint. It must not move between Add and Remove.
  class Flow {
    friend class Arbiter;
    Member* member_ = nullptr;
    bool ready_ = false;
    uint64_t counted_ = 0;  // Its part of the window.
    SteadyTime posted_;
  };
  struct Turn {
    Flow& flow;
    Grant grant;
  };

  // `paced` says that the NIC does reach that speed, as one that is made of software does not.
  Arbiter(uint32_t speed_mbps, bool paced);

  // `client` stands for the flow's client. Both it and `tenant` outlive the flow.
  void Add(Flow& flow, Tenant& tenant, TrafficStats& client);
  void Remove(Flow& flow);
  bool empty() const { return flows_.empty(); }

  // Says whether the flow has something to post, and how many bytes the NIC still has of it.
  void Update(Flow& flow, bool ready, uint64_t on_nic);
  bool has_ready() const { return !ready_.empty(); }

  // Follow a turn with Charge and Update. If there is none, ask again after an Update, or at
  // retry_time().
  std::optional<Turn> Next(SteadyTime now);
  void Charge(Flow& flow, uint64_t bytes, uint64_t cost, SteadyTime now);
  SteadyTime retry_time() const { return retry_time_; }

 private:
  struct Share;
  // A client.
  struct Member {
    Share* share;
    TrafficStats* stats;
    size_t flows = 0;
    std::deque<Flow*> ready;  // The front one has the next turn.
  };
  // Time for which a tenant has been held back, until there is enough to be worth publishing.
  struct Wait {
    TrafficStats::Counter TrafficStats::*counter;
    std::chrono::nanoseconds unpublished{};
  };
  // A tenant.
  struct Share {
    Tenant* tenant;
    std::map<TrafficStats*, Member> members;
    std::deque<Member*> ready;
    absl::int128 virtual_time = 0;
    uint64_t counted = 0;
    uint64_t limit = kUnlimited;  // That for which `not_before` was worked out.
    SteadyTime not_before;
    Wait for_limit{&TrafficStats::limited_nanoseconds};
    Wait for_others{&TrafficStats::yielded_nanoseconds};
    Wait* waiting = nullptr;  // Which of them, since the last call to Next.
  };

  static bool OverLimit(Share& share, SteadyTime now);
  static void AddWait(Share& share, std::chrono::nanoseconds time);
  bool HasRoom(const Share& share, SteadyTime now);
  Grant GrantFor(const Share& share) const;
  void Count(Flow& flow, uint64_t bytes);

  const uint64_t window_;
  const uint64_t least_rate_;  // In bytes a second, or 0.

  absl::flat_hash_set<Flow*> flows_;
  std::map<Tenant*, Share> shares_;
  std::vector<Share*> ready_;
  absl::int128 virtual_time_ = 0;  // The furthest that has had a turn.
  uint64_t counted_ = 0;
  const Share* last_poster_ = nullptr;
  bool contended_ = false;
  SteadyTime contended_until_;
  SteadyTime paced_until_;  // When the NIC, at the least rate, will have sent what it was given.
  SteadyTime last_write_off_;
  SteadyTime last_call_;
  SteadyTime retry_time_;
};

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_TRANSFER_ARBITER_H_
