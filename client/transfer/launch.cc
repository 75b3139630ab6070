// What an operation needs besides being posted: the GPU's work before it, and staging around it.
#include <algorithm>
#include <deque>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "client/gpu/cargo.h"
#include "client/gpu/sync.h"
#include "client/transfer/endpoint.h"
#include "proto/operation.h"

namespace rdmareg::client {
namespace {

using gpu::Cargo;
using proto::Opcode;

// Long enough to hide the cost of starting a copy, and short enough to keep the NIC waiting little.
constexpr uint64_t kPartBytes = 4 << 20;
constexpr size_t kReadsAhead = 2;

constexpr const char* kCopyFailed =
    "the GPU did not finish with the operation's memory; rdmareg_sync on the lease says why";
constexpr const char* kGone =
    "the staged lease was released, or its memory freed, before the bytes were copied into it; "
    "take the completion first";
constexpr const char* kCutShort =
    "the staged transfer ended part way, when it could not post or copy more";

Status AwaitGpu(const Plan& plan, Deadline deadline) {
  const gpu::Order order{plan.stream, plan.event};
  if (order.empty()) return {};
  // Each GPU has a default stream of its own.
  std::vector<gpu::Gpu> awaited;
  const Lease* previous = nullptr;
  for (const Piece& piece : plan.pieces) {
    if (std::exchange(previous, piece.lease) == piece.lease) continue;
    const std::optional<gpu::Context> context = gpu::ContextOf(*piece.lease->buffer());
    if (!context || std::ranges::find(awaited, context->gpu) != awaited.end()) continue;
    RDMAREG_TRY(order.Await(context, deadline));
    awaited.push_back(context->gpu);
  }
  return awaited.empty() ? order.Await(std::nullopt, deadline) : Status();
}

Cargo CargoOf(const Plan& plan) {
  Cargo cargo(proto::WritesLocally(plan.opcode));
  for (const Piece& piece : plan.pieces) cargo.Add(*piece.lease, piece.offset, piece.length);
  return cargo;
}

void Unload(const Cargo& cargo, rdmareg_completion& completion) {
  // A peer's write with immediate uses up a receive and puts its bytes elsewhere.
  if (completion.reason != RDMAREG_OK || (completion.flags & RDMAREG_COMPLETION_BY_WRITE) != 0) {
    return;
  }
  const Status status = cargo.Unload(completion.bytes, gpu::DeadlineIn(0));
  if (status.ok()) return;
  completion.reason = static_cast<rdmareg_reason>(status.reason());
  completion.message = status.reason() == Reason::kStale ? kGone : kCopyFailed;
}

// Moves a long staged write or read in parts, so that one is copied while the NIC has another. All
// but the last are operations that the program never sees. The last speaks for them all.
class Relay {
 public:
  Relay(Endpoint& endpoint, Plan plan, Deadline deadline)
      : endpoint_(endpoint), plan_(std::move(plan)), deadline_(deadline) {}

  Status Run(uint64_t bytes) && {
    const bool reads = plan_.opcode == Opcode::kRead;
    RDMAREG_TRY(PostPart());
    // From here on something is posted, so a failure is reported by the completion.
    plan_.flags = (plan_.flags | RDMAREG_POST_WAIT) & ~RDMAREG_POST_FENCE;
    for (bytes -= kPartBytes; bytes > kPartBytes && !failure_; bytes -= kPartBytes) {
      Note(PostPart());
      if (reads) AwaitParts(kReadsAhead);
    }
    // A cancelled part leaves the endpoint working, so the peer must not be told before we know.
    if (reads || plan_.notice || plan_.opcode == Opcode::kWriteImmediate) AwaitParts(0);
    if (!failure_) Note(PostLast());
    if (failure_) PostFailure();
    return {};
  }

 private:
  struct Part {
    std::shared_ptr<Outcome> outcome;
    Cargo cargo;
  };

  std::vector<Piece> Take(uint64_t bytes) {
    std::vector<Piece> taken;
    while (bytes > 0 && next_ < plan_.pieces.size()) {
      Piece& rest = plan_.pieces[next_];
      const uint64_t length = std::min(bytes, rest.length);
      taken.emplace_back(rest).length = length;
      rest.offset += length;
      rest.remote_address += length;
      rest.length -= length;
      bytes -= length;
      if (rest.length == 0) ++next_;
    }
    return taken;
  }

