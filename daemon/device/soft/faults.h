// Makes a soft device's driver calls fail or hang. Thread-safe.
#ifndef RDMAREG_DAEMON_DEVICE_SOFT_FAULTS_H_
#define RDMAREG_DAEMON_DEVICE_SOFT_FAULTS_H_

#include <array>
#include <cerrno>
#include <cstdint>
#include <string>
#include <utility>

#include "absl/base/thread_annotations.h"
#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"

namespace rdmareg {

// kCreate is that of a domain, a completion queue or a queue pair. kReset includes the move of a
// queue pair to the error state.
enum class DriverCall : uint8_t { kRegister, kDeregister, kCreate, kConnect, kReset };

// Lets `skip` calls pass, and then affects `times` calls. {.skip = 2, .times = 1} is the third.
struct FaultRule {
  uint64_t skip = 0;
  uint64_t times = UINT64_MAX;
  int error = EIO;
};

class Faults {
 public:
  // Files in `directory`, if one is given, set rules too: "fail_register" or "hang_create", say,
  // either empty or holding words like "skip=2 times=1 errno=12". Each call looks for its files.
  explicit Faults(std::string directory) : directory_(std::move(directory)) {}

  void Fail(DriverCall call, FaultRule rule = {});
  void Hang(DriverCall call, FaultRule rule = {});
  // Ends both rules. Calls that hang go on.
  void Clear(DriverCall call);

  // Waits until this many calls hang, for at most a minute.
  [[nodiscard]] bool WaitUntilHung(int calls = 1);
  // How many such calls have been made, whatever came of them.
  uint64_t count(DriverCall call) const;

  // The device calls this first in each driver call. It is where the call hangs or fails.
  absl::Status Enter(DriverCall call);

 private:
  struct Injection {
    void Set(FaultRule next);
    bool Applies();

    FaultRule rule{.times = 0};
    uint64_t generation = 0;
    std::string file;  // Identifies the version of the file that `rule` came from.
  };
  struct State {
    Injection fail;
    Injection hang;
    uint64_t count = 0;
  };

  void Reload(DriverCall call) ABSL_LOCKS_EXCLUDED(mu_);
  State& StateOf(DriverCall call) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) {
    return states_[static_cast<size_t>(call)];
  }

  const std::string directory_;
  absl::Mutex reloading_;  // Keeps an older reading of a file from replacing a newer one.
  mutable absl::Mutex mu_;
  std::array<State, 5> states_ ABSL_GUARDED_BY(mu_);
  int hung_ ABSL_GUARDED_BY(mu_) = 0;
};

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_DEVICE_SOFT_FAULTS_H_
