// A NIC pins a region's pages, and soft only maps them. So a page can be missing when it comes to
// be copied: the pool of huge pages may be empty, the tenant may have punched a hole that cannot be
// filled again, or a dma-buf's exporter may refuse the fault. The kernel then raises SIGBUS.
#ifndef RDMAREG_DAEMON_DEVICE_SOFT_BUS_ERROR_H_
#define RDMAREG_DAEMON_DEVICE_SOFT_BUS_ERROR_H_

#include <atomic>
#include <csetjmp>
#include <csignal>

#include "absl/functional/function_ref.h"

namespace rdmareg {

// Runs `access`, and returns false if SIGBUS cut it short. No destructor runs then, so `access`
// must own nothing. The first call installs the process's handler, which leaves any other SIGBUS to
// the one that was there before. Thread-safe.
[[nodiscard]] inline bool CatchBusError(absl::FunctionRef<void()> access) {
  static thread_local std::atomic<sigjmp_buf*> recovery = nullptr;
  static struct sigaction previous {};
  [[maybe_unused]] static const int installed = [] {
    struct sigaction action {};
    action.sa_flags = SA_SIGINFO;
    action.sa_sigaction = [](int, siginfo_t*, void* context) {
      // The jump restores no signal mask, since saving one would cost each access a system call.
      pthread_sigmask(SIG_SETMASK, &static_cast<ucontext_t*>(context)->uc_sigmask, nullptr);
      if (sigjmp_buf* const target = recovery.exchange(nullptr)) siglongjmp(*target, 1);
      sigaction(SIGBUS, &previous, nullptr);
      raise(SIGBUS);
    };
    return sigaction(SIGBUS, &action, &previous);
  }();

  sigjmp_buf here;
  if (sigsetjmp(here, /*savemask=*/0) != 0) return false;
  recovery.store(&here, std::memory_order_relaxed);
  std::atomic_signal_fence(std::memory_order_seq_cst);
  access();
  std::atomic_signal_fence(std::memory_order_seq_cst);
  recovery.store(nullptr, std::memory_order_relaxed);
  return true;
}

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_DEVICE_SOFT_BUS_ERROR_H_
