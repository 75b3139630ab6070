#include "daemon/transfer/rings.h"

#include <fcntl.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include <cerrno>
#include <utility>

#include "daemon/support/error.h"

namespace rdmareg {
namespace {

absl::Status Failed(const char* what) {
  const int error = errno;
  return SystemError(Reason::kExhausted, error, absl::StrFormat("cannot make a ring's %s", what));
}

absl::StatusOr<RingResources> ShareMemory(Quota& quota, size_t bytes,
                                          std::vector<UniqueFd>& for_client) {
  bytes = RoundUp(bytes, PageSize());
  RingResources resources;
  auto& charges = resources.charges;
  ASSIGN_OR_RETURN(charges.emplace_back(), quota.Reserve(Resource::kHostBytes, bytes));
  ASSIGN_OR_RETURN(charges.emplace_back(), quota.Reserve(Resource::kMappings));
  ASSIGN_OR_RETURN(charges.emplace_back(), quota.Reserve(Resource::kDescriptors));

  // Without the seals, a client could truncate the file and kill the daemon with SIGBUS.
  UniqueFd memfd(memfd_create("rdmareg-ring", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!memfd || ftruncate(memfd.get(), static_cast<off_t>(bytes)) != 0 ||
      fcntl(memfd.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
    return Failed("memfd");
  }
  resources.memory = Mapping::Map(memfd.get(), 0, bytes, PROT_READ | PROT_WRITE);
  if (!resources.memory) return Failed("mapping");
  for_client.push_back(std::move(memfd));
  return resources;
}

}  // namespace

absl::StatusOr<EndpointRings> EndpointRings::Create(Quota& quota, uint32_t send_entries,
                                                    uint32_t receive_entries,
                                                    std::vector<UniqueFd>& for_client) {
  const size_t bytes = proto::EndpointRingBytes(send_entries, receive_entries);
  ASSIGN_OR_RETURN(RingResources resources, ShareMemory(quota, bytes, for_client));
  resources.fd.Reset(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
  if (!resources.fd) return Failed("doorbell");
  if (!for_client.emplace_back(fcntl(resources.fd.get(), F_DUPFD_CLOEXEC, 0))) {
    return Failed("doorbell");
  }
  return EndpointRings(std::move(resources), send_entries, receive_entries);
}

EndpointRings::EndpointRings(RingResources resources, uint32_t send_entries,
                             uint32_t receive_entries)
    : resources_(std::move(resources)),
      send_entries_(send_entries),
      receive_entries_(receive_entries) {
  header().version = proto::kRingVersion;
  header().send_entries = send_entries;
  header().receive_entries = receive_entries;
}

RequestRing EndpointRings::send() const {
  return {header().send, proto::SlotsAfter<proto::Request>(&header()), send_entries_};
}

RequestRing EndpointRings::receive() const {
  return {header().receive, proto::SlotsAfter<proto::Request>(&header()) + send_entries_,
          receive_entries_};
}

void EndpointRings::SetAsleep(bool asleep) const {
  header().asleep.store(asleep ? 1 : 0, std::memory_order_relaxed);
  std::atomic_thread_fence(std::memory_order_seq_cst);
}

absl::StatusOr<std::shared_ptr<CompletionRing>> CompletionRing::Create(
    Quota& quota, uint32_t entries, std::vector<UniqueFd>& for_client) {
  ASSIGN_OR_RETURN(RingResources resources,
                   ShareMemory(quota, proto::QueueRingBytes(entries), for_client));
  // A socket, because MSG_DONTWAIT is ours to give, while the client could make a shared eventfd
  // block. Shut for reading, it cannot be sent descriptors whose closing would block either.
  int ends[2];
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0) return Failed("socket");
  resources.fd.Reset(ends[0]);
  for_client.emplace_back(ends[1]);
  if (shutdown(ends[0], SHUT_RD) != 0) return Failed("socket");
  return std::make_shared<CompletionRing>(std::move(resources), entries);
}

CompletionRing::CompletionRing(RingResources resources, uint32_t entries)
    : resources_(std::move(resources)), entries_(entries) {
  header().version = proto::kRingVersion;
  header().entries = entries;
}

// A head that makes no sense reads as a full ring, which harms only the client.
bool CompletionRing::HasRoom() {
  if (tail_ - head_ >= entries_) head_ = header().head.load(std::memory_order_acquire);
  return tail_ - head_ < entries_;
}

bool CompletionRing::Push(const proto::Completion& completion) {
  const absl::MutexLock lock(&mu_);
  if (!HasRoom()) {
    header().full.store(1, std::memory_order_relaxed);
    std::atomic_thread_fence(std::memory_order_seq_cst);
    if (!HasRoom()) return false;
  }
  proto::SlotsAfter<proto::Completion>(&header())[tail_++ & (entries_ - 1)].Store(completion);
  header().tail.store(tail_, std::memory_order_release);
  return true;
}

void CompletionRing::Notify() const {
  std::atomic_thread_fence(std::memory_order_seq_cst);
  std::atomic<uint32_t>& waiting = header().waiting;
  if (waiting.load(std::memory_order_relaxed) != 0 && waiting.exchange(0) != 0) {
    // If this fails, the socket is readable already or the client is gone.
    send(resources_.fd.get(), "!", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
  }
}

}  // namespace rdmareg
