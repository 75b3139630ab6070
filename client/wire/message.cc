#include "client/wire/message.h"

#include <arpa/inet.h>

#include <cstring>

#include "base/printable.h"

namespace rdmareg::client {
namespace {

// A flag for compression, then the length in network byte order.
constexpr size_t kPrefixBytes = 5;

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

}  // namespace rdmareg::client
