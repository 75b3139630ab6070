#include <algorithm>
#include <chrono>

#include "absl/strings/str_cat.h"
#include "daemon/ctl/selftest/roles.h"

namespace rdmareg::ctl {
namespace {

class Stopwatch {
 public:
  absl::Duration elapsed() const { return absl::FromChrono(Clock::now() - start_); }

 private:
  using Clock = std::chrono::steady_clock;
  const Clock::time_point start_ = Clock::now();
};

// Each step leaves a pattern of its own, so that none can pass on what an earlier one moved.
constexpr uint64_t kWritten = 1;
constexpr uint64_t kRead = 2;
constexpr uint64_t kRefused = 3;

class Initiator {
 public:
  Initiator(const Party& party, Channel& channel, size_t position)
      : party_(party), channel_(channel), position_(position), size_(party.options().size) {}

  Trial Run() && {
    using Method = absl::Status (Initiator::*)();
    for (const auto& [name, method] : std::initializer_list<std::pair<const char*, Method>>{
             {"register", &Initiator::Register},
             {"connect", &Initiator::Connect},
             {"write", &Initiator::Write},
             {"read", &Initiator::Read},
             {"send", &Initiator::Send},
             {"measure", &Initiator::Measure},
             {"release", &Initiator::Release},
             {"refuse", &Initiator::Refuse},
         }) {
      const Stopwatch watch;
      const absl::Status status = (this->*method)();
      trial_.steps.push_back({name, status, watch.elapsed()});
      if (!status.ok()) break;
    }
    trial_.initiator = party_.DescribeDevice(device());
    endpoint_.Describe(trial_.initiator);
    trial_.target = channel_.Ask({{"ask", "device"}}).value_or(Note());
    return std::move(trial_);
  }

 private:
  const std::string& device() const { return party_.devices()[position_]; }

  absl::Status Tell(const char* ask, uint64_t seed) {
    return channel_.Ask({{"ask", ask}, {"seed", absl::StrCat(seed)}}).status();
  }

  absl::Status Post(uint32_t opcode, uint64_t length) {
    const rdmareg_slice slice{memory_.lease(), 0, length};
    const rdmareg_operation operation{.size = sizeof operation,
                                      .opcode = opcode,
                                      .flags = RDMAREG_POST_WAIT,
                                      .tag = ++posted_,
                                      .local = &slice,
                                      .local_count = 1,
                                      .remote = remote_.get()};
    return Check(rdmareg_post(endpoint_.get(), &operation));
  }

  // Waits for the oldest operation.
  absl::Status Await() { return endpoint_.Await(++completed_); }

  absl::Status Move(uint32_t opcode, uint64_t length) {
    RETURN_IF_ERROR(Post(opcode, length));
    return Await();
  }

  absl::Status Register() {
    const int64_t quiet = absl::ToInt64Seconds(4 * party_.options().duration) + 1;
    ASSIGN_OR_RETURN(Note answer, channel_.Ask({{"ask", "register"},
                                                {"position", absl::StrCat(position_)},
                                                {"size", absl::StrCat(size_)},
                                                {"quiet_seconds", absl::StrCat(quiet)}}));
    ASSIGN_OR_RETURN(remote_, ParseRemote(answer["remote"]));
    return memory_.Register(party_, device(), size_, RDMAREG_ACCESS_LOCAL_WRITE);
  }

  absl::Status Connect() {
    RETURN_IF_ERROR(endpoint_.Create(party_, device()));
    ASSIGN_OR_RETURN(const std::string address, endpoint_.Address());
    ASSIGN_OR_RETURN(Note answer, channel_.Ask({{"ask", "connect"}, {"address", address}}));
    return endpoint_.Connect(answer["address"]);
  }

  absl::Status Write() {
    RETURN_IF_ERROR(memory_.Fill(kWritten));
    RETURN_IF_ERROR(Move(RDMAREG_OP_WRITE, size_));
    // A write's completion does not promise that it is in memory. That of a later read does.
    RETURN_IF_ERROR(Move(RDMAREG_OP_READ, 1));
    return Tell("compare", kWritten);
  }

