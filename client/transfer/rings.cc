#include "client/transfer/rings.h"

#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <utility>

namespace rdmareg::client {

Result<SharedRing> SharedRing::Take(Connection& connection, uint64_t id) {
  const Result<PrivateFd> memfd = connection.TakeDescriptor(id);
  SharedRing ring;
  RDMAREG_ASSIGN(ring.signal, connection.TakeDescriptor(id + 1));
  RDMAREG_TRY(memfd.status());
  struct stat status {};
  if (fstat(memfd->get(), &status) == 0) {
    ring.memory = Mapping::Map(memfd->get(), 0, status.st_size, PROT_READ | PROT_WRITE);
  }
  if (!ring.memory || madvise(ring.memory.data(), ring.memory.size(), MADV_DONTFORK) != 0) {
    return FailErrno(errno, "cannot map a ring");
  }
  return ring;
}

Status SharedRing::UnknownFormat() {
  return Fail(Reason::kProtocol, "the daemon's ring is of a kind that this library does not know");
}

bool WorkQueue::Retire(uint64_t position) {
  if (position > tail_) return false;
  retired_ = std::max(retired_, position);
  return true;
}

void WorkQueue::Append(std::span<const proto::Request> entries) {
  for (const proto::Request& entry : entries) slots_[tail_++ & (entries_ - 1)].Store(entry);
}

void WorkQueue::Withdraw(const Operation& operation) {
  // From the back, so that the marks get ahead of the daemon as soon as they can.
  const uint64_t first = std::max(operation.begin, retired_);
  for (uint64_t position = std::min(operation.end, tail_); position > first; --position) {
    proto::Slot<proto::Request>& slot = slots_[(position - 1) & (entries_ - 1)];
    proto::Request entry = slot.Load();
    entry.flags |= proto::Request::kCancelled;
    slot.Store(entry);
  }
}

bool WorkQueue::Expects(uint64_t tag) const {
  const auto matches = [tag](const Operation& operation) {
    return operation.completion.tag == tag && !operation.withdrawn;
  };
  // Programs mostly wait for their oldest operation or their newest.
  return (partial != nullptr && matches(*partial)) ||
         (!pending.empty() && matches(pending.back())) || std::ranges::any_of(pending, matches);
}

Result<Rings> Rings::Open(Connection& connection, uint64_t endpoint, uint64_t descriptor_id) {
  RDMAREG_ASSIGN(SharedRing shared, SharedRing::Take(connection, descriptor_id));
  auto* const header = shared.memory.As<proto::EndpointHeader>();
  const uint32_t sends = header->send_entries;
  const uint32_t receives = header->receive_entries;
  if (header->version != proto::kRingVersion || !std::has_single_bit(sends) ||
      !std::has_single_bit(receives) ||
      shared.memory.size() < proto::EndpointRingBytes(sends, receives)) {
    return SharedRing::UnknownFormat();
  }
  proto::Slot<proto::Request>* const slots = proto::SlotsAfter<proto::Request>(header);
  return Rings{.endpoint = endpoint,
               .shared = std::move(shared),
               .send = {header->send, slots, sends},
               .receive = {header->receive, slots + sends, receives}};
}

void Rings::RingDoorbell() const {
  std::atomic_thread_fence(std::memory_order_seq_cst);
  std::atomic<uint32_t>& asleep = shared.memory.As<proto::EndpointHeader>()->asleep;
  if (asleep.load(std::memory_order_relaxed) != 0 && asleep.exchange(0) != 0) {
    eventfd_write(shared.signal.get(), 1);
  }
}

}  // namespace rdmareg::client
