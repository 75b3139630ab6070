// The client's cache against UCX's, on the same addresses in the same order.
#include <sched.h>
#include <sys/mman.h>

#include <random>
#include <thread>
#include <vector>

#include "base/mapping.h"
#include "tests/bench/rows.h"

extern "C" {
#include <ucs/memory/rcache.h>
}

namespace rdmareg::bench {
namespace {

constexpr size_t kCalls = 500'000;
constexpr size_t kAllocations = 1'000;

// UCX's transports keep their keys behind the region like this.
struct UcxRegion {
  ucs_rcache_region_t region;
  uint32_t rkey;
};

ucs_status_t GiveKey(void*, ucs_rcache_t*, void*, ucs_rcache_region_t* region, uint16_t) {
  reinterpret_cast<UcxRegion*>(region)->rkey = 1;
  return UCS_OK;
}

// With no memory hooks, no check of page frames and no limit that would evict.
ucs_rcache_t* NewUcxCache() {
  static constexpr ucs_rcache_ops_t kOperations{
      .mem_reg = GiveKey, .mem_dereg = [](auto...) {}, .dump_region = [](auto...) {}};
  const ucs_rcache_params_t parameters{.region_struct_size = sizeof(UcxRegion),
                                       .alignment = PageSize(),
                                       .max_alignment = PageSize(),
                                       .ops = &kOperations,
                                       .flags = UCS_RCACHE_FLAG_NO_PFN_CHECK,
                                       .max_regions = ~0UL,
                                       .max_size = SIZE_MAX,
                                       .max_unreleased = SIZE_MAX};
  ucs_rcache_t* cache = nullptr;
  Require(ucs_rcache_create(&parameters, "bench", nullptr, &cache) == UCS_OK, "no UCX cache");
  return cache;
}

// Keeps this thread on the last but `rank` of its processors. Otherwise the two sides' rounds take
// turns between processors, whose speeds can differ by half in a virtual machine.
void Settle(size_t rank) {
  cpu_set_t cpus;
  Require(sched_getaffinity(0, sizeof cpus, &cpus) == 0, "cannot list the processors");
  for (int cpu = CPU_SETSIZE - 1; cpu >= 0; --cpu) {
    if (!CPU_ISSET(cpu, &cpus) || rank-- > 0) continue;
    CPU_ZERO(&cpus);
    CPU_SET(cpu, &cpus);
    Require(sched_setaffinity(0, sizeof cpus, &cpus) == 0, "cannot choose a processor");
    return;
  }
}

// Nanoseconds for one call, as each thread sees it.
template <typename Use>
double Time(const std::vector<std::vector<void*>>& orders, Use use) {
  const size_t size = PageSize();
  return 1e9 / kCalls * Seconds([&] {
           std::vector<std::jthread> threads;
           threads.reserve(orders.size());
           for (const std::vector<void*>& order : orders) {
             threads.emplace_back([&, rank = threads.size()] {
               Settle(rank);
               for (void* const page : order) Require(use(page, size) != 0, "no key");
             });
           }
         });
}

}  // namespace

void Hit(const char* id, HitLoad load) {
  const size_t region_bytes = load.pages_each * PageSize();
  // A key that peers can write with is exact, so it would serve no part of its region.
  const rdmareg_register_options options{
      .size = sizeof options,
      .access = load.pages_each == 1 ? RDMAREG_ACCESS_REMOTE_WRITE : RDMAREG_ACCESS_REMOTE_READ,
      .flags = RDMAREG_KEEP};
  Client client = *Client::Connect({.keep_count = load.regions});
  const auto ours = [&](void* pointer, size_t length) {
    rdmareg_lease* lease = nullptr;
    rdmareg_segment segment;
    Check(rdmareg_register(client.get(), pointer, length, &options, &lease));
    Check(rdmareg_lease_segment(lease, nullptr, &segment));
    Check(rdmareg_release(lease));
    return segment.rkey;
  };
  const auto peer = [cache = NewUcxCache()](void* pointer, size_t length) {
    ucs_rcache_region_t* region = nullptr;
    Require(ucs_rcache_get(cache, pointer, length, PROT_READ | PROT_WRITE, nullptr, &region) == 0,
            "UCX failed");
    const uint32_t rkey = reinterpret_cast<UcxRegion*>(region)->rkey;
    ucs_rcache_region_put(cache, region);
    return rkey;
  };

  std::vector<Lease> allocations;
  std::vector<void*> pages;
  while (allocations.size() < kAllocations) {
    rdmareg_lease_info info{.size = sizeof info};
    allocations.push_back(*client.Allocate(load.regions / kAllocations * region_bytes));
    Check(rdmareg_lease_get_info(allocations.back().get(), &info));
    for (size_t at = 0; at < info.length; at += PageSize()) {
      pages.push_back(static_cast<std::byte*>(info.pointer) + at);
      if (at % region_bytes != 0) continue;
      ours(pages.back(), region_bytes);
      peer(pages.back(), region_bytes);
    }
  }

  std::mt19937_64 random(1);
  std::vector orders(load.threads, std::vector<void*>(kCalls));
  for (std::vector<void*>& order : orders) {
    for (void*& page : order) page = pages[random() % pages.size()];
  }
  const auto misses = [&] {
    rdmareg_statistics statistics{.size = sizeof statistics};
    Check(rdmareg_get_statistics(client.get(), &statistics));
    return statistics.misses;
  };
  const uint64_t before = misses();
  Compare(
      id, "ns", 11, [&] { return Time(orders, ours); }, [&] { return Time(orders, peer); });
  Require(misses() == before, "some of the timed calls were misses");
  client.Disconnect();
}

}  // namespace rdmareg::bench
