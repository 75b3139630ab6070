#include "client/names/manifest_source.h"

#include <endian.h>

#include <atomic>
#include <cstring>

#include "client/session/registrar.h"

namespace rdmareg::client::names {
namespace {

constexpr uint64_t kChunkBytes = 64 << 20;
constexpr std::chrono::seconds kGrace{2};

// The endpoint is the program's, so these are far from any count or pointer that it may use.
std::atomic<uint64_t> next_tag = 0xD1E7'0000'0000'0000;

}  // namespace

ManifestSource::ManifestSource(Endpoint& endpoint, const Manifest& manifest, uint32_t timeout_ms)
    : endpoint_(endpoint),
      epoch_(manifest.epoch),
      timeout_ms_(timeout_ms),
      stamp_(endpoint.client()) {
  name = manifest.name;
  version = manifest.version;
  metadata = manifest.metadata;
  chunk_bytes = kChunkBytes;
  device = endpoint.traits().device;
  for (const Manifest::Part& part : manifest.parts) {
    parts.push_back({remotes_.emplace_back(part.remote).ends.back(), part.gpu});
  }
  remotes_.emplace_back(manifest.stamp);
}

Status ManifestSource::Check() {
  if (stamp_.empty()) {
    RDMAREG_TRY(
        stamp_.Add(Allocate(endpoint_.client(), kStampBytes, {.devices = {device}})).status());
  }
  const Read read = {stamp_[0], 0, static_cast<uint32_t>(parts.size()), 0, kStampBytes};
  RDMAREG_TRY(Fetch({&read, 1}));
  const uint64_t expected[] = {htole64(epoch_), htole64(version)};
  if (std::memcmp(stamp_[0]->pointer(), expected, sizeof expected) == 0) return {};
  return Lost("it has been updated, replaced or removed");
}

Status ManifestSource::Fetch(std::span<const Read> reads) {
  const uint64_t tag = next_tag++;
  const auto describe = [&](size_t, OperationBuilder& builder) -> Status {
    RDMAREG_TRY(builder.Begin({.opcode = RDMAREG_OP_READ,
                               .flags = RDMAREG_POST_WAIT,
                               .tag = tag,
                               .timeout_ms = timeout_ms_}));
    builder.HideFromPolls();
    for (const Read& read : reads) {
      RDMAREG_TRY(builder.Add(*read.lease, read.offset, read.length, remotes_[read.source_part],
                              read.source_offset));
    }
    return {};
  };
  RDMAREG_TRY(endpoint_.Post(1, Endpoint::PostMode::kSingle, describe).status());
  const Result<rdmareg_completion> done =
      endpoint_.Await(tag, endpoint_.queue()->DeadlineIn(timeout_ms_));
  if (!done.ok()) {
    Withdraw(tag, done.status().reason() == Reason::kTimeout);
    return done.status();
  }
  if (done->reason == RDMAREG_REMOTE_ACCESS) {
    return Lost("it refuses the keys, so the endpoints must connect again");
  }
  return done->reason == RDMAREG_OK ? Status()
                                    : Status(static_cast<Reason>(done->reason), done->message);
}

// Only a reset takes a read back from the NIC, and that costs the connection. So a read that has
// not yet outlasted its timeout is given a moment to end by itself.
void ManifestSource::Withdraw(uint64_t tag, bool late) {
  const auto ends_by = [&](Deadline deadline) {
    Status waited;
    do {
      waited = endpoint_.Await(tag, deadline).status();
    } while (waited.reason() == Reason::kCancelled && Clock::now() < deadline);
    return !GaveUp(waited);
  };
  endpoint_.Cancel(tag);
  if (!late && ends_by(Clock::now() + kGrace)) return;
  if (endpoint_.Reset().ok()) ends_by(Clock::now() + kGrace);
}

}  // namespace rdmareg::client::names
