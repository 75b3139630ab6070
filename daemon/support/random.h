#ifndef RDMAREG_DAEMON_SUPPORT_RANDOM_H_
#define RDMAREG_DAEMON_SUPPORT_RANDOM_H_

#include <cstdint>

namespace rdmareg {

// From the kernel's generator, so fit for tokens and for addresses that a peer must not guess.
// Thread-safe.
uint64_t SecureRandom();

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_SUPPORT_RANDOM_H_
