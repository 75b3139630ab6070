#include "client/gpu/twin.h"

#include <cinttypes>
#include <cstring>
#include <mutex>
#include <utility>

#include "client/client.h"
#include "client/gpu/host_range.h"
#include "client/gpu/pinned.h"
#include "client/gpu/slab.h"
#include "client/gpu/stream.h"

namespace rdmareg::client::gpu {
namespace {

// A twin is aligned as its original is, up to this: atomic operations need it, and copies like it.
constexpr uint64_t kAlignment = 256;

}  // namespace

struct Twin::Storage {
  explicit Storage(SlabPages pages) : memory(std::move(pages)) {}

  bool Busy() const {
    return stream &&
           AwaitStream(stream->context(), stream->get(), Deadline()).reason() == Reason::kTimeout;
  }

  SlabPages memory;
  // Unless the CPU copies.
  std::optional<Pin> pin;
  std::optional<Stream> stream;

  ForkStamp stamp;
  Storage* next_retired = nullptr;
};

Result<std::shared_ptr<Twin>> Twin::Make(Client& client, uintptr_t start, uint64_t length,
                                         std::optional<Span> span, const Request& request,
                                         std::string why) {
  const bool on_host = !span || span->kind() == Allocation::Kind::kPinnedHost;
  Protection protection = Protection::kWritable;
  if (on_host) {
    RDMAREG_ASSIGN(protection, ProtectionOf(start, length));
  }
  if (protection == Protection::kReadOnly && (request.access & ~kRemoteRead) != 0) {
    return Fail(Reason::kDenied,
                "the memory at %#" PRIxPTR " is read-only; ask for no write access", start);
  }

  RDMAREG_TRY(client.CheckQuota(length));
  RDMAREG_ASSIGN(SlabPages pages, SlabPages::Allocate(client, start % kAlignment + length));
  auto storage = std::make_unique<Storage>(std::move(pages));
  if (!on_host) {
    RDMAREG_ASSIGN(Pin pin, Pin::Make(span->context(), storage->memory));
    storage->pin.emplace(std::move(pin));
    RDMAREG_ASSIGN(storage->stream, MakeStream(span->context()));
  }

  std::shared_ptr<Twin> twin(new Twin(std::move(span), std::move(storage)));
  twin->address = start;
  twin->size = length;
  twin->fd_offset = twin->storage_->memory.offset() + start % kAlignment;
  twin->read_only = protection == Protection::kReadOnly;
  twin->why = std::move(why);
  return twin;
}

Twin::Twin(std::optional<Span> span, std::unique_ptr<Storage> storage)
    : span_(std::move(span)), storage_(std::move(storage)) {
  path = Path::kStaged;
  if (span_) near = span_->context().runtime().PciAddress(span_->context().gpu.ordinal);
}

Twin::~Twin() { Retire(std::move(storage_)); }

void Twin::Retire(std::unique_ptr<Storage> storage) {
  static std::atomic<Storage*> retired;
  storage->next_retired = retired.exchange(nullptr);
  for (Storage* next = storage.release(); next != nullptr;) {
    Storage* const candidate = std::exchange(next, next->next_retired);
    if (candidate->stamp.forked()) continue;
    if (!candidate->Busy()) {
      delete candidate;
      continue;
    }
    candidate->next_retired = retired.load();
    while (!retired.compare_exchange_weak(candidate->next_retired, candidate)) {
    }
  }
}

Status Twin::Released() {
  return Fail(Reason::kStale, "the staged lease was released before its bytes were copied");
}

void Twin::OnRelease() {
  released_ = true;
  const std::lock_guard lock(copying_);
}

int Twin::fd() const { return storage_->memory.fd(); }

bool Twin::copied_by_gpu() const { return storage_->stream.has_value(); }

std::optional<Context> Twin::context() const {
  return span_ ? std::optional(span_->context()) : std::nullopt;
}

Status Twin::Copy(Direction direction, std::span<const Range> ranges, Deadline deadline) {
  const std::shared_lock lock(copying_);
  if (released_) return Released();
  const bool inward = direction == Direction::kIntoTwin;
  if (!inward && read_only) return Fail(Reason::kDenied, "the lease's memory is read-only");
  if (span_ && !span_->Unchanged(address, size)) {
    return Fail(Reason::kStale,
                "the GPU memory at %#" PRIxPTR " has been freed; release its lease first", address);
  }
  const Address original = address;
  const Address twin = AsAddress(storage_->memory.data()) + address % kAlignment;
  const Address to = inward ? twin : original;
  const Address from = inward ? original : twin;

  if (!storage_->stream) {
    for (const auto& [offset, length] : ranges) {
      std::memcpy(AsPointer(to + offset), AsPointer(from + offset), length);
    }
    return {};
  }

  RDMAREG_TRY(Settle(deadline));
  const Stream& stream = *storage_->stream;
  Runtime& runtime = stream.context().runtime();
  RDMAREG_ASSIGN(const Scope scope, Scope::Enter(stream.context()));
  Status status;
  for (const auto& [offset, length] : ranges) {
    status = runtime.Check(runtime.QueueCopy(to + offset, from + offset, length, stream.get()),
                           "copy staged memory");
    if (!status.ok()) break;
  }
  const Status finished = AwaitStream(stream.context(), stream.get(), deadline);
  if (!finished.ok()) unsettled_ = true;
  status.Update(finished);
  return status;
}

Status Twin::Settle(Deadline deadline) {
  if (!unsettled_) return {};
  RDMAREG_TRY(AwaitStream(storage_->stream->context(), storage_->stream->get(), deadline));
  unsettled_ = false;
  return {};
}

}  // namespace rdmareg::client::gpu
