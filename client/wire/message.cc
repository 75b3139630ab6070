#include "client/wire/message.h"

#include <arpa/inet.h>

#include <cstring>

#include "base/printable.h"

namespace rdmareg::client {
namespace {

// A flag for compression, then the length in network byte order.
constexpr size_t kPrefixBytes = 5;

Status Garbled() { return Fail(Reason::kProtocol, "the daemon sent a malformed lease"); }

Result<Placement> ParsePlacement(const Rdmareg__V1__Placement& given, uint64_t length) {
  Placement placement{.device = InternDevice(Printable(given.device)), .region = given.region};
  placement.segments.reserve(given.n_segments);
  for (const Rdmareg__V1__Segment* segment : std::span(given.segments, given.n_segments)) {
    if (segment->length == 0 || segment->length > length) return Garbled();
    length -= segment->length;
    placement.segments.push_back({segment->address, segment->length, segment->lkey, segment->rkey});
  }
  if (length != 0) return Garbled();
  return placement;
}

}  // namespace

Result<Reply<ProtobufCMessage>> DecodeReply(const ProtobufCMessageDescriptor& type,
                                            std::span<const uint8_t> body) {
  if (body.size() >= kPrefixBytes && body[0] == 0) {
    uint32_t length = 0;
    std::memcpy(&length, &body[1], sizeof length);
    body = body.subspan(kPrefixBytes);
    if (ntohl(length) == body.size()) {
      Reply<ProtobufCMessage> reply(
          protobuf_c_message_unpack(&type, nullptr, body.size(), body.data()));
      if (reply != nullptr) return reply;
    }
  }
  return Fail(Reason::kProtocol, "the daemon sent a garbled %s", type.short_name);
}

std::string EncodeRequest(const ProtobufCMessage& request) {
  const size_t size = protobuf_c_message_get_packed_size(&request);
  std::string body(kPrefixBytes + size, '\0');
  const uint32_t length = htonl(static_cast<uint32_t>(size));
  std::memcpy(&body[1], &length, sizeof length);
  protobuf_c_message_pack(&request, reinterpret_cast<uint8_t*>(body.data()) + kPrefixBytes);
  return body;
}

Status StatusOf(const Rdmareg__V1__Error* error) {
  if (error == nullptr || NumberOf(error->reason) == 0) return {};
  return {static_cast<Reason>(NumberOf(error->reason)), Printable(error->message)};
}

Result<Keys> ParseKeys(const Rdmareg__V1__Lease* lease, uint64_t epoch, uint64_t serial) {
  if (lease == nullptr || lease->id == 0 || lease->length == 0 || lease->n_placements == 0) {
    return Garbled();
  }
  Keys keys{.id = lease->id,
            .length = lease->length,
            .access = lease->access,
            .exact = lease->exact != 0,
            .dmabuf = NumberOf(lease->kind) == RDMAREG__V1__BUFFER_KIND__BUFFER_KIND_DMABUF,
            .epoch = epoch,
            .connection = serial};
  for (const Rdmareg__V1__Placement* given : std::span(lease->placements, lease->n_placements)) {
    RDMAREG_ASSIGN(keys.placements.emplace_back(), ParsePlacement(*given, keys.length));
  }
  return keys;
}

}  // namespace rdmareg::client
