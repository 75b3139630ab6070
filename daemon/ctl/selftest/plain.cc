#include "daemon/ctl/selftest/plain.h"

#include <algorithm>
#include <cerrno>

#include "absl/strings/str_cat.h"
#include "daemon/ctl/selftest/speed.h"
#include "daemon/device/verbs/verbs_source.h"
#include "daemon/support/error.h"

namespace rdmareg::ctl {
namespace {

// The NIC knows each end's memory by this address, so that no pointer is sent.
constexpr uint64_t kAddress = uint64_t{1} << 30;

}  // namespace

absl::StatusOr<std::unique_ptr<PlainEnd>> PlainEnd::Open(const std::string& device, uint8_t port,
                                                         uint32_t gid_index, uint64_t size) {
  const DeviceSource::Found found = VerbsSource({device}).Scan();
  if (!found.skipped.empty()) return MakeError(Reason::kUnsupported, found.skipped.front().why);
  auto end = std::make_unique<PlainEnd>();
  ASSIGN_OR_RETURN(end->route_, ChooseRoute(found.devices, {.port = port, .gid_index = gid_index}));
  ASSIGN_OR_RETURN(const std::shared_ptr<Domain> domain, end->route_.device->CreateDomain());
  end->memory_ = Mapping::Map(-1, 0, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS);
  if (!end->memory_) return SystemError(Reason::kExhausted, errno, "cannot allocate memory");
  ASSIGN_OR_RETURN(end->region_, domain->RegisterHost(end->memory_.data(), size, kAddress,
                                                      kRemoteRead | kRemoteWrite, false));
  ASSIGN_OR_RETURN(end->completions_, domain->CreateCompletionQueue(2 * kMostInFlight));
  ASSIGN_OR_RETURN(end->queue_pair_,
                   domain->CreateQueuePair({.send_completions = end->completions_,
                                            .receive_completions = end->completions_,
                                            .port = port}));
  return end;
}

Note PlainEnd::Describe() const {
  return {{"gid", route_.gid.gid.ToString()},
          {"lid", absl::StrCat(route_.port.lid)},
          {"mtu", absl::StrCat(route_.port.mtu)},
          {"reads", absl::StrCat(route_.device->caps().max_reads_in)},
          {"qp_number", absl::StrCat(queue_pair_->number())},
          {"rkey", absl::StrCat(region_.rkey())}};
}

absl::Status PlainEnd::Connect(Note& peer) {
  Connection connection{.gid_index = route_.gid.index, .timeout = 16, .reads_in = UINT8_MAX};
  ASSIGN_OR_RETURN(connection.remote_gid, Gid::Parse(peer["gid"]));
  ASSIGN_OR_RETURN(connection.remote_lid, Number(peer, "lid", UINT16_MAX));
  ASSIGN_OR_RETURN(connection.mtu, Number(peer, "mtu", kMaxMtu));
  ASSIGN_OR_RETURN(connection.reads_out, Number(peer, "reads", UINT8_MAX));
  ASSIGN_OR_RETURN(connection.remote_queue_pair, Number(peer, "qp_number", kPsnMask));
  ASSIGN_OR_RETURN(rkey_, Number(peer, "rkey", UINT32_MAX));
  connection.mtu = std::min(connection.mtu, route_.port.mtu);
  return queue_pair_->Connect(connection);
}

absl::Status PlainEnd::Post(Opcode opcode, uint64_t length) {
  const Sge local{kAddress, static_cast<uint32_t>(length), region_.lkey()};
  const SendRequest request{
      .opcode = opcode, .local = {&local, 1}, .remote_address = kAddress, .rkey = rkey_};
  return queue_pair_->PostSend({&request, 1}).status;
}

// It spins, as perftest does. The retry count bounds the wait.
absl::Status PlainEnd::Await() {
  WorkCompletion done;
  for (size_t count = 0; count == 0;) {
    ASSIGN_OR_RETURN(count, completions_->Poll({&done, 1}));
  }
  if (done.status == WorkStatus::kOk) return absl::OkStatus();
  return Error(Reason::kDevice, "a transfer with plain verbs ended in: %s", NameOf(done.status));
}

}  // namespace rdmareg::ctl
