#ifndef RDMAREG_DAEMON_RPC_HTTP2_BUDGET_H_
#define RDMAREG_DAEMON_RPC_HTTP2_BUDGET_H_

#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"

struct nghttp2_hd_inflater;

namespace rdmareg {

// Follows the frame headers of one HTTP/2 connection, and bounds what its client can make gRPC hold
// before any token is checked. gRPC 1.51 leaves three gaps: it enforces its limit on streams only
// once the client has acknowledged it, a reset stream stops counting while its call still waits,
// and headers and messages are buffered whole before their size is judged. Not thread-safe.
class Http2Budget {
 public:
  using Clock = std::chrono::steady_clock;

  static constexpr uint32_t kMaxUnacknowledgedStreams = 128;
  static constexpr size_t kMaxUnfinishedStreams = 256;
  static constexpr uint64_t kMaxUnfinishedBytes = 4 << 20;
  static constexpr size_t kMaxHeaderBytes = 4096;
  // gRPC gets the same limit, and must never meet it: Debian's can be made to abort as it enforces
  // it (CVE-2023-1428). Compression lets a few bytes stand for many, so we decode the headers too.
  static constexpr size_t kMaxDecodedHeaderBytes = 16 << 10;
  static constexpr int kResetBurst = 256;
  static constexpr std::chrono::milliseconds kResetInterval{10};

  Http2Budget();

  // Takes the next bytes from the client. After a failure the connection must end.
  absl::Status Consume(std::span<const std::byte> bytes, Clock::time_point now);

 private:
  absl::Status CountFrame(Clock::time_point now);
  absl::Status CountHeaders(std::span<const std::byte> fragment);
  void Finish(uint32_t stream);

  size_t skip_ = 24;          // What is left of the preface, or of a frame's payload.
  size_t fragment_left_ = 0;  // Of the compressed headers that follow those bytes.
  bool ends_headers_ = false;
  std::array<uint8_t, 9> header_{};
  size_t header_size_ = 0;

  size_t header_bytes_ = 0;  // Of the latest call.
  size_t decoded_header_bytes_ = 0;
  std::unique_ptr<nghttp2_hd_inflater, void (*)(nghttp2_hd_inflater*)> inflater_;
  bool acknowledged_ = false;
  uint32_t early_streams_ = 0;
  Clock::time_point resets_paid_;  // When the resets so far will have been within the rate.
  absl::flat_hash_map<uint32_t, uint64_t> unfinished_;  // Bytes, by stream.
  uint64_t unfinished_bytes_ = 0;
};

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_RPC_HTTP2_BUDGET_H_
