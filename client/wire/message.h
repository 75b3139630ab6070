// protobuf-c messages with owners.
#ifndef RDMAREG_CLIENT_WIRE_MESSAGE_H_
#define RDMAREG_CLIENT_WIRE_MESSAGE_H_

#include <protobuf-c/protobuf-c.h>

#include <cstdint>
#include <cstring>
#include <memory>
#include <span>
#include <string>

#include "client/support/status.h"
#include "proto/common.pb-c.h"

namespace rdmareg::client {

struct MessageDeleter {
  void operator()(void* message) const {
    protobuf_c_message_free_unpacked(static_cast<ProtobufCMessage*>(message), nullptr);
  }
};

// A decoded message. Strings are never NULL; a submessage is if the sender left it out.
template <typename Message>
using Reply = std::unique_ptr<Message, MessageDeleter>;

// A unary call, such as {"/rdmareg.v1.Registry/Describe",
// &rdmareg__v1__describe_response__descriptor}.
template <typename Response>
struct Method {
  const char* path;
  const ProtobufCMessageDescriptor* response;
};

// For a request's string fields, which protobuf-c declares mutable and only reads.
inline char* Text(const char* text) { return const_cast<char*>(text == nullptr ? "" : text); }
inline char* Text(const std::string& text) { return Text(text.c_str()); }

// A newer daemon may send a value outside a C enumeration, which C++ must not load as that type.
template <typename Enum>
uint32_t NumberOf(const Enum& field) {
  uint32_t number = 0;
  static_assert(sizeof number == sizeof field);
  std::memcpy(&number, &field, sizeof number);
  return number;
}

// Decodes the body of a gRPC response: one uncompressed, length-prefixed message.
Result<Reply<ProtobufCMessage>> DecodeReply(const ProtobufCMessageDescriptor& type,
                                            std::span<const uint8_t> body);

// The body of a gRPC request.
std::string EncodeRequest(const ProtobufCMessage& request);

// OK for NULL and for REASON_OK.
Status StatusOf(const Rdmareg__V1__Error* error);

}  // namespace rdmareg::client

#endif  // RDMAREG_CLIENT_WIRE_MESSAGE_H_
