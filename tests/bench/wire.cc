// Transfers against plain verbs: Soft-RoCE, in the guest.
#include <atomic>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <thread>

#include "base/mapping.h"
#include "tests/bench/plain_verbs.h"
#include "tests/bench/rows.h"

namespace rdmareg::bench {
namespace {

constexpr int kRounds = 5;

// The shell command that runs both ends of a perftest program.
std::string BothEnds(const std::string& arguments) {
  const std::string program = arguments + " -d rxe0 -x 1 -F";
  return program + " >/dev/null 2>&1 & " +
         "until ss -Hltn sport 18515 | grep -q .; do sleep 0.1; done; " + program +
         " 127.0.0.1 2>/dev/null";
}

// Under emulation perftest sometimes fails to calibrate its clock, and reports 0 or infinity.
double TypicalLatency(const std::string& arguments) {
  const std::string script = BothEnds(arguments) + " | awk '$1 ~ /^[0-9]+$/ {print $5}'; wait";
  for (int attempt = 0; attempt < 20; ++attempt) {
    FILE* const output = popen(script.c_str(), "r");
    Require(output != nullptr, "cannot start perftest");
    char line[64] = {};
    const double figure = std::fgets(line, sizeof line, output) ? std::strtod(line, nullptr) : 0;
    pclose(output);
    if (std::isnormal(figure)) return figure;
  }
  Fail("perftest gave no figure");
}

double PacketsReceived() {
  double packets = 0;
  std::ifstream counter("/sys/class/infiniband/rxe0/ports/1/hw_counters/rcvd_pkts");
  Require(static_cast<bool>(counter >> packets), "cannot read the NIC's counter");
  return packets;
}

// Starts `writer` as a new process, lets it warm up, and returns thousands of packets a second.
double PacketRate(const std::function<void()>& writer) {
  using std::this_thread::sleep_for;
  using namespace std::chrono_literals;
  return Child(writer).While([] {
    for (const double start = PacketsReceived(); PacketsReceived() < start + 1000;) sleep_for(0.1s);
    sleep_for(1s);
    const double before = PacketsReceived();
    const double seconds = Seconds([] { sleep_for(3s); });
    return (PacketsReceived() - before) / seconds / 1e3;
  });
}

}  // namespace

// The NIC's counter and one clock measure both. On both sides the writer spins on its completions
// and the target sleeps, and the path's MTU is the port's.
void WriteBandwidth() {
  constexpr size_t kBytes = 1 << 20;
  constexpr size_t kWindow = 16;
  const auto ours = [] {
    Link link(kBytes);
    for (size_t room = kWindow;;) {
      for (; room > 0; --room) link.near.Write(0, kBytes, 0);
      rdmareg_completion completion{};
      Check(rdmareg_queue_poll(link.near.queue, &completion, 1, &room));
      if (completion.reason != RDMAREG_OK) Fail(completion.message);
    }
  };
  const auto peer = [] {
    const std::string script = BothEnds("ib_write_bw -D 600 -Q 1 -s " + std::to_string(kBytes) +
                                        " -t " + std::to_string(kWindow));
    execlp("sh", "sh", "-c", (script + " >/dev/null").c_str(), nullptr);
  };
  Compare(
      "write_bw", "kpkt/s", kRounds, [&] { return PacketRate(ours); },
      [&] { return PacketRate(peer); });
}

// As ib_write_lat does it: each side writes when it sees the other's write land, and the figure is
// half of the median round trip. One thread plays both sides, so that with the daemon's there are
// two busy threads, as many as the peer has.
void WriteLatency() {
  constexpr int kTrips = 500;
  Link link(PageSize());
  uint64_t turn = 0;
  const auto pass = [&turn](Side& from, Side& to) {
    std::memcpy(from.memory + 64, &++turn, sizeof turn);
    from.Write(64, sizeof turn, 0);
    if (turn > 1) to.Collect(1);  // Of the write before this one.
    while (*reinterpret_cast<std::atomic<uint64_t>*>(to.memory) != turn) std::this_thread::yield();
  };

  const auto ours = [&] {
    std::vector<double> times(kTrips);
    for (double& time : times) {
      time = 1e6 / 2 * Seconds([&] {
               pass(link.near, link.far);
               pass(link.far, link.near);
             });
    }
    return Quantile(times, 0.5);
  };
  const std::string peer = "ib_write_lat -s 8 -n " + std::to_string(kTrips);
  Compare("write_lat", "us", kRounds, ours, [&] { return TypicalLatency(peer); });
}

void WriteAfterIdle() {
  Link link(PageSize());
  const auto ours = [&] { link.Write(8); };
  PlainVerbs verbs;
  const ibv_mr* const source = verbs.Register(link.near.memory, PageSize());
  const ibv_mr* const target = verbs.Register(link.far.memory, PageSize());
  const Scatter word(1, 8);
  const auto peer = [&] { verbs.Write(*source, *target, word); };
  Compare(
      "write_idle", "us", 9, [&] { return AfterIdle(ours); }, [&] { return AfterIdle(peer); });
}

void Paged() {
  const Scatter scatter(1'000, 32 << 10);
  Link link(scatter.pool_bytes);
  const auto ours = [&] { link.WritePages(scatter); };
  PlainVerbs verbs;
  const ibv_mr* const source = verbs.Register(link.near.memory, scatter.pool_bytes);
  const ibv_mr* const target = verbs.Register(link.far.memory, scatter.pool_bytes);
  const auto peer = [&] { verbs.Write(*source, *target, scatter); };
  Compare(
      "paged", "ms", 11, [&] { return 1e3 * Seconds(ours); }, [&] { return 1e3 * Seconds(peer); });
}

}  // namespace rdmareg::bench
