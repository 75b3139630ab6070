#include "daemon/rpc/http2_budget.h"

#include <algorithm>

#include "daemon/support/error.h"

namespace rdmareg {
namespace {

// From RFC 9113.
enum FrameType : uint8_t {
  kData = 0,
  kHeaders = 1,
  kResetStream = 3,
  kSettings = 4,
  kContinuation = 9
};
constexpr uint8_t kEndStream = 1;
constexpr uint8_t kAcknowledge = 1;

uint32_t BigEndian(std::span<const uint8_t> bytes) {
  uint32_t value = 0;
  for (const uint8_t byte : bytes) value = value << 8 | byte;
  return value;
}

}  // namespace

absl::Status Http2Budget::Consume(std::span<const std::byte> bytes, Clock::time_point now) {
  while (!bytes.empty()) {
    const size_t skipped = std::min(skip_, bytes.size());
    skip_ -= skipped;
    bytes = bytes.subspan(skipped);
    for (; !bytes.empty() && header_size_ < header_.size(); bytes = bytes.subspan(1)) {
      header_[header_size_++] = static_cast<uint8_t>(bytes.front());
    }
    if (header_size_ < header_.size()) break;
    header_size_ = 0;
    RETURN_IF_ERROR(CountFrame(now));
  }
  return absl::OkStatus();
}

absl::Status Http2Budget::CountFrame(Clock::time_point now) {
  const uint32_t length = BigEndian(std::span(header_).first(3));
  const uint8_t type = header_[3];
  const uint8_t flags = header_[4];
  const uint32_t stream = BigEndian(std::span(header_).last(4)) & INT32_MAX;
  skip_ = length;

  if (type == kSettings && (flags & kAcknowledge) != 0) acknowledged_ = true;
  if (type == kHeaders && !acknowledged_ && ++early_streams_ > kMaxUnacknowledgedStreams) {
    return Error(Reason::kProtocol, "over %d calls came before the settings were acknowledged",
                 kMaxUnacknowledgedStreams);
  }
  if (type == kHeaders) header_bytes_ = 0;
  if (type == kHeaders || type == kContinuation) header_bytes_ += header_.size() + length;
  if (header_bytes_ > kMaxHeaderBytes) {
    return Error(Reason::kProtocol, "a call's headers are over %d bytes", kMaxHeaderBytes);
  }
  if (type == kResetStream) {
    Finish(stream);
    resets_paid_ = std::max(resets_paid_, now) + kResetInterval;
    if (resets_paid_ - now > kResetBurst * kResetInterval) {
      return Error(Reason::kProtocol, "over %d calls were cancelled at once", kResetBurst);
    }
  }
  if (type == kData) {
    unfinished_[stream] += length;
    unfinished_bytes_ += length;
    if (unfinished_bytes_ > kMaxUnfinishedBytes || unfinished_.size() > kMaxUnfinishedStreams) {
      return Error(Reason::kProtocol, "unfinished requests are over the limit of %d, or %d bytes",
                   kMaxUnfinishedStreams, kMaxUnfinishedBytes);
    }
  }
  if ((type == kData || type == kHeaders) && (flags & kEndStream) != 0) Finish(stream);
  return absl::OkStatus();
}

void Http2Budget::Finish(uint32_t stream) {
  if (const auto entry = unfinished_.extract(stream)) unfinished_bytes_ -= entry.mapped();
}

}  // namespace rdmareg
