#include "client/memory/resolver.h"

#include <algorithm>
#include <cinttypes>
#include <iterator>
#include <utility>

#include "client/memory/host_range.h"
#include "client/memory/staging_buffer.h"

namespace rdmareg::client {
namespace {

using Kind = gpu::Allocation::Kind;

constexpr const char* kAllocateRemedy = "let rdmareg allocate the memory";
constexpr const char* kDoctorRemedy = "run `rdmaregctl doctor`";

Status MayStage(const RegisterOptions& options, const std::string& why, const char* remedy) {
  if (options.has(RDMAREG_REQUIRE_DIRECT)) {
    return Fail(Reason::kUnsupported, "%s, and require_direct forbids staging; %s", why.c_str(),
                remedy);
  }
  if (options.remote() && !options.has(RDMAREG_ALLOW_STAGING | RDMAREG_FORCE_STAGING)) {
    return Fail(Reason::kUnsupported,
                "%s. A peer could reach only a copy: ask for that with allow_staging and call "
                "sync around its access, or %s",
                why.c_str(), remedy);
  }
  return {};
}

}  // namespace

Resolver::Resolved Resolver::Resolve(Pointer pointer, const Status& refusal, Path tried,
                                     bool last) {
  if (const std::optional<gpu::Allocation> allocation = gpu::FindAllocation(pointer.start)) {
    RDMAREG_ASSIGN(pointer.span, gpu::Span::Cover(*allocation, pointer.start, pointer.length));
  }
  return refusal.ok() ? FirstPath(pointer) : NextPath(pointer, refusal, tried, last);
}

Resolver::Resolved Resolver::FirstPath(const Pointer& pointer) {
  const std::optional<gpu::Span>& span = pointer.span;
  if (pointer.options.has(RDMAREG_FORCE_STAGING))
    return Stage(pointer, "staging was forced", "drop one of the two");
  if (!span) {
    return InPlaceOrStage(pointer, "the daemon cannot reach a process's private memory",
                          kAllocateRemedy);
  }
  if (span->kind() == Kind::kManaged) {
    return Stage(pointer, "the NIC cannot reach managed memory", "use ordinary device memory");
  }
  Resolved exported = exporter_.Export(*span, pointer.start, pointer.length);
  if (exported.status().reason() != Reason::kUnsupported) return exported;
  if (span->kind() == Kind::kPinnedHost) {
    return InPlaceOrStage(pointer, "the GPU driver does not export this pinned host memory",
                          "let rdmareg allocate it: rdmareg.gpu.pinned_tensor, or allocate_pinned");
  }
  return InPlaceOrStage(pointer, exported.status().message(), kDoctorRemedy);
}

Resolver::Resolved Resolver::NextPath(const Pointer& pointer, const Status& refusal, Path tried,
                                      bool last) {
  const std::optional<gpu::Span>& span = pointer.span;
  if (!span || pointer.options.has(RDMAREG_FORCE_STAGING) || span->kind() == Kind::kManaged)
    return refusal;
  const auto narrow = [&] { return exporter_.Export(*span, pointer.start, pointer.length, 1); };
  if (refusal.reason() == Reason::kQuota) {
    const Resolved exported = narrow();
    return exported.ok() ? exported : refusal;
  }
  if (refusal.reason() != Reason::kExhausted) {
    return tried == Path::kInPlace ? Stage(pointer, refusal.message(), kDoctorRemedy)
                                   : InPlaceOrStage(pointer, refusal.message(), kDoctorRemedy);
  }
  const gpu::Gpu& gpu = span->context().gpu;
  const bool used_window =
      span->kind() != Kind::kPinnedHost && gpu.runtime->CanExport(gpu.ordinal).ok();
  if (!used_window || tried == Path::kStaged) return refusal;
  Status full = BlameBar1(gpu, refusal);
  if (!last) {
    if (Resolved exported = narrow(); exported.ok()) return exported;
  }
  if (!MayStage(pointer.options, "", "").ok()) return full;
  return Stage(pointer, "the GPU's BAR1 window seems to be full", "");
}

Resolver::Resolved Resolver::InPlaceOrStage(const Pointer& pointer, std::string why,
                                            const char* remedy) {
  if (pointer.connection.direct())
    return verbs_.InPlace(pointer.start, pointer.length, pointer.span);
  return Stage(pointer, std::move(why), remedy);
}

Resolver::Resolved Resolver::Stage(const Pointer& pointer, std::string why, const char* remedy) {
  const auto& [connection, start, length, options, group, span] = pointer;
  const bool on_host = !span || span->kind() == Kind::kPinnedHost;
  // A bad pointer is a better explanation than a missing option.
  RDMAREG_ASSIGN(const Protection protection,
                 on_host ? ProtectionOf(start, length) : Protection::kWritable);
  RDMAREG_TRY(MayStage(options, why, remedy));
  if (protection == Protection::kReadOnly && (options.access & ~kRemoteRead) != 0) {
    return Fail(Reason::kDenied,
                "the memory at %#" PRIxPTR " is read-only; ask for no write access", start);
  }

  RDMAREG_ASSIGN(auto memory, StagingMemoryFor(pointer, on_host ? std::nullopt
                                                                : std::optional(span->context())));
  const auto buffer = std::make_shared<StagingBuffer>(start, length, span, std::move(memory));
  buffer->read_only = protection == Protection::kReadOnly;
  buffer->why = std::move(why);
  if (options.remote()) {
    // Or a sync after a peer wrote a part would zero the rest.
    const Range all{0, length};
    const gpu::PendingWork work{.stream = span ? RDMAREG_DEFAULT_STREAM : nullptr};
    RDMAREG_TRY(work.Await(buffer->context, gpu::DeadlineIn(0)));
    RDMAREG_TRY(buffer->SyncToPeer({&all, 1}, gpu::DeadlineIn(0)));
  }
  if ((options.access & kRemoteModify) != 0) buffer->AllowRemoteWrite(overlaps_);
  return buffer;
}

Result<std::shared_ptr<StagingMemory>> Resolver::StagingMemoryFor(
    const Pointer& pointer, const std::optional<gpu::Context>& copier) {
  const auto make = [&](uintptr_t start,
                        uint64_t length) -> Result<std::shared_ptr<StagingMemory>> {
    RDMAREG_TRY(CheckQuota(pointer.connection, length));
    return StagingMemory::Make(slabs_, start, length, copier);
  };
  if (StagingGroup* const group = pointer.group) {
    if (group->memory != nullptr) return group->memory;
    // Another item's bad length can make this fail, which is no fault of this one.
    if (const auto memory = make(group->start, group->end - group->start); memory.ok())
      return group->memory = *memory;
  }
  return make(pointer.start, pointer.length);
}

std::shared_ptr<Buffer> Resolver::Find(uintptr_t address) {
  std::shared_ptr<Buffer> buffer;  // Perhaps the last reference, so it must outlive the lock.
  const MutexLock lock(mutex_);
  const auto next = buffers_.upper_bound(address);
  if (next != buffers_.begin()) buffer = std::prev(next)->second.lock();
  return buffer != nullptr && buffer->Contains(address, 1) ? buffer : nullptr;
}

void Resolver::Insert(const std::shared_ptr<Buffer>& buffer) {
  const MutexLock lock(mutex_);
  buffers_.erase(buffers_.lower_bound(buffer->address),
                 buffers_.lower_bound(buffer->address + buffer->size));
  buffers_[buffer->address] = buffer;
  if (buffers_.size() < sweep_at_) return;
  std::erase_if(buffers_, [](const auto& entry) { return entry.second.expired(); });
  sweep_at_ = std::max(kFirstSweep, 2 * buffers_.size());
}

void Resolver::Erase(const std::shared_ptr<Buffer>& buffer) {
  const MutexLock lock(mutex_);
  const auto found = buffers_.find(buffer->address);
  if (found != buffers_.end() && !found->second.owner_before(buffer) &&
      !buffer.owner_before(found->second)) {
    buffers_.erase(found);
  }
}

}  // namespace rdmareg::client
