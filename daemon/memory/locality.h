#ifndef RDMAREG_DAEMON_MEMORY_LOCALITY_H_
#define RDMAREG_DAEMON_MEMORY_LOCALITY_H_

#include <cstdint>

#include "daemon/memory/source.h"

namespace rdmareg {

// The NUMA node of the page of a memfd that holds `offset`, or -1 if the kernel does not tell. Like
// a registration, it fills a hole there, and may block.
int NumaNodeOfPage(const Source& memfd, uint64_t offset);

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_MEMORY_LOCALITY_H_
