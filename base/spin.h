#ifndef RDMAREG_BASE_SPIN_H_
#define RDMAREG_BASE_SPIN_H_

#include <sched.h>

#include <cstdint>

namespace rdmareg {

// Paces a loop that polls shared memory. It counts steps and not time, so that a slow or emulated
// machine, where the answer takes longer, waits longer too.
class Spinner {
 public:
  // After this many, going to sleep costs less than going on.
  static constexpr uint32_t kSteps = 768;

  void Step() {
    if (!exhausted()) ++steps_;
    if (yielding()) {
      sched_yield();  // Whoever is to answer may need this very core.
      return;
    }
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

  uint32_t steps_ = 0;
};

}  // namespace rdmareg

#endif  // RDMAREG_BASE_SPIN_H_
