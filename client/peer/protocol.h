// The messages between a dialler and a listener. docs/peer-protocol.md explains the exchanges.
//
// A message is its index in Request or Reply as one byte, and then the fields that its `Fields`
// lists. Messages and fields are only ever added at the end, and a reader ignores trailing bytes.
#ifndef RDMAREG_CLIENT_PEER_PROTOCOL_H_
#define RDMAREG_CLIENT_PEER_PROTOCOL_H_

#include <cstdint>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "client/support/status.h"
#include "rdmareg/gpu.h"
#include "rdmareg/transfer.h"

namespace rdmareg::client::peer {

inline constexpr size_t kMaxRequestBytes = 64 << 10;
inline constexpr size_t kMaxReplyBytes = 32 << 20;
inline constexpr size_t kMaxNameBytes = 255;
inline constexpr size_t kMaxPorts = 64;
inline constexpr size_t kMaxRails = 1024;
inline constexpr uint64_t kMaxSliceBytes = 1 << 20;
inline constexpr size_t kMaxSliceRanges = 256;
// How many of each a dialler may have under way.
inline constexpr uint32_t kMaxSlicesOnRail = 32;
inline constexpr size_t kMaxNotices = 64;

// From the dialler

// The first message. It ends any earlier connection of the same dialler.
struct Join {
  void Fields(auto& io) { io(dialler); }
  uint64_t dialler = 0;
};

// The last message of a dialler that closes in good order.
struct Leave {
  void Fields(auto&) {}
};

struct List {
  void Fields(auto& io) { io(request); }
  uint64_t request = 0;
};

struct Lookup {
  void Fields(auto& io) { io(request, name); }
  uint64_t request = 0;
  std::string name;
};

struct OpenRail {
  void Fields(auto& io) { io(rail, device, port, address); }
  uint64_t rail = 0;
  std::string device;  // The listener's.
  uint32_t port = 0;
  rdmareg_address address{};
};

struct CloseRail {
  void Fields(auto& io) { io(rail); }
  uint64_t rail = 0;
};

// A slice's bytes, within one part of an offer.
struct Extent {
  void Fields(auto& io) { io(offer, part, ranges); }
  uint64_t offer = 0;
  uint32_t part = 0;
  std::vector<rdmareg_range> ranges;
};

// Moves a slice over TCP. The bytes of a write follow this message.
struct Move {
  void Fields(auto& io) { io(request, write, extent); }
  uint64_t request = 0;
  bool write = false;
  Extent extent;
};

// Comes before an RDMA operation on staged memory. For a read, the listener stages the bytes. For a
// write, it keeps other copies off them until the Confirm or Retract of the same request.
struct Prepare {
  void Fields(auto& io) { io(request, write, extent); }
  uint64_t request = 0;
  bool write = false;
  Extent extent;
};

// Belongs to the rail's next write with immediate, and is answered once the listener has had that
// completion and made the bytes visible. The extent has no ranges.
struct Confirm {
  void Fields(auto& io) { io(request, rail, extent); }
  uint64_t request = 0;
  uint64_t rail = 0;
  Extent extent;
};

// Answered when the listener's queue has taken it.
struct Notify {
  void Fields(auto& io) { io(request, data); }
  uint64_t request = 0;
  std::string data;
};

// Takes back a Prepare, or a Notify that has not been answered.
struct Retract {
  void Fields(auto& io) { io(request); }
  uint64_t request = 0;
};

// Asks about one of the tenant's names. With no offer, the listener finds the name's present memory
// and offers it. With one, it only says what that offer's memory holds now.
struct DescribeName {
  void Fields(auto& io) { io(request, name, offer); }
  uint64_t request = 0;
  std::string name;
  std::string offer;
};

using Request = std::variant<Join, Leave, List, Lookup, OpenRail, CloseRail, Move, Prepare, Confirm,
                             Notify, Retract, DescribeName>;

// From the listener

struct Port {
  void Fields(auto& io) { io(device, number, speed_mbps, ethernet, active); }
  bool Is(const Port& other) const { return device == other.device && number == other.number; }
  bool operator==(const Port&) const = default;

  std::string device;
  uint32_t number = 0;
  uint32_t speed_mbps = 0;
  bool ethernet = false;
  bool active = false;
};

// What a side can use for rails. It is the answer to Join, and is sent again when it changes.
struct Host {
  void Fields(auto& io) { io(status, epoch, tcp, ports); }

  Status status;  // Why it has no daemon at present.
  uint64_t epoch = 0;
  bool tcp = false;  // Whether it allows a TCP rail.
  std::vector<Port> ports;
};

struct Names {
  void Fields(auto& io) { io(request, names); }
  uint64_t request = 0;
  std::vector<std::string> names;
};

// A part's keys on one of the listener's NICs, or why it has none there.
struct PartKeys {
  void Fields(auto& io) { io(device, near, status, remote); }
  std::string device;
  bool near = false;
  Status status;
  std::string remote;  // A serialized remote descriptor.
};

struct PartState {
  void Fields(auto& io) { io(key, length, access, staged, confirm, keys); }
  std::string key;
  uint64_t length = 0;
  uint32_t access = 0;
  bool staged = false;
  bool confirm = false;  // Every write needs a Confirm.
  std::vector<PartKeys> keys;
};

// The answer to Lookup. It is sent again, as request 0, when the keys change or the offer ends.
struct OfferState {
  void Fields(auto& io) { io(request, status, offer, shape, parts); }
  uint64_t request = 0;
  Status status;
  uint64_t offer = 0;
  uint32_t shape = 0;  // RDMAREG_OFFER_*
  std::vector<PartState> parts;
};

struct RailOpened {
  void Fields(auto& io) { io(rail, address); }
  uint64_t rail = 0;
  rdmareg_address address{};
};

// The listener has no such rail, and no more of its bytes can land.
struct RailClosed {
  void Fields(auto& io) { io(rail, status); }
  uint64_t rail = 0;
  Status status;
};

struct Done {
  void Fields(auto& io) { io(request, status); }
  uint64_t request = 0;
  Status status;
};

// The answer to a Move that reads. Its bytes follow this message.
struct Data {
  void Fields(auto& io) { io(request); }
  uint64_t request = 0;
};

// The answer to DescribeName. During an update its status is busy.
struct NameState {
  void Fields(auto& io) { io(request, status, offer, version, change, metadata, gpus); }
  uint64_t request = 0;
  Status status;
  std::string offer;  // What to look up. It has one part for each of the name's.
  uint64_t version = 0;
  uint64_t change = 0;  // While it stays the same, no update has begun.
  std::string metadata;
  std::vector<std::string> gpus;  // For each part: a UUID, or empty for host memory.
};

using Reply = std::variant<Host, Names, OfferState, RailOpened, RailClosed, Done, Data, NameState>;

std::string Encode(const Request& request);
std::string Encode(const Reply& reply);
Result<Request> DecodeRequest(std::string_view bytes);
Result<Reply> DecodeReply(std::string_view bytes);

// The failure that ends a connection whose other side has done `what`.
Status Violation(const char* what);

// Whether an operator has decided this. Nothing is then tried in its place, such as TCP.
inline bool IsRefusal(const Status& status) {
  const Reason reason = status.reason();
  return reason == Reason::kDenied || reason == Reason::kDraining || reason == Reason::kQuota ||
         reason == Reason::kRevoked;
}

// Whether this passes by itself, as when a daemon restarts.
inline bool IsTransient(const Status& status) { return status.reason() == Reason::kUnavailable; }

}  // namespace rdmareg::client::peer

#endif  // RDMAREG_CLIENT_PEER_PROTOCOL_H_
