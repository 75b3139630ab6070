#include "client/peer/name_source.h"

#include <algorithm>
#include <utility>

namespace rdmareg::client::peer {
namespace {

constexpr uint64_t kChunkBytes = 256 << 20;
constexpr std::chrono::milliseconds kAskAgainAfter{50};

}  // namespace

Result<NameState> NameSource::Await(uint64_t seen, Clock::duration wait) {
  const Deadline deadline = Clock::now() + wait;
  const Deadline update_deadline = std::max(deadline, client_.DeadlineIn(timeout_ms_));
  for (InterruptPoll interrupt;;) {
    Result<NameState> state = peer_.AskAboutName(name, "");
    if (state.ok() && state->version != seen) return state;
    const Reason reason = state.status().reason();
    const bool may_come = state.ok() || reason == Reason::kNotFound || reason == Reason::kStale ||
                          reason == Reason::kPeer || reason == Reason::kUnavailable;
    if (reason != Reason::kBusy && !may_come) return state;
    if (Clock::now() >= (may_come ? deadline : update_deadline)) {
      if (!state.ok()) return state;
      return Fail(Reason::kTimeout, "no new version of %s came to %s in time; wait longer",
                  name.c_str(), peer_.address().c_str());
    }
    WaitFor(-1, 0, Clock::now() + kAskAgainAfter);
    RDMAREG_TRY(interrupt.Check());
  }
}

Status NameSource::Open(const std::string& wanted, uint64_t seen, Clock::duration wait) {
  name = wanted;
  RDMAREG_ASSIGN(NameState state, Await(seen, wait));
  Result<std::shared_ptr<RemoteOffer>> offer = peer_.LookUp(state.offer);
  if (!offer.ok()) return Explain(offer.status());
  offer_ = std::move(*offer);
  if (offer_->parts.size() != state.gpus.size()) return Violation("described a name in two ways");
  for (size_t i = 0; i < state.gpus.size(); ++i) {
    parts.push_back({offer_->parts[i].length, std::move(state.gpus[i])});
  }
  version = state.version;
  metadata = std::move(state.metadata);
  chunk_bytes = kChunkBytes;
  change_ = state.change;
  return {};
}

Status NameSource::Check() {
  const Result<NameState> now = peer_.AskAboutName(name, offer_->name);
  if (now.ok() ? now->change != change_ : now.status().reason() == Reason::kBusy) {
    return Lost("it has been updated");
  }
  return Explain(now.status());
}

Status NameSource::Fetch(std::span<const Read> reads) {
  const auto transfer = std::make_shared<Transfer>();
  for (const Read& read : reads) {
    RDMAREG_TRY(transfer->Begin(*read.lease, {offer_, read.source_part}));
    RDMAREG_TRY(transfer->Add(read.offset, read.source_offset, read.length));
  }
  RDMAREG_TRY(Explain(peer_.Post(transfer)));
  Status waited = peer_.Wait(*transfer, client_.DeadlineIn(timeout_ms_));
  if (waited.ok()) return Explain(transfer->status);
  // Not even Ctrl-C may leave bytes on their way, since the next writer would have them land on
  // its.
  peer_.Cancel(*transfer);
  const Deadline deadline = client_.DeadlineIn(0);
  while (!peer_.Wait(*transfer, deadline).ok() && Clock::now() < deadline) continue;
  return waited;
}

// The offer's key would mean nothing to the program.
Status NameSource::Explain(const Status& failure) const {
  const bool ended = failure.reason() == Reason::kStale || failure.reason() == Reason::kNotFound;
  return ended ? Lost("it has been replaced or removed, or its server has restarted") : failure;
}

}  // namespace rdmareg::client::peer
