#ifndef RDMAREG_DAEMON_NAMES_NAME_WATCHERS_H_
#define RDMAREG_DAEMON_NAMES_NAME_WATCHERS_H_

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"

namespace rdmareg {

// The clients of a tenant that have asked to be told of changes to names. Thread-safe, and nothing
// here blocks. Both callbacks run under its lock, so that the last word on a name is the true one.
class NameWatchers {
 public:
  static constexpr size_t kMaxPerClient = 128;  // Half of what a client's event queue holds.

  using Tell = std::function<void(uint64_t revision)>;

  // `revision_of` gives the revision that a name stands for, or 0 if none is whole.
  explicit NameWatchers(std::function<uint64_t(const std::string&)> revision_of)
      : revision_of_(std::move(revision_of)) {}

  // Calls `tell` at once, and then at each Announce of the name.
  absl::Status Add(uint64_t client, const std::string& name, Tell tell) ABSL_LOCKS_EXCLUDED(mu_);
  void Remove(uint64_t client, const std::string& name) ABSL_LOCKS_EXCLUDED(mu_);
  void RemoveAll(uint64_t client) ABSL_LOCKS_EXCLUDED(mu_);

  void Announce(const std::string& name) ABSL_LOCKS_EXCLUDED(mu_);

 private:
  const std::function<uint64_t(const std::string&)> revision_of_;
  absl::Mutex mu_;
  std::map<uint64_t, std::map<std::string, Tell>> by_client_ ABSL_GUARDED_BY(mu_);
};

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_NAMES_NAME_WATCHERS_H_
