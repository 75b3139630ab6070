#ifndef RDMAREG_TESTS_BENCH_SIDE_H_
#define RDMAREG_TESTS_BENCH_SIDE_H_

#include <cstddef>
#include <cstdint>
#include <rdmareg.hpp>
#include <vector>

#include "tests/bench/measure.h"

namespace rdmareg::bench {

inline void Check(rdmareg_reason reason) {
  if (reason != RDMAREG_OK) Fail(rdmareg_last_error());
}

// Every other page of two pools, so that none merge, in a random order on each side.
struct Scatter {
  Scatter(size_t pages, size_t page_bytes);

  size_t page_bytes;
  size_t pool_bytes;
  std::vector<uint64_t> from;
  std::vector<uint64_t> to;
};

// One side of a connection, with memory that the other side may write.
struct Side {
  explicit Side(size_t bytes);
  void Write(uint64_t offset, uint64_t length, uint64_t remote_offset);
  // Waits for this many completions.
  void Collect(size_t count);

  Client client;
  Lease lease;
  std::byte* memory = nullptr;
  rdmareg_endpoint* endpoint = nullptr;
  rdmareg_queue* queue = nullptr;
  rdmareg_remote* remote = nullptr;  // The other side's memory.
};

// Two sides that are connected to each other. Each write goes from `near`, and is waited for.
struct Link {
  explicit Link(size_t bytes) : Link(bytes, bytes) {}
  Link(size_t near_bytes, size_t far_bytes);
  void Write(uint64_t length);
  void WritePages(const Scatter& scatter);

  Side near;
  Side far;
};

}  // namespace rdmareg::bench

#endif  // RDMAREG_TESTS_BENCH_SIDE_H_
