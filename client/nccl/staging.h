#ifndef RDMAREG_CLIENT_NCCL_STAGING_H_
#define RDMAREG_CLIENT_NCCL_STAGING_H_

#include <cstddef>

namespace rdmareg::nccl {

inline constexpr size_t kLineBytes = 128;

// Copies a message, or a part that starts at a line, into a buffer that a GPU may be reading.
//
// In NCCL's low-latency protocols the GPU does not wait for the proxy, but polls flags among the
// data. With LL, each 8 bytes hold 4 of data and a flag, so they must appear at once. With LL128,
// the last 8 of each 128 bytes are the flag, so they must appear after the other 120. memcpy
// promises neither, and a plugin is not told which protocol a message belongs to.
void CopyFlagsLast(std::byte* to, const std::byte* from, size_t size);

}  // namespace rdmareg::nccl

#endif  // RDMAREG_CLIENT_NCCL_STAGING_H_
