#include "tests/bench/measure.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <thread>

namespace rdmareg::bench {

void Compare(const char* id, const char* unit, int rounds, const Round& ours, const Round& peer) {
  ours();
  peer();
  std::string our_figures;
  std::string peer_figures;
  for (int round = 0; round < rounds; ++round) {
    const char* const comma = round == 0 ? "" : ", ";
    our_figures += comma + std::to_string(ours());
    peer_figures += comma + std::to_string(peer());
  }
  std::printf("{\"id\": \"%s\", \"unit\": \"%s\", \"ours\": [%s], \"peer\": [%s]}\n", id, unit,
              our_figures.c_str(), peer_figures.c_str());
  std::fflush(stdout);
}

void Fail(const std::string& what) {
  std::fprintf(stderr, "bench: %s\n", what.c_str());
  std::_Exit(EXIT_FAILURE);
}

double AfterIdle(const std::function<void()>& work) {
  std::this_thread::sleep_for(std::chrono::seconds(1));
  return 1e6 * Seconds(work);
}

double Quantile(std::vector<double> figures, double fraction) {
  std::sort(figures.begin(), figures.end());
  return figures[static_cast<size_t>(fraction * static_cast<double>(figures.size() - 1))];
}

}  // namespace rdmareg::bench
