#include <algorithm>
#include <tuple>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "daemon/ctl/selftest/roles.h"

namespace rdmareg::ctl {
namespace {

// Each step leaves a pattern of its own, so that none can pass on what an earlier one moved.
constexpr uint64_t kWritten = 1;
constexpr uint64_t kRead = 2;
constexpr uint64_t kRefused = 3;

constexpr size_t kMostDevices = 64;  // That a target is believed to have.

// A report goes on after a step has failed, unless the later ones depend on it.
enum Need { kUnwanted, kAside, kEssential };

class Initiator {
 public:
  Initiator(const Party& party, Channel& channel, size_t position, std::optional<int32_t> gpu)
      : party_(party),
        channel_(channel),
        position_(position),
        size_(party.options().size),
        gpu_(gpu),
        own_memory_(gpu) {}

  // Keeps both sides' buffers in host memory, for a GPU whose own memory the NIC cannot reach.
  Initiator&& Indirect() && {
    own_memory_.reset();
    return std::move(*this);
  }

  Trial Run() && {
    using Method = absl::Status (Initiator::*)();
    const bool thorough = party_.options().thorough;
    for (const auto& [name, method, need] :
         std::initializer_list<std::tuple<const char*, Method, Need>>{
             {"register", &Initiator::Register, kEssential},
             {"connect", &Initiator::Connect, kEssential},
             {"write", &Initiator::Write, kEssential},
             {"read_only", &Initiator::WriteFromReadOnly, kAside},
             {"staged", &Initiator::UseStaged, thorough ? kAside : kUnwanted},
             {"pinned", &Initiator::UsePinned, thorough && gpu_ ? kAside : kUnwanted},
             {"reconnect", &Initiator::Reconnect, thorough ? kEssential : kUnwanted},
             {"read", &Initiator::Read, kEssential},
             {"send", &Initiator::Send, kAside},
             {"measure", &Initiator::Measure, kEssential},
             {"plain", &Initiator::MeasurePlain, thorough && !gpu_ ? kAside : kUnwanted},
             {"large", &Initiator::TimeRegistrations,
              thorough && own_memory_ == gpu_ ? kAside : kUnwanted},
             {"release", &Initiator::Release, kEssential},
             {"refuse", &Initiator::Refuse, kEssential},
         }) {
      if (need == kUnwanted) continue;
      const Stopwatch watch;
      const absl::Status status = (this->*method)();
      trial_.steps.push_back({name, status, watch.elapsed()});
      if (!status.ok() && (need == kEssential || !thorough)) break;
    }
    trial_.initiator = party_.DescribeDevice(endpoint_.DeviceOr(device()));
    endpoint_.Describe(trial_.initiator);
    if (gpu_)
      trial_.initiator["memory"] = DescribeGpu(gpu_) + (own_memory_ ? "" : ", through the host");
    trial_.target = channel_.Ask({{"ask", "device"}}).value_or(Note());
    return std::move(trial_);
  }

 private:
  const std::string& device() const {
    return party_.devices()[position_ % party_.devices().size()];
  }

  absl::Status Tell(const char* ask, uint64_t seed) {
    return channel_.Ask({{"ask", ask}, {"seed", absl::StrCat(seed)}}).status();
  }

