// Calls with protobuf-c messages. Only the typed calls in this folder include it.
#ifndef RDMAREG_CLIENT_WIRE_MESSAGE_H_
#define RDMAREG_CLIENT_WIRE_MESSAGE_H_

#include <protobuf-c/protobuf-c.h>

#include <cstdint>
#include <cstring>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <type_traits>
#include <vector>

#include "client/support/status.h"
#include "client/wire/connection.h"
#include "client/wire/keys.h"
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

inline std::vector<char*> Texts(const std::vector<std::string>& texts) {
  std::vector<char*> pointers;
  pointers.reserve(texts.size());
  for (const std::string& text : texts) pointers.push_back(Text(text));
  return pointers;
}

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

// Refuses a lease that is missing, or whose segments do not cover its length.
Result<Keys> ParseKeys(const Rdmareg__V1__Lease* lease, uint64_t epoch, uint64_t serial);
inline Result<Keys> ParseKeys(const Rdmareg__V1__Lease* lease, const Connection& connection) {
  return ParseKeys(lease, connection.epoch(), connection.serial());
}

// Blocks until the reply or the timeout. `request` is a message's `base`. `late` is as
// Connection::LateHandler.
template <typename Response>
Result<Reply<Response>> Call(
    Connection& connection, const Method<Response>& method, const ProtobufCMessage& request,
    const CallOptions& options = {},
    std::type_identity_t<std::function<void(Connection&, const Response&)>> late = nullptr) {
  Connection::LateHandler untyped;
  if (late) {
    untyped = [&connection, method, late = std::move(late)](std::span<const uint8_t> body) {
      RDMAREG_LOG("%s answered after its deadline", method.path);
      const auto reply = DecodeReply(*method.response, body);
      if (reply.ok()) late(connection, reinterpret_cast<const Response&>(**reply));
    };
  }
  RDMAREG_ASSIGN(const auto body,
                 connection.Call(method.path, EncodeRequest(request), options, untyped));
  auto reply = DecodeReply(*method.response, body);
  if (reply.ok()) return Reply<Response>(reinterpret_cast<Response*>(reply->release()));
  // We cannot tell what the daemon did, so only the end of the session can undo it.
  connection.Close(reply.status());
  return reply.status();
}

}  // namespace rdmareg::client

#endif  // RDMAREG_CLIENT_WIRE_MESSAGE_H_
