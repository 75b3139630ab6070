// Chooses the path for a pointer: a dma-buf if its GPU and the NIC allow, the pointer itself in
// direct mode, or else a staging twin.
#include <optional>
#include <string>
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

using gpu::Twin;
using Kind = gpu::Allocation::Kind;
using Resolved = Result<std::shared_ptr<Buffer>>;

constexpr const char* kAllocateRemedy = "let rdmareg allocate the memory";
constexpr const char* kDoctorRemedy = "run `rdmaregctl doctor`";

struct Resolver {
  Resolved First() const {
    if (forced()) return Stage("staging was forced", "drop one of the two");
    if (!span)
      return Indirect("the daemon cannot reach a process's private memory", kAllocateRemedy);
    if (span->kind() == Kind::kManaged) {
      return Stage("the NIC cannot reach managed memory", "use ordinary device memory");
    }
    Resolved exported = gpu::ExportBuffer(client, *span);
    if (exported.status().reason() != Reason::kUnsupported) return exported;
    if (span->kind() == Kind::kPinnedHost) {
      return Indirect("the GPU driver does not export this pinned host memory", kAllocateRemedy);
    }
    return Indirect(exported.status().message(), kDoctorRemedy);
  }

  Resolved After(const Status& refusal, Path tried) const {
    if (!span || forced() || span->kind() == Kind::kManaged) return refusal;
    if (refusal.reason() != Reason::kExhausted) {
      return tried == Path::kInPlace ? Stage(refusal.message(), kDoctorRemedy)
                                     : Indirect(refusal.message(), kDoctorRemedy);
    }
    const gpu::Gpu& gpu = span->context().gpu;
    const bool used_window =
        span->kind() != Kind::kPinnedHost && gpu.runtime->CanExport(gpu.ordinal).ok();
    return used_window ? gpu::BlameBar1(gpu, refusal) : refusal;
  }

  // For memory that has no descriptor that the NIC takes.
  Resolved Indirect(std::string why, const char* remedy) const {
    if (auto in_place = InPlaceBuffer(client, start, length)) return in_place;
    return Stage(std::move(why), remedy);
  }

  Resolved Stage(std::string why, const char* remedy) const {
    if (const Status forbidden = MayStage(why, remedy); !forbidden.ok()) {
      // A bad pointer is the better explanation.
      if (!span) RDMAREG_TRY(gpu::ProtectionOf(start, length).status());
      return forbidden;
    }
    RDMAREG_ASSIGN(auto twin, Twin::Make(client, start, length, span, request, std::move(why)));
    if (request.remote()) {
      // Else syncing after a peer wrote a part would zero the rest.
      const Twin::Range all{0, length};
      const gpu::Order order{.stream = span ? RDMAREG_DEFAULT_STREAM : nullptr};
      RDMAREG_TRY(order.Await(twin->context(), gpu::DeadlineIn(0)));
      RDMAREG_TRY(twin->Copy(Twin::Direction::kIntoTwin, {&all, 1}, gpu::DeadlineIn(0)));
    }
    return twin;
  }

  Status MayStage(const std::string& why, const char* remedy) const {
    if (request.has(RDMAREG_REQUIRE_DIRECT)) {
      return Fail(Reason::kUnsupported, "%s, and require_direct forbids staging; %s", why.c_str(),
                  remedy);
    }
    if (request.remote() && !request.has(RDMAREG_ALLOW_STAGING) && !forced()) {
      return Fail(Reason::kUnsupported,
                  "%s. A peer could reach only a copy: ask for that with allow_staging and call "
                  "sync around its access, or %s",
                  why.c_str(), remedy);
    }
    return {};
  }

  bool forced() const { return request.has(RDMAREG_FORCE_STAGING); }

  Client& client;
  const uintptr_t start;
  const uint64_t length;
  const Request& request;
  std::optional<gpu::Span> span;  // If a GPU runtime knows the memory.
};

}  // namespace

Resolved ResolvePointer(Client& client, uintptr_t start, uint64_t length, const Request& request,
                        const Status& refusal, Path tried) {
  Resolver resolver{client, start, length, request};
  if (const std::optional<gpu::Allocation> allocation = gpu::FindAllocation(start)) {
    RDMAREG_ASSIGN(resolver.span, gpu::Span::Cover(*allocation, start, length));
  }
  return refusal.ok() ? resolver.First() : resolver.After(refusal, tried);
}

}  // namespace rdmareg::client
