// The rows of ./dev bench, and what they share. Each runs in a process of its own, against the
// daemon at $RDMAREG_DIR.
#ifndef RDMAREG_TESTS_BENCH_ROWS_H_
#define RDMAREG_TESTS_BENCH_ROWS_H_

#include <sys/types.h>

#include <cstddef>
#include <functional>
#include <rdmareg.hpp>

#include "base/unique_fd.h"
#include "tests/bench/measure.h"

namespace rdmareg::bench {

void Hit(const char* id, size_t regions, int threads);
void MissOne();
void MissBatch();
void Neighbour();
void Ring();

// In the guest.
void Model();
void WriteBandwidth();
void WriteLatency();
void Paged();

inline void Check(rdmareg_reason reason) {
  if (reason != RDMAREG_OK) Fail(rdmareg_last_error());
}

// Sealed, with its pages allocated.
UniqueFd NewMemfd(size_t size);

// A forked process that runs `work` until this is destroyed. Fork before starting gRPC.
class Child {
 public:
  explicit Child(const std::function<void()>& work);
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  ~Child();

  // Runs a round with the child running. It is stopped at all other times.
  double While(const Round& round) const;

 private:
  void Stop() const;

  pid_t pid_;
};

// One side of a connection, with memory that the other side may write.
struct Side {
  explicit Side(size_t bytes);
  void Connect(Side& other);
  void Write(uint64_t offset, uint64_t length, uint64_t remote_offset, uint32_t flags = 0);
  // Waits for this many completions.
  void Collect(size_t count);

  Client client;
  Lease lease;
  std::byte* memory = nullptr;
  rdmareg_endpoint* endpoint = nullptr;
  rdmareg_queue* queue = nullptr;
  rdmareg_remote* remote = nullptr;  // The other side's memory.
};

}  // namespace rdmareg::bench

#endif  // RDMAREG_TESTS_BENCH_ROWS_H_
