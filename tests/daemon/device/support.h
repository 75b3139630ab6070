// What the tests of devices share.
#ifndef RDMAREG_TESTS_DAEMON_DEVICE_SUPPORT_H_
#define RDMAREG_TESTS_DAEMON_DEVICE_SUPPORT_H_

#include <deque>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "base/mapping.h"
#include "daemon/device/device_set.h"
#include "daemon/support/error.h"
#include "gtest/gtest.h"

#define EXPECT_OK(status) EXPECT_EQ(status, absl::OkStatus())

namespace rdmareg {

// Both end the program on failure: no test can go on without what it set up.
void Must(const absl::Status& status);
template <typename T>
T Must(absl::StatusOr<T> result) {
  Must(result.status());
  return *std::move(result);
}

testing::AssertionResult Fails(const absl::Status& status, Reason reason, const std::string& text);
template <typename T>
testing::AssertionResult Fails(const absl::StatusOr<T>& result, Reason reason,
                               const std::string& text) {
  return Fails(result.status(), reason, text);
}

// These wait for up to a minute.
[[nodiscard]] bool Eventually(const std::function<bool()>& condition);
[[nodiscard]] bool BecomesReadable(int fd);

bool IsReadable(int fd);
size_t OpenDescriptors();

// A new directory, deleted with all that is in it.
class Folder {
 public:
  Folder();
  Folder(const Folder&) = delete;
  Folder& operator=(const Folder&) = delete;
  ~Folder();

  const std::string& path() const { return path_; }
  // Names may have several parts. Missing directories are made.
  void Write(const std::string& name, const std::string& text = "") const;
  void Link(const std::string& name, const std::string& target) const;
  void Remove(const std::string& name) const;

 private:
  std::string path_;
};

// A running DeviceSet, and what it has reported.
class WatchedSet {
 public:
  explicit WatchedSet(std::unique_ptr<DeviceSet> set);
  WatchedSet(const WatchedSet&) = delete;
  WatchedSet& operator=(const WatchedSet&) = delete;
  ~WatchedSet() { set_->Stop(); }

  DeviceSet* operator->() const { return set_.get(); }
  // Takes events up to the first of this kind, waiting for it.
  DeviceEvent Await(DeviceEvent::Kind kind);

 private:
  const std::unique_ptr<DeviceSet> set_;
  absl::Mutex mu_;
  std::deque<DeviceEvent> events_ ABSL_GUARDED_BY(mu_);
};

// Registered host memory, with a page of unregistered canaries on each side.
class Memory {
 public:
  static constexpr char kCanary = '#';

  Memory(Domain& domain, size_t size, Access access = kAllAccess);

  Sge At(uint64_t offset, uint32_t length) const { return {iova + offset, length, region.lkey()}; }
  char* data() const { return mapping_.As<char>() + PageSize(); }
  void Put(size_t offset, const std::string& text) const;
  // Whether it holds these texts at these offsets, and canaries everywhere else.
  testing::AssertionResult Holds(const std::vector<std::pair<size_t, std::string>>& texts) const;

 private:
  Mapping mapping_;

 public:
  uint64_t iova;
  MemoryRegion region;
};

// Bytes that differ with `seed`, and have no short period.
std::string Pattern(size_t size, uint32_t seed = 1);

// One end of a connection, with a completion queue for each direction.
struct End {
  explicit End(const std::shared_ptr<Domain>& domain, QueuePairOptions options = {});

  // The parameters with which to reach `peer`.
  Connection To(const End& peer) const;

  void Post(const SendRequest& request) const;
  void Receive(uint64_t id, const std::vector<Sge>& local) const;
  // These wait for the next completion.
  WorkCompletion Sent() const;
  WorkCompletion Received() const;
  WorkStatus Run(const SendRequest& request) const;

  std::shared_ptr<Domain> domain;
  std::shared_ptr<CompletionQueue> sends;
  std::shared_ptr<CompletionQueue> receives;
  std::unique_ptr<QueuePair> pair;
};

void Join(const End& a, const End& b);

// `local` must outlive the request.
SendRequest OneSided(Opcode opcode, const std::vector<Sge>& local, const Memory& remote,
                     uint64_t offset = 0);

void PrintTo(WorkStatus status, std::ostream* out);

}  // namespace rdmareg

#endif  // RDMAREG_TESTS_DAEMON_DEVICE_SUPPORT_H_
