#ifndef RDMAREG_CLIENT_MEMORY_HOST_RANGE_H_
#define RDMAREG_CLIENT_MEMORY_HOST_RANGE_H_

#include <cstdint>

#include "client/support/status.h"

namespace rdmareg::client {

enum class Protection { kReadOnly, kWritable };

// What the CPU may do with all of a range; fails if it cannot even read it. This turns a bad
// pointer into an error here rather than a crash in a later copy. Touches no page.
Result<Protection> ProtectionOf(uintptr_t start, uint64_t length);

}  // namespace rdmareg::client

#endif  // RDMAREG_CLIENT_MEMORY_HOST_RANGE_H_
