#include "client/gpu/stream.h"

#include <algorithm>
#include <chrono>
#include <thread>

#include "client/support/interrupt.h"

namespace rdmareg::client::gpu {
namespace {

using Calls = api::SharedCalls;
using std::chrono::microseconds;

constexpr std::chrono::seconds kDefaultTimeout(30);
constexpr microseconds kSpin(500);
constexpr microseconds kLongestSleep(1000);

Status Poll(const Context& context, api::Code (*query)(api::Handle), api::Handle handle,
            Deadline deadline, InterruptPoll* interrupt) {
  RDMAREG_ASSIGN(const Scope scope, Scope::Enter(context));
  const Runtime& runtime = context.runtime();
  for (const auto start = Clock::now();;) {
    const api::Code code = query(handle);
    if (runtime.Succeeded(code)) return {};
    if (code != api::kNotReady) return runtime.Check(code, "finish the work on a stream");
    const auto now = Clock::now();
    if (now >= deadline) {
      return Fail(Reason::kTimeout,
                  "%s GPU %d did not finish its work in time; look for a kernel that hangs, or "
                  "allow longer",
                  runtime.name(), context.gpu.ordinal);
    }
    if (interrupt != nullptr) RDMAREG_TRY(interrupt->Check());
    // Sleeping for a fraction of the time waited so far adds only that fraction to a long wait.
    if (now - start > kSpin) {
      std::this_thread::sleep_for(std::min<Clock::duration>((now - start) / 32, kLongestSleep));
    }
  }
}

Result<Context> ProgramsContext() {
  for (const Vendor vendor : kVendors) {
    Runtime* const runtime = Runtime::Running(vendor);
    if (runtime == nullptr) continue;
    const std::optional<Context> current = runtime->CurrentContext();
    return current ? *current : runtime->PrimaryContext(0);
  }
  return Fail(Reason::kGpu, "a stream or event was given, but this process has not started a GPU");
}

}  // namespace

Result<Stream> MakeStream(const Context& context) {
  api::Handle stream = nullptr;
  RDMAREG_TRY(
      Call(context, "make a stream", &Calls::StreamCreate, &stream, api::kStreamNonBlocking));
  return Stream(context, stream);
}

Result<Event> MakeEvent(const Context& context) {
  api::Handle event = nullptr;
  RDMAREG_TRY(Call(context, "make an event", &Calls::EventCreate, &event, api::kEventNoTiming));
  return Event(context, event);
}

Result<Event> Mark(const Context& context, api::Handle stream) {
  RDMAREG_ASSIGN(Event event, MakeEvent(context));
  RDMAREG_TRY(Call(context, "record an event", &Calls::EventRecord, event.get(), stream));
  return event;
}

Deadline DeadlineIn(uint32_t timeout_ms) {
  return Clock::now() + (timeout_ms == 0 ? kDefaultTimeout : std::chrono::milliseconds(timeout_ms));
}

Status AwaitEvent(const Context& context, api::Handle event, Deadline deadline,
                  InterruptPoll* interrupt) {
  return Poll(context, context.runtime().calls().EventQuery, event, deadline, interrupt);
}

Status AwaitStream(const Context& context, api::Handle stream, Deadline deadline,
                   InterruptPoll* interrupt) {
  const auto query = context.runtime().calls().StreamQuery;
  if (Poll(context, query, stream, Deadline(), nullptr).ok()) return {};
  // An event keeps us from waiting for work that other threads queue meanwhile. A stream of
  // another context takes none of ours.
  const Result<Event> event = Mark(context, stream);
  return event.ok() ? AwaitEvent(context, event->get(), deadline, interrupt)
                    : Poll(context, query, stream, deadline, interrupt);
}

// Synchronising the context would break any thread's capture of a graph, whatever our mode. Freeing
// memory waits for the same work, and is allowed in relaxed mode.
void AwaitAllWork(const Context& context) {
  Address scrap = 0;
  static_cast<void>(Call(context, "allocate", &Calls::Allocate, &scrap, 1).ok()
                        ? Call(context, "free", &Calls::Free, scrap)
                        : Call(context, "finish its work", &Calls::Synchronize));
}

Status PendingWork::Await(std::optional<Context> context, Deadline deadline) const {
  if (empty()) return {};
  if (!context) {
    RDMAREG_ASSIGN(context, ProgramsContext());
  }
  InterruptPoll interrupt;
  if (stream != nullptr)
    RDMAREG_TRY(AwaitStream(*context, NativeStream(stream), deadline, &interrupt));
  return event != nullptr ? AwaitEvent(*context, event, deadline, &interrupt) : Status();
}

}  // namespace rdmareg::client::gpu
