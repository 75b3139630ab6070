#include "client/nccl/connection.h"

#include <sys/socket.h>

#include <array>
#include <span>
#include <utility>

#include "client/nccl/errors.h"

namespace rdmareg::nccl {
namespace {

constexpr size_t kGroupBytes = kMaxGroup * sizeof(Offer);
constexpr std::chrono::seconds kProbeInterval{5};

}  // namespace

Connection::~Connection() { shutdown(setup_.socket->get(), SHUT_RDWR); }

Status Connection::Open() {
  const Session& session = *setup_.regions->session();
  Result<QueuePair> pair = session.CreateQueuePair(
      *setup_.nic, setup_.traffic_class, 2 * kMaxRequests, kMaxRequests, "NCCL " + setup_.name);
  RETURN_IF_FAILED(pair.status());
  pair_ = std::move(*pair);
  Result<HostBuffer> offers =
      session.AllocateLocal(*setup_.nic, kMaxRequests * kGroupBytes, "NCCL offers");
  RETURN_IF_FAILED(offers.status());
  offers_ = std::move(*offers);

  auto info = detail::Sized<rdmareg_endpoint_info>();
  RETURN_IF_FAILED(Status::Of(rdmareg_endpoint_query(pair_.endpoint.get(), &info)));
  max_write_bytes_ = info.max_message;
  PostReceives();
  return failure_;
}

Status Connection::Connect(const rdmareg_address& peer) {
  next_probe_ = std::chrono::steady_clock::now() + kProbeInterval;
  return Status::Of(rdmareg_endpoint_connect(pair_.endpoint.get(), &peer));
}

void Connection::End() {
  cause_ = FindCause();
  cause_known_ = true;
  // A peer may close as soon as its last send has completed, before we have polled for it. A reset
  // still reports what has arrived, and only then flushes the receives that we keep posted.
  if (rdmareg_endpoint_reset(pair_.endpoint.get()) != RDMAREG_OK) cannot_flush_ = true;
}

Status Connection::FindCause() const {
  auto info = detail::Sized<rdmareg_endpoint_info>();
  RETURN_IF_FAILED(Status::Of(rdmareg_endpoint_query(pair_.endpoint.get(), &info)));
  const Status reported = info.state == RDMAREG_ENDPOINT_FAILED
                              ? Status(info.failure_reason, info.failure)
                              : Error(RDMAREG_PEER,
                                      "the peer has exited, failed or closed the connection; the "
                                      "cause is in that rank's log");
  // To the queue pair, a revoked buffer of ours looks like a bad key of the peer's.
  RETURN_IF_FAILED(setup_.regions->CheckNoneRevoked(*setup_.nic));
  return reported;
}

void Connection::Poll() {
  std::array<rdmareg_completion, 32> taken;
  for (size_t count = taken.size(); count == taken.size();) {
    const rdmareg_reason reason =
        rdmareg_queue_try_poll(pair_.completions.get(), taken.data(), taken.size(), &count);
    if (reason != RDMAREG_OK) return Fail(Status::Of(reason));
    for (const rdmareg_completion& completion : std::span(taken).first(count)) {
      if (completion.reason != RDMAREG_OK) {
        // It may be only a consequence, and this thread must not wait to ask the daemon.
        Stop();
        continue;
      }
      if (completion.opcode == RDMAREG_OP_RECEIVE) ++receives_completed_;
      OnCompletion(completion);
    }
  }
  if (cannot_flush_) Stop();
  PostReceives();
  ProbePeer();
}

void Connection::PostReceives() {
  for (; receives_posted_ < receives_completed_ + kMaxRequests; ++receives_posted_) {
    const size_t slot = receives_posted_ % kMaxRequests;
    const rdmareg_slice slice = OfferSlice(slot, offers_per_receive());
    if (!Post({.size = sizeof(rdmareg_operation),
               .opcode = RDMAREG_OP_RECEIVE,
               .tag = slot,
               .local = &slice,
               .local_count = slice.length == 0 ? 0U : 1U})) {
      return;
    }
  }
}

// A host that loses power closes no socket, and a side that only waits has nothing in flight to
// time out. So it writes no bytes now and then, which the peer's NIC acknowledges by itself.
void Connection::ProbePeer() {
  const auto now = std::chrono::steady_clock::now();
  if (now < next_probe_) return;
  next_probe_ = now + kProbeInterval;
  Post({.size = sizeof(rdmareg_operation),
        .opcode = RDMAREG_OP_WRITE,
        .flags = RDMAREG_POST_UNSIGNALLED});
}

bool Connection::Post(const rdmareg_operation& operation) {
  if (failed_) return false;
  const rdmareg_reason reason = rdmareg_try_post(pair_.endpoint.get(), &operation, 1);
  if (reason != RDMAREG_OK && reason != RDMAREG_BUSY) Fail(Status::Of(reason));
  return reason == RDMAREG_OK;
}

void Connection::Stop() {
  // This tells the peer, and also wakes our own connector, which then calls End.
  if (!std::exchange(failed_, true)) shutdown(setup_.socket->get(), SHUT_RDWR);
}

void Connection::Fail(const Status& why) {
  if (!failed_ && !cause_known_) failure_ = why;
  Stop();
}

Status Connection::failure() {
  if (failed_ && failure_.ok() && cause_known_) failure_ = cause_;
  if (failure_.ok()) return {};
  const std::string action = "cannot " + setup_.name + " on " + setup_.nic->device;
  if (failure_.reason() != RDMAREG_UNAVAILABLE && failure_.reason() != RDMAREG_STALE) {
    return WithContext(failure_, action);
  }
  // The library's remedy is a call that NCCL's users cannot make.
  return {RDMAREG_UNAVAILABLE,
          action +
              ": rdmaregd has stopped, restarted or disconnected this process; check `rdmaregctl "
              "status`, then restart the job or make its communicators again"};
}

Status Connection::CheckMessage(const Region* region, const void* data, size_t size) const {
  if (size == 0) return {};
  if (region == nullptr || !region->Contains(data, size)) {
    return Error(RDMAREG_RANGE, "a message of %zu bytes lies outside its registered buffer", size);
  }
  if (region->nic != setup_.nic || region->session != setup_.regions->session()) {
    return Error(RDMAREG_MISMATCH,
                 "a message's buffer was registered for another NIC, or before the daemon "
                 "restarted; register it on this connection");
  }
  return {};
}

Offer* Connection::offers(size_t slot) const {
  return reinterpret_cast<Offer*>(offers_.data + slot * kGroupBytes);
}

rdmareg_slice Connection::OfferSlice(size_t slot, size_t count) const {
  return {offers_.lease.get(), slot * kGroupBytes, count * sizeof(Offer)};
}

}  // namespace rdmareg::nccl
