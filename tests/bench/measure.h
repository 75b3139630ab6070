// Measures ours and the peer in alternate rounds, so that both see the same machine.
#ifndef RDMAREG_TESTS_BENCH_MEASURE_H_
#define RDMAREG_TESTS_BENCH_MEASURE_H_

#include <chrono>
#include <functional>
#include <string>
#include <vector>

namespace rdmareg::bench {

// Runs one round, and returns its figure.
using Round = std::function<double()>;

// After a round of each to warm up, prints one line:
//   {"id": "hit_1k", "unit": "ns", "ours": [figures], "peer": [figures]}
void Compare(const char* id, const char* unit, int rounds, const Round& ours, const Round& peer);

[[noreturn]] void Fail(const std::string& what);

inline void Require(bool condition, const char* what) {
  if (!condition) Fail(what);
}

template <typename Work>
double Seconds(Work work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

// Microseconds that `work` takes once everything has had a second to fall asleep.
double AfterIdle(const std::function<void()>& work);

double Quantile(std::vector<double> figures, double fraction);

}  // namespace rdmareg::bench

#endif  // RDMAREG_TESTS_BENCH_MEASURE_H_
