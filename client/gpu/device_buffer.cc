#include "client/gpu/device_buffer.h"

#include <cinttypes>
#include <mutex>
#include <unordered_map>
#include <utility>

#include "client/client.h"
#include "client/support/log.h"

namespace rdmareg::client::gpu {
namespace {

class ExportedSpan final : public DeviceBuffer {
 public:
  ExportedSpan(Span span, Dmabuf dmabuf)
      : DeviceBuffer(span.context()), span_(std::move(span)), fd_(std::move(dmabuf.fd)) {
    address = span_.base();
    size = span_.size();
    fd_offset = dmabuf.offset;
    lookup = Lookup::kChecked;
    why = Format("%s exported it as a dma-buf", context().runtime().name());
  }

  int fd() const override { return fd_.get(); }
  bool StillMapped(uintptr_t start, uint64_t length) const override {
    return span_.Unchanged(start, length);
  }

 private:
  const Span span_;
  const PrivateFd fd_;
};

// The VMM chunks that a client has exported. A dma-buf is charged whole, so a reservation that
// grows between registrations must not be exported from its start each time.
class ExportedChunks : public Extension {
 public:
  explicit ExportedChunks(Client& client) {}

  bool Has(uint64_t id) {
    const std::lock_guard lock(mutex_);
    const auto found = exports_.find(id);
    return found != exports_.end() && !found->second.expired();
  }

  void Add(const Span& span, const std::shared_ptr<Buffer>& buffer) {
    const std::lock_guard lock(mutex_);
    std::erase_if(exports_, [](const auto& entry) { return entry.second.expired(); });
    for (const uint64_t id : span.ids()) exports_[id] = buffer;
  }

 private:
  std::mutex mutex_;
  std::unordered_map<uint64_t, std::weak_ptr<Buffer>> exports_;
};

Result<std::shared_ptr<Buffer>> Export(const Span& span) {
  Runtime& runtime = span.context().runtime();
  RDMAREG_ASSIGN(const Scope scope, Scope::Enter(span.context()));
  RDMAREG_ASSIGN(Dmabuf dmabuf, runtime.Export(span.base(), span.size()));
  // Without this a blocking copy may return before its bytes have landed. VMM memory refuses it.
  const unsigned on = 1;
  if (span.kind() == Allocation::Kind::kDevice) {
    runtime.Succeeded(
        runtime.calls().SetPointerAttribute(&on, api::kPointerSyncMemops, span.base()));
  }
  RDMAREG_LOG("exported %" PRIu64 " bytes at %#" PRIx64, span.size(), span.base());
  return std::make_shared<ExportedSpan>(span, std::move(dmabuf));
}

Result<std::shared_ptr<Buffer>> ExportChunks(ExportedChunks& exported, const Span& needed) {
  Span span = needed;
  span.Widen([&](uint64_t id) { return exported.Has(id); });
  Result<std::shared_ptr<Buffer>> buffer = Export(span);
  // A neighbour may have been made with other properties, or unmapped meanwhile.
  if (!buffer.ok() && span.size() != needed.size()) buffer = Export(span = needed);
  if (buffer.ok()) exported.Add(span, *buffer);
  return buffer;
}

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
  const auto attempt = [&] {
    return span.kind() == Allocation::Kind::kChunk
               ? ExportChunks(client.extension<ExportedChunks>(), span)
               : Export(span);
  };
  Result<std::shared_ptr<Buffer>> buffer = attempt();
  if (buffer.status().reason() != Reason::kExhausted) return buffer;
  RDMAREG_TRY(client.Flush());
  buffer = attempt();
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
