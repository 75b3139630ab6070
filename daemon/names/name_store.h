#ifndef RDMAREG_DAEMON_NAMES_NAME_STORE_H_
#define RDMAREG_DAEMON_NAMES_NAME_STORE_H_

#include <map>
#include <string>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "daemon/names/name_version.h"

namespace rdmareg {

inline constexpr uint32_t kStoredNameFormat = 1;

// A stored version is a memfd with its StoredName, its parts' descriptors and any state file. These
// are what the store calls them. Each starts with the version in hexadecimal and a dot.
std::string IndexLabel(VersionId version);
std::string BufferLabel(VersionId version, size_t part);
std::string ShareableLabel(VersionId version, size_t part);
std::string StateLabel(VersionId version);

// Keeps committed versions in the service manager's descriptor store, where the next daemon finds
// them. Thread-safe.
class NameStore {
 public:
  // systemd passes all labels in one environment variable, and with more than 128 KiB in that the
  // daemon could not be started.
  static constexpr size_t kCapacity = 6144;

  // Both may block. Store returns false if there is no store, or no room in it.
  bool Store(const NameVersion& version) ABSL_LOCKS_EXCLUDED(mu_);
  void Unstore(VersionId version) ABSL_LOCKS_EXCLUDED(mu_);
  // Does nothing unless the version is in the store. May block.
  absl::Status StoreStateFile(VersionId version, int fd) ABSL_LOCKS_EXCLUDED(mu_);

  // Takes over what the last daemon stored, so that Store has nothing left to do for it.
  void Inherit(VersionId version, std::vector<std::string> labels) ABSL_LOCKS_EXCLUDED(mu_);

 private:
  struct Item {
    std::string label;
    int fd;
  };

  absl::Status Send(VersionId version, const std::vector<Item>& items) ABSL_LOCKS_EXCLUDED(mu_);

  absl::Mutex mu_;
  std::map<VersionId, std::vector<std::string>> labels_ ABSL_GUARDED_BY(mu_);
  size_t used_ ABSL_GUARDED_BY(mu_) = 0;
};

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_NAMES_NAME_STORE_H_
