#ifndef RDMAREG_DAEMON_MEMORY_COVERAGE_H_
#define RDMAREG_DAEMON_MEMORY_COVERAGE_H_

#include <cstdint>

#include "absl/container/btree_map.h"

namespace rdmareg {

// Measures the union of ranges that may overlap. Ranges are half-open. Not thread-safe.
class Coverage {
 public:
  // Returns how much of the range nothing covered before.
  uint64_t Add(uint64_t begin, uint64_t end) { return Adjust(begin, end, +1); }
  // Undoes one Add, and returns how much of the range nothing covers now.
  uint64_t Remove(uint64_t begin, uint64_t end) { return Adjust(begin, end, -1); }

 private:
  uint64_t Adjust(uint64_t begin, uint64_t end, int step);
  int64_t DepthBefore(uint64_t position) const;

  // How many ranges cover each position from the key up to the next key.
  absl::btree_map<uint64_t, int64_t> depths_;
};

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_MEMORY_COVERAGE_H_