  absl::Status Read() {
    RETURN_IF_ERROR(Tell("fill", kRead));
    RETURN_IF_ERROR(Move(RDMAREG_OP_READ, size_));
    return memory_.Compare(kRead);
  }

  // A short one, since some NICs deliver those in another way.
  absl::Status Send() {
    RETURN_IF_ERROR(channel_.Ask({{"ask", "receive"}}).status());
    RETURN_IF_ERROR(Move(RDMAREG_OP_SEND, kShortMessage));
    return Tell("received", kRead);
  }

  absl::Status MeasureBandwidth(uint32_t opcode, Speed& speed) {
    const uint64_t window = std::clamp<uint64_t>((8 << 20) / size_, 2, 64);
    const uint64_t before = completed_;
    const Stopwatch watch;
    do {
      RETURN_IF_ERROR(Post(opcode, size_));
      if (posted_ - completed_ == window) RETURN_IF_ERROR(Await());
    } while (watch.elapsed() < party_.options().duration);
    while (completed_ < posted_) RETURN_IF_ERROR(Await());
    speed.bytes_per_second =
        static_cast<double>((completed_ - before) * size_) / absl::ToDoubleSeconds(watch.elapsed());
    return absl::OkStatus();
  }

  absl::Status MeasureLatency(uint32_t opcode, Speed& speed) {
    std::vector<absl::Duration> times;
    const Stopwatch watch;
    do {
      const Stopwatch one;
      RETURN_IF_ERROR(Move(opcode, 8));
      times.push_back(one.elapsed());
    } while (watch.elapsed() < party_.options().duration && times.size() < 1'000'000);
    std::sort(times.begin(), times.end());
    speed.median = times[times.size() / 2];
    speed.p99 = times[times.size() * 99 / 100];
    return absl::OkStatus();
  }

  // Both sides hold the same bytes by now, and must still do so afterwards.
  absl::Status Measure() {
    for (const uint32_t opcode : {RDMAREG_OP_WRITE, RDMAREG_OP_READ}) {
      Speed speed{opcode == RDMAREG_OP_WRITE ? "write" : "read"};
      RETURN_IF_ERROR(MeasureBandwidth(opcode, speed));
      RETURN_IF_ERROR(MeasureLatency(opcode, speed));
      trial_.speeds.push_back(speed);
    }
    return memory_.Compare(kRead);
  }

  absl::Status Release() { return channel_.Ask({{"ask", "release"}}).status(); }

  absl::Status Refuse() {
    RETURN_IF_ERROR(memory_.Fill(kRefused));
    const absl::Status outcome = Move(RDMAREG_OP_WRITE, size_);
    if (outcome.ok()) return Error(Reason::kDevice, "the NIC took a write with a released key");
    if (ReasonOf(outcome) != Reason::kRemoteAccess) {
      return WithContext(outcome, "expected a remote access error");
    }
    return Tell("compare", kRead);
  }

  const Party& party_;
  Channel& channel_;
  const size_t position_;
  const uint64_t size_;
  Trial trial_;
  RemoteMemory remote_;
  TestMemory memory_;
  TestEndpoint endpoint_;
  uint64_t posted_ = 0;
  uint64_t completed_ = 0;
};

}  // namespace

absl::StatusOr<SelftestReport> RunInitiator(const Party& party, Channel channel) {
  SelftestReport report{.initiator = party.DescribeHost(), .skipped = party.skipped()};
  ASSIGN_OR_RETURN(report.target, channel.Ask({{"ask", "host"}}));
  for (size_t position = 0; position < party.devices().size(); ++position) {
    report.trials.push_back(Initiator(party, channel, position).Run());
  }
  // A target that has gone shows in the report already.
  channel.Send({{"ask", "finish"}, {"failure", std::string(report.Verdict().message())}})
      .IgnoreError();
  return report;
}

absl::Status SelftestReport::Verdict() const {
  for (const Trial& trial : trials) {
    const Step& last = trial.steps.back();
    RETURN_IF_ERROR(WithContext(last.status, absl::StrFormat("step \"%s\" failed on %s", last.name,
                                                             trial.initiator.at("device"))));
  }
  return absl::OkStatus();
}

}  // namespace rdmareg::ctl
