// What a tenant writes: frames and descriptors on a real fd.sock, and HTTP/2 framing on rpc.sock.
#include <sys/socket.h>

#include <future>
#include <thread>

#include "absl/time/clock.h"
#include "base/packet.h"
#include "daemon/rpc/http2_budget.h"
#include "daemon/session/fd_socket.h"
#include "daemon/support/log.h"
#include "proto/frames.h"
#include "tests/fuzz/fuzz.h"

using namespace rdmareg;  // NOLINT(google-build-using-namespace)

namespace {

Host& StartHost() {
  SetLogLevel(Severity::kError);
  std::promise<Host*> started;
  std::thread([&started] {
    const auto loop = EventLoop::Create().value();
    const auto liveness = Liveness::Create(1).value();
    const auto devices = DeviceSet::Open({"soft"}).value();
    NameStore store;
    Host host{1, absl::Now(), *loop, *liveness, *devices, Tenants(Policy{}, *loop, store)};
    started.set_value(&host);
    loop->Run();
  }).detach();
  return *started.get_future().get();
}

// However the connection goes, all that it was charged for comes back.
void FuzzFrames(FuzzedDataProvider& input) {
  static Host& host = StartHost();
  const std::shared_ptr<TenantState> state = host.tenants.FindOrAdd("fuzzer");
  Quota& quota = state->tenant->quota();
  int ends[2];
  REQUIRE(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends) == 0);
  UniqueFd ours(ends[0]);
  const auto serve = [&] {
    PeerSocket theirs{
        .state = state, .charge = quota.Overdraw(Resource::kClients), .socket = UniqueFd(ends[1])};
    return ServeFdSocket(host, std::make_shared<PeerSocket>(std::move(theirs)));
  };
  REQUIRE(host.loop.Call(serve).ok());

  if (input.ConsumeBool())
    SendPacket(ours.get(), proto::Bytes(proto::Hello{.features = proto::kFeatureReleaseFrames}));
  for (int frames = 0; frames < 16 && input.remaining_bytes() > 0; ++frames) {
    const std::vector<int> fds(input.ConsumeIntegralInRange<size_t>(0, kMaxPacketFds),
                               host.liveness.fd());
    const proto::Descriptors honest{.count = static_cast<uint32_t>(fds.size()),
                                    .first_id = input.ConsumeIntegral<uint64_t>()};
    const std::string noise = input.ConsumeRandomLengthString(2 * proto::kMaxFrameBytes);
    if (SendPacket(ours.get(), input.ConsumeBool() ? proto::Bytes(honest) : BytesOf(noise), fds)) {
      break;
    }
    // The loop reads one frame in each turn, and would skip those that a hang-up overtakes.
    for (int turn = 0; turn < 2; ++turn) REQUIRE(host.loop.Call(absl::OkStatus).ok());
  }
  ours.Reset();

  const absl::Time deadline = absl::Now() + absl::Minutes(1);
  while (!quota.unused()) {
    REQUIRE(absl::Now() < deadline);
    std::this_thread::yield();
  }
}

// The verdict does not depend on how the bytes are split into reads.
void FuzzHttp2(FuzzedDataProvider& input) {
  const auto split = input.ConsumeIntegralInRange<size_t>(1, 40);
  const std::string text = input.ConsumeRemainingBytesAsString();
  const Http2Budget::Clock::time_point now(std::chrono::hours(1));
  Http2Budget in_parts;
  absl::Status verdict;
  for (size_t at = 0; at < text.size() && verdict.ok(); at += split) {
    verdict = in_parts.Consume(BytesOf(text.substr(at, split)), now);
  }
  REQUIRE(Http2Budget().Consume(BytesOf(text), now) == verdict);
}

}  // namespace

void Fuzz(FuzzedDataProvider& input) { input.ConsumeBool() ? FuzzFrames(input) : FuzzHttp2(input); }
