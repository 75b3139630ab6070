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
#include "tests/bench/side.h"

namespace rdmareg::bench {

struct HitLoad {
  size_t regions;
  size_t pages_each = 1;  // Each call asks for one page of a region.
  int threads = 1;
};

void Hit(const char* id, HitLoad load);
void MissOne();
void Neighbour();
void Ring();
void RingAfterIdle();
void RingPages();

// In the guest.
void MissBatch();
void Model();
void ModelWhole();
void WriteBandwidth();
void WriteLatency();
void WriteAfterIdle();
void Paged();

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

}  // namespace rdmareg::bench

#endif  // RDMAREG_TESTS_BENCH_ROWS_H_
