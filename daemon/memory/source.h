#ifndef RDMAREG_DAEMON_MEMORY_SOURCE_H_
#define RDMAREG_DAEMON_MEMORY_SOURCE_H_

#include <compare>
#include <cstdint>

#include "absl/status/statusor.h"

namespace rdmareg {

enum class BufferKind : uint8_t { kDmaBuf = 1, kMemfd = 2 };

// The kernel does not reuse the inode numbers of dma-bufs or memfds.
struct BufferId {
  uint64_t file_system = 0;
  uint64_t inode = 0;

  auto operator<=>(const BufferId&) const = default;
};

// A descriptor that is fit to register, as it was when examined. It does not own `fd`.
struct Source {
  int fd = -1;
  BufferKind kind{};
  BufferId id;
  uint64_t size = 0;
  uint64_t page_size = 0;
  // Of this descriptor: another one for the same buffer may differ.
  bool writable = false;
};

// May block without limit on a descriptor of another kind, such as a file on FUSE.
absl::StatusOr<Source> Examine(int fd);

absl::Status CheckRange(const Source& source, uint64_t offset, uint64_t length);

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_MEMORY_SOURCE_H_
