#ifndef RDMAREG_DAEMON_NAMES_STATE_FILE_H_
#define RDMAREG_DAEMON_NAMES_STATE_FILE_H_

#include <cstdint>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "daemon/tenant/tenant.h"

namespace rdmareg {

// What a name's memory holds. An update in place changes it.
struct Contents {
  uint64_t revision = 0;  // What programs know as the version.
  std::string metadata;
  uint64_t update = 0;  // If not 0, the update that began and has not finished.
};

// The daemon's side of proto/name_state.h. The tenant's processes can write to the file, so nothing
// in it is trusted, and Read and Write may block.
class StateFile {
 public:
  static absl::StatusOr<StateFile> Create(Tenant& tenant, const Contents& contents);
  explicit StateFile(TenantFd file) : file_(std::move(file)) {}

  int fd() const { return file_.fd.get(); }

  absl::StatusOr<Contents> Read() const;
  // If the daemon dies in this call, a file that showed an update shows that or the new contents.
  absl::Status Write(const Contents& contents) const;
  // Whether any process has a hold on the name.
  bool Held() const;

 private:
  TenantFd file_;
};

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_NAMES_STATE_FILE_H_
