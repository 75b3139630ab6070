// Streams and events, and waiting for them with a deadline, which neither runtime offers.
#ifndef RDMAREG_CLIENT_GPU_STREAM_H_
#define RDMAREG_CLIENT_GPU_STREAM_H_

#include <cstdint>
#include <optional>
#include <utility>

#include "client/gpu/runtime.h"
#include "client/support/deadline.h"
#include "client/support/interrupt.h"

namespace rdmareg::client::gpu {

// Owns a stream or an event.
template <auto Destroy>
class Owned {
 public:
  Owned(const Context& context, api::Handle handle) : context_(context), handle_(handle) {}
  Owned(Owned&& other) noexcept : context_(other.context_), handle_(other.Release()) {}
  Owned& operator=(Owned other) noexcept {
    std::swap(context_, other.context_);
    std::swap(handle_, other.handle_);
    return *this;
  }
  ~Owned() {
    // This fails only once the context is gone, and the handle with it.
    if (handle_ != nullptr) (void)Call(context_, "clean up", Destroy, handle_);
  }

  const Context& context() const { return context_; }
  api::Handle get() const { return handle_; }
  api::Handle Release() { return std::exchange(handle_, nullptr); }

 private:
  Context context_;
  api::Handle handle_;
};

using Stream = Owned<&api::SharedCalls::StreamDestroy>;
using Event = Owned<&api::SharedCalls::EventDestroy>;

Result<Stream> MakeStream(const Context& context);
Result<Event> MakeEvent(const Context& context);
// An event for the work queued on `stream` so far.
Result<Event> Mark(const Context& context, api::Handle stream);

// Our name for the default stream becomes the one that both runtimes know.
inline api::Handle NativeStream(void* stream) {
  return stream == RDMAREG_DEFAULT_STREAM ? nullptr : stream;
}

// 0 means the default.
Deadline DeadlineIn(uint32_t timeout_ms);

// The program can interrupt these only if `interrupt` is given. A copy of ours is never given up.
Status AwaitEvent(const Context& context, api::Handle event, Deadline deadline,
                  InterruptPoll* interrupt = nullptr);
// Waits for what is queued now. `stream` is native.
Status AwaitStream(const Context& context, api::Handle stream, Deadline deadline,
                   InterruptPoll* interrupt = nullptr);

// Waits, with no limit, for the work on all of the context's streams.
void AwaitAllWork(const Context& context);

// The program's GPU work that has to finish before memory is touched, as the C ABI names it.
struct PendingWork {
  bool empty() const { return stream == nullptr && event == nullptr; }
  // In the memory's context or, for host memory (nullopt), in the thread's current one.
  Status Await(std::optional<Context> context, Deadline deadline) const;

  void* stream = nullptr;
  void* event = nullptr;
};

}  // namespace rdmareg::client::gpu

#endif  // RDMAREG_CLIENT_GPU_STREAM_H_
