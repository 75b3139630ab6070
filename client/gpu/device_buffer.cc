#include "client/gpu/device_buffer.h"

#include <cinttypes>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include "client/client.h"
#include "client/support/log.h"

namespace rdmareg::client::gpu {
namespace {

using Resolved = Result<std::shared_ptr<Buffer>>;

class ExportedSpan final : public DeviceBuffer {
 public:
  // `exported` is the address that was asked for in making `dmabuf`.
  ExportedSpan(Span span, std::shared_ptr<const Dmabuf> dmabuf, Address exported)
      : DeviceBuffer(span.context()), span_(std::move(span)), dmabuf_(std::move(dmabuf)) {
    address = span_.base();
    size = span_.size();
    fd_offset = dmabuf_->offset + (address - exported);
    lookup = Lookup::kChecked;
    why = Format("%s exported it as a dma-buf", context().runtime().name());
  }

  int fd() const override { return dmabuf_->fd.get(); }
  bool StillMapped(uintptr_t start, uint64_t length) const override {
    return span_.Unchanged(start, length);
  }

 private:
  const Span span_;
  const std::shared_ptr<const Dmabuf> dmabuf_;
};

// Finds exports, and does not keep them. Thread-safe.
template <typename Key>
class ExportTable {
 public:
  std::shared_ptr<const Dmabuf> Find(const Key& key) {
    const std::lock_guard lock(mutex_);
    const auto found = exports_.find(key);
    return found != exports_.end() ? found->second.lock() : nullptr;
  }

  void Add(const std::vector<Key>& keys, const std::shared_ptr<const Dmabuf>& dmabuf) {
    const std::lock_guard lock(mutex_);
    std::erase_if(exports_, [](const auto& entry) { return entry.second.expired(); });
    for (const Key& key : keys) exports_[key] = dmabuf;
  }

 private:
  std::mutex mutex_;
  std::map<Key, std::weak_ptr<const Dmabuf>> exports_;
};

// A dma-buf is charged whole, so a client avoids exporting the same memory twice.
class Exporter : public Extension {
 public:
  explicit Exporter(Client& client) {}

  Resolved Export(const Span& span) {
    Runtime& runtime = span.context().runtime();
    RDMAREG_ASSIGN(const Scope scope, Scope::Enter(span.context()));
    if (span.kind() == Allocation::Kind::kChunk) return ExportChunks(runtime, span);
    if (const auto blocks = runtime.BlocksAround(span.base(), span.size())) {
      return ExportBlocks(runtime, span, *blocks);
    }
    RDMAREG_ASSIGN(auto dmabuf, ExportRange(runtime, span.base(), span.size()));
    // Without this a blocking copy may return before its bytes have landed.
    const unsigned on = 1;
    runtime.Succeeded(
        runtime.calls().SetPointerAttribute(&on, api::kPointerSyncMemops, span.base()));
    return std::make_shared<ExportedSpan>(span, std::move(dmabuf), span.base());
  }

 private:
  static Result<std::shared_ptr<const Dmabuf>> ExportRange(Runtime& runtime, Address start,
                                                           uint64_t length) {
    RDMAREG_ASSIGN(Dmabuf dmabuf, runtime.Export(start, length));
    RDMAREG_LOG("exported %" PRIu64 " bytes at %#" PRIx64, length, start);
    return std::make_shared<const Dmabuf>(std::move(dmabuf));
  }

  // A reservation may grow between registrations: each export takes only what is new.
  Resolved ExportChunks(Runtime& runtime, const Span& needed) {
    Span span = needed;
    span.Widen([&](uint64_t id) { return chunks_.Find(id) != nullptr; });
    auto dmabuf = ExportRange(runtime, span.base(), span.size());
    if (!dmabuf.ok() && span.size() != needed.size()) {
      // A neighbour may have been made with other properties, or unmapped meanwhile.
      span = needed;
      dmabuf = ExportRange(runtime, span.base(), span.size());
    }
    RDMAREG_TRY(dmabuf.status());
    chunks_.Add(span.ids(), *dmabuf);
    return std::make_shared<ExportedSpan>(span, *dmabuf, span.base());
  }

  Resolved ExportBlocks(Runtime& runtime, const Span& span, const Blocks& blocks) {
    std::shared_ptr<const Dmabuf> dmabuf = blocks_.Find(blocks);
    if (dmabuf == nullptr) {
      RDMAREG_ASSIGN(dmabuf, ExportRange(runtime, blocks.base, blocks.size));
      blocks_.Add({blocks}, dmabuf);
    }
    return std::make_shared<ExportedSpan>(span, std::move(dmabuf), blocks.base);
  }

  ExportTable<uint64_t> chunks_;  // By buffer id.
  ExportTable<Blocks> blocks_;
};

}  // namespace

DeviceBuffer::DeviceBuffer(const Context& context)
    : context_(context), needs_flush_(context.runtime().NeedsFlush(context.gpu.ordinal)) {
  path = Path::kDmabuf;
  near = context.runtime().PciAddress(context.gpu.ordinal);
}

Status DeviceBuffer::Flush() const {
  if (!needs_flush_) return {};
  RDMAREG_ASSIGN(const Scope scope, Scope::Enter(context_));
  return context_.runtime().Check(context_.runtime().Flush(), "flush the NIC's writes");
}

Result<std::shared_ptr<Buffer>> ExportBuffer(Client& client, const Span& span) {
  const Gpu& gpu = span.context().gpu;
  RDMAREG_TRY(gpu.runtime->CanExport(gpu.ordinal));
  auto& exporter = client.extension<Exporter>();
  Resolved buffer = exporter.Export(span);
  if (buffer.status().reason() != Reason::kExhausted) return buffer;
  RDMAREG_TRY(client.Flush());
  buffer = exporter.Export(span);
  if (buffer.status().reason() != Reason::kExhausted) return buffer;
  return BlameBar1(gpu, buffer.status());
}

Status BlameBar1(const Gpu& gpu, const Status& failure) {
  const Bar1 window = gpu.runtime->Bar1Of(gpu.ordinal);
  std::string figures;
  if (window.size != 0) {
    const std::string used = window.used ? Format("%" PRIu64 " of ", *window.used >> 20) : "";
    figures = Format(" (%s%" PRIu64 " MiB)", used.c_str(), window.size >> 20);
  }
  return Fail(failure.reason(),
              "%s; the likely cause is that the BAR1 window of GPU %s is full%s, even with kept "
              "leases dropped: release leases, enable resizable BAR in the firmware, or force "
              "staging",
              failure.message().c_str(), gpu.runtime->PciAddress(gpu.ordinal).c_str(),
              figures.c_str());
}

}  // namespace rdmareg::client::gpu
