// What a network can send to a server or a dialler: raw bytes before the handshake, and any message
// after it.
#include <sys/socket.h>

#include <vector>

#include "client/peer/protocol.h"
#include "client/peer/socket.h"
#include "client/peer/stream.h"
#include "tests/fuzz/fuzz.h"

namespace {

using namespace rdmareg::client;        // NOLINT(google-build-using-namespace)
using namespace rdmareg::client::peer;  // NOLINT(google-build-using-namespace)

struct Inbox : Stream::Receiver {
  Status OnMessage(std::string_view message) override {
    messages.emplace_back(message);
    return {};
  }
  Status OnPayload() override { return {}; }

  std::vector<std::string> messages;
};

// Whatever decodes must keep its meaning when it is written and read again.
template <typename Message>
void CheckMessage(const std::string& bytes, Result<Message> (*decode)(std::string_view)) {
  const Result<Message> first = decode(bytes);
  if (!first.ok()) return;
  const std::string encoded = Encode(*first);
  const Result<Message> second = decode(encoded);
  REQUIRE(second.ok() && second->index() == first->index());
  REQUIRE(!decode(encoded.substr(0, encoded.size() - 1)).ok() || encoded.size() == 1);
}

// Bytes that were not sealed with the secret never become a message, at any stage of a connection.
void CheckStream(FuzzedDataProvider& input) {
  static const Secret secret = *Secret::Load("secret");
  int ends[2];
  REQUIRE(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, ends) == 0);
  Poller poller;
  const auto open = [&](int fd, Role role) {
    return std::move(
        *Stream::Open(PrivateFd(rdmareg::UniqueFd(fd)), role, secret, "join", poller, [] {}));
  };
  const std::unique_ptr<Stream> streams[] = {open(ends[0], Role::kDialler),
                                             open(ends[1], Role::kListener)};
  Inbox inboxes[2];
  const int steps = input.ConsumeIntegralInRange(0, 4);
  for (int step = 1; step <= steps; ++step) {
    REQUIRE(streams[step % 2]->Serve(inboxes[step % 2]).ok());
    if (step != 3) continue;
    streams[1]->Send("host");
    streams[1]->Flush();
  }

  const int victim = input.ConsumeBool() ? 1 : 0;
  for (Status status; status.ok() && input.remaining_bytes() > 0;) {
    const std::string bytes = input.ConsumeRandomLengthString(4096);
    send(ends[1 - victim], bytes.data(), bytes.size(), MSG_NOSIGNAL);
    status = streams[victim]->Serve(inboxes[victim]);
  }
  const std::vector<std::string>& got = inboxes[victim].messages;
  REQUIRE(got.empty() || got == std::vector<std::string>{victim == 1 ? "join" : "host"});
}

}  // namespace

void Fuzz(FuzzedDataProvider& input) {
  const int target = input.ConsumeIntegralInRange(0, 3);
  if (target == 0) return CheckStream(input);
  const std::string bytes = input.ConsumeRemainingBytesAsString();
  if (target == 1) return CheckMessage(bytes, DecodeRequest);
  if (target == 2) return CheckMessage(bytes, DecodeReply);
  static_cast<void>(HostPort::Parse(bytes));
}
