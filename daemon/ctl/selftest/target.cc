#include <utility>

#include "absl/strings/str_cat.h"
#include "daemon/ctl/selftest/roles.h"

namespace rdmareg::ctl {
namespace {

constexpr uint64_t kReceiveTag = 1;

class Target {
 public:
  explicit Target(const Party& party) : party_(party) {}

  absl::StatusOr<Note> Answer(Note& question) {
    const std::string ask = question["ask"];
    if (ask == "host") return DescribeHost();
    if (ask == "register") return Register(question);
    if (ask == "device") return DescribeDevice();
    if (!registered_) return Error(Reason::kProtocol, "\"%s\" came before \"register\"", ask);
    if (ask == "connect") return Connect(question["address"]);
    if (ask == "reconnect") return Reconnect(question["address"]);
    if (ask == "plain") return ConnectPlain(question);
    if (ask == "release") {
      RETURN_IF_ERROR(memory_.Release());
    } else if (ask == "receive") {
      RETURN_IF_ERROR(PostReceive());
    } else if (ask == "received") {
      ASSIGN_OR_RETURN(const uint64_t seed, Number(question, "seed", UINT16_MAX));
      RETURN_IF_ERROR(endpoint_.Await(kReceiveTag));
      RETURN_IF_ERROR(inbox_.Compare(seed));
    } else if (ask == "fill" || ask == "compare") {
      ASSIGN_OR_RETURN(const uint64_t seed, Number(question, "seed", UINT16_MAX));
      RETURN_IF_ERROR(ask == "fill" ? memory_.Fill(seed) : memory_.Compare(seed));
    } else {
      return Error(Reason::kUnsupported, "this release cannot \"%s\"", ask);
    }
    return Note();
  }

 private:
  absl::StatusOr<Note> Register(Note& question) {
    ASSIGN_OR_RETURN(const uint64_t position, Number(question, "position", UINT16_MAX));
    ASSIGN_OR_RETURN(size_, Number(question, "size", SelftestOptions::kLargest));
    gpu_ = party_.options().gpu;
    if (const auto asked = Number(question, "gpu", INT32_MAX); asked.ok() && !gpu_) {
      if (std::cmp_less(*asked, rdmareg_gpu_count())) gpu_ = static_cast<int32_t>(*asked);
    }
    plain_ = nullptr;
    registered_ = false;
    endpoint_ = {};
    memory_ = {};
    device_ = party_.devices()[position % party_.devices().size()];
    RETURN_IF_ERROR(memory_.Register(
        party_, device_, size_, RDMAREG_ACCESS_REMOTE_READ | RDMAREG_ACCESS_REMOTE_WRITE, {gpu_}));
    registered_ = true;
    ASSIGN_OR_RETURN(const std::string remote, memory_.Describe());
    return Note{{"remote", remote}};
  }

  absl::StatusOr<Note> Connect(const std::string& peer) {
    RETURN_IF_ERROR(endpoint_.Create(party_, device_));
    return Meet(peer);
  }

  absl::StatusOr<Note> Reconnect(const std::string& peer) {
    RETURN_IF_ERROR(Check(rdmareg_endpoint_reset(endpoint_.get())));
    return Meet(peer);
  }

  absl::StatusOr<Note> ConnectPlain(Note& peer) {
    ASSIGN_OR_RETURN(plain_, endpoint_.OpenPlain(size_));
    RETURN_IF_ERROR(plain_->Connect(peer));
    return plain_->Describe();
  }

  absl::StatusOr<Note> Meet(const std::string& peer) {
    RETURN_IF_ERROR(endpoint_.Connect(peer));
    ASSIGN_OR_RETURN(const std::string address, endpoint_.Address());
    return Note{{"address", address}};
  }

  absl::Status PostReceive() {
    inbox_ = {};
    RETURN_IF_ERROR(
        inbox_.Register(party_, device_, kShortMessage, RDMAREG_ACCESS_LOCAL_WRITE, {gpu_}));
    const rdmareg_slice room{inbox_.lease(), 0, kShortMessage};
    const rdmareg_operation receive{.size = sizeof receive,
                                    .opcode = RDMAREG_OP_RECEIVE,
                                    .tag = kReceiveTag,
                                    .local = &room,
                                    .local_count = 1};
    return Check(rdmareg_post(endpoint_.get(), &receive));
  }

  Note DescribeHost() const {
    Note facts = party_.DescribeHost();
    facts["devices"] = absl::StrCat(party_.devices().size());
    facts["gpus"] = absl::StrCat(rdmareg_gpu_count());
    return facts;
  }

  Note DescribeDevice() const {
    Note facts = party_.DescribeDevice(endpoint_.DeviceOr(device_));
    endpoint_.Describe(facts);
    if (gpu_) facts["memory"] = DescribeGpu(gpu_);
    return facts;
  }

  const Party& party_;
  std::string device_;
  uint64_t size_ = 0;
  std::optional<int32_t> gpu_;
  bool registered_ = false;
  TestMemory memory_;
  TestMemory inbox_;
  TestEndpoint endpoint_;
  std::unique_ptr<PlainEnd> plain_;
};

}  // namespace

absl::Status RunTarget(const Party& party, Channel channel) {
  Target target(party);
  uint64_t quiet_seconds = 0;
  for (;;) {
    ASSIGN_OR_RETURN(Note question, channel.Receive(absl::Seconds(quiet_seconds)));
    if (question["ask"] == "finish") {
      if (question["failure"].empty()) return absl::OkStatus();
      return Error(Reason::kPeer, "the initiator reports: %s", question["failure"]);
    }
    quiet_seconds = Number(question, "quiet_seconds", UINT16_MAX).value_or(quiet_seconds);
    RETURN_IF_ERROR(channel.Answer(target.Answer(question)));
  }
}

}  // namespace rdmareg::ctl
