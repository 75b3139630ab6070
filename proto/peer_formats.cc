#include "proto/peer_formats.h"

#include <utility>

namespace rdmareg::proto {
namespace {

// Each form starts with three letters, its version and its whole length. A later release may add
// fields at the end without a new version, since a reader skips what it does not know.
struct Form {
  std::string_view magic;
  uint8_t version;
  const char* name;
};
constexpr Form kAddress = {"RRA", kAddressVersion, "endpoint address"};
constexpr Form kRemote = {"RRM", kRemoteVersion, "remote descriptor"};
constexpr size_t kPreambleBytes = 8;
constexpr size_t kSegmentBytes = 20;

// Integers are little-endian.
template <typename... Integers>
void Put(std::string& out, Integers... values) {
  const auto put = [&out](uint64_t value, size_t size) {
    for (size_t i = 0; i < size; ++i) out.push_back(static_cast<char>(value >> (8 * i)));
  };
  (put(values, sizeof values), ...);
}

template <typename... Integers>
bool Take(std::string_view& in, Integers&... values) {
  if (in.size() < (sizeof values + ...)) return false;
  const auto take = [&in](size_t size) {
    uint64_t value = 0;
    for (size_t i = 0; i < size; ++i) value |= uint64_t{static_cast<uint8_t>(in[i])} << (8 * i);
    in.remove_prefix(size);
    return value;
  };
  ((values = static_cast<Integers>(take(sizeof values))), ...);
  return true;
}

std::string Wrap(const Form& form, const std::string& body) {
  std::string out(form.magic);
  Put(out, form.version, static_cast<uint32_t>(kPreambleBytes + body.size()));
  return out + body;
}

FormatError Complain(const Form& form, const std::string& what, Reason reason = Reason::kInvalid) {
  return {reason, std::string("the ") + form.name + " " + what};
}

FormatError Damaged(const Form& form) {
  return Complain(form, "is damaged; get it from the peer again");
}

// Leaves the body in `bytes`.
std::optional<FormatError> Unwrap(const Form& form, std::string_view& bytes) {
  const size_t size = bytes.size();
  const auto truncated = [&] {
    return Complain(form, "is truncated after " + std::to_string(size) +
                              " bytes; pass all of the bytes that the peer made");
  };
  if (size < kPreambleBytes) return truncated();
  if (!bytes.starts_with(form.magic)) {
    return Complain(form, "does not start with \"" + std::string(form.magic) +
                              "\", so these bytes are something else");
  }
  bytes.remove_prefix(form.magic.size());
  uint8_t version = 0;
  uint32_t length = 0;
  Take(bytes, version, length);
  if (version > form.version) {
    return Complain(form,
                    "has version " + std::to_string(version) + ", and this library reads up to " +
                        std::to_string(form.version) + "; upgrade rdmareg on this side",
                    Reason::kVersion);
  }
  if (version == 0 || length < kPreambleBytes) return Damaged(form);
  if (size < length) return truncated();
  bytes = bytes.substr(0, length - kPreambleBytes);
  return std::nullopt;
}

}  // namespace

std::string Encode(const PeerAddress& address) {
  std::string body;
  Put(body, address.transport, address.read_depth, address.lid, address.qp_number, address.psn,
      address.mtu, uint32_t{0}, address.epoch);
  for (const uint8_t byte : address.gid) Put(body, byte);
  return Wrap(kAddress, body);
}

std::optional<FormatError> Decode(std::string_view bytes, PeerAddress& address) {
  if (auto error = Unwrap(kAddress, bytes)) return error;
  if (bytes.size() < kAddressBytes - kPreambleBytes) return Damaged(kAddress);
  uint32_t reserved = 0;
  Take(bytes, address.transport, address.read_depth, address.lid, address.qp_number, address.psn,
       address.mtu, reserved, address.epoch);
  for (uint8_t& byte : address.gid) Take(bytes, byte);
  return std::nullopt;
}

std::string Encode(const RemoteMemory& memory) {
  std::string body;
  Put(body, memory.epoch, static_cast<uint16_t>(memory.access), static_cast<uint16_t>(memory.path),
      static_cast<uint32_t>(memory.segments.size()));
  for (const RemoteSegment& segment : memory.segments) {
    Put(body, segment.address, segment.length, segment.rkey);
  }
  return Wrap(kRemote, body);
}

std::optional<FormatError> Decode(std::string_view bytes, RemoteMemory& memory) {
  if (auto error = Unwrap(kRemote, bytes)) return error;
  uint64_t epoch = 0;
  uint16_t access = 0;
  uint16_t path = 0;
  uint32_t count = 0;
  if (!Take(bytes, epoch, access, path, count) || bytes.size() / kSegmentBytes < count) {
    return Damaged(kRemote);
  }
  std::vector<RemoteSegment> segments(count);
  for (RemoteSegment& segment : segments) {
    Take(bytes, segment.address, segment.length, segment.rkey);
  }
  if (!SoundSegments(segments)) return Damaged(kRemote);
  memory = {.access = access, .path = path, .epoch = epoch, .segments = std::move(segments)};
  return std::nullopt;
}

bool SoundSegments(const std::vector<RemoteSegment>& segments) {
  uint64_t total = 0;
  for (const RemoteSegment& segment : segments) {
    if (segment.length == 0 || segment.length > UINT64_MAX - segment.address ||
        segment.length > UINT64_MAX - total) {
      return false;
    }
    total += segment.length;
  }
  return total > 0;
}

}  // namespace rdmareg::proto
