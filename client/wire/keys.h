#ifndef RDMAREG_CLIENT_WIRE_KEYS_H_
#define RDMAREG_CLIENT_WIRE_KEYS_H_

#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "client/support/status.h"
#include "proto/access.h"
#include "rdmareg/core.h"

namespace rdmareg::client {

// A registration's keys on one device.
struct Placement {
  const char* device = "";  // From InternDevice.
  uint64_t region = 0;
  std::vector<rdmareg_segment> segments;
};

// What one registration got on one connection. Immutable: a reconnect or the loss of a NIC
// replaces it.
struct Keys {
  // `device` may be NULL if there is only one.
  Result<const Placement*> On(const char* device) const;
  // Fails as the device's fault if there were keys on it, and they died with it.
  Status CheckNotLost(const char* device) const;

  // Whether the daemon has a lease for them on the connection with this serial.
  bool HeldThrough(uint64_t serial) const { return id != 0 && connection == serial; }

  uint64_t id = 0;  // The daemon's lease; 0 for a registration made in this process.
  uint64_t length = 0;
  Access access = 0;
  bool exact = false;
  bool dmabuf = false;
  std::vector<Placement> placements;
  std::vector<const char*> lost;  // The devices whose placements are gone, from InternDevice.
  std::shared_ptr<void> owner;    // Ends a registration made in this process.
  uint64_t epoch = 0;
  uint64_t connection = 0;  // The serial of the connection that they came from.
};

// The segments of the bytes from `offset` to `offset + length`.
std::vector<rdmareg_segment> Slice(std::span<const rdmareg_segment> segments, uint64_t offset,
                                   uint64_t length);

// Returns a copy that lasts as long as the process, the same one for equal names.
const char* InternDevice(std::string_view name);

}  // namespace rdmareg::client

#endif  // RDMAREG_CLIENT_WIRE_KEYS_H_
