// The rows that need a NIC: Soft-RoCE, in the guest.
#include <fcntl.h>
#include <linux/udmabuf.h>
#include <sys/ioctl.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>
#include <thread>

#include "base/mapping.h"
#include "tests/bench/plain_verbs.h"
#include "tests/bench/rows.h"

namespace rdmareg::bench {
namespace {

constexpr int kRounds = 5;

// Runs both ends of a perftest program, and returns a column of its result.
double Perftest(const std::string& arguments, int column) {
  const std::string program = arguments + " -d rxe0 -x 1 -F";
  const std::string script = program + " >/dev/null 2>&1 & " +
                             "until ss -Hltn sport 18515 | grep -q .; do sleep 0.1; done; " +
                             program + " 127.0.0.1 2>/dev/null | awk '$1 ~ /^[0-9]+$/ {print $" +
                             std::to_string(column) + "}'; wait";
  // Under emulation perftest sometimes fails to calibrate its clock, and reports 0 or infinity.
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

UniqueFd NewDmaBuf(size_t size) {
  const UniqueFd device(open("/dev/udmabuf", O_RDWR));
  const UniqueFd memory = NewMemfd(size);
  udmabuf_create request{.memfd = static_cast<uint32_t>(memory.get()), .size = size};
  UniqueFd fd(ioctl(device.get(), UDMABUF_CREATE, &request));
  Require(static_cast<bool>(fd), "cannot make a udmabuf");
  return fd;
}

}  // namespace

// Ours starts from pointers, which the stand-in CUDA library exports as udmabufs. Neither side is
// timed while the kernel makes those.
void Model() {
  setenv("STANDIN_REEXPORT", "1", 1);
  constexpr size_t kAllocations = 30;
  constexpr size_t kTensorBytes = 20 << 10;
  constexpr size_t kAllocationBytes = 100 * kTensorBytes;
  std::vector<gpu::Memory> memories;
  std::vector<UniqueFd> fds;
  std::vector<BatchItem> tensors;
  while (fds.size() < kAllocations) {
    fds.push_back(NewDmaBuf(kAllocationBytes));
    auto* const start =
        static_cast<std::byte*>(memories.emplace_back(*gpu::Allocate(kAllocationBytes)).get());
    for (size_t at = 0; at < kAllocationBytes; at += kTensorBytes) {
      tensors.emplace_back(start + at, kTensorBytes);
    }
  }

  Client client = *Client::Connect();
  const auto ours = [&] {
    std::vector<Result<Lease>> leases;
    const double seconds = Seconds([&] {
      leases = client.RegisterBatch(
          tensors, {.access = RDMAREG_ACCESS_REMOTE_READ, .flags = RDMAREG_REQUIRE_DIRECT});
    });
    for (const Result<Lease>& lease : leases) lease.status().Raise();
    return 1e3 * seconds;
  };
  const PlainVerbs verbs;
  const auto peer = [&] {
    std::vector<ibv_mr*> regions;
    const double seconds = Seconds([&] {
      for (const UniqueFd& fd : fds) {
        for (size_t at = 0; at < kAllocationBytes; at += kTensorBytes) {
          regions.push_back(ibv_reg_dmabuf_mr(verbs.pd(), at, kTensorBytes, at, fd.get(),
                                              IBV_ACCESS_REMOTE_READ));
        }
      }
    });
    for (ibv_mr* region : regions) Require(region && ibv_dereg_mr(region) == 0, "cannot register");
    return 1e3 * seconds;
  };
  Compare("model", "ms", kRounds, ours, peer);
}

void WriteBandwidth() {
  constexpr size_t kBytes = 1 << 20;
  constexpr int kWrites = 32;
  Side near(kBytes);
  Side far(kBytes);
  near.Connect(far);
  const auto ours = [&] {
    return kWrites / Seconds([&] {
             for (int i = 0; i < kWrites; ++i) near.Write(0, kBytes, 0);
             near.Collect(kWrites);
           });
  };
  const std::string peer = "ib_write_bw -s 1048576 -n " + std::to_string(kWrites);
  Compare("write_bw", "MiB/s", kRounds, ours, [&] { return Perftest(peer, 4); });
}

// As ib_write_lat does it: each side writes when it sees the other's write land, and the figure is
// half of the median round trip. One thread plays both sides, so that with the daemon's there are
// two busy threads, as many as the peer has.
void WriteLatency() {
  constexpr int kTrips = 500;
  Side near(PageSize());
  Side far(PageSize());
  near.Connect(far);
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
               pass(near, far);
               pass(far, near);
             });
    }
    return Quantile(times, 0.5);
  };
  const std::string peer = "ib_write_lat -s 8 -n " + std::to_string(kTrips);
  Compare("write_lat", "us", kRounds, ours, [&] { return Perftest(peer, 5); });
}

void Paged() {
  constexpr size_t kPages = 1'000;
  constexpr size_t kPageBytes = 32 << 10;
  constexpr size_t kBytes = 2 * kPages * kPageBytes;  // Every other page, so that none merge.
  std::vector<uint64_t> from(kPages);
  for (size_t i = 0; i < kPages; ++i) from[i] = 2 * i * kPageBytes;
  std::vector<uint64_t> to = from;
  std::mt19937_64 random(1);
  std::shuffle(from.begin(), from.end(), random);
  std::shuffle(to.begin(), to.end(), random);

  Side near(kBytes);
  Side far(kBytes);
  near.Connect(far);
  const auto ours = [&] {
    const rdmareg_pages pages{near.lease.get(), near.remote, from.data(), to.data(),
                              nullptr,          kPageBytes,  kPages};
    const rdmareg_transfer transfer{
        .size = sizeof transfer, .opcode = RDMAREG_OP_WRITE, .lists = &pages, .list_count = 1};
    Check(rdmareg_post_transfer(near.endpoint, &transfer));
    near.Collect(1);
  };

  PlainVerbs verbs;
  constexpr int kAccess = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;
  const ibv_mr* const source = ibv_reg_mr(verbs.pd(), near.memory, kBytes, kAccess);
  const ibv_mr* const target = ibv_reg_mr(verbs.pd(), far.memory, kBytes, kAccess);
  Require(source != nullptr && target != nullptr, "cannot register");
  const auto peer = [&] {
    std::vector<ibv_sge> pieces(kPages);
    std::vector<ibv_send_wr> requests(kPages);
    for (size_t i = 0; i < kPages; ++i) {
      pieces[i] = {reinterpret_cast<uintptr_t>(near.memory + from[i]), kPageBytes, source->lkey};
      requests[i] = {.sg_list = &pieces[i], .num_sge = 1, .opcode = IBV_WR_RDMA_WRITE};
      requests[i].wr.rdma = {reinterpret_cast<uintptr_t>(far.memory + to[i]), target->rkey};
    }
    verbs.Run(requests);
  };
  Compare(
      "paged", "ms", kRounds, [&] { return 1e3 * Seconds(ours); },
      [&] { return 1e3 * Seconds(peer); });
}

}  // namespace rdmareg::bench
