#include "client/nccl/staging.h"

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstring>

namespace rdmareg::nccl {
namespace {

constexpr size_t kWordBytes = 8;
// Small enough that the second pass over it finds everything in the first-level cache.
constexpr size_t kBlockBytes = 64 * kLineBytes;

// A volatile store is neither split, merged nor moved past another by the compiler.
void CopyWord(std::byte* to, const std::byte* from, size_t offset) {
  uint64_t word = 0;
  std::memcpy(&word, from + offset, kWordBytes);
  *reinterpret_cast<volatile uint64_t*>(to + offset) = word;
}

// Orders earlier stores before later ones, as a device sees them.
void StoreBarrier() {
#if defined(__aarch64__)
  asm volatile("dmb oshst" ::: "memory");
#else
  std::atomic_thread_fence(std::memory_order_release);
#endif
}

}  // namespace

void CopyFlagsLast(std::byte* to, const std::byte* from, size_t size) {
  size_t done = 0;
  // Buffers with flags are aligned.
  if (reinterpret_cast<uintptr_t>(to) % kWordBytes == 0) {
    while (size - done >= kLineBytes) {
      const size_t end = done + std::min(kBlockBytes, (size - done) / kLineBytes * kLineBytes);
      for (size_t line = done; line < end; line += kLineBytes) {
        for (size_t word = 0; word < kLineBytes - kWordBytes; word += kWordBytes)
          CopyWord(to, from, line + word);
      }
      StoreBarrier();
      for (; done < end; done += kLineBytes) CopyWord(to, from, done + kLineBytes - kWordBytes);
    }
    for (; size - done >= kWordBytes; done += kWordBytes) CopyWord(to, from, done);
  }
  std::memcpy(to + done, from + done, size - done);
}

}  // namespace rdmareg::nccl
