// Writes through the rings against the least that could be done without them.
#include <sys/eventfd.h>

#include <atomic>
#include <cstring>

#include "base/mapping.h"
#include "tests/bench/rows.h"

namespace rdmareg::bench {

void Ring() {
  constexpr int kCalls = 50'000;
  struct Words {
    alignas(128) std::atomic<uint64_t> ping;
    alignas(128) std::atomic<uint64_t> pong;
  };
  const Mapping shared =
      Mapping::Map(-1, 0, sizeof(Words), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS);
  Words& words = *shared.As<Words>();
  const Child echo([&] {
    for (uint64_t turn = 1;; ++turn) {
      while (words.ping.load(std::memory_order_acquire) != turn) {
      }
      words.pong.store(turn, std::memory_order_release);
    }
  });

  Link link(PageSize());
  const auto ours = [&] { link.Write(8); };
  auto peer = [&, turn = uint64_t{0}]() mutable {
    words.ping.store(++turn, std::memory_order_release);
    while (words.pong.load(std::memory_order_acquire) != turn) {
    }
  };
  const auto time = [](auto& work) {
    work();  // Wakes the other side.
    return 1e9 / kCalls * Seconds([&] {
             for (int i = 0; i < kCalls; ++i) work();
           });
  };
  Compare(
      "ring", "ns", 15, [&] { return time(ours); },
      [&] { return echo.While([&] { return time(peer); }); });
}

// The peer wakes a sleeping process, and spins until that answers.
void RingAfterIdle() {
  const UniqueFd ping(eventfd(0, 0));
  const UniqueFd pong(eventfd(0, EFD_NONBLOCK));
  eventfd_t value = 0;
  const Child echo([&] {
    while (eventfd_read(ping.get(), &value) == 0) eventfd_write(pong.get(), 1);
  });
  Link link(PageSize());
  const auto ours = [&] { link.Write(8); };
  const auto peer = [&] {
    eventfd_write(ping.get(), 1);
    while (eventfd_read(pong.get(), &value) != 0) sched_yield();
  };
  Compare(
      "ring_idle", "us", 9, [&] { return AfterIdle(ours); },
      [&] { return echo.While([&] { return AfterIdle(peer); }); });
}

void RingPages() {
  const Scatter scatter(32'768, 4096);
  Link link(scatter.pool_bytes);
  const auto ours = [&] { link.WritePages(scatter); };
  const auto peer = [&] {
    for (size_t i = 0; i < scatter.from.size(); ++i) {
      std::memcpy(link.far.memory + scatter.to[i], link.near.memory + scatter.from[i],
                  scatter.page_bytes);
    }
  };
  const auto rate = [&](auto work) {
    std::memset(link.near.memory, ++*reinterpret_cast<uint8_t*>(link.near.memory),
                scatter.pool_bytes);
    const double seconds = Seconds(work);
    for (const uint64_t at : scatter.to) {
      Require(link.far.memory[at] == *link.near.memory, "a page is wrong");
    }
    return static_cast<double>(scatter.from.size()) / seconds / 1e6;
  };
  Compare(
      "ring_pages", "M/s", 15, [&] { return rate(ours); }, [&] { return rate(peer); });
}

}  // namespace rdmareg::bench
