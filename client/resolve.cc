// Chooses the path for a pointer: a dma-buf if its GPU and the NIC allow, else a staging twin.
#include <cinttypes>
#include <utility>

#include "client/cache/buffer.h"
#include "client/gpu/device_buffer.h"
#include "client/gpu/host_range.h"
#include "client/gpu/span.h"
#include "client/gpu/stream.h"
#include "client/gpu/twin.h"
#include "client/transfer/direct.h"

namespace rdmareg::client {
namespace {

using gpu::Allocation;
using gpu::Span;
using gpu::Twin;

constexpr const char* kHostRemedy = "let rdmareg allocate the memory";

Status MayStage(const Request& request, const std::string& why, const char* remedy) {
  if (request.has(RDMAREG_REQUIRE_DIRECT)) {
    return Fail(Reason::kUnsupported, "%s, and require_direct forbids staging; %s", why.c_str(),
                remedy);
  }
  if (request.remote() && !request.has(RDMAREG_ALLOW_STAGING | RDMAREG_FORCE_STAGING)) {
    return Fail(Reason::kUnsupported,
                "%s. A peer could reach only a copy: ask for that with allow_staging and call sync "
                "around its access, or %s",
                why.c_str(), remedy);
  }
  return {};
}

Result<std::shared_ptr<Buffer>> Stage(Client& client, uintptr_t start, uint64_t length,
                                      std::optional<Span> span, const Request& request,
                                      std::string why,
                                      const char* remedy = "run `rdmaregctl doctor`") {
  if (!request.has(RDMAREG_FORCE_STAGING)) {
    if (auto in_place = InPlaceBuffer(client, start, length)) return in_place;
  }
  if (const Status refusal = MayStage(request, why, remedy); !refusal.ok()) {
    // A bad pointer is the better explanation.
    if (!span) RDMAREG_TRY(gpu::ProtectionOf(start, length).status());
    return refusal;
  }
  RDMAREG_ASSIGN(auto twin, Twin::Make(start, length, std::move(span), request, std::move(why)));
  if (request.remote()) {
    // Else syncing after a peer wrote a part would zero the rest.
    const Twin::Range all{0, length};
    RDMAREG_TRY(twin->Copy(Twin::Direction::kIntoTwin, {&all, 1}, gpu::DeadlineIn(0)));
  }
  return twin;
}

Result<std::shared_ptr<Buffer>> ResolveGpu(Client& client, uintptr_t start, uint64_t length,
                                           const Span& span, const Request& request,
                                           const Status& refusal) {
  if (span.kind() == Allocation::Kind::kManaged) {
    if (!refusal.ok()) return refusal;
    return Stage(client, start, length, span, request, "the NIC cannot reach managed memory",
                 "use ordinary device memory");
  }
  const bool pinned = span.kind() == Allocation::Kind::kPinnedHost;
  switch (refusal.reason()) {
    case Reason::kOk:
      break;
    case Reason::kUnsupported:
    case Reason::kDevice:
      return Stage(client, start, length, span, request, refusal.message());
    case Reason::kExhausted:
      return pinned ? refusal : gpu::BlameBar1(span.context().gpu, refusal);
    default:
      return refusal;
  }
  Result<std::shared_ptr<Buffer>> exported = gpu::ExportBuffer(client, span);
  if (exported.status().reason() != Reason::kUnsupported) return exported;
  if (pinned) {
    return Stage(client, start, length, span, request,
                 "the GPU driver does not export this pinned host memory", kHostRemedy);
  }
  return Stage(client, start, length, span, request, exported.status().message());
}

}  // namespace

Result<std::shared_ptr<Buffer>> ResolvePointer(Client& client, uintptr_t start, uint64_t length,
                                               const Request& request, const Status& refusal) {
  std::optional<Span> span;
  if (const std::optional<Allocation> allocation = gpu::FindAllocation(start)) {
    RDMAREG_ASSIGN(span, Span::Cover(*allocation, start, length));
  }
  const bool forced = request.has(RDMAREG_FORCE_STAGING);
  if (span && !forced) return ResolveGpu(client, start, length, *span, request, refusal);
  if (!refusal.ok()) return refusal;
  return Stage(client, start, length, std::move(span), request,
               forced ? "staging was forced" : "the daemon cannot reach a process's private memory",
               kHostRemedy);
}

}  // namespace rdmareg::client
