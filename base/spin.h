#ifndef RDMAREG_BASE_SPIN_H_
#define RDMAREG_BASE_SPIN_H_

#include <sched.h>

#include <chrono>
#include <cstdint>

namespace rdmareg {

// Paces a loop that polls shared memory, and says when sleeping has become the better way. It
// counts steps, so that a slow or emulated machine, where the answer takes longer, waits longer.
class Spinner {
 public:
  static constexpr uint32_t kSteps = 768;

  void Step() {
    if (!exhausted()) ++steps_;
    if (yielding()) return Yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }

  bool yielding() const { return steps_ > kStepsWithoutYielding; }
  bool exhausted() const { return steps_ >= kSteps; }

 private:
  static constexpr uint32_t kStepsWithoutYielding = 128;
  static constexpr std::chrono::milliseconds kLongYield{1};

  // Whoever is to answer may need this very core. But if others take it for whole time slices, a
  // sleeper gets it back sooner than a thread that yields.
  void Yield() {
    const auto start = std::chrono::steady_clock::now();
    sched_yield();
    if (std::chrono::steady_clock::now() - start > kLongYield) steps_ = kSteps;
  }

  uint32_t steps_ = 0;
};

}  // namespace rdmareg

#endif  // RDMAREG_BASE_SPIN_H_
