#ifndef RDMAREG_PROTO_ACCESS_H_
#define RDMAREG_PROTO_ACCESS_H_

#include <cstdint>

namespace rdmareg {

// What a key permits, as a bit mask. The values are those of common.proto and of the C ABI.
using Access = uint32_t;
inline constexpr Access kLocalWrite = 1;
inline constexpr Access kRemoteWrite = 2;
inline constexpr Access kRemoteRead = 4;
inline constexpr Access kRemoteAtomic = 8;
inline constexpr Access kRemoteModify = kRemoteWrite | kRemoteAtomic;
inline constexpr Access kAllAccess = kLocalWrite | kRemoteRead | kRemoteModify;

// Verbs lets a peer modify only what the NIC may write locally.
constexpr Access WithImplied(Access access) {
  return (access & kRemoteModify) != 0 ? access | kLocalWrite : access;
}

}  // namespace rdmareg

#endif  // RDMAREG_PROTO_ACCESS_H_
