#include "daemon/io/capabilities.h"

#include <fcntl.h>
#include <linux/capability.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdint>

#include "daemon/support/error.h"

namespace rdmareg {
namespace {

uint64_t Permitted() {
  __user_cap_header_struct header{.version = _LINUX_CAPABILITY_VERSION_3};
  __user_cap_data_struct halves[2]{};
  syscall(SYS_capget, &header, halves);
  return uint64_t{halves[1].permitted} << 32 | halves[0].permitted;
}

// The inheritable set becomes empty, and with it the ambient one.
absl::Status Set(uint64_t effective, uint64_t permitted) {
  __user_cap_header_struct header{.version = _LINUX_CAPABILITY_VERSION_3};
  const auto half = [&](int shift) {
    return __user_cap_data_struct{.effective = static_cast<uint32_t>(effective >> shift),
                                  .permitted = static_cast<uint32_t>(permitted >> shift)};
  };
  const __user_cap_data_struct halves[] = {half(0), half(32)};
  if (syscall(SYS_capset, &header, halves) == 0) return absl::OkStatus();
  return SystemError(Reason::kDenied, errno, "cannot drop capabilities");
}

bool IsDenied(const std::string& path, int mode) {
  return faccessat(AT_FDCWD, path.c_str(), mode, AT_EACCESS) != 0 && errno == EACCES;
}

}  // namespace

absl::Status DropCapabilities(const Needs& needs) {
  const uint64_t held = Permitted();
  if (held == 0) return absl::OkStatus();
  // Either keeps a program that is run from here from getting them back. Only root can do the
  // first.
  for (int capability = 0; prctl(PR_CAPBSET_DROP, capability) == 0;) ++capability;
  prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);

  RETURN_IF_ERROR(Set(0, held));  // To see what is in reach without any.
  uint64_t kept = 0;
  if (IsDenied(needs.writable, W_OK | X_OK) ||
      std::any_of(needs.readable.begin(), needs.readable.end(),
                  [](const std::string& path) { return IsDenied(path, R_OK); })) {
    kept |= CAP_TO_MASK(CAP_DAC_OVERRIDE);
  }
  rlimit locked{};
  getrlimit(RLIMIT_MEMLOCK, &locked);
  if (locked.rlim_cur != RLIM_INFINITY) kept |= CAP_TO_MASK(CAP_IPC_LOCK);
  if (needs.low_port) kept |= CAP_TO_MASK(CAP_NET_BIND_SERVICE);
  return Set(kept & held, kept & held);
}

}  // namespace rdmareg
