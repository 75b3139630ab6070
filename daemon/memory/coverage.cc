#include "daemon/memory/coverage.h"

#include <iterator>

namespace rdmareg {

uint64_t Coverage::Adjust(uint64_t begin, uint64_t end, int step) {
  for (const uint64_t edge : {begin, end}) depths_.try_emplace(edge, DepthBefore(edge));

  uint64_t changed = 0;
  for (auto run = depths_.find(begin); run->first != end; ++run) {
    const bool was_covered = run->second > 0;
    run->second += step;
    if (was_covered != (run->second > 0)) changed += std::next(run)->first - run->first;
  }

  for (const uint64_t edge : {begin, end}) {
    if (depths_.at(edge) == DepthBefore(edge)) depths_.erase(edge);
  }
  return changed;
}

int64_t Coverage::DepthBefore(uint64_t position) const {
  const auto next = depths_.lower_bound(position);
  return next == depths_.begin() ? 0 : std::prev(next)->second;
}

}  // namespace rdmareg
