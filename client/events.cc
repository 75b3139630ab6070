// How a client learns what the daemon has done, and tells the program.
#include <algorithm>
#include <iterator>

#include "base/printable.h"
#include "client/client.h"
#include "client/support/log.h"
#include "client/wire/registry.h"

namespace rdmareg::client {
namespace {

// For a program that never asks. Revocations go beyond it, being bounded by its leases.
constexpr size_t kMaxUnseenEvents = 4096;

void Append(const Rdmareg__V1__TakeEventsResponse& reply, std::vector<Event>& events) {
  for (const Rdmareg__V1__Event* event : std::span(reply.events, reply.n_events)) {
    events.push_back({.kind = NumberOf(event->kind),
                      .port = event->port,
                      .id = event->id,
                      .device = Printable(event->device),
                      .message = Printable(event->message)});
  }
}

std::vector<uint64_t> RevokedIn(std::span<const Event> events) {
  std::vector<uint64_t> ids;
  for (const Event& event : events) {
    if (event.kind == RDMAREG_EVENT_LEASE_REVOKED) ids.push_back(event.id);
  }
  return ids;
}

}  // namespace

Status Client::FetchEvents() {
  RDMAREG_ASSIGN(const std::shared_ptr<Connection> current, connection());
  std::vector<Event> events;
  Status status = AskForEvents(*current, events);
  if (!status.ok()) events_owed_ = true;
  for (const Event& event : events) Announce(event);
  return status;
}

// One thread asks at a time, and only after any late reply. Otherwise an empty answer could vouch
// for a generation whose revocations were still on their way to the cache.
Status Client::AskForEvents(Connection& connection, std::vector<Event>& events) {
  const Deadline deadline = NewDeadline();
  Grants ended;
  const Turnstile::Turn turn(fetching_, deadline);
  while (turn && Clock::now() < deadline) {
    const Rdmareg__V1__TakeEventsRequest request = RDMAREG__V1__TAKE_EVENTS_REQUEST__INIT;
    const auto save = [weak = weak_from_this(), serial = connection.serial()](Connection&,
                                                                              const auto& reply) {
      const std::shared_ptr<Client> self = weak.lock();
      if (self == nullptr) return;
      const std::lock_guard lock(self->mutex_);
      if (self->announced_end_ < serial) Append(reply, self->late_events_);
      self->doorbell_->Ring();
    };
    RDMAREG_ASSIGN(const auto reply,
                   connection.Call(kTakeEvents, request.base, {.late = save, .ordered = true}));
    const size_t first = events.size();
    {
      const std::lock_guard lock(mutex_);
      std::move(late_events_.begin(), late_events_.end(), std::back_inserter(events));
      late_events_.clear();
    }
    Append(*reply, events);

    const std::vector<uint64_t> revoked = RevokedIn(std::span(events).subspan(first));
    for (auto& grant : cache_.Revoke(connection, revoked)) ended.push_back(std::move(grant));
    if (reply->more == 0) {
      cache_.CatchUp(connection, reply->generation);
      return {};
    }
  }
  return Fail(Reason::kTimeout, "the daemon's events did not arrive in time");
}

Status Client::TakeEvents(std::vector<Event>& events) {
  Status status;
  if (const std::shared_ptr<Connection> current = cache_.connection()) {
    current->Poll();
    const bool notified = current->TakeNotice();
    if (current->alive() && (events_owed_.exchange(false) || notified || cache_.Behind())) {
      status = FetchEvents();
    }
    if (!current->alive()) {
      status = {};
      AnnounceEnd(*current);
    }
  }
  {
    const std::lock_guard lock(mutex_);
    events = std::exchange(unseen_events_, {});
    doorbell_->Clear();
  }
  // Other threads ring too. If they did since we looked, their reason is still there.
  if (const std::shared_ptr<Connection> current = cache_.connection()) {
    if (current->alive() ? current->notified() || (status.ok() && events_owed_)
                         : announced_end_ < current->serial()) {
      doorbell_->Ring();
    }
  }
  return status;
}

void Client::AnnounceEnd(Connection& connection) {
  const Status why = connection.Check();
  std::vector<Event> late;
  {
    const std::lock_guard lock(mutex_);
    if (announced_end_ >= connection.serial()) return;
    announced_end_ = connection.serial();
    late.swap(late_events_);
  }
  cache_.Revoke(connection, RevokedIn(late));
  Announce({.kind = RDMAREG_EVENT_DISCONNECTED, .message = why.message()});
}

void Client::Announce(const Event& event) {
  RDMAREG_LOG("event %u: %s", event.kind, event.message.c_str());
  const std::lock_guard lock(mutex_);
  if (unseen_events_.size() < kMaxUnseenEvents || event.kind == RDMAREG_EVENT_LEASE_REVOKED ||
      event.kind >= RDMAREG_EVENT_DISCONNECTED) {
    unseen_events_.push_back(event);
  } else if (unseen_events_.back().kind != RDMAREG_EVENT_EVENTS_LOST) {
    unseen_events_.push_back({.kind = RDMAREG_EVENT_EVENTS_LOST,
                              .message = "events were dropped; process them more often"});
  }
  doorbell_->Ring();
}

}  // namespace rdmareg::client