  Status PostPart() {
    Plan part{.opcode = plan_.opcode == Opcode::kRead ? Opcode::kRead : Opcode::kWrite,
              .flags = plan_.flags & (RDMAREG_POST_WAIT | RDMAREG_POST_FENCE),
              .tag = plan_.tag,
              .pieces = Take(kPartBytes),
              .outcome = std::make_shared<Outcome>()};
    Part posted{part.outcome, CargoOf(part)};
    RDMAREG_TRY(posted.cargo.Load(deadline_));
    RDMAREG_TRY(endpoint_.Submit(std::move(part), deadline_));
    parts_.push_back(std::move(posted));
    return {};
  }

  void AwaitParts(size_t left) {
    for (; parts_.size() > left && !failure_; parts_.pop_front()) {
      Result<rdmareg_completion> done = endpoint_.Await(*parts_.front().outcome, deadline_);
      if (!done.ok()) return Note(done.status());
      Unload(parts_.front().cargo, *done);
      if (done->reason != RDMAREG_OK) failure_ = *done;
      moved_ += done->bytes;
    }
  }

  Status PostLast() {
    Plan last = plan_;
    last.pieces = Take(kPartBytes);
    Cargo cargo = CargoOf(last);
    RDMAREG_TRY(cargo.Load(deadline_));
    // Operations complete in order, so the parts have their outcomes by then.
    last.finisher = [cargo = std::move(cargo), parts = parts_, moved = moved_](auto& completion) {
      Unload(cargo, completion);
      completion.bytes += moved;
      for (auto part = parts.rbegin(); part != parts.rend(); ++part) {
        const rdmareg_completion& done = **part->outcome;
        completion.bytes += done.bytes;
        if (done.reason == RDMAREG_OK) continue;
        completion.reason = done.reason;
        completion.message = done.message;
      }
    };
    return endpoint_.Submit(std::move(last), deadline_);
  }

  // An operation of no bytes completes once the NIC has let go of the parts before it.
  void PostFailure() {
    rdmareg_completion failure = *failure_;
    failure.tag = plan_.tag;
    failure.endpoint = endpoint_.traits().id;
    failure.opcode = static_cast<uint32_t>(plan_.opcode);
    failure.bytes = moved_;
    Plan marker{.flags = RDMAREG_POST_WAIT,
                .tag = plan_.tag,
                .finisher = [failure](rdmareg_completion& completion) { completion = failure; }};
    if (!endpoint_.Submit(std::move(marker), gpu::DeadlineIn(0)).ok()) endpoint_.Deliver(failure);
  }

  void Note(const Status& status) {
    if (status.ok() || failure_) return;
    failure_ = {.message = kCutShort, .reason = static_cast<rdmareg_reason>(status.reason())};
  }

  Endpoint& endpoint_;
  Plan plan_;
  const Deadline deadline_;
  size_t next_ = 0;         // The first piece with bytes left.
  std::deque<Part> parts_;  // Posted, and not yet awaited.
  uint64_t moved_ = 0;      // By those that were.
  std::optional<rdmareg_completion> failure_;
};

}  // namespace

Status Launch(Endpoint& endpoint, Plan plan, Deadline deadline) {
  RDMAREG_TRY(AwaitGpu(plan, deadline));
  Cargo cargo = CargoOf(plan);
  if (cargo.empty()) return endpoint.Submit(std::move(plan), deadline);

  if (cargo.staged()) {
    if (cargo.inbound() && plan.has(RDMAREG_POST_UNSIGNALLED) && plan.opcode != Opcode::kReceive) {
      return Fail(Reason::kInvalid,
                  "staged bytes are copied in at their completion; post this operation signalled");
    }
    // Nothing is copied, and no part posted, for an operation that would be refused.
    RDMAREG_TRY(Compile(plan, endpoint.traits()).status());
    if (cargo.bytes() > kPartBytes && proto::NamesRemoteMemory(plan.opcode)) {
      return Relay(endpoint, std::move(plan), deadline).Run(cargo.bytes());
    }
    RDMAREG_TRY(cargo.Load(deadline));
  }
  if (cargo.inbound()) {
    plan.finisher = [cargo = std::move(cargo)](auto& completion) { Unload(cargo, completion); };
  }
  return endpoint.Submit(std::move(plan), deadline);
}

}  // namespace rdmareg::client
