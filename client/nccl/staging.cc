#include "client/nccl/staging.h"

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <initializer_list>

namespace rdmareg::nccl {
namespace {

constexpr size_t kWordBytes = 8;
// Small enough that the second pass over it finds everything in the first-level cache.
constexpr size_t kBlockBytes = 64 * kLineBytes;
// Both buffers are cold, and without prefetching this copy is what limits a job.
constexpr size_t kAheadBytes = kBlockBytes / 4;

// A processor stores each word of an aligned pair whole.
using Pair [[gnu::vector_size(2 * kWordBytes)]] = uint64_t;

// A volatile store is neither split, merged nor moved past another by the compiler.
template <typename Unit = uint64_t>
void CopyWord(std::byte* to, const std::byte* from, size_t offset) {
  Unit unit{};
  std::memcpy(&unit, from + offset, sizeof unit);
  *reinterpret_cast<volatile Unit*>(to + offset) = unit;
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
  // Buffers with flags are aligned, and the lines of LL128 more so.
  if (const auto address = reinterpret_cast<uintptr_t>(to); address % kWordBytes == 0) {
    while (address % sizeof(Pair) == 0 && size - done >= kLineBytes) {
      const size_t end = done + std::min(kBlockBytes, (size - done) / kLineBytes * kLineBytes);
      for (size_t line = done; line < end; line += kLineBytes) {
        for (const size_t ahead : {line + kAheadBytes, line + kAheadBytes + kLineBytes / 2}) {
          __builtin_prefetch(from + ahead);
          __builtin_prefetch(to + ahead, /*rw=*/1);
        }
        for (size_t at = 0; at < kLineBytes - sizeof(Pair); at += sizeof(Pair))
          CopyWord<Pair>(to, from, line + at);
        CopyWord(to, from, line + kLineBytes - sizeof(Pair));
      }
      StoreBarrier();
      for (; done < end; done += kLineBytes) CopyWord(to, from, done + kLineBytes - kWordBytes);
    }
    for (; size - done >= kWordBytes; done += kWordBytes) CopyWord(to, from, done);
  }
  std::memcpy(to + done, from + done, size - done);
}

}  // namespace rdmareg::nccl
