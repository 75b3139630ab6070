// A write through the rings against the least that two processes can do.
#include <atomic>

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

  Side near(PageSize());
  Side far(PageSize());
  near.Connect(far);
  const auto ours = [&] {
    near.Write(0, 8, 0);
    near.Collect(1);
  };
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

}  // namespace rdmareg::bench
