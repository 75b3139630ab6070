#ifndef RDMAREG_CLIENT_CACHE_REQUEST_H_
#define RDMAREG_CLIENT_CACHE_REQUEST_H_

#include <cstdint>
#include <string>
#include <vector>

#include "client/support/status.h"
#include "proto/access.h"
#include "rdmareg/core.h"

namespace rdmareg::client {

inline constexpr uint32_t kKnownFlags = 2 * RDMAREG_ALLOW_STAGING - 1;
// The cache neither serves nor offers a registration with one of these.
inline constexpr uint32_t kUncachedFlags = RDMAREG_EXCLUSIVE | RDMAREG_FORCE_STAGING;

// Whether a lease with this access and these flags has keys that reach only its own bytes.
constexpr bool WantsExact(Access access, uint32_t flags) {
  return (flags & (RDMAREG_EXACT | RDMAREG_EXCLUSIVE)) != 0 ||
         ((access & kRemoteModify) != 0 && (flags & RDMAREG_INEXACT) == 0);
}

// How the caller wants a range registered: a checked copy of rdmareg_register_options.
struct Request {
  static Result<Request> Read(const rdmareg_register_options* options);

  bool has(uint32_t flag) const { return (flags & flag) != 0; }
  bool exact() const { return WantsExact(access, flags); }
  bool remote() const { return (access & ~kLocalWrite) != 0; }

  Access access = 0;
  uint32_t flags = RDMAREG_LOCAL_WRITE_IF_POSSIBLE;
  std::vector<std::string> devices;
  std::string label;
};

}  // namespace rdmareg::client

#endif  // RDMAREG_CLIENT_CACHE_REQUEST_H_