  absl::Status Post(const TestMemory& memory, uint32_t opcode, uint64_t length) {
    const rdmareg_slice slice{memory.lease(), 0, length};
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

  absl::Status Move(const TestMemory& memory, uint32_t opcode, uint64_t length) {
    RETURN_IF_ERROR(Post(memory, opcode, length));
    return Await();
  }

  absl::Status Register() {
    const int64_t quiet = absl::ToInt64Seconds(4 * party_.options().duration) + 1;
    ASSIGN_OR_RETURN(
        Note answer,
        channel_.Ask({{"ask", "register"},
                      {"position", absl::StrCat(position_)},
                      {"size", absl::StrCat(size_)},
                      {"gpu", own_memory_ && party_.options().thorough ? absl::StrCat(*gpu_) : ""},
                      {"quiet_seconds", absl::StrCat(quiet)}}));
    ASSIGN_OR_RETURN(remote_, ParseRemote(answer["remote"]));
    return memory_.Register(party_, device(), size_, RDMAREG_ACCESS_LOCAL_WRITE, {own_memory_});
  }

  absl::Status Connect() {
    RETURN_IF_ERROR(endpoint_.Create(party_, device()));
    return Meet("connect");
  }

  absl::Status Meet(const char* ask) {
    ASSIGN_OR_RETURN(const std::string address, endpoint_.Address());
    ASSIGN_OR_RETURN(Note answer, channel_.Ask({{"ask", ask}, {"address", address}}));
    return endpoint_.Connect(answer["address"]);
  }

  absl::Status WriteFrom(TestMemory& memory, uint64_t seed) {
    RETURN_IF_ERROR(memory.Fill(seed));
    RETURN_IF_ERROR(Move(memory, RDMAREG_OP_WRITE, size_));
    // A write's completion does not promise that it is in memory. That of a later read does.
    RETURN_IF_ERROR(Move(memory_, RDMAREG_OP_READ, 1));
    return Tell("compare", seed);
  }

  absl::Status ReadInto(TestMemory& memory, uint64_t seed) {
    RETURN_IF_ERROR(Tell("fill", seed));
    RETURN_IF_ERROR(Move(memory, RDMAREG_OP_READ, size_));
    return memory.Compare(seed);
  }

  absl::Status Write() { return WriteFrom(memory_, kWritten); }
  absl::Status Read() { return ReadInto(memory_, kRead); }

  // Older kernels pin such memory in another way. It is filled only afterwards, so that a pinned
  // copy of its pages would show.
  absl::Status WriteFromReadOnly() {
    TestMemory memory;
    RETURN_IF_ERROR(memory.Register(party_, device(), size_, 0, {own_memory_}));
    return WriteFrom(memory, ++spare_seed_);
  }

  absl::Status Use(const TestMemory::Kind& kind) {
    TestMemory memory;
    RETURN_IF_ERROR(memory.Register(party_, device(), size_, RDMAREG_ACCESS_LOCAL_WRITE, kind));
    RETURN_IF_ERROR(WriteFrom(memory, ++spare_seed_));
    return ReadInto(memory, ++spare_seed_);
  }
  absl::Status UseStaged() { return Use({.gpu = gpu_, .staged = true}); }
  absl::Status UsePinned() { return Use({.gpu = gpu_, .pinned = true}); }

  absl::Status Reconnect() {
    RETURN_IF_ERROR(Check(rdmareg_endpoint_reset(endpoint_.get())));
    RETURN_IF_ERROR(Meet("reconnect"));
    return WriteFrom(memory_, ++spare_seed_);
  }

  // A short one, since some NICs deliver those in another way.
  absl::Status Send() {
    RETURN_IF_ERROR(channel_.Ask({{"ask", "receive"}}).status());
    RETURN_IF_ERROR(Move(memory_, RDMAREG_OP_SEND, kShortMessage));
    return Tell("received", kRead);
  }

  // Both sides hold the same bytes by now, and must still do so afterwards.
  absl::Status Measure() {
    for (const uint32_t opcode : {RDMAREG_OP_WRITE, RDMAREG_OP_READ}) {
      ASSIGN_OR_RETURN(
          const Speed speed,
          MeasureSpeed(
              opcode == RDMAREG_OP_WRITE ? "write" : "read", size_, party_.options().duration,
              [&](uint64_t length) { return Post(memory_, opcode, length); },
              [&] { return Await(); }));
      trial_.speeds.push_back(speed);
    }
    return memory_.Compare(kRead);
  }

  // Workloads need no access to the NIC, so it is no failure if either side lacks that.
  absl::Status MeasurePlain() {
    const auto end = [&]() -> absl::StatusOr<std::unique_ptr<PlainEnd>> {
      ASSIGN_OR_RETURN(std::unique_ptr<PlainEnd> ours, endpoint_.OpenPlain(size_));
      Note question = ours->Describe();
      question["ask"] = "plain";
      ASSIGN_OR_RETURN(Note theirs, channel_.Ask(question));
      RETURN_IF_ERROR(ours->Connect(theirs));
      return ours;
    }();
    if (!end.ok()) {
      trial_.omitted["plain"] = std::string(end.status().message());
      return absl::OkStatus();
    }
    for (const Opcode opcode : {Opcode::kWrite, Opcode::kRead}) {
      ASSIGN_OR_RETURN(const Speed speed,
                       MeasureSpeed(
                           opcode == Opcode::kWrite ? "plain_write" : "plain_read", size_,
                           party_.options().duration,
                           [&](uint64_t length) { return (*end)->Post(opcode, length); },
                           [&] { return (*end)->Await(); }));
      trial_.speeds.push_back(speed);
    }
    return absl::OkStatus();
  }

  // One large region, and then small exact ones in the same buffer. For a dma-buf, each of those
  // maps all of it again.
  absl::Status TimeRegistrations() {
    constexpr uint64_t kSmallRegions = 16;
    const uint64_t large = std::min(1024 * size_, SelftestOptions::kLargest);
    Owned<void, rdmareg_gpu_free> on_gpu;
    UniqueFd on_host;
    if (gpu_) {
      RETURN_IF_ERROR(Obtain(on_gpu, rdmareg_gpu_allocate, *gpu_, large));
    } else {
      ASSIGN_OR_RETURN(on_host, NewMemfd(large));
    }
    const char* const name = device().c_str();
    const rdmareg_register_options how{.size = sizeof how,
                                       .access = RDMAREG_ACCESS_REMOTE_WRITE,
                                       .flags = RDMAREG_REQUIRE_DIRECT,
                                       .devices = &name,
                                       .device_count = 1};
    std::vector<Owned<rdmareg_lease, rdmareg_release>> leases;
    const auto add = [&](uint64_t length) {
      return gpu_ ? Obtain(leases.emplace_back(), rdmareg_register, party_.client(), on_gpu.get(),
                           length, &how)
                  : Obtain(leases.emplace_back(), rdmareg_register_fd, party_.client(),
                           on_host.get(), 0, length, &how);
    };
    const Stopwatch whole;
    RETURN_IF_ERROR(add(large));
    trial_.figures["large_region_ms"] = absl::ToDoubleMilliseconds(whole.elapsed());
    trial_.figures["large_region_bytes"] = static_cast<double>(large);
    const Stopwatch parts;
    for (uint64_t length = 1; length <= kSmallRegions; ++length) RETURN_IF_ERROR(add(length));
    trial_.figures["small_region_ms"] = absl::ToDoubleMilliseconds(parts.elapsed() / kSmallRegions);
    return absl::OkStatus();
  }

  absl::Status Release() { return channel_.Ask({{"ask", "release"}}).status(); }

  absl::Status Refuse() {
    RETURN_IF_ERROR(memory_.Fill(kRefused));
    const absl::Status outcome = Move(memory_, RDMAREG_OP_WRITE, size_);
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
  const std::optional<int32_t> gpu_;
  std::optional<int32_t>
      own_memory_;  // The GPU, unless only its staged and pinned memory is tried.
  uint64_t spare_seed_ = kRefused;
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
  // The target's later devices meet ours again from the first.
  size_t positions = party.devices().size();
  if (size_t theirs = 0;
      party.options().thorough && absl::SimpleAtoi(report.target["devices"], &theirs)) {
    positions = std::clamp(theirs, positions, std::max(positions, kMostDevices));
  }
  for (size_t position = 0; position < positions; ++position) {
    report.trials.push_back(Initiator(party, channel, position, party.options().gpu).Run());
  }
  const bool every_gpu = party.options().thorough && !party.options().gpu;
  for (int32_t gpu = 0; every_gpu && gpu < rdmareg_gpu_count(); ++gpu) {
    ASSIGN_OR_RETURN(const size_t position, party.NearestTo(gpu));
    report.trials.push_back(Initiator(party, channel, position, gpu).Run());
    if (!report.trials.back().steps.front().status.ok()) {
      report.trials.push_back(Initiator(party, channel, position, gpu).Indirect().Run());
    }
  }
  if (int32_t theirs = 0; every_gpu && absl::SimpleAtoi(report.target["gpus"], &theirs) &&
                          theirs > rdmareg_gpu_count()) {
    report.skipped["some GPUs of the target"] =
        "it has more than this host; run the test the other way too";
  }
  // A target that has gone shows in the report already.
  channel.Send({{"ask", "finish"}, {"failure", std::string(report.Verdict().message())}})
      .IgnoreError();
  return report;
}

absl::Status SelftestReport::Verdict() const {
  for (const Trial& trial : trials) {
    for (const Step& step : trial.steps) {
      RETURN_IF_ERROR(WithContext(
          step.status,
          absl::StrFormat("step \"%s\" failed on %s", step.name, trial.initiator.at("device"))));
    }
  }
  return absl::OkStatus();
}

}  // namespace rdmareg::ctl
