// The C ABI: queues, endpoints and operations.
#include <functional>
#include <span>
#include <string>
#include <utility>

#include "client/abi/handles.h"

namespace rdmareg::client {
namespace {

using PostMode = Endpoint::PostMode;

template <typename Take>
rdmareg_reason TakeCompletions(rdmareg_queue* handle, rdmareg_completion* completions,
                               size_t capacity, size_t* count, Take take) {
  if (count != nullptr) *count = 0;
  return With(handle, [&](Queue& queue) -> Status {
    if (capacity > 0) RDMAREG_TRY(NotNull(completions, "completions"));
    RDMAREG_TRY(NotNull(count, "count"));
    RDMAREG_ASSIGN(*count, take(queue, std::span(completions, capacity)));
    return {};
  });
}

rdmareg_reason Poll(rdmareg_queue* handle, rdmareg_completion* completions, size_t capacity,
                    size_t* count, Blocking blocking) {
  return TakeCompletions(handle, completions, capacity, count,
                         [&](Queue& queue, auto out) -> Result<size_t> {
                           if (out.empty()) return Fail(Reason::kInvalid, "`capacity` is 0");
                           return queue.Poll(out, blocking);
                         });
}

Status Describe(const rdmareg_operation& operation, OperationBuilder& builder) {
  RDMAREG_TRY(builder.Begin(operation));
  if (operation.local_count == 0) return {};
  RDMAREG_TRY(NotNull(operation.local, "local"));
  const bool raw = builder.one_sided() && (operation.flags & RDMAREG_POST_RAW_REMOTE) != 0;
  const bool described = builder.one_sided() && !raw;
  if (described) RDMAREG_TRY(NotNull(operation.remote, "remote"));

  uint64_t position = described ? operation.remote_offset : raw ? operation.remote_address : 0;
  for (const auto& [handle, offset, length] : std::span(operation.local, operation.local_count)) {
    RDMAREG_ASSIGN(Lease* const lease, Unwrap(handle));
    RDMAREG_TRY(described ? builder.Add(*lease, offset, length, *operation.remote, position)
                          : builder.Add(*lease, offset, length, position, operation.rkey));
    if (builder.one_sided()) position += length;
  }
  return {};
}

Status Describe(const rdmareg_pages& pages, OperationBuilder& builder) {
  if (pages.count == 0) return {};
  RDMAREG_ASSIGN(Lease* const lease, Unwrap(pages.lease));
  RDMAREG_TRY(CheckPages(pages));
  for (size_t i = 0; i < pages.count; ++i) {
    const uint64_t length = pages.lengths != nullptr ? pages.lengths[i] : pages.page_bytes;
    const Status status =
        builder.Add(*lease, pages.local_offsets[i], length, *pages.remote, pages.remote_offsets[i]);
    if (!status.ok()) return Fail(status.reason(), "page %zu: %s", i, status.message().c_str());
  }
  return {};
}

Status Describe(const rdmareg_transfer& transfer, OperationBuilder& builder) {
  if (transfer.opcode != RDMAREG_OP_WRITE && transfer.opcode != RDMAREG_OP_READ) {
    return Fail(Reason::kInvalid, "a transfer is a write or a read, and this has opcode %u",
                transfer.opcode);
  }
  if ((transfer.flags & RDMAREG_POST_RAW_REMOTE) != 0) {
    return Fail(Reason::kInvalid, "pages need a remote; see rdmareg_remote_from_segments");
  }
  RDMAREG_TRY(builder.Begin({.opcode = transfer.opcode,
                             .flags = transfer.flags | RDMAREG_POST_WAIT,
                             .tag = transfer.tag,
                             .stream = transfer.stream,
                             .event = transfer.event,
                             .timeout_ms = transfer.timeout_ms}));
  if (transfer.notice_length > RDMAREG_MAX_NOTICE) {
    return Fail(Reason::kRange, "the notice has %zu bytes; give at most %d, and send the rest",
                transfer.notice_length, RDMAREG_MAX_NOTICE);
  }
  if (transfer.notice_length > 0) RDMAREG_TRY(NotNull(transfer.notice, "notice"));
  if (transfer.notice != nullptr) {
    builder.AddNotice({static_cast<const char*>(transfer.notice), transfer.notice_length});
  }

  if (transfer.list_count > 0) RDMAREG_TRY(NotNull(transfer.lists, "lists"));
  for (size_t i = 0; i < transfer.list_count; ++i) {
    const Status status = Describe(transfer.lists[i], builder);
    if (!status.ok()) return Fail(status.reason(), "list %zu: %s", i, status.message().c_str());
  }
  return {};
}

template <typename Struct>
rdmareg_reason Post(rdmareg_endpoint* handle, const Struct* array, size_t count, PostMode mode,
                    const char* name) {
  const auto describe = [array](size_t index, OperationBuilder& builder) -> Status {
    // The caller's struct may be longer or shorter than ours.
    const auto* const theirs =
        reinterpret_cast<const Struct*>(reinterpret_cast<const char*>(array) + index * array->size);
    if (theirs->size != array->size) return Fail(Reason::kInvalid, "its `size` is not the first's");
    RDMAREG_ASSIGN(const Struct ours, ReadSized(theirs));
    return Describe(ours, builder);
  };
  bool posted = false;
  const rdmareg_reason reason = With(handle, [&](Endpoint& endpoint) -> Status {
    if (count > 0) RDMAREG_TRY(NotNull(array, name));
    RDMAREG_ASSIGN(posted, endpoint.Post(count, mode, std::ref(describe)));
    return {};
  });
  if (reason != RDMAREG_OK || posted) return reason;
  // This answer is an everyday one, so it is allocated only once.
  static const Status& busy =
      *new Status(Reason::kBusy, "the endpoint cannot take the operations yet; poll and try again");
  return Report(busy);
}

}  // namespace

Status CheckPages(const rdmareg_pages& pages) {
  RDMAREG_TRY(NotNull(pages.remote, "remote"));
  RDMAREG_TRY(NotNull(pages.local_offsets, "local_offsets"));
  RDMAREG_TRY(NotNull(pages.remote_offsets, "remote_offsets"));
  if (pages.lengths != nullptr || pages.page_bytes != 0) return {};
  return Fail(Reason::kInvalid, "the pages have no size; give `page_bytes` or `lengths`");
}

extern "C" {

rdmareg_reason rdmareg_queue_create(rdmareg_client* client, uint32_t entries,
                                    rdmareg_queue** queue) {
  return With(client, [&](rdmareg_client& self) -> Status {
    RDMAREG_TRY(NotNull(queue, "queue"));
    RDMAREG_ASSIGN(auto object, self.transfers.CreateQueue(entries));
    *queue = new rdmareg_queue{std::move(object)};
    return {};
  });
}

void rdmareg_queue_close(rdmareg_queue* queue) {
  if (queue != nullptr && !queue->stamp.forked()) delete queue;
}

rdmareg_reason rdmareg_queue_poll(rdmareg_queue* queue, rdmareg_completion* completions,
                                  size_t capacity, size_t* count) {
  return Poll(queue, completions, capacity, count, Blocking::kAllowed);
}

rdmareg_reason rdmareg_queue_try_poll(rdmareg_queue* queue, rdmareg_completion* completions,
                                      size_t capacity, size_t* count) {
  return Poll(queue, completions, capacity, count, Blocking::kNever);
}

rdmareg_reason rdmareg_queue_wait(rdmareg_queue* queue, rdmareg_completion* completions,
                                  size_t capacity, size_t* count, uint32_t timeout_ms) {
  return TakeCompletions(queue, completions, capacity, count, [&](Queue& self, auto out) {
    return self.Wait(out, self.DeadlineIn(timeout_ms));
  });
}

rdmareg_reason rdmareg_queue_fd(rdmareg_queue* queue, int* fd) {
  return With(queue, [&](Queue& self) -> Status {
    RDMAREG_TRY(NotNull(fd, "fd"));
    RDMAREG_ASSIGN(*fd, self.Descriptor());
    return {};
  });
}

rdmareg_reason rdmareg_endpoint_create(rdmareg_client* client,
                                       const rdmareg_endpoint_options* options,
                                       rdmareg_endpoint** endpoint) {
  return With(client, [&](rdmareg_client& self) -> Status {
    RDMAREG_TRY(NotNull(endpoint, "endpoint"));
    RDMAREG_ASSIGN(const rdmareg_endpoint_options ours, ReadSized(options));
    const Lease* near = nullptr;
    if (ours.near != nullptr) {
      RDMAREG_ASSIGN(near, Unwrap(ours.near));
    }
    if (ours.queue != nullptr) RDMAREG_TRY(Unwrap(ours.queue).status());
    RDMAREG_ASSIGN(auto object,
                   self.transfers.CreateEndpoint(
                       ours, near, ours.queue != nullptr ? ours.queue->object : nullptr));
    *endpoint = new rdmareg_endpoint{std::move(object)};
    return {};
  });
}

rdmareg_reason rdmareg_endpoint_shut_down(rdmareg_endpoint* endpoint) {
  return With(endpoint, [](Endpoint& self) { return self.ShutDown({}); });
}

void rdmareg_endpoint_close(rdmareg_endpoint* endpoint) {
  if (endpoint == nullptr || endpoint->stamp.forked()) return;
  With(endpoint, [](Endpoint& self) {
    self.Close();
    return Status();
  });
  delete endpoint;
}

rdmareg_reason rdmareg_endpoint_address(rdmareg_endpoint* endpoint, rdmareg_address* address) {
  return With(endpoint, [&](Endpoint& self) -> Status {
    RDMAREG_ASSIGN(const rdmareg_address ours, self.Address());
    return WriteSized(ours, address);
  });
}

rdmareg_reason rdmareg_endpoint_connect(rdmareg_endpoint* endpoint, const rdmareg_address* peer) {
  return With(endpoint, [&](Endpoint& self) -> Status {
    RDMAREG_TRY(NotNull(peer, "peer"));
    RDMAREG_ASSIGN(const rdmareg_address ours, ReadSized(peer));
    return self.Connect(ours);
  });
}

rdmareg_reason rdmareg_endpoint_reset(rdmareg_endpoint* endpoint) {
  return With(endpoint, [](Endpoint& self) { return self.Reset(); });
}

rdmareg_reason rdmareg_endpoint_query(rdmareg_endpoint* endpoint, rdmareg_endpoint_info* info) {
  return With(endpoint, [&](Endpoint& self) -> Status {
    thread_local std::string failure;
    RDMAREG_ASSIGN(const rdmareg_endpoint_info ours, self.Query(failure));
    return WriteSized(ours, info);
  });
}

rdmareg_reason rdmareg_endpoint_queue(rdmareg_endpoint* endpoint, rdmareg_queue** queue) {
  return With(endpoint, [&](Endpoint& self) -> Status {
    RDMAREG_TRY(NotNull(queue, "queue"));
    *queue = new rdmareg_queue{self.queue()};
    return {};
  });
}

rdmareg_reason rdmareg_post(rdmareg_endpoint* endpoint, const rdmareg_operation* operation) {
  return Post(endpoint, operation, 1, PostMode::kSingle, "operation");
}

rdmareg_reason rdmareg_post_batch(rdmareg_endpoint* endpoint, const rdmareg_operation* operations,
                                  size_t count) {
  return Post(endpoint, operations, count, PostMode::kBatch, "operations");
}

rdmareg_reason rdmareg_try_post(rdmareg_endpoint* endpoint, const rdmareg_operation* operations,
                                size_t count) {
  return Post(endpoint, operations, count, PostMode::kNeverBlock, "operations");
}

rdmareg_reason rdmareg_post_transfer(rdmareg_endpoint* endpoint, const rdmareg_transfer* transfer) {
  return Post(endpoint, transfer, 1, PostMode::kSingle, "transfer");
}

rdmareg_reason rdmareg_cancel(rdmareg_endpoint* endpoint, uint64_t tag) {
  return With(endpoint, [&](Endpoint& self) {
    self.Cancel(tag);
    return Status();
  });
}

rdmareg_reason rdmareg_await(rdmareg_endpoint* endpoint, uint64_t tag,
                             rdmareg_completion* completion, uint32_t timeout_ms) {
  return With(endpoint, [&](Endpoint& self) -> Status {
    RDMAREG_TRY(NotNull(completion, "completion"));
    RDMAREG_ASSIGN(*completion, self.Await(tag, self.queue()->DeadlineIn(timeout_ms)));
    return {};
  });
}

}  // extern "C"
}  // namespace rdmareg::client
