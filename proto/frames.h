// The messages of fd.sock, one frame to a packet. Both ends are on one host, so integers are in
// its byte order. A reader ignores bytes after the fields that it knows.
#ifndef RDMAREG_PROTO_FRAMES_H_
#define RDMAREG_PROTO_FRAMES_H_

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <optional>
#include <span>

namespace rdmareg::proto {

inline constexpr uint32_t kMinProtocol = 1;
inline constexpr uint32_t kMaxProtocol = 1;

inline constexpr char kDefaultRuntimeDirectory[] = "/run/rdmareg";
inline constexpr char kTokenMetadata[] = "rdmareg-token";
inline constexpr char kReasonMetadata[] = "rdmareg-reason";

inline constexpr size_t kMaxFrameBytes = 4096;
inline constexpr size_t kMaxBatch = 1024;  // Items in one call.
inline constexpr size_t kMaxLabelBytes = 128;
inline constexpr size_t kMaxConcurrentCalls = 32;  // On one connection to rpc.sock.

// HELLO asks for features, and WELCOME lists those granted.
inline constexpr uint64_t kFeatureDirect = 1 << 0;
inline constexpr uint64_t kFeatureReleaseFrames = 1 << 1;
// A lease that loses one of several NICs goes on without it, and is not revoked.
inline constexpr uint64_t kFeaturePlacementLoss = 1 << 2;

enum class FrameType : uint32_t {
  kHello = 1,
  kWelcome = 2,
  kRefusal = 3,
  kDescriptors = 4,
  kCredit = 5,
  kNotify = 6,
  kRelease = 7,
};

// The client's first frame. Its layout and that of Refusal hold in every protocol version.
struct Hello {
  FrameType type = FrameType::kHello;
  uint32_t min_protocol = kMinProtocol;
  uint32_t max_protocol = kMaxProtocol;
  uint32_t reserved = 0;
  uint64_t features = 0;
};

// The answer to Hello. Carries two descriptors: the LivenessPage, then the StatusPage.
struct Welcome {
  FrameType type = FrameType::kWelcome;
  uint32_t protocol = 0;
  uint64_t features = 0;
  uint64_t epoch = 0;
  uint64_t client = 0;
  // How many descriptors the client may have sent that no finished call has named. A call uses up
  // the descriptors that it names, so its reply returns their credit. The daemon drops the oldest
  // of those beyond the window, and any that no call names within a minute.
  uint32_t window = 0;
  uint32_t reserved = 0;
  char token[32] = {};  // ASCII, without a terminator.
};

// The daemon's last frame on a connection that it ends. UTF-8 text follows.
struct Refusal {
  FrameType type = FrameType::kRefusal;
  uint32_t reason = 0;
};

// In either direction. `count` descriptors are attached, with the ids first_id, first_id + 1 and
// so on. Ids are the sender's choice, are not 0, and differ from those still outstanding.
struct Descriptors {
  FrameType type = FrameType::kDescriptors;
  uint32_t count = 0;
  uint64_t first_id = 0;
};

// From the client: it has read `count` more descriptors from Descriptors frames. A call that would
// leave more than kDaemonWindow of them without credit fails as busy.
struct Credit {
  FrameType type = FrameType::kCredit;
  uint32_t count = 0;
};
inline constexpr uint32_t kDaemonWindow = 16;

// From the daemon: events are waiting. No other follows until TakeEvents has emptied the queue.
struct Notify {
  FrameType type = FrameType::kNotify;
  uint32_t reserved = 0;
};

// From a client that was granted kFeatureReleaseFrames. `count` lease ids of 64 bits follow. It
// acts as Registry/Release with `defer`, except that it is never refused and has no reply:
// StatusPage::released tells when it is done. Ids that the client does not hold are ignored.
struct Release {
  FrameType type = FrameType::kRelease;
  uint32_t count = 0;
};
inline constexpr size_t kMaxReleaseIds = (kMaxFrameBytes - sizeof(Release)) / sizeof(uint64_t);

template <typename Frame>
std::span<const std::byte> Bytes(const Frame& frame) {
  return std::as_bytes(std::span(&frame, 1));
}

// Returns nothing if `bytes` is short or holds a frame of another type.
template <typename Frame>
std::optional<Frame> Parse(std::span<const std::byte> bytes) {
  Frame frame;
  const FrameType wanted = frame.type;
  if (bytes.size() < sizeof frame) return std::nullopt;
  std::memcpy(&frame, bytes.data(), sizeof frame);
  return frame.type == wanted ? std::optional(frame) : std::nullopt;
}

}  // namespace rdmareg::proto

#endif  // RDMAREG_PROTO_FRAMES_H_
