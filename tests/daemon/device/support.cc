#include "tests/daemon/device/support.h"

#include <poll.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iostream>

#include "absl/strings/match.h"
#include "absl/time/clock.h"
#include "daemon/device/route.h"
#include "daemon/device/sysfs.h"

namespace rdmareg {
namespace {

namespace fs = std::filesystem;

constexpr absl::Duration kDeadline = absl::Minutes(1);

bool Poll(int fd, absl::Duration timeout) {
  pollfd entry{fd, POLLIN};
  return poll(&entry, 1, static_cast<int>(absl::ToInt64Milliseconds(timeout))) == 1;
}

WorkCompletion Next(CompletionQueue& queue) {
  WorkCompletion completion{.status = WorkStatus::kFatal};
  EXPECT_TRUE(Eventually([&] {
    return Must(queue.Poll({&completion, 1})) == 1;
  })) << "no completion came";
  return completion;
}

}  // namespace

void Must(const absl::Status& status) {
  if (status.ok()) return;
  std::cerr << "cannot set up the test: " << status << '\n';
  std::abort();
}

testing::AssertionResult Fails(const absl::Status& status, Reason reason, const std::string& text) {
  if (ReasonOf(status) == reason && absl::StrContains(status.message(), text)) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "it gave " << status;
}

bool Eventually(const std::function<bool()>& condition) {
  const absl::Time deadline = absl::Now() + kDeadline;
  while (!condition()) {
    if (absl::Now() > deadline) return false;
    absl::SleepFor(absl::Milliseconds(1));
  }
  return true;
}

bool BecomesReadable(int fd) { return Poll(fd, kDeadline); }
bool IsReadable(int fd) { return Poll(fd, absl::ZeroDuration()); }
size_t OpenDescriptors() { return ListDirectory("/proc/self/fd").size(); }

Folder::Folder() : path_(testing::TempDir() + "/device-XXXXXX") {
  if (mkdtemp(path_.data()) == nullptr) Must(SystemError(Reason::kInternal, errno, path_));
}

Folder::~Folder() { fs::remove_all(path_); }

void Folder::Write(const std::string& name, const std::string& text) const {
  const fs::path file = fs::path(path_) / name;
  fs::create_directories(file.parent_path());
  std::ofstream(file) << text;
}

void Folder::Link(const std::string& name, const std::string& target) const {
  const fs::path link = fs::path(path_) / name;
  fs::create_directories(link.parent_path());
  fs::create_directories(fs::path(path_) / target);
  fs::create_symlink(fs::path(path_) / target, link);
}

void Folder::Remove(const std::string& name) const { fs::remove_all(fs::path(path_) / name); }

WatchedSet::WatchedSet(std::unique_ptr<DeviceSet> set) : set_(std::move(set)) {
  set_->Start([this](const DeviceEvent& event) {
    const absl::MutexLock lock(&mu_);
    events_.push_back(event);
  });
}

DeviceEvent WatchedSet::Await(DeviceEvent::Kind kind) {
  const absl::MutexLock lock(&mu_);
  const auto any = [this]() ABSL_SHARED_LOCKS_REQUIRED(mu_) { return !events_.empty(); };
  while (mu_.AwaitWithTimeout(absl::Condition(&any), kDeadline)) {
    DeviceEvent event = std::move(events_.front());
    events_.pop_front();
    if (event.kind == kind) return event;
  }
  ADD_FAILURE() << "no event of kind " << static_cast<int>(kind);
  return {};
}

Memory::Memory(Domain& domain, size_t size, Access access)
    : mapping_(Mapping::Map(-1, 0, size + 2 * PageSize(), PROT_READ | PROT_WRITE,
                            MAP_SHARED | MAP_ANONYMOUS)) {
  static std::atomic<uint64_t> count = 0;
  iova = (uint64_t{0x4000} + ++count) << 30;
  std::memset(mapping_.data(), kCanary, mapping_.size());
  region = Must(domain.RegisterHost(data(), size, iova, access, /*relaxed=*/false));
}

void Memory::Put(size_t offset, const std::string& text) const {
  std::copy(text.begin(), text.end(), data() + offset);
}

testing::AssertionResult Memory::Holds(
    const std::vector<std::pair<size_t, std::string>>& texts) const {
  std::string expected(mapping_.size(), kCanary);
  for (const auto& [offset, text] : texts) expected.replace(PageSize() + offset, text.size(), text);
  const char* const found =
      std::mismatch(expected.begin(), expected.end(), mapping_.As<char>()).second;
  if (found == mapping_.As<char>() + mapping_.size()) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "the first difference is at offset " << found - data();
}

std::string Pattern(size_t size, uint32_t seed) {
  std::string text(size, 0);
  for (char& byte : text) {
    seed = seed * 1664525 + 1013904223;
    byte = static_cast<char>('A' + (seed >> 26));
  }
  return text;
}

End::End(const std::shared_ptr<Domain>& domain, QueuePairOptions options)
    : domain(domain),
      sends(Must(domain->CreateCompletionQueue(1024))),
      receives(Must(domain->CreateCompletionQueue(1024))) {
  if (!options.send_completions) options.send_completions = sends;
  options.receive_completions = receives;
  options.send_sges = options.receive_sges = 4;
  pair = Must(domain->CreateQueuePair(options));
}

Connection End::To(const End& peer) const {
  const auto route = [](const End& end) {
    return Must(ChooseRoute({end.domain->device().shared_from_this()}, {}));
  };
  const Route ours = route(*this);
  const Route theirs = route(peer);
  return {.gid_index = ours.gid.index,
          .local_psn = pair->number(),
          .remote_gid = theirs.gid.gid,
          .remote_lid = theirs.port.lid,
          .remote_queue_pair = peer.pair->number(),
          .remote_psn = peer.pair->number(),
          .mtu = std::min(ours.port.mtu, theirs.port.mtu),
          .timeout = 18,
          .rnr_retries = 7,
          .reads_out = 4,
          .reads_in = 4};
}

void End::Post(const SendRequest& request) const {
  EXPECT_OK(pair->PostSend({&request, 1}).status);
}

void End::Receive(uint64_t id, const std::vector<Sge>& local) const {
  const ReceiveRequest request{id, local};
  EXPECT_OK(pair->PostReceive({&request, 1}).status);
}

WorkCompletion End::Sent() const { return Next(*sends); }
WorkCompletion End::Received() const { return Next(*receives); }

WorkStatus End::Run(const SendRequest& request) const {
  Post(request);
  return Sent().status;
}

void Join(const End& a, const End& b) {
  Must(a.pair->Connect(a.To(b)));
  Must(b.pair->Connect(b.To(a)));
}

SendRequest OneSided(Opcode opcode, const std::vector<Sge>& local, const Memory& remote,
                     uint64_t offset) {
  return {.opcode = opcode,
          .local = local,
          .remote_address = remote.iova + offset,
          .rkey = remote.region.rkey()};
}

void PrintTo(WorkStatus status, std::ostream* out) { *out << NameOf(status); }

}  // namespace rdmareg
