#ifndef RDMAREG_DAEMON_SUPPORT_RANDOM_H_
#define RDMAREG_DAEMON_SUPPORT_RANDOM_H_

#include <unistd.h>

#include <array>
#include <cstdint>
#include <cstdio>
#include <cstdlib>

namespace rdmareg {

// From the kernel's generator, so fit for tokens and for addresses that a peer must not guess.
// Thread-safe.
inline uint64_t SecureRandom() {
  thread_local std::array<uint64_t, 32> pool;  // As much as getentropy gives at once.
  thread_local size_t left = 0;
  if (left == 0) {
    if (getentropy(pool.data(), sizeof pool) != 0) {
      std::perror("getentropy");
      std::abort();
    }
    left = pool.size();
  }
  return pool[--left];
}

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_SUPPORT_RANDOM_H_
