#include <fcntl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <csignal>
#include <map>
#include <string>

#include "absl/synchronization/mutex.h"
#include "tests/bench/rows.h"

namespace rdmareg::bench {

UniqueFd NewMemfd(size_t size) {
  UniqueFd fd(memfd_create("bench", MFD_ALLOW_SEALING));
  Require(fd && fallocate(fd.get(), 0, 0, static_cast<off_t>(size)) == 0 &&
              fcntl(fd.get(), F_ADD_SEALS, F_SEAL_SHRINK) == 0,
          "cannot make a memfd");
  return fd;
}

Child::Child(const std::function<void()>& work) : pid_(fork()) {
  Require(pid_ >= 0, "cannot fork");
  if (pid_ > 0) {
    setpgid(pid_, pid_);  // So that its own children end with it.
    Stop();
    return;
  }
  setpgid(0, 0);
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  work();
  Fail("a child's work ended");
}

Child::~Child() {
  killpg(pid_, SIGKILL);
  waitpid(pid_, nullptr, 0);
}

double Child::While(const Round& round) const {
  kill(pid_, SIGCONT);
  const double figure = round();
  Stop();
  return figure;
}

void Child::Stop() const {
  int status = 0;
  kill(pid_, SIGSTOP);
  Require(waitpid(pid_, &status, WUNTRACED) == pid_ && WIFSTOPPED(status), "a child died");
}

}  // namespace rdmareg::bench

int main(int argc, char** argv) try {
  // Debian builds Abseil with its deadlock detector on, which would slow the gRPC peer.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  namespace bench = rdmareg::bench;
  const std::map<std::string, void (*)()> rows = {
      {"hit_1k", [] { bench::Hit("hit_1k", {.regions = 1'000}); }},
      {"hit_1k_2t", [] { bench::Hit("hit_1k_2t", {.regions = 1'000, .threads = 2}); }},
      {"hit_100k", [] { bench::Hit("hit_100k", {.regions = 100'000}); }},
      {"hit_middle", [] { bench::Hit("hit_middle", {.regions = 1'000, .pages_each = 50}); }},
      {"miss_one", bench::MissOne},
      {"miss_batch", bench::MissBatch},
      {"neighbour", bench::Neighbour},
      {"ring", bench::Ring},
      {"ring_idle", bench::RingAfterIdle},
      {"ring_pages", bench::RingPages},
      {"model", bench::Model},
      {"model_whole", bench::ModelWhole},
      {"write_bw", bench::WriteBandwidth},
      {"write_lat", bench::WriteLatency},
      {"write_idle", bench::WriteAfterIdle},
      {"paged", bench::Paged},
  };
  bench::Require(argc == 2 && rows.contains(argv[1]), "name one row, or use ./dev bench");
  rows.at(argv[1])();
} catch (const std::exception& error) {
  rdmareg::bench::Fail(error.what());
}
