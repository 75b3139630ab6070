// The C functions for queues, endpoints and operations.
#include <string>
#include <utility>

#include "client/abi/guard.h"
#include "client/transfer/handles.h"

namespace rdmareg::client {
namespace {

template <typename Handle>
auto ObjectOf(Handle* handle, const char* name) -> Result<decltype(handle->object.get())> {
  RDMAREG_TRY(NotNull(handle, name));
  RDMAREG_TRY(handle->stamp.Check());
  return handle->object.get();
}

template <typename Take>
rdmareg_reason TakeCompletions(rdmareg_queue* handle, rdmareg_completion* completions,
                               size_t capacity, size_t* count, Take take) {
  if (count != nullptr) *count = 0;
  return With(handle, [&](Queue& queue) -> Status {
    RDMAREG_TRY(NotNull(completions, "completions"));
    RDMAREG_TRY(NotNull(count, "count"));
    if (capacity == 0) return Fail(Reason::kInvalid, "`capacity` is 0");
    RDMAREG_ASSIGN(*count, take(queue, std::span(completions, capacity)));
    return {};
  });
}

template <typename Asked>
rdmareg_reason Post(rdmareg_endpoint* handle, const Asked* theirs, const char* name) {
  return With(handle, [&](Endpoint& endpoint) -> Status {
    RDMAREG_TRY(NotNull(theirs, name));
    RDMAREG_ASSIGN(const Asked asked, ReadSized(theirs));
    RDMAREG_ASSIGN(Plan plan, Plan::Of(asked, endpoint.peer_epoch()));
    return Launch(endpoint, std::move(plan), endpoint.queue()->DeadlineIn(asked.timeout_ms));
  });
}

}  // namespace

Result<Queue*> Unwrap(rdmareg_queue* handle) { return ObjectOf(handle, "queue"); }
Result<Endpoint*> Unwrap(rdmareg_endpoint* handle) { return ObjectOf(handle, "endpoint"); }

extern "C" {

rdmareg_reason rdmareg_queue_create(rdmareg_client* client, uint32_t entries,
                                    rdmareg_queue** queue) {
  return With(client, [&](Client& self) -> Status {
    RDMAREG_TRY(NotNull(queue, "queue"));
    RDMAREG_ASSIGN(auto object, Queue::Create(self, entries));
    *queue = new rdmareg_queue{std::move(object)};
    return {};
  });
}

void rdmareg_queue_close(rdmareg_queue* queue) {
  if (queue != nullptr && !queue->stamp.forked()) delete queue;
}

rdmareg_reason rdmareg_queue_poll(rdmareg_queue* queue, rdmareg_completion* completions,
                                  size_t capacity, size_t* count) {
  return TakeCompletions(queue, completions, capacity, count,
                         [](Queue& self, auto out) { return self.Poll(out); });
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
  return With(client, [&](Client& self) -> Status {
    RDMAREG_TRY(NotNull(endpoint, "endpoint"));
    RDMAREG_ASSIGN(const rdmareg_endpoint_options ours, ReadSized(options));
    if (ours.queue != nullptr) RDMAREG_TRY(Unwrap(ours.queue).status());
    RDMAREG_ASSIGN(
        auto object,
        Endpoint::Create(self, ours, ours.queue != nullptr ? ours.queue->object : nullptr));
    *endpoint = new rdmareg_endpoint{std::move(object)};
    return {};
  });
}

rdmareg_reason rdmareg_endpoint_shut_down(rdmareg_endpoint* endpoint) {
  return With(endpoint, [](Endpoint& self) { return self.ShutDown(); });
}

void rdmareg_endpoint_close(rdmareg_endpoint* endpoint) {
  if (endpoint == nullptr || endpoint->stamp.forked()) return;
  With(endpoint, [](Endpoint& self) {
    self.Abandon();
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
  return Post(endpoint, operation, "operation");
}

rdmareg_reason rdmareg_post_transfer(rdmareg_endpoint* endpoint, const rdmareg_transfer* transfer) {
  return Post(endpoint, transfer, "transfer");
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
