#include "client/peer/rails.h"

#include <algorithm>
#include <bitset>
#include <utility>
#include <vector>

#include "base/printable.h"
#include "client/peer/peer.h"

namespace rdmareg::client::peer {
namespace {

using State = Rail::State;
using std::chrono::milliseconds;

// With more pairs than this, a pair is left out while each of its ports has another rail. Eight
// NICs on each side then take 8 endpoints for a peer instead of 64, and move as much.
constexpr size_t kMaxPairsAllUsed = 4;

bool Same(const Host& one, const Host& other) {
  return one.epoch == other.epoch && one.ports == other.ports;
}

int ActiveIndex(const Host& host, const Port& port) {
  const auto found = std::ranges::find_if(
      host.ports, [&](const Port& known) { return known.Is(port) && known.active; });
  return found == host.ports.end() ? -1 : static_cast<int>(found - host.ports.begin());
}

// A pair that has never worked is most likely not cabled, and each try costs both daemons some
// work.
milliseconds Pause(const Rail& rail) {
  if (rail.strikes == 0) return milliseconds(rail.state == State::kUp ? 0 : 100);
  const bool hopeful = rail.has_worked || IsRefusal(rail.failure);
  return milliseconds(hopeful ? 250 : 4000) * (1 << std::min(rail.strikes - 1, hopeful ? 3U : 4U));
}

Status OfPeer(const Status& status) {
  if (status.ok()) return {};
  return {status.reason(), "on the peer's host, " + status.message()};
}

// The endpoints of a daemon that has gone are no evidence against a path.
bool IsStrike(const Status& setup) {
  return !IsTransient(setup) && setup.reason() != Reason::kStale;
}

}  // namespace

size_t Rails::Count(State state) const { return std::ranges::count(rails_, state, &Rail::state); }

bool Rails::Promising() const {
  return std::ranges::any_of(rails_, [](const Rail& rail) {
    const bool tried = rail.state != State::kDown || !rail.failure.ok();
    return tried && rail.state != State::kUp && rail.strikes == 0 && rail.local_index >= 0;
  });
}

Status Rails::CheckFallback() const {
  RDMAREG_TRY(service_.host().status);
  RDMAREG_TRY(OfPeer(peer_.host().status));
  if (Promising()) return client::Fail(Reason::kPeer, "the rails have not come up in time");
  for (const Rail& rail : rails_) {
    if (rail.state != State::kUp && rail.strikes > 0 && IsRefusal(rail.failure))
      return rail.failure;
  }
  if (peer_.options().tcp && peer_.host().tcp) return {};
  return client::Fail(Reason::kPeer, "there is no RDMA path to %s (%s), and %s forbids TCP",
                      peer_.address().c_str(), Explain().c_str(),
                      peer_.options().tcp ? "the peer" : "this side");
}

std::string Rails::Explain() const {
  const auto failed =
      std::ranges::find_if(rails_, [](const Rail& rail) { return !rail.failure.ok(); });
  if (failed != rails_.end()) return failed->local.device + ": " + failed->failure.message();
  return Count(State::kUp) > 0 ? "no rail's NICs can register the memory"
                               : "the two hosts have no active ports of the same kind";
}

void Rails::Update() {
  if (!peer_.connected()) return;
  const Host& local = service_.host();
  const Host& remote = peer_.host();
  Status daemons = local.status;
  daemons.Update(OfPeer(remote.status));
  if (!Same(local, local_) || !Same(remote, remote_)) Pair(local, remote);
  for (Rail& rail : rails_) {
    Status status = daemons;
    if (rail.state == State::kUp) status.Update(service_.CheckEndpoint(*rail.endpoint, rail.local));
    if (status.ok() && rail.local_index < 0) {
      status = client::Fail(Reason::kDevice, "the NIC at one end has gone, or its port is down");
    }
    if (!status.ok()) Fail(rail, status, status.reason() == Reason::kDevice);
  }
  if (daemons.ok()) OpenDue();
}

// Ports in the same place on both hosts come first, because that is how clusters are cabled.
void Rails::Pair(const Host& local, const Host& remote) {
  local_ = local;
  remote_ = remote;
  for (size_t shift = 0; shift < remote.ports.size(); ++shift) {
    for (size_t i = 0; i < local.ports.size(); ++i) {
      const Port& ours = local.ports[i];
      const Port& theirs = remote.ports[(i + shift) % remote.ports.size()];
      if (ours.ethernet != theirs.ethernet || std::ranges::any_of(rails_, [&](const Rail& rail) {
            return rail.local.Is(ours) && rail.remote.Is(theirs);
          })) {
        continue;
      }
      for (uint32_t lane = 0; lane < lanes_ && rails_.size() < kMaxRails; ++lane) {
        rails_.push_back({ours, theirs, lane, InternDevice(ours.device)});
      }
    }
  }
  for (Rail& rail : rails_) {
    const bool was_active = rail.local_index >= 0;
    rail.local_index = ActiveIndex(local, rail.local);
    rail.remote_index = ActiveIndex(remote, rail.remote);
    if (rail.local_index < 0 || rail.remote_index < 0) {
      rail.local_index = rail.remote_index = -1;
    } else if (!was_active) {
      rail.local = local.ports[rail.local_index];
      rail.remote = remote.ports[rail.remote_index];
      rail.strikes = 0;
      rail.retry_at = {};
    }
  }
}

void Rails::OpenDue() {
  struct Covered {
    std::bitset<kMaxPorts> local;
    std::bitset<kMaxPorts> remote;
  };
  std::vector<Covered> lanes(lanes_);
  const auto cover = [&](const Rail& rail) {
    lanes[rail.lane].local.set(rail.local_index);
    lanes[rail.lane].remote.set(rail.remote_index);
  };
  bool any_failed = false;
  for (const Rail& rail : rails_) {
    if (rail.local_index < 0) continue;
    any_failed |= rail.strikes > 0;
    if (rail.state == State::kUp || (rail.state != State::kDown && rail.strikes == 0)) cover(rail);
  }
  // When the likely pairs fail, trying the others one after another would take too long.
  const bool all =
      rails_.size() <= kMaxPairsAllUsed * lanes_ || (any_failed && Count(State::kUp) == 0);
  const Deadline now = Clock::now();
  for (Rail& rail : rails_) {
    if (rail.state != State::kDown || rail.local_index < 0 || now < rail.retry_at) continue;
    const Covered& covered = lanes[rail.lane];
    const bool again = rail.has_worked || (rail.strikes == 0 && !rail.failure.ok());
    if (all || again || rail.wanted || !covered.local[rail.local_index] ||
        !covered.remote[rail.remote_index]) {
      Open(rail);
      if (rail.strikes == 0) cover(rail);
    }
  }
}

// A rail has one job at a time. If it fails meanwhile, it is closed when the job is over.
void Rails::RunJob(Rail& rail, std::function<Status()> step, bool urgent) {
  rail.busy = true;
  service_.Run(
      [this, &rail, step = std::move(step), urgent, peer = peer_.shared_from_this()] {
        const Status status = rail.state == State::kClosing && !urgent ? Status() : step();
        rail.busy = false;
        if (!status.ok()) Fail(rail, status, IsStrike(status));
        Retire(rail);
        peer->Advance();
      },
      urgent);
}

void Rails::Open(Rail& rail) {
  rail.state = State::kOpening;
  rail.id = peer_.NewId();
  RunJob(rail, [this, &rail]() -> Status {
    RDMAREG_ASSIGN(
        rail.endpoint,
        service_.OpenEndpoint(Port(rail.local), "to " + peer_.address().substr(0, 100),
                              [this, &rail](const auto& done) { OnCompletion(rail, done); }));
    RDMAREG_ASSIGN(const rdmareg_address address, rail.endpoint->Address());
    if (rail.state != State::kOpening) return {};
    peer_.Send(OpenRail{rail.id, rail.remote.device, rail.remote.number, address});
    rail.peer_has_end = true;
    return {};
  });
}

Rail* Rails::Find(uint64_t id) {
  const auto found = std::ranges::find(rails_, id, &Rail::id);
  return found != rails_.end() && found->peer_has_end ? &*found : nullptr;
}

Status Rails::On(const RailOpened& opened) {
  Rail* const rail = Find(opened.rail);
  if (rail != nullptr && rail->state == State::kClosing) return {};
  if (rail == nullptr || rail->state != State::kOpening || rail->busy) {
    return Violation("opened a rail that was not asked for");
  }
  rail->peer_epoch = opened.address.epoch;
  RunJob(*rail, [this, rail, address = opened.address]() -> Status {
    RDMAREG_TRY(service_.Unlocked([&] { return rail->endpoint->Connect(address); }));
    const auto probe = [](size_t, OperationBuilder& builder) {
      return builder.Begin({.opcode = RDMAREG_OP_WRITE});
    };
    return rail->endpoint->Post(1, Endpoint::PostMode::kNeverBlock, probe).status();
  });
  return {};
}

Status Rails::On(const RailClosed& closed) {
  Rail* const rail = Find(closed.rail);
  if (rail == nullptr) return Violation("closed a rail that it did not have");
  rail->peer_has_end = false;
  Status why = OfPeer(closed.status);
  why.Update(Violation("closed a rail for no reason"));
  // The peer's end of a working rail also fails when it refuses a key.
  Fail(*rail, why, rail->state == State::kUp ? why.reason() == Reason::kDevice : IsStrike(why));
  Retire(*rail);
  return {};
}

void Rails::OnCompletion(Rail& rail, const rdmareg_completion& completion) {
  const Status status(static_cast<Reason>(completion.reason), completion.message);
  if (completion.tag != 0) peer_.scheduler().OnCompletion(completion.tag, status);
  if (!status.ok()) {
    const bool path = status.reason() == Reason::kPeer || status.reason() == Reason::kDevice;
    Fail(rail, status, completion.tag == 0 ? IsStrike(status) : path);
  } else if (rail.state == State::kOpening) {
    rail.state = State::kUp;
    if (!rail.failure.ok()) Announce(RDMAREG_EVENT_RAIL_UP, rail, "is up");
    rail.has_worked = true;
    rail.failure = {};
    peer_.OnRailsChanged();
  }
  peer_.Advance();
}

void Rails::Disconnect(const Status& why) {
  for (Rail& rail : rails_) {
    rail.peer_has_end = false;
    Fail(rail, why, false);
    Retire(rail);
  }
  // The next connection may be to another host, so no pair's past counts there.
  Pair(local_, {});
}

void Rails::Fail(Rail& rail, const Status& why, bool strike) {
  if (rail.state != State::kOpening && rail.state != State::kUp) return;
  if (rail.state == State::kUp && peer_.connected()) {
    Announce(RDMAREG_EVENT_RAIL_DOWN, rail, "is down: " + why.message());
  }
  rail.failure = why;
  rail.strikes += strike ? 1 : 0;
  rail.retry_at = Clock::now() + Pause(rail);
  rail.state = State::kClosing;
  if (rail.peer_has_end) peer_.Send(CloseRail{rail.id});
  Retire(rail);
}

void Rails::Retire(Rail& rail) {
  if (rail.state != State::kClosing || rail.busy) return;
  if (rail.endpoint != nullptr) {
    const auto close = [this, &rail] {
      service_.CloseEndpoint(std::exchange(rail.endpoint, nullptr));
      return Status();
    };
    return RunJob(rail, close, true);
  }
  if (rail.peer_has_end) return;
  rail.state = State::kDown;
  peer_.scheduler().Reclaim(rail);
  if (peer_.connected() && service_.host().status.ok() && peer_.host().status.ok()) OpenDue();
  peer_.OnRailsChanged();
}

void Rails::Announce(uint32_t kind, const Rail& rail, const std::string& what) {
  peer_.Announce({.kind = kind,
                  .port = rail.local.number,
                  .device = rail.device,
                  .message = Format("the rail from %s to %s of %s %s", rail.device,
                                    Printable(rail.remote.device).c_str(), peer_.address().c_str(),
                                    what.c_str())});
}

}  // namespace rdmareg::client::peer
