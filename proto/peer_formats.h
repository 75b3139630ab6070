// The bytes that describe an endpoint or a lease to another host; docs/ring.md has the layouts.
// They come from the network, so decoding trusts nothing.
#ifndef RDMAREG_PROTO_PEER_FORMATS_H_
#define RDMAREG_PROTO_PEER_FORMATS_H_

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "proto/access.h"
#include "proto/reason.h"

namespace rdmareg::proto {

inline constexpr uint8_t kAddressVersion = 1;
inline constexpr uint8_t kRemoteVersion = 1;
inline constexpr size_t kAddressBytes = 52;

// The fields of Address in endpoints.proto.
struct PeerAddress {
  uint8_t transport = 0;
  uint8_t read_depth = 0;
  uint16_t lid = 0;
  uint32_t qp_number = 0;
  uint32_t psn = 0;
  uint32_t mtu = 0;
  std::array<uint8_t, 16> gid = {};
  uint64_t epoch = 0;

  bool operator==(const PeerAddress&) const = default;
};

struct RemoteSegment {
  uint64_t address = 0;
  uint64_t length = 0;
  uint32_t rkey = 0;

  bool operator==(const RemoteSegment&) const = default;
};

// A lease on one device, as a peer sees it.
struct RemoteMemory {
  Access access = 0;
  uint32_t path = 0;   // An rdmareg_path.
  uint64_t epoch = 0;  // 0 if the memory is not a daemon's.
  std::vector<RemoteSegment> segments;

  bool operator==(const RemoteMemory&) const = default;
};

struct FormatError {
  Reason reason;  // kVersion for a newer format, else kInvalid.
  std::string message;
};

std::string Encode(const PeerAddress& address);
std::string Encode(const RemoteMemory& memory);

// Return nothing on success.
std::optional<FormatError> Decode(std::string_view bytes, PeerAddress& address);
std::optional<FormatError> Decode(std::string_view bytes, RemoteMemory& memory);

// Whether there are segments, none is empty, and neither their ends nor their sum overflows.
bool SoundSegments(const std::vector<RemoteSegment>& segments);

}  // namespace rdmareg::proto

#endif  // RDMAREG_PROTO_PEER_FORMATS_H_
