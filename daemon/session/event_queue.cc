#include "daemon/session/event_queue.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <climits>
#include <utility>

#include "base/packet.h"
#include "proto/frames.h"

namespace rdmareg {

EventQueue::EventQueue(Mapping status_page, int socket)
    : status_page_(std::move(status_page)), socket_(socket) {
  page().version = proto::kStatusPageVersion;
}

void EventQueue::Post(Event event) {
  {
    absl::MutexLock lock(&mu_);
    if (event.is_revocation()) {
      ++page().generation;
    } else if (ordinary_ > kCapacity) {
      return;
    } else if (ordinary_++ == kCapacity) {
      event = {.kind = Event::Kind::kEventsLost,
               .message = "events were lost; process them more often"};
    }
    events_.push_back(std::move(event));
    if (std::exchange(notified_, true)) return;
  }
  // If the socket is full, it is readable already.
  SendPacket(socket_, proto::Bytes(proto::Notify{}));
}

EventQueue::Taken EventQueue::Take(size_t most) {
  Taken taken;
  absl::MutexLock lock(&mu_);
  while (!events_.empty() && taken.events.size() < most) {
    if (!events_.front().is_revocation()) --ordinary_;
    taken.events.push_back(std::move(events_.front()));
    events_.pop_front();
  }
  taken.more = notified_ = !events_.empty();
  taken.generation = page().generation;
  return taken;
}

void EventQueue::MarkEnded(Reason reason) {
  absl::MutexLock lock(&mu_);
  page().ended = static_cast<uint32_t>(reason);
  ++page().generation;
}

void EventQueue::MarkReleased(uint32_t frames) {
  page().released = frames;
  syscall(SYS_futex, &page().released, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

}  // namespace rdmareg
