#include "daemon/rpc/http2_budget.h"

#include <nghttp2/nghttp2.h>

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
constexpr uint8_t kEndHeaders = 4;
constexpr uint8_t kPadded = 8;
constexpr uint8_t kPriority = 0x20;
constexpr size_t kPriorityBytes = 5;
constexpr size_t kBytesPerField = 32;  // What a header counts for, beside its name and value.

uint32_t BigEndian(std::span<const uint8_t> bytes) {
  uint32_t value = 0;
  for (const uint8_t byte : bytes) value = value << 8 | byte;
  return value;
}

nghttp2_hd_inflater* NewInflater() {
  nghttp2_hd_inflater* inflater = nullptr;
  return nghttp2_hd_inflate_new(&inflater) == 0 ? inflater : nullptr;
}

absl::Status BadHeaders() {
  return Error(Reason::kProtocol,
               "a call's headers are over %d bytes, or %d when decoded, or are padded or malformed",
               Http2Budget::kMaxHeaderBytes, Http2Budget::kMaxDecodedHeaderBytes);
}

}  // namespace

Http2Budget::Http2Budget() : inflater_(NewInflater(), nghttp2_hd_inflate_del) {}

absl::Status Http2Budget::Consume(std::span<const std::byte> bytes, Clock::time_point now) {
  while (!bytes.empty()) {
    const size_t skipped = std::min(skip_, bytes.size());
    skip_ -= skipped;
    bytes = bytes.subspan(skipped);
    if (const size_t size = std::min(fragment_left_, bytes.size()); size > 0) {
      fragment_left_ -= size;
      RETURN_IF_ERROR(CountHeaders(bytes.first(size)));
      bytes = bytes.subspan(size);
    }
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
  if (type == kHeaders) header_bytes_ = decoded_header_bytes_ = 0;
  if (type == kHeaders || type == kContinuation) {
    header_bytes_ += header_.size() + length;
    skip_ = type == kHeaders && (flags & kPriority) != 0 ? kPriorityBytes : 0;
    // gRPC would read padding as headers, and so see others than we do.
    if (header_bytes_ > kMaxHeaderBytes || skip_ > length || (flags & kPadded) != 0)
      return BadHeaders();
    fragment_left_ = length - skip_;
    ends_headers_ = (flags & kEndHeaders) != 0;
    if (fragment_left_ == 0) RETURN_IF_ERROR(CountHeaders({}));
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

absl::Status Http2Budget::CountHeaders(std::span<const std::byte> fragment) {
  if (!inflater_) return Error(Reason::kExhausted, "the daemon is out of memory");
  const bool last = ends_headers_ && fragment_left_ == 0;
  for (int flags = NGHTTP2_HD_INFLATE_EMIT; (flags & NGHTTP2_HD_INFLATE_EMIT) != 0;) {
    nghttp2_nv field{};
    const ssize_t used = nghttp2_hd_inflate_hd2(inflater_.get(), &field, &flags,
                                                reinterpret_cast<const uint8_t*>(fragment.data()),
                                                fragment.size(), last ? 1 : 0);
    if (used < 0) return BadHeaders();
    fragment = fragment.subspan(used);
    if ((flags & NGHTTP2_HD_INFLATE_EMIT) != 0) {
      decoded_header_bytes_ += field.namelen + field.valuelen + kBytesPerField;
    }
    if (decoded_header_bytes_ > kMaxDecodedHeaderBytes) return BadHeaders();
  }
  if (last) nghttp2_hd_inflate_end_headers(inflater_.get());
  return absl::OkStatus();
}

void Http2Budget::Finish(uint32_t stream) {
  if (const auto entry = unfinished_.extract(stream)) unfinished_bytes_ -= entry.mapped();
}

}  // namespace rdmareg
