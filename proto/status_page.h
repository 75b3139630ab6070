// Two pages that a client maps read-only, so that it learns of a crash or a revocation without a
// system call. They are separate because the kernel marks at most 2,048 robust futexes when a
// thread dies, while a generation shared by all clients would let one tenant disturb the others.
#ifndef RDMAREG_PROTO_STATUS_PAGE_H_
#define RDMAREG_PROTO_STATUS_PAGE_H_

#include <linux/futex.h>

#include <atomic>
#include <cstdint>

namespace rdmareg::proto {

inline constexpr uint32_t kStatusPageVersion = 1;

// One for the daemon's life.
struct LivenessPage {
  uint32_t version;
  // A robust futex: a thread id, which the kernel replaces with FUTEX_OWNER_DIED.
  std::atomic<uint32_t> owner;
  uint64_t epoch;

  bool alive() const { return (owner.load(std::memory_order_acquire) & FUTEX_OWNER_DIED) == 0; }
};

// One for each client.
struct StatusPage {
  uint32_t version;
  // Nonzero once the daemon has ended this client: the Reason.
  std::atomic<uint32_t> ended;
  // Starts at 0 and rises before any of the client's keys dies other than by its own release.
  std::atomic<uint64_t> generation;
  // How many of the client's Release frames have been carried out, in order. It wraps, and stops
  // once `ended` is set. A shared FUTEX_WAKE follows each rise.
  std::atomic<uint32_t> released;
};

static_assert(std::atomic<uint64_t>::is_always_lock_free);

}  // namespace rdmareg::proto

#endif  // RDMAREG_PROTO_STATUS_PAGE_H_
