#include "client/memory/device_buffer.h"

#include <algorithm>
#include <cinttypes>
#include <utility>

namespace rdmareg::client {
namespace {

using gpu::Address;
using gpu::Dmabuf;
using gpu::Span;
using Exported = Result<std::shared_ptr<Buffer>>;

class ExportedSpan final : public DeviceBuffer {
 public:
  // `exported` is the address that was asked for in making `dmabuf`. The buffer leaves out the
  // span's bytes before that, and those from `end` on.
  ExportedSpan(Span span, std::shared_ptr<const Dmabuf> dmabuf, Address exported,
               Address end = UINT64_MAX)
      : DeviceBuffer(span.context()), span_(std::move(span)), dmabuf_(std::move(dmabuf)) {
    address = std::max(span_.base(), exported);
    size = std::min(span_.base() + span_.size(), end) - address;
    fd_offset = dmabuf_->offset + (address - exported);
    lookup = Lookup::kChecked;
    remappable = span_.kind() == gpu::Allocation::Kind::kChunk;
    why = Format("%s exported it as a dma-buf", context->runtime().name());
  }

  int fd() const override { return dmabuf_->fd.get(); }
  bool StillMapped(uintptr_t start, uint64_t length) const override {
    return span_.Unchanged(start, length);
  }

 private:
  const Span span_;
  const std::shared_ptr<const Dmabuf> dmabuf_;
};

Result<std::shared_ptr<const Dmabuf>> ExportRange(const gpu::Context& context, Address start,
                                                  uint64_t length) {
  Result<Dmabuf> dmabuf = context.runtime().Export(start, length);
  if (!dmabuf.ok()) return BlameBar1(context.gpu, dmabuf.status());
  RDMAREG_LOG("exported %" PRIu64 " bytes at %#" PRIx64, length, start);
  return std::make_shared<const Dmabuf>(std::move(*dmabuf));
}

constexpr auto kUnused = [](const auto& entry) { return entry.second.expired(); };

}  // namespace

DeviceBuffer::DeviceBuffer(const gpu::Context& on)
    : needs_flush_(on.runtime().NeedsFlush(on.gpu.ordinal)) {
  path = Path::kDmabuf;
  near = on.runtime().PciAddress(on.gpu.ordinal);
  context = on;
}

Status DeviceBuffer::Flush() const {
  if (!needs_flush_) return {};
  RDMAREG_ASSIGN(const gpu::Scope scope, gpu::Scope::Enter(*context));
  return context->runtime().Check(context->runtime().Flush(), "flush the NIC's writes");
}

Exported Exporter::Export(const Span& span, Address start, uint64_t length, uint64_t reach) {
  const gpu::Context& context = span.context();
  gpu::Runtime& runtime = context.runtime();
  RDMAREG_TRY(runtime.CanExport(context.gpu.ordinal));
  RDMAREG_ASSIGN(const gpu::Scope scope, gpu::Scope::Enter(context));
  if (span.kind() == gpu::Allocation::Kind::kChunk) return ExportChunks(span, reach);
  if (const auto blocks = runtime.BlocksAround(span.base(), span.size())) {
    RDMAREG_ASSIGN(auto dmabuf,
                   ExportOnce(&Exporter::blocks_, *blocks, context, blocks->base, blocks->size));
    return std::make_shared<ExportedSpan>(span, std::move(dmabuf), blocks->base);
  }
  Address first = span.base();
  Address end = first + span.size();
  // ROCm exports all of an allocation, whatever it is asked for.
  if (runtime.vendor() == gpu::Vendor::kCuda) {
    // Or a range across the border of two parts would be charged for both once more.
    if ((start - first) / reach != (start + length - 1 - first) / reach) reach = 1;
    end = std::min(end, first + RoundUp(start + length - first, reach));
    first += RoundDown(start - first, reach);
  }
  // The resolver finds an allocation again, but can lose a part behind an export that overlaps it.
  const bool part = reach > 1 && end - first < span.size();
  RDMAREG_ASSIGN(auto dmabuf,
                 part ? ExportOnce(&Exporter::parts_, std::pair(span.ids().front(), first), context,
                                   first, end - first)
                      : ExportRange(context, first, end - first));
  // Without this a blocking copy may return before its bytes have landed.
  const unsigned on = 1;
  runtime.Succeeded(
      runtime.calls().SetPointerAttribute(&on, gpu::api::kPointerSyncMemops, span.base()));
  return std::make_shared<ExportedSpan>(span, std::move(dmabuf), first, end);
}

// A reservation may grow between registrations: each export takes only what is new.
Exported Exporter::ExportChunks(const Span& needed, uint64_t reach) {
  Span span = needed;
  span.Widen(reach, [&](uint64_t id) {
    const MutexLock lock(mutex_);
    const auto found = chunks_.find(id);
    return found != chunks_.end() && !found->second.expired();
  });
  auto dmabuf = ExportRange(span.context(), span.base(), span.size());
  if (!dmabuf.ok() && span.size() != needed.size()) {
    // A neighbour may have been made with other properties, or unmapped meanwhile.
    span = needed;
    dmabuf = ExportRange(span.context(), span.base(), span.size());
  }
  RDMAREG_TRY(dmabuf.status());
  auto buffer = std::make_shared<ExportedSpan>(span, *dmabuf, span.base());
  const MutexLock lock(mutex_);
  std::erase_if(chunks_, kUnused);
  for (const uint64_t id : span.ids()) chunks_[id] = *dmabuf;
  return buffer;
}

template <typename Key>
Result<std::shared_ptr<const Dmabuf>> Exporter::ExportOnce(Exports<Key> Exporter::*table,
                                                           const Key& key,
                                                           const gpu::Context& context,
                                                           Address start, uint64_t length) {
  std::shared_ptr<const Dmabuf> dmabuf;
  {
    const MutexLock lock(mutex_);
    dmabuf = (this->*table)[key].lock();
  }
  if (dmabuf == nullptr) {
    RDMAREG_ASSIGN(dmabuf, ExportRange(context, start, length));
    const MutexLock lock(mutex_);
    std::erase_if(this->*table, kUnused);
    (this->*table)[key] = dmabuf;
  }
  return dmabuf;
}

Status BlameBar1(const gpu::Gpu& gpu, const Status& failure) {
  if (failure.reason() != Reason::kExhausted ||
      failure.message().find("BAR1 window of") != std::string::npos) {
    return failure;
  }
  const gpu::Bar1 window = gpu.runtime->Bar1Of(gpu.ordinal);
  std::string figures;
  if (window.size != 0) {
    const std::string used = window.used ? Format("%" PRIu64 " of ", *window.used >> 20) : "";
    figures = Format(" (%s%" PRIu64 " MiB)", used.c_str(), window.size >> 20);
  }
  return Fail(failure.reason(),
              "%s; the likely cause is that the BAR1 window of GPU %s is full%s, even with kept "
              "leases dropped: release leases, enable resizable BAR in the firmware, or allow "
              "staging",
              failure.message().c_str(), gpu.runtime->PciAddress(gpu.ordinal).c_str(),
              figures.c_str());
}

}  // namespace rdmareg::client
