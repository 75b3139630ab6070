// Endpoints and transfers. transfer.h describes each call.
#ifndef RDMAREG_TRANSFER_HPP_
#define RDMAREG_TRANSFER_HPP_

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "rdmareg/client.hpp"
#include "rdmareg/peer.hpp"
#include "rdmareg/transfer.h"

namespace rdmareg {
inline namespace api1 {

// No value means the client's timeout.
using Timeout = std::optional<std::chrono::milliseconds>;

namespace detail {

inline uint32_t ToC(Timeout timeout) {
  return timeout ? static_cast<uint32_t>(std::clamp<int64_t>(timeout->count(), 1, UINT32_MAX)) : 0;
}

}  // namespace detail

struct Completion : rdmareg_completion {
  Status status() const { return reason == RDMAREG_OK ? Status() : Status(reason, message); }
};

// Thread-safe.
class Queue {
 public:
  Queue() = default;
  explicit Queue(rdmareg_queue* handle) : handle_(handle) {}

  static Result<Queue> Create(Client& client, uint32_t entries = 0) {
    return detail::Obtain<Queue, rdmareg_queue*>(
        [&](auto* out) { return rdmareg_queue_create(client.get(), entries, out); });
  }

  rdmareg_queue* get() const { return handle_.get(); }

  // These fill the front of `out`, and return the count.
  Result<size_t> Poll(Completion* out, size_t capacity) {
    return detail::Obtain<size_t>(
        [&](auto* count) { return rdmareg_queue_poll(get(), out, capacity, count); });
  }
  Result<size_t> TryPoll(Completion* out, size_t capacity) {
    return detail::Obtain<size_t>(
        [&](auto* count) { return rdmareg_queue_try_poll(get(), out, capacity, count); });
  }
  Result<size_t> Wait(Completion* out, size_t capacity, Timeout timeout = {}) {
    return detail::Obtain<size_t>([&](auto* count) {
      return rdmareg_queue_wait(get(), out, capacity, count, detail::ToC(timeout));
    });
  }

  Result<int> fd() {
    return detail::Obtain<int>([&](auto* out) { return rdmareg_queue_fd(get(), out); });
  }

 private:
  detail::Handle<rdmareg_queue, rdmareg_queue_close> handle_;
};

// Empty and zero mean the defaults of rdmareg_endpoint_options.
struct EndpointOptions {
  std::string device{};
  const Lease* near = nullptr;
  const Queue* queue = nullptr;
  uint32_t transport = RDMAREG_RC;
  std::string subnet{};
  std::string label{};
  uint32_t port = 0;
  uint32_t mtu = 0;
  uint32_t hop_limit = 0;
  uint32_t ack_timeout_us = 0;
  uint32_t rnr_delay_us = 0;
  uint32_t send_entries = 0;
  uint32_t receive_entries = 0;
  std::optional<uint32_t> gid_index{};
  std::optional<uint32_t> pkey{};
  std::optional<uint32_t> psn{};
  std::optional<uint32_t> traffic_class{};
  std::optional<uint32_t> service_level{};
  std::optional<uint32_t> retries{};
  std::optional<uint32_t> rnr_retries{};

  // The result points into this object.
  rdmareg_endpoint_options ToC() const {
    auto raw = detail::Sized<rdmareg_endpoint_options>();
    const auto give = [&raw](uint32_t bit, std::optional<uint32_t> value) {
      if (value) raw.given |= bit;
      return value.value_or(0);
    };
    raw.device = detail::OrNull(device);
    raw.near = near != nullptr ? near->get() : nullptr;
    raw.queue = queue != nullptr ? queue->get() : nullptr;
    raw.subnet = detail::OrNull(subnet);
    raw.label = detail::OrNull(label);
    raw.transport = transport;
    raw.port = port;
    raw.mtu = mtu;
    raw.hop_limit = hop_limit;
    raw.ack_timeout_us = ack_timeout_us;
    raw.rnr_delay_us = rnr_delay_us;
    raw.send_entries = send_entries;
    raw.receive_entries = receive_entries;
    raw.gid_index = give(RDMAREG_GIVEN_GID_INDEX, gid_index);
    raw.pkey = give(RDMAREG_GIVEN_PKEY, pkey);
    raw.psn = give(RDMAREG_GIVEN_PSN, psn);
    raw.traffic_class = give(RDMAREG_GIVEN_TRAFFIC_CLASS, traffic_class);
    raw.service_level = give(RDMAREG_GIVEN_SERVICE_LEVEL, service_level);
    raw.retries = give(RDMAREG_GIVEN_RETRIES, retries);
    raw.rnr_retries = give(RDMAREG_GIVEN_RNR_RETRIES, rnr_retries);
    return raw;
  }
};

struct Slice : rdmareg_slice {
  Slice(const Lease& whole) : Slice(whole, 0, whole.length()) {}
  Slice(const Lease& part, uint64_t start, uint64_t size)
      : rdmareg_slice{part.get(), start, size} {}
};

// An operation's local memory: a lease, {lease, offset, length}, a vector of slices, or {} for no
// bytes. It refers to the vector, so it is for arguments only.
class Local {
 public:
  Local() = default;
  Local(const Lease& whole) : one_(whole) {}
  Local(const Lease& part, uint64_t offset, uint64_t length) : one_({part, offset, length}) {}
  Local(const std::vector<Slice>& slices) : many_(slices.data()), count_(slices.size()) {}

  const rdmareg_slice* data() const { return one_ ? &*one_ : many_; }
  size_t size() const { return one_ ? 1 : count_; }

 private:
  std::optional<Slice> one_;
  const Slice* many_ = nullptr;
  size_t count_ = 0;
};

// Pages of one lease, and where each is in the peer's memory.
struct Pages {
  const Lease& lease;
  const Remote& remote;
  std::vector<uint64_t> local_offsets{};
  std::vector<uint64_t> remote_offsets{};
  uint64_t page_bytes = 0;
  std::vector<uint64_t> lengths{};  // If the pages differ.
};

struct PostOptions {
  uint64_t tag = 0;
  uint32_t flags = 0;                        // RDMAREG_POST_*
  std::optional<uint32_t> immediate{};       // For Write and Send.
  std::optional<std::string_view> notice{};  // For WritePages, ReadPages and a Peer.
  Timeout timeout{};
  void* stream = nullptr;
  void* event = nullptr;
};

namespace detail {

template <typename Struct>
Struct Begin(uint32_t opcode, const PostOptions& options) {
  auto raw = Sized<Struct>();
  raw.opcode = opcode;
  raw.flags = options.flags;
  raw.tag = options.tag;
  raw.stream = options.stream;
  raw.event = options.event;
  raw.timeout_ms = ToC(options.timeout);
  return raw;
}

// The results of these two point into their arguments.
inline Status ToC(const std::vector<Pages>& lists, std::vector<rdmareg_pages>& raw) {
  for (const Pages& pages : lists) {
    const size_t count = pages.local_offsets.size();
    const bool uniform = pages.lengths.empty();
    if (pages.remote_offsets.size() != count || (!uniform && pages.lengths.size() != count)) {
      return {RDMAREG_INVALID, "the vectors of a list of pages differ in length"};
    }
    raw.push_back({pages.lease.get(), pages.remote.get(), pages.local_offsets.data(),
                   pages.remote_offsets.data(), uniform ? nullptr : pages.lengths.data(),
                   pages.page_bytes, count});
  }
  return {};
}

inline rdmareg_transfer TransferOf(uint32_t opcode, const std::vector<rdmareg_pages>& lists,
                                   const PostOptions& options) {
  auto raw = Begin<rdmareg_transfer>(opcode, options);
  raw.lists = lists.data();
  raw.list_count = lists.size();
  if (options.notice) {
    raw.notice = options.notice->empty() ? "" : options.notice->data();
    raw.notice_length = options.notice->size();
  }
  return raw;
}

}  // namespace detail

// For Endpoint::Post and TryPost. It refers to its slices and its remote descriptor.
//   Operation(RDMAREG_OP_WRITE, &slice, 1, {.tag = 7}).At(address, rkey)
struct Operation : rdmareg_operation {
  Operation() : rdmareg_operation(detail::Sized<rdmareg_operation>()) {}
  // With an immediate in `options`, a write or send becomes one with immediate.
  Operation(uint32_t code, const rdmareg_slice* slices, size_t count,
            const PostOptions& options = {})
      : rdmareg_operation(detail::Begin<rdmareg_operation>(code, options)) {
    local = slices;
    local_count = count;
    immediate = options.immediate.value_or(0);
    if (options.immediate && code == RDMAREG_OP_WRITE) opcode = RDMAREG_OP_WRITE_IMMEDIATE;
    if (options.immediate && code == RDMAREG_OP_SEND) opcode = RDMAREG_OP_SEND_IMMEDIATE;
  }

  // These name the peer's memory.
  Operation& At(const Remote& memory, uint64_t offset = 0) {
    flags &= ~uint32_t{RDMAREG_POST_RAW_REMOTE};
    remote = memory.get();
    remote_offset = offset;
    return *this;
  }
  Operation& At(uint64_t address, uint32_t key) {
    flags |= RDMAREG_POST_RAW_REMOTE;
    remote_address = address;
    rkey = key;
    return *this;
  }
};

// Thread-safe. The destructor closes it.
class Endpoint {
 public:
  Endpoint() = default;
  explicit Endpoint(rdmareg_endpoint* handle) : handle_(handle) {}

  static Result<Endpoint> Create(Client& client, const EndpointOptions& options = {}) {
    const auto raw = options.ToC();
    return detail::Obtain<Endpoint, rdmareg_endpoint*>(
        [&](auto* out) { return rdmareg_endpoint_create(client.get(), &raw, out); });
  }

  rdmareg_endpoint* get() const { return handle_.get(); }
  explicit operator bool() const { return handle_ != nullptr; }

  Result<Address> address() const {
    return detail::Obtain<Address>([&](auto* out) { return rdmareg_endpoint_address(get(), out); },
                                   Address());
  }
  Result<Queue> queue() const {
    return detail::Obtain<Queue, rdmareg_queue*>(
        [&](auto* out) { return rdmareg_endpoint_queue(get(), out); });
  }
  Result<rdmareg_endpoint_info> Query() const {
    return detail::Obtain<rdmareg_endpoint_info>(
        [&](auto* out) { return rdmareg_endpoint_query(get(), out); },
        detail::Sized<rdmareg_endpoint_info>());
  }

  Status Connect(const Address& peer) { return Status::Of(rdmareg_endpoint_connect(get(), &peer)); }
  Status Reset() { return Status::Of(rdmareg_endpoint_reset(get())); }
  Status ShutDown() { return Status::Of(rdmareg_endpoint_shut_down(get())); }

  Status Write(const Local& local, const Remote& remote, uint64_t offset = 0,
               const PostOptions& options = {}) {
    return PostOne(RDMAREG_OP_WRITE, local, options, remote.get(), offset);
  }
  Status Read(const Local& local, const Remote& remote, uint64_t offset = 0,
              const PostOptions& options = {}) {
    return PostOne(RDMAREG_OP_READ, local, options, remote.get(), offset);
  }
  Status Send(const Local& local, const PostOptions& options = {}) {
    return PostOne(RDMAREG_OP_SEND, local, options);
  }
  Status Receive(const Local& local, const PostOptions& options = {}) {
    return PostOne(RDMAREG_OP_RECEIVE, local, options);
  }
  Status CompareSwap(const Local& old_value, const Remote& remote, uint64_t offset,
                     uint64_t expected, uint64_t desired, const PostOptions& options = {}) {
    return PostOne(RDMAREG_OP_COMPARE_SWAP, old_value, options, remote.get(), offset, expected,
                   desired);
  }
  Status FetchAdd(const Local& old_value, const Remote& remote, uint64_t offset, uint64_t amount,
                  const PostOptions& options = {}) {
    return PostOne(RDMAREG_OP_FETCH_ADD, old_value, options, remote.get(), offset, amount);
  }

  Status Post(const Operation& operation) { return Status::Of(rdmareg_post(get(), &operation)); }
  // These post all of the operations or none. TryPost gives false in place of RDMAREG_BUSY.
  Status Post(const Operation* operations, size_t count) {
    return Status::Of(rdmareg_post_batch(get(), operations, count));
  }
  Result<bool> TryPost(const Operation* operations, size_t count) {
    const rdmareg_reason reason = rdmareg_try_post(get(), operations, count);
    return Result<bool>::Of(reason == RDMAREG_BUSY ? RDMAREG_OK : reason, reason == RDMAREG_OK);
  }

  Status WritePages(const std::vector<Pages>& lists, const PostOptions& options = {}) {
    return Transfer(RDMAREG_OP_WRITE, lists, options);
  }
  Status ReadPages(const std::vector<Pages>& lists, const PostOptions& options = {}) {
    return Transfer(RDMAREG_OP_READ, lists, options);
  }

  Status Cancel(uint64_t tag) { return Status::Of(rdmareg_cancel(get(), tag)); }

  // Fails if the wait does, and also if the operation has.
  Result<Completion> Await(uint64_t tag = 0, Timeout timeout = {}) {
    Completion completion{};
    const rdmareg_reason reason = rdmareg_await(get(), tag, &completion, detail::ToC(timeout));
    if (reason == RDMAREG_OK && completion.reason != RDMAREG_OK) return completion.status();
    return Result<Completion>::Of(reason, completion);
  }

 private:
  Status PostOne(uint32_t opcode, const Local& local, const PostOptions& options,
                 const rdmareg_remote* remote = nullptr, uint64_t offset = 0, uint64_t operand = 0,
                 uint64_t swap = 0) {
    if (options.notice) return {RDMAREG_INVALID, "only WritePages and ReadPages take a notice"};
    Operation raw(opcode, local.data(), local.size(), options);
    raw.remote = remote;
    raw.remote_offset = offset;
    raw.operand = operand;
    raw.swap = swap;
    return Post(raw);
  }

  Status Transfer(uint32_t opcode, const std::vector<Pages>& lists, const PostOptions& options) {
    std::vector<rdmareg_pages> raw_lists;
    if (Status status = detail::ToC(lists, raw_lists); !status.ok()) return status;
    const rdmareg_transfer raw = detail::TransferOf(opcode, raw_lists, options);
    return Status::Of(rdmareg_post_transfer(get(), &raw));
  }

  detail::Handle<rdmareg_endpoint, rdmareg_endpoint_close> handle_;
};

// A direct client's own context and protection domain, which stay the client's.
struct DirectVerbs {
  ibv_context* context = nullptr;
  ibv_pd* pd = nullptr;

  static Result<DirectVerbs> Of(Client& client, const std::string& device = {}) {
    return detail::Obtain<DirectVerbs>([&](DirectVerbs* out) {
      return rdmareg_direct_verbs(client.get(), detail::OrNull(device), &out->context, &out->pd);
    });
  }
};

static_assert(sizeof(Completion) == sizeof(rdmareg_completion) &&
              sizeof(Slice) == sizeof(rdmareg_slice) &&
              sizeof(Operation) == sizeof(rdmareg_operation));

}  // namespace api1
}  // namespace rdmareg

#endif  // RDMAREG_TRANSFER_HPP_
