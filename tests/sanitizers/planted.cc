// Commits the fault that its argument names, so that a test can see the sanitizer catch it.
#include <climits>
#include <string_view>
#include <thread>
#include <vector>

#include "absl/synchronization/mutex.h"

namespace {

// Two threads, each holding a lock: the same one, or one each.
int Count(absl::Mutex& first, absl::Mutex& second) {
  int count = 0;
  const auto add = [&count](absl::Mutex* mu) {
    for (int i = 0; i < 10000; ++i) {
      absl::MutexLock lock(mu);
      ++count;
    }
  };
  std::thread other(add, &second);
  add(&first);
  other.join();
  return count;
}

}  // namespace

int main(int argc, char** argv) {
  const std::string_view fault = argv[argc - 1];
  absl::Mutex locks[2];
  if (fault == "overrun") return static_cast<volatile int*>(std::vector<int>(argc).data())[argc];
  if (fault == "overflow") return INT_MAX - 1 + argc;
  return Count(locks[0], locks[fault == "race" ? 1 : 0]) == 20000 ? 0 : 1;
}
