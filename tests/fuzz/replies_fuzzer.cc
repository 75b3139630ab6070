// The client's reading of a daemon that answers with anything.
#include <string_view>

#include "client/wire/grpc_session.h"
#include "client/wire/message.h"
#include "proto/registry.pb-c.h"
#include "tests/fuzz/fuzz.h"

using namespace rdmareg::client;  // NOLINT(google-build-using-namespace)

namespace {

std::string BigEndian(size_t value, int bytes) {
  std::string text;
  while (bytes-- > 0) text += static_cast<char>(value >> (8 * bytes));
  return text;
}

std::string Frame(char type, char flags, uint32_t stream, const std::string& payload) {
  return BigEndian(payload.size(), 3) + type + flags + BigEndian(stream, 4) + payload;
}

std::string Field(const std::string& name, const std::string& value) {
  return BigEndian(name.size(), 2) + name + BigEndian(value.size(), 1) + value;
}

// Well-formed HTTP/2 around arbitrary trailers and an arbitrary message.
std::string Response(FuzzedDataProvider& input) {
  std::string trailers =
      Field("grpc-status", input.ConsumeBool() ? "0" : input.ConsumeRandomLengthString(30));
  for (const char* name : {"grpc-message", "rdmareg-reason"}) {
    trailers += Field(name, input.ConsumeRandomLengthString(100));
  }
  const std::string message = input.ConsumeRandomLengthString(4000);
  const size_t length = input.ConsumeBool() ? message.size() : input.ConsumeIntegral<uint32_t>();
  return Frame(1, 4, 1, Field(":status", "200")) + Frame(0, 0, 1, BigEndian(length, 5) + message) +
         Frame(1, 5, 1, trailers);
}

void Read(GrpcSession::Outcome outcome) {
  if (!outcome.ok()) return;
  const auto reply = DecodeReply(rdmareg__v1__register_response__descriptor, *outcome);
  if (!reply.ok()) return;
  const auto& response = *reinterpret_cast<const Rdmareg__V1__RegisterResponse*>(reply->get());
  for (const auto* result : std::span(response.results, response.n_results)) {
    if (!StatusOf(result->error).ok()) continue;
    const Result<Keys> keys = ParseKeys(result->lease, 1, 1);
    if (!keys.ok()) continue;
    for (const Placement& placement : keys->placements) {
      REQUIRE(Slice(placement.segments, keys->length - 1, 1).size() == 1);
    }
  }
}

}  // namespace

void Fuzz(FuzzedDataProvider& input) {
  int answers = 0;
  GrpcSession session("token");
  const auto done = [&answers](GrpcSession::Outcome outcome) {
    REQUIRE(++answers == 1);
    Read(std::move(outcome));
  };
  std::string output;
  REQUIRE(session.Start("/rdmareg.v1.Registry/Register", "request", done).ok());
  REQUIRE(session.Produce(output).ok());

  std::string bytes = Frame(4, 0, 0, "");
  const bool well_formed = input.ConsumeBool();
  bytes += well_formed ? Response(input) : input.ConsumeRemainingBytesAsString();
  if (session.Receive({reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size()}).ok()) {
    static_cast<void>(session.Produce(output));
  }
}
