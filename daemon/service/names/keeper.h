// Names' timers, and their place in the service manager's descriptor store.
#ifndef RDMAREG_DAEMON_SERVICE_NAMES_KEEPER_H_
#define RDMAREG_DAEMON_SERVICE_NAMES_KEEPER_H_

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "daemon/memory/names.h"
#include "daemon/service/event_loop.h"

namespace rdmareg {

inline constexpr uint32_t kStoredNameFormat = 1;

// A stored version is a memfd with its StoredName, and its parts' descriptors. These are what the
// store calls them. Each starts with the version in hexadecimal and a dot.
std::string IndexLabel(VersionId version);
std::string BufferLabel(VersionId version, size_t part);
std::string ShareableLabel(VersionId version, size_t part);

class ServiceKeeper final : public NameKeeper {
 public:
  // systemd passes all labels in one environment variable, and with more than 128 KiB in that the
  // daemon could not be started.
  static constexpr size_t kCapacity = 6144;

  explicit ServiceKeeper(EventLoop& loop) : loop_(loop) {}

  void WakeBy(const std::shared_ptr<NameTable>& table, NameClock::time_point when) override;
  bool Store(const NameVersion& version) override ABSL_LOCKS_EXCLUDED(mu_);
  void Unstore(VersionId version) override ABSL_LOCKS_EXCLUDED(mu_);

  // Takes over what the last daemon stored, so that Store has nothing left to do for it.
  void Inherit(VersionId version, std::vector<std::string> labels) ABSL_LOCKS_EXCLUDED(mu_);

 private:
  struct Item {
    std::string label;
    int fd;
  };

  absl::Status Send(VersionId version, const std::vector<Item>& items) ABSL_LOCKS_EXCLUDED(mu_);

  EventLoop& loop_;
  // One for each tenant, however often its names are opened. The loop's thread alone uses them.
  std::map<std::weak_ptr<NameTable>, EventLoop::TimerId, std::owner_less<>> timers_;

  absl::Mutex mu_;
  std::map<VersionId, std::vector<std::string>> labels_ ABSL_GUARDED_BY(mu_);
  size_t used_ ABSL_GUARDED_BY(mu_) = 0;
};

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_SERVICE_NAMES_KEEPER_H_
