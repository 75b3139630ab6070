// Asking the daemon for leases and giving them back, any number at a time.
#ifndef RDMAREG_CLIENT_CACHE_CLAIM_H_
#define RDMAREG_CLIENT_CACHE_CLAIM_H_

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "client/cache/buffer.h"
#include "client/cache/keys.h"
#include "client/cache/request.h"
#include "client/wire/connection.h"

namespace rdmareg::client {

// A range of a descriptor to register. It borrows all that it refers to.
struct Claim {
  static Claim On(const Buffer& buffer, uint64_t offset, uint64_t length, const Request& request) {
    return {buffer.fd(), buffer.fd_offset + offset, length,
            &request,    buffer.near.c_str(),       buffer.read_only};
  }

  int fd = -1;
  uint64_t offset = 0;
  uint64_t length = 0;
  const Request* request = nullptr;
  const char* near = "";
  bool read_only = false;
  Result<Keys> keys = Status();
};

// Fills in each claim's `keys`.
void Submit(Connection& connection, std::span<Claim> claims);

// One result for each lease. Those that are gone already, or whose connection is, count as
// released. Whatever a failed call leaves is released when the daemon gets to it.
std::vector<Status> Surrender(Connection& connection, std::span<const uint64_t> ids, bool defer);

// Marks keys with the connection that they came from.
std::shared_ptr<const Keys> Stamp(Keys keys, const Connection& connection);

// Allocating this much in vain costs little, so it is done without asking for BytesLeft.
inline constexpr uint64_t kBytesWithoutAsking = 16 << 20;

// How many more bytes of host memory the tenant may pin.
Result<uint64_t> BytesLeft(Connection& connection);

}  // namespace rdmareg::client

#endif  // RDMAREG_CLIENT_CACHE_CLAIM_H_
