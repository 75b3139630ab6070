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
    Stop();
    return;
  }
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  work();
  Fail("a child's work ended");
}

Child::~Child() {
  kill(pid_, SIGKILL);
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

Side::Side(size_t bytes)
    : client(*Client::Connect()),
      lease(*client.Allocate(bytes, {.access = RDMAREG_ACCESS_REMOTE_WRITE})) {
  rdmareg_lease_info info{.size = sizeof info};
  Check(rdmareg_lease_get_info(lease.get(), &info));
  memory = static_cast<std::byte*>(info.pointer);
  Check(rdmareg_endpoint_create(client.get(), nullptr, &endpoint));
  Check(rdmareg_endpoint_queue(endpoint, &queue));
}

void Side::Connect(Side& other) {
  for (const auto& [near, far] : {std::pair(this, &other), std::pair(&other, this)}) {
    rdmareg_address address{.size = sizeof address};
    Check(rdmareg_endpoint_address(far->endpoint, &address));
    Check(rdmareg_endpoint_connect(near->endpoint, &address));
    Check(rdmareg_remote_from_lease(far->lease.get(), nullptr, &near->remote));
  }
}

void Side::Write(uint64_t offset, uint64_t length, uint64_t remote_offset, uint32_t flags) {
  const rdmareg_slice local{lease.get(), offset, length};
  const rdmareg_operation write{.size = sizeof write,
                                .opcode = RDMAREG_OP_WRITE,
                                .flags = flags,
                                .local = &local,
                                .local_count = 1,
                                .remote = remote,
                                .remote_offset = remote_offset};
  Check(rdmareg_post(endpoint, &write));
}

void Side::Collect(size_t count) {
  for (; count > 0; --count) {
    rdmareg_completion completion;
    size_t taken = 0;
    Check(rdmareg_queue_wait(queue, &completion, 1, &taken, 0));
    if (completion.reason != RDMAREG_OK) Fail(completion.message);
  }
}

}  // namespace rdmareg::bench

int main(int argc, char** argv) try {
  // Debian builds Abseil with its deadlock detector on, which would slow the gRPC peer.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  namespace bench = rdmareg::bench;
  const std::map<std::string, void (*)()> rows = {
      {"hit_1k", [] { bench::Hit("hit_1k", 1'000, 1); }},
      {"hit_1k_2t", [] { bench::Hit("hit_1k_2t", 1'000, 2); }},
      {"hit_100k", [] { bench::Hit("hit_100k", 100'000, 1); }},
      {"miss_one", bench::MissOne},
      {"miss_batch", bench::MissBatch},
      {"neighbour", bench::Neighbour},
      {"ring", bench::Ring},
      {"model", bench::Model},
      {"write_bw", bench::WriteBandwidth},
      {"write_lat", bench::WriteLatency},
      {"paged", bench::Paged},
  };
  bench::Require(argc == 2 && rows.contains(argv[1]), "name one row, or use ./dev bench");
  rows.at(argv[1])();
} catch (const std::exception& error) {
  rdmareg::bench::Fail(error.what());
}
