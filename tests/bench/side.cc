#include "tests/bench/side.h"

#include <algorithm>
#include <random>
#include <utility>

namespace rdmareg::bench {

Scatter::Scatter(size_t pages, size_t page_bytes)
    : page_bytes(page_bytes), pool_bytes(2 * pages * page_bytes) {
  for (uint64_t at = 0; at < pool_bytes; at += 2 * page_bytes) from.push_back(at);
  to = from;
  std::mt19937_64 random(1);
  std::shuffle(from.begin(), from.end(), random);
  std::shuffle(to.begin(), to.end(), random);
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

void Side::Write(uint64_t offset, uint64_t length, uint64_t remote_offset) {
  const rdmareg_slice local{lease.get(), offset, length};
  const rdmareg_operation write{.size = sizeof write,
                                .opcode = RDMAREG_OP_WRITE,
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

Link::Link(size_t near_bytes, size_t far_bytes) : near(near_bytes), far(far_bytes) {
  for (const auto& [from, to] : {std::pair(&near, &far), std::pair(&far, &near)}) {
    rdmareg_address address{.size = sizeof address};
    Check(rdmareg_endpoint_address(to->endpoint, &address));
    Check(rdmareg_endpoint_connect(from->endpoint, &address));
    Check(rdmareg_remote_from_lease(to->lease.get(), nullptr, &from->remote));
  }
}

void Link::Write(uint64_t length) {
  near.Write(0, length, 0);
  near.Collect(1);
}

void Link::WritePages(const Scatter& scatter) {
  const rdmareg_pages pages{.lease = near.lease.get(),
                            .remote = near.remote,
                            .local_offsets = scatter.from.data(),
                            .remote_offsets = scatter.to.data(),
                            .page_bytes = scatter.page_bytes,
                            .count = scatter.from.size()};
  const rdmareg_transfer transfer{
      .size = sizeof transfer, .opcode = RDMAREG_OP_WRITE, .lists = &pages, .list_count = 1};
  Check(rdmareg_post_transfer(near.endpoint, &transfer));
  near.Collect(1);
}

}  // namespace rdmareg::bench
