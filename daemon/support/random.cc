#include "daemon/support/random.h"

#include <unistd.h>

#include <array>
#include <cstdio>
#include <cstdlib>

namespace rdmareg {

uint64_t SecureRandom() {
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
