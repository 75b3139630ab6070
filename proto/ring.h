// The shared memory through which operations and completions travel; docs/ring.md gives the rules.
// An endpoint has a memfd with two request rings, and a queue has one with a completion ring.
// Both ends are on one host, so integers are in its byte order.
#ifndef RDMAREG_PROTO_RING_H_
#define RDMAREG_PROTO_RING_H_

#include <array>
#include <atomic>
#include <bit>
#include <cstddef>
#include <cstdint>

namespace rdmareg::proto {

inline constexpr uint32_t kRingVersion = 1;
inline constexpr uint32_t kMaxRingEntries = 1 << 16;

// Words with different writers lie this far apart, since some processors fetch cache lines in
// pairs and others have lines of this size.
inline constexpr size_t kRingAlignment = 128;

enum class Opcode : uint8_t {
  kWrite = 1,
  kWriteImmediate = 2,
  kRead = 3,
  kSend = 4,
  kSendImmediate = 5,
  kReceive = 6,
  kCompareSwap = 7,
  kFetchAdd = 8,
};

// One piece of local memory. An operation is one or more messages, and a message is one or more
// pieces. A message takes all but `lease`, `offset` and `length` from its first piece.
struct Request {
  enum Flag : uint16_t {
    kSignalled = 1 << 0,  // Report success too. Failures and receives are always reported.
    kSolicited = 1 << 1,
    kFence = 1 << 2,
    kGather = 1 << 3,     // The next entry is another piece of this message.
    kMore = 1 << 4,       // The next message belongs to this operation.
    kCancelled = 1 << 5,  // Skip this message and the rest of its operation.
    kKnownFlags = (1 << 6) - 1,
  };

  Opcode opcode;
  uint8_t reserved;
  uint16_t flags;
  uint32_t length;  // If 0, `lease` and `offset` are ignored.
  uint64_t tag;
  uint64_t lease;
  uint64_t offset;  // The piece lies within one segment of the lease.
  uint64_t remote_address;
  uint32_t rkey;
  uint32_t immediate;
  uint64_t operand;  // What to compare with, or to add.
  uint64_t swap;
};

// What exactly went wrong, where the Reason alone would not tell a person. Append only.
enum class Fault : uint16_t {
  kNone = 0,
  // In an endpoint's last completion, which is of no operation: its rings are read no more.
  kGarbled = 1,
  kUnknownLease = 2,
  kRevokedLease = 3,
  kOutOfRange = 4,
  kOtherDevice = 5,
  kReadOnlyLease = 6,
  kNotOnUc = 7,
  kTooLong = 8,
  kBadAtomic = 9,
  kNotConnected = 10,
  kCancelled = 11,
  kFlushed = 12,
  kRemoteAccess = 13,
  kRemoteRejected = 14,
  kPeerSilent = 15,
  kPeerNotReady = 16,
  kShortReceive = 17,
  kUnreachable = 18,
  kDevice = 19,
};

struct Completion {
  enum Flag : uint8_t {
    kHasImmediate = 1 << 0,
    kByWrite = 1 << 1,  // A peer's write with immediate used up this receive.
  };

  uint64_t tag;
  uint64_t endpoint;
  uint64_t bytes;
  uint64_t position;  // Of the entry after the operation's last, in its request ring.
  uint32_t immediate;
  uint32_t reason;  // A Reason.
  Fault fault;
  Opcode opcode;
  uint8_t flags;
  uint32_t reserved[5];
};

// A place in a ring. The other process may write it at any time, so it is only ever copied.
template <typename Entry>
class Slot {
 public:
  Entry Load() const {
    Words words;
    for (size_t i = 0; i < words.size(); ++i) words[i] = words_[i].load(std::memory_order_relaxed);
    return std::bit_cast<Entry>(words);
  }
  void Store(const Entry& entry) {
    const auto words = std::bit_cast<Words>(entry);
    for (size_t i = 0; i < words.size(); ++i) words_[i].store(words[i], std::memory_order_relaxed);
  }

 private:
  using Words = std::array<uint64_t, sizeof(Entry) / sizeof(uint64_t)>;
  std::array<std::atomic<uint64_t>, std::tuple_size_v<Words>> words_;
};

// Positions count entries from 0 and never wrap. Position p is slot p % entries.
struct RequestCursors {
  // By the client: the entries before it are written. It never stops within a message.
  alignas(kRingAlignment) std::atomic<uint64_t> tail;
  // By the daemon: the NIC has let go of the entries before it, and their completions are in the
  // queue. Their slots are free.
  alignas(kRingAlignment) std::atomic<uint64_t> retired;
  // By the daemon, for receives only: the NIC has been given the entries before it.
  std::atomic<uint64_t> posted;
};

// The send slots follow, then the receive slots.
struct EndpointHeader {
  uint32_t version;
  uint32_t send_entries;
  uint32_t receive_entries;
  // Set by the daemon. A client that has moved a tail clears it, and then writes the eventfd.
  std::atomic<uint32_t> asleep;
  RequestCursors send;
  RequestCursors receive;
};

// The completion slots follow.
struct QueueHeader {
  uint32_t version;
  uint32_t entries;
  // Set by the client. A daemon that has moved any cursor clears it, and then sends a byte.
  std::atomic<uint32_t> waiting;
  // Set by the daemon when it has completions that do not fit. A client that has moved `head`
  // clears it, and then wakes each of the queue's endpoints.
  std::atomic<uint32_t> full;
  alignas(kRingAlignment) std::atomic<uint64_t> tail;  // By the daemon.
  alignas(kRingAlignment) std::atomic<uint64_t> head;  // By the client.
};

template <typename Entry, typename Header>
Slot<Entry>* SlotsAfter(Header* header) {
  return reinterpret_cast<Slot<Entry>*>(header + 1);
}

constexpr size_t EndpointRingBytes(uint32_t send_entries, uint32_t receive_entries) {
  return sizeof(EndpointHeader) + (size_t{send_entries} + receive_entries) * sizeof(Request);
}
constexpr size_t QueueRingBytes(uint32_t entries) {
  return sizeof(QueueHeader) + size_t{entries} * sizeof(Completion);
}

static_assert(sizeof(Request) == 64 && sizeof(Completion) == 64);
static_assert(sizeof(EndpointHeader) == 640 && sizeof(QueueHeader) == 384);

}  // namespace rdmareg::proto

#endif  // RDMAREG_PROTO_RING_H_
