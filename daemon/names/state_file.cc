#include "daemon/names/state_file.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>

#include "daemon/names/name_version.h"
#include "daemon/support/error.h"
#include "proto/name_state.h"

namespace rdmareg {

absl::StatusOr<StateFile> StateFile::Create(Tenant& tenant, const Contents& contents) {
  ASSIGN_OR_RETURN(Charge charge, tenant.quota().Reserve(Resource::kDescriptors));
  UniqueFd fd(memfd_create("rdmareg-state", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!fd || fallocate(fd.get(), 0, 0, sizeof(proto::NameState)) != 0 ||
      fcntl(fd.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
    const int error = errno;
    return SystemError(Reason::kInternal, error, "the daemon cannot make the name's state file");
  }
  StateFile file({std::move(charge), std::move(fd)});
  RETURN_IF_ERROR(file.Write(contents));
  return file;
}

absl::StatusOr<Contents> StateFile::Read() const {
  proto::NameState state;
  if (pread(fd(), &state, sizeof state, 0) != sizeof state ||
      state.format != proto::kNameStateFormat || state.revision == 0 ||
      state.revision > proto::kMaxRevision || state.metadata_bytes > sizeof state.metadata) {
    return Error(Reason::kInvalid, "its state file is damaged, or of a newer format");
  }
  return Contents{state.revision, {state.metadata, state.metadata_bytes}, state.update};
}

absl::Status StateFile::Write(const Contents& contents) const {
  constexpr ssize_t kHeaderBytes = offsetof(proto::NameState, metadata);
  const std::string& metadata = contents.metadata;
  const proto::NameState header{.metadata_bytes = static_cast<uint32_t>(metadata.size()),
                                .revision = contents.revision,
                                .update = contents.update,
                                .change = NewVersionId()};
  if (pwrite(fd(), metadata.data(), metadata.size(), kHeaderBytes) == std::ssize(metadata) &&
      pwrite(fd(), &header, kHeaderBytes, 0) == kHeaderBytes) {
    return absl::OkStatus();
  }
  const int error = errno;
  return SystemError(Reason::kInternal, error, "the daemon cannot write the name's state file");
}

bool StateFile::Held() const {
  struct flock conflict = proto::LockOn(proto::NameLockByte::kHold, F_WRLCK);
  return fcntl(fd(), F_OFD_GETLK, &conflict) == 0 && conflict.l_type != F_UNLCK;
}

}  // namespace rdmareg
